"""From descriptors and target columns to coefficients: the engine's main line."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.data.progress import Stopwatch, log, progress
from onekernel.engine import cholesky, mixed, spot_check
from onekernel.engine.backends import backend_for
from onekernel.engine.checkpoints import NoCheckpoints
from onekernel.engine.gaps import GapSolver, Solve, patterns, worth_factoring
from onekernel.engine.inverse import StoredInverse
from onekernel.engine.kernel_matrix import KernelMatrix, Survey
from onekernel.engine.matrix import Matrix
from onekernel.engine.refine import NoConvergence, refine
from onekernel.engine.resources import require_matrix_memory
from onekernel.engine.tile_file import PendingFile
from onekernel.engine.world import World
from onekernel.errors import OnekernelError
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel


class IllConditioned(OnekernelError):
    """The kernel cannot be solved to working accuracy; `row` is where that showed, if it is known."""

    def __init__(self, symptom: str, row: int | None = None) -> None:
        super().__init__(symptom)
        self.row = row


def explained(failure: IllConditioned, kernel: Kernel, ids: list[str], advice: str = "") -> OnekernelError:
    """The failure with its cause. Only rank 0 knows the ids."""
    advice = advice or "Set `kernel.lambda: auto`, a larger lambda, or a smaller sigma. No model was written."
    where = (
        f" at '{ids[failure.row]}', which adds nothing to the rows before it" if ids and failure.row is not None else ""
    )
    return OnekernelError(
        f"The kernel is too close to singular: {failure}{where}. With sigma = {kernel.sigma:.6g} and lambda = "
        f"{kernel.ridge:g}, it cannot tell the training rows apart. {advice}"
    )


@dataclass(frozen=True)
class Targets:
    """Columns to learn. Each uses only its first `extent` rows, and among those NaN marks a gap."""

    values: Floats
    extents: Integers

    def part(self, rows: Integers, columns: Integers) -> "Targets":
        values = self.values[np.ix_(rows, columns)]
        return Targets(values, np.minimum(self.extents[columns], len(values)))


@dataclass
class Solution:
    coefficients: Floats  # zero in the gaps
    residual: float
    precision: str = "float64"
    # Given an inverse: its diagonal, and for each column that of the inverse without the column's gaps.
    diagonal: Floats | None = None
    own_diagonals: Floats | None = None

    def add_diagonal(self, diagonal: Floats) -> None:
        """Until this call, `own_diagonals` holds only what the gaps take away."""
        assert self.own_diagonals is not None
        self.diagonal, self.own_diagonals = diagonal, diagonal[:, None] + self.own_diagonals


@dataclass
class Trainer:
    world: World
    kernel: Kernel
    descriptors: CompactRows
    checkpoints: NoCheckpoints = field(default_factory=NoCheckpoints)
    stopwatch: Stopwatch = field(default_factory=Stopwatch)
    _packed: KernelMatrix | None = None

    def _kernel_matrix(self, members: Integers) -> KernelMatrix:
        """Only the last one is kept, as its packed descriptors can be large."""
        if self._packed is None or not np.array_equal(self._packed.members, members):
            self._packed = None
            with self.stopwatch.stage("kernel"):
                self._packed = KernelMatrix(self.world, self.kernel, self.descriptors, members)
        self._packed.kernel = self.kernel
        return self._packed

    def survey(self) -> Survey:
        """Measures the training set, unless building its kernel has done so."""

        def measure() -> Survey:
            matrix = self._kernel_matrix(np.arange(len(self.descriptors)))
            with self.stopwatch.stage("distances"):
                return matrix.survey()

        return self.checkpoints.remember("survey", measure, [Survey])

    def settle_sigma(self) -> Kernel:
        if self.kernel.sigma is None:
            self.kernel = self.kernel.spanning(self.survey().largest)
        return self.kernel

    def train(self, targets: Targets, store: Callable[[Matrix], PendingFile] | None = None) -> Solution:
        """Solves for all columns. Given `store`, it also inverts the kernel, and hands it over."""
        members = np.arange(len(self.descriptors))
        invert = store is not None
        return self._by_pattern(targets, invert, lambda most: self._from_factor("whole", members, most, invert, store))

    def train_from_inverse(self, targets: Targets, inverse: StoredInverse, diagonal: Floats) -> Solution:
        def solve(most: Targets) -> Solution:
            with self.stopwatch.stage("solve"):
                members = np.arange(len(diagonal))
                solution = self._solve(members, partial(inverse.solve, self.world), most, True, by_sample=True)
            solution.add_diagonal(diagonal)
            return solution

        return self._by_pattern(targets, True, solve)

    def _by_pattern(self, targets: Targets, invert: bool, solve_whole: Callable[[Targets], Solution]) -> Solution:
        """Solves most columns with the whole kernel, and those with many gaps with a factor of their own."""
        sparse = worth_factoring(patterns(~np.isnan(targets.values), targets.extents))
        values, extents = targets.values.copy(), targets.extents.copy()
        for pattern in sparse:
            values[:, pattern.columns], extents[pattern.columns] = 0, len(values)
        whole = solve_whole(Targets(values, extents))
        for number, pattern in enumerate(sparse):
            rows = pattern.present
            own = self._from_factor(f"subset{number}", rows, targets.part(rows, pattern.columns), invert)
            whole.coefficients[np.ix_(rows, pattern.columns)] = own.coefficients
            whole.residual = max(whole.residual, own.residual)
            if whole.own_diagonals is not None:
                whole.own_diagonals[np.ix_(rows, pattern.columns)] = own.own_diagonals
        return whole

    def _from_factor(
        self,
        name: str,
        members: Integers,
        targets: Targets,
        invert: bool,
        store: Callable[[Matrix], PendingFile] | None = None,
    ) -> Solution:
        self.checkpoints.settle()
        if solution := self.checkpoints.recall(name, [Solution]):
            return solution
        pending = None
        if not invert and self.kernel.name == "laplacian":
            solution = self._in_mixed_precision(f"{name}-float32", members, targets)
        if solution is None:
            require_matrix_memory(self.world, len(members), np.float64, "A float64 factor")
            solution, matrix = self._in_double_precision(name, members, targets, invert)
            if store is not None:
                with self.stopwatch.stage("writing the inverse"):
                    pending = store(matrix)

        def finish() -> None:
            if pending is not None:
                pending.commit()
            self.checkpoints.save(name, solution)
            for precision in ("", "-float32"):
                self.checkpoints.forget_matrix(name + precision)

        self.checkpoints.defer(finish)
        return solution

    def _sweep(self, name: str, sweep: str, matrix: Matrix, done: int) -> None:
        order = matrix.shape[0]
        steps: Iterator[int]
        if sweep == "factor":
            steps, work = cholesky.factor(backend_for(self.world), matrix, done), lambda x: 1 - (1 - x) ** 3
        else:
            steps, work = cholesky.invert(backend_for(self.world), matrix, done), lambda x: x**2 * (3 - x) / 2
        with self.stopwatch.stage(sweep), progress(sweep) as report:
            for columns in steps:
                report((work(columns / order) - work(done / order)) / (1 - work(done / order)))
                self.checkpoints.pause_with(name, matrix, sweep, columns)

    def _restore_or_build(self, name: str, members: Integers, **options: object) -> tuple[Matrix, str, int]:
        self.checkpoints.pause()
        if restored := self.checkpoints.restore(name):
            return restored
        kernel_matrix = self._kernel_matrix(members)
        with self.stopwatch.stage("kernel"):
            matrix, survey = kernel_matrix.build(**options)  # type: ignore[arg-type]
        if len(members) == len(self.descriptors):
            self.checkpoints.remember("survey", lambda: survey, [Survey])
        return matrix, "factor", 0

    def _in_double_precision(
        self, name: str, members: Integers, targets: Targets, invert: bool
    ) -> tuple[Solution, Matrix]:
        matrix, sweep, done = self._restore_or_build(name, members)

        def solve(right_sides: Floats) -> Floats:
            self.checkpoints.pause_with(name, matrix, "factor", len(members))
            return cholesky.solve(backend_for(self.world), matrix, right_sides)

        if sweep == "factor":
            try:
                self._sweep(name, sweep, matrix, done)
            except cholesky.NotPositiveDefinite as failure:
                raise IllConditioned("the Cholesky factorisation failed", int(members[failure.row])) from None
            with self.stopwatch.stage("solve"):
                solution, done = self._solve(members, solve, targets, invert), 0
            if invert:
                self.checkpoints.save(f"{name}-solved", solution)
        else:
            solution = self.checkpoints.require(f"{name}-solved", [Solution])
        if invert:
            self._sweep(name, "inverse", matrix, done)
            solution.add_diagonal(matrix.diagonal(self.world))
        return solution, matrix

    def _in_mixed_precision(self, name: str, members: Integers, targets: Targets) -> Solution | None:
        """Refines with a float32 factor, or returns None where that will not converge."""
        if self.checkpoints.recall(f"{name}-failed"):
            return None
        kernel = self._kernel_matrix(members)
        shift = mixed.common_part(kernel)
        matrix, sweep, done = self._restore_or_build(name, members, dtype=np.float32, shift=shift, jitter=mixed.JITTER)

        def solve(right_sides: Floats) -> Floats:
            self.checkpoints.pause_with(name, matrix, "factor", len(members))
            return approximately(right_sides)

        try:
            self._sweep(name, sweep, matrix, done)
            with self.stopwatch.stage("solve"):
                approximately = mixed.approximate_solver(backend_for(self.world), kernel, matrix, shift)
                solution = self._solve(members, solve, targets, False)
        except (cholesky.NotPositiveDefinite, IllConditioned):
            log.info("float32 is too coarse for this kernel: moving to float64.")
            self.checkpoints.save(f"{name}-failed", True)
            self.checkpoints.forget_matrix(name)
            return None
        solution.precision = "mixed"
        return solution

    def _solve(
        self, members: Integers, solve: Solve, targets: Targets, invert: bool, by_sample: bool = False
    ) -> Solution:
        known = ~np.isnan(targets.values) & (np.arange(len(members))[:, None] < targets.extents)
        values = np.where(known, targets.values, 0)
        try:
            solver = GapSolver(self.world, solve, known, targets.extents)
            residual = np.inf
            if by_sample:
                given = self.kernel, self.descriptors, solver(values), values, known
                coefficients, residual = self.world.from_root(lambda: spot_check.spot_check(*given))
                log.debug("The spot check finds a residual of %.1e.", residual)
            if not residual <= spot_check.GOAL:
                multiply = self._kernel_matrix(members).multiply
                coefficients, residual = refine(multiply, solver, values, known, self.world.broadcast)
        except np.linalg.LinAlgError:
            raise IllConditioned("the rows with gaps cannot be taken out") from None
        except NoConvergence as failure:
            raise IllConditioned(f"the solution is off by {failure.residual:.0e} of the values' spread") from None
        return Solution(coefficients, residual, own_diagonals=-solver.diagonal_losses() if invert else None)
