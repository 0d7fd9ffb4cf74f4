"""A job's size and running time, from a sample of its rows measured on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from onekernel.cluster import network
from onekernel.cluster.plan import JobSize, Plan
from onekernel.data.dataset import Dataset
from onekernel.data.sparse import Descriptions, SparseRows
from onekernel.data.spool import MOST_ENTRIES_IN_MEMORY
from onekernel.data.threads import single_threaded_blas, thread_count
from onekernel.engine import self_check
from onekernel.engine.gaps import patterns
from onekernel.engine.layout import evenly_spaced
from onekernel.engine.libraries import blas_threads
from onekernel.engine.resources import peak_resident_bytes
from onekernel.engine.world import World
from onekernel.frontend.draft import Draft
from onekernel.frontend.folds import FOLDS
from onekernel.frontend.tuning import Cost, cost
from onekernel.methods.kernels import Kernel, Radial, Sum
from onekernel.model.describing import Describer
from onekernel.model.evaluation import checked_rows
from onekernel.model.recipe import Recipe

# The sample is kept to a small share of the work of a run, whatever a row is.
_SAMPLE_ROWS = 512
_COSTLY_SAMPLE_ROWS = 16
_SAMPLE_SIZE = 1 << 19  # pairs of atoms, or features
_PACKED_ENTRIES = 2048  # a row, beyond which only some columns are packed
_GEMM_ORDERS = {"cpu": 1024, "device": 4096}

# Measured shares of the GEMM rate, and costs that hardly depend on the machine's arithmetic.
_EFFICIENCY_ALONE = 0.85
_EFFICIENCY_ON_RANKS = 0.8
_EFFICIENCY_OF_TUNING = 0.6
_FIXED_SECONDS = 2.0  # starting, and writing the report
_PLOTTING_SECONDS, _MOST_PLOTTING_SECONDS = 0.2, 3.2  # for a property, and for all that a report shows
_SECONDS_A_PROPERTY = 4e-3  # for its baseline, its intervals and its scores
_SECONDS_A_NUMBER_WRITTEN = 3e-7
_SECONDS_A_BYTE_STORED = 1e-9
_MOST_WRITING_NODES = 20
_FRONT_END_BYTES = 2.5e8  # its libraries
_ID_BYTES, _LABEL_BYTES, _SMILES_BYTES, _ATOM_BYTES, _ENTRY_BYTES = 60, 4, 100, 25, 10


def _stand_in(recipe: Recipe) -> Kernel:
    """A kernel that costs about what the tuned one will."""
    channels = [channel for part in recipe.parts for channel in part.descriptor.channels]
    if len(channels) == 1 and (name := recipe.kernel or recipe.parts[0].descriptor.kernel):
        return Radial(name, 1.0)
    factors = [
        Radial("matern52" if channel.form in ("smooth", "scalars") else "minmax", 1.0, number)
        for number, channel in enumerate(channels)
    ]
    return Sum(factors, [[number] for number in range(len(factors))], [1.0] * len(factors))


def _thinned(rows: SparseRows, stride: int) -> SparseRows:
    kept = rows.columns % stride == 0
    starts = np.append(0, np.cumsum(kept))[rows.starts]
    return SparseRows(rows.keys[::stride], starts, rows.columns[kept] // stride, rows.values[kept])


@dataclass(frozen=True)
class Sample:
    """Some described rows. Of very long ones, every `stride`-th column stands for the others."""

    kernel: Kernel
    rows: Descriptions
    stride: int
    width: int
    seconds_a_row: float  # to describe it, on one core

    @classmethod
    def of(cls, draft: Draft, timed: bool = False) -> Self:
        recipe, training = draft.recipe, draft.training
        size = 1 if training.features is None else training.features.shape[1]
        size += np.mean(training.molecules.sizes**2.0) if training.molecules else 0
        count = _COSTLY_SAMPLE_ROWS if recipe.libraries else int(np.clip(_SAMPLE_SIZE / size, 1, _SAMPLE_ROWS))
        chosen = training.take(evenly_spaced(len(training), count))
        if timed and recipe.libraries:  # whose start is no part of a row's time
            Describer(recipe)(chosen.take(slice(thread_count())))
        start, start_on_cores = time.perf_counter(), time.process_time()
        rows = Describer(recipe)(chosen).descriptions
        # Libraries work in other processes.
        seconds = (
            (time.perf_counter() - start) * thread_count() if recipe.libraries else time.process_time() - start_on_cores
        )
        stride = max(1, rows.entries // (len(rows) * _PACKED_ENTRIES))
        width = sum(len(channel.keys) for channel in rows.channels)
        thinned = Descriptions([_thinned(channel, stride) for channel in rows.channels])
        return cls(_stand_in(recipe), thinned, stride, width, seconds / len(rows))

    def block(self, rows: int, seed: int = 0) -> Descriptions:
        """So many rows like these, no two of them equal."""
        random = np.random.default_rng(seed)
        repeated = self.rows.take(np.arange(rows) % len(self.rows)).channels
        return Descriptions([replace(c, values=c.values * random.uniform(0.8, 1.2, c.entries)) for c in repeated])


def _row_bytes(rows: Dataset) -> float:
    size = _ID_BYTES + 8 * len(rows.values) + _LABEL_BYTES * len(rows.labels) + _SMILES_BYTES * len(rows.smiles)
    size += 0 if rows.features is None else rows.features[0].nbytes
    return size + (0 if rows.molecules is None else _ATOM_BYTES * int(rows.molecules.sizes.mean() + 1))


def _tuning(draft: Draft, order: int, has_gaps: bool) -> Cost:
    recipe = draft.recipe
    is_set = recipe.ridge is not None and (recipe.sigma or recipe.follows_paper)
    return Cost(0, 0, 0) if is_set else cost(order, len(draft.names), has_gaps)


def job_size(draft: Draft, order: int | None = None, sample: Sample | None = None) -> JobSize:
    """`order` replaces the number of training rows."""
    recipe, training = draft.recipe, draft.training
    sample, order = sample or Sample.of(draft), order or len(training)
    entries, row_bytes = sample.stride * sample.rows.entries / len(sample.rows), _row_bytes(training)
    block = sample.kernel.pack(sample.block(min(order, _SAMPLE_ROWS)))
    known = np.column_stack([~np.isnan(training.values[name]) for name in draft.names])
    gaps = [len(p.missing) * order // len(known) for p in patterns(known, np.full(len(draft.names), len(known)))]
    held = order * row_bytes + _ENTRY_BYTES * min(order * entries, MOST_ENTRIES_IN_MEMORY)
    preparing = _FRONT_END_BYTES + 2 * held + _tuning(draft, order, any(gaps)).bytes
    return JobSize(
        order=order,
        queries=len(draft.test),
        columns=len(draft.names) * len({*draft.curve, order}) * (2 if recipe.plain_baseline else 1),
        solver=recipe.solver_on("cpu"),
        block_rows=sample.kernel.block_rows,
        width=sample.width,
        entries=entries,
        packed_bytes=sample.stride * block.nbytes / block.count,
        row_bytes=row_bytes,
        front_end_bytes=max(peak_resident_bytes(), preparing),
        gaps=list(filter(None, gaps)),
        variances=checked_rows(order, len(draft.test)) if recipe.solver == "inverse" else 0,
    )


def _best_time(work: Callable[[], object], clock: Callable[[], float] = time.thread_time) -> float:
    """By default on this thread's own clock, which a busy login node does not slow."""
    times = []
    for _ in range(3):
        start = clock()
        work()
        times.append(clock() - start)
    return min(times)


def gemm_rate(dtype: Any, order: int = _GEMM_ORDERS["cpu"], clock: Callable[[], float] = time.perf_counter) -> float:
    """Floating-point operations a second, on the threads that BLAS has."""
    square: np.ndarray = np.ones((order, order), dtype)
    other, out = square.copy(), square.copy()
    return 2 * order**3 / _best_time(lambda: np.matmul(square, other, out=out), clock)


def estimate_seconds(plan: Plan, draft: Draft, sample: Sample, reading: float) -> dict[str, float]:
    """By stage, for cores like this machine's."""
    job, machine, kernel = plan.job, plan.machine, sample.kernel
    n, solver, cores, rows = job.order, job.solver, machine.ranks * machine.threads, min(job.order, _SAMPLE_ROWS)
    described = sample.block(rows, 1), sample.block(rows, 2)
    with single_threaded_blas():
        core_rates: dict[type, float] = {
            dtype: gemm_rate(dtype, clock=time.thread_time) for dtype in (np.float64, np.float32)
        }
        a_row = sample.stride * _best_time(lambda: kernel.pack(described[0])) / rows
        blocks = [kernel.pack(block) for block in described]
        a_pair = sample.stride * _best_time(lambda: kernel.tile(*blocks)) / rows**2
    a_product = a_pair + 2 * job.columns / core_rates[np.float64]
    tuning = _tuning(draft, n, bool(job.gaps))
    tuning_seconds = tuning.elements * a_pair + tuning.flops / core_rates[np.float64] / _EFFICIENCY_OF_TUNING
    variances = solver.variance_flops(n, job.variances, job.gaps) / core_rates[solver.precision(n).dtype]
    stored = _SECONDS_A_BYTE_STORED * solver.inverse_bytes(n) / min(machine.nodes, _MOST_WRITING_NODES)
    drawing = _FIXED_SECONDS + min(_PLOTTING_SECONDS * len(draft.names), _MOST_PLOTTING_SECONDS)
    seconds = {
        "reading": reading,
        "descriptors": n * sample.seconds_a_row / cores,
        "tuning": tuning_seconds / machine.threads,
        "baseline": (1 + FOLDS) * len(draft.names) * sum(map(draft.recipe.baseline.seconds, {*draft.curve, n})),
        "distances": (draft.recipe.follows_paper and not draft.recipe.sigma) * n**2 / 2 * a_pair / cores,
        "kernel": (n * a_row + n**2 / 2 * a_pair) / cores,
        "factor": 0.0,
        "inverse": 0.0,
        "network": network.sweep_seconds(machine, solver, n),
        "solve": (solver.passes(n) - 1) * n**2 / 2 * (2 * a_product - a_pair) / cores,
        "writing the inverse": stored,
        "predictions": (job.queries * (sample.seconds_a_row + a_row + n * a_product) + variances) / cores,
        "outputs": drawing + job.columns * (_SECONDS_A_PROPERTY + _SECONDS_A_NUMBER_WRITTEN * job.queries),
    }
    efficiency = _EFFICIENCY_ALONE if machine.ranks == 1 else _EFFICIENCY_ON_RANKS
    sweeping = cores if machine.ranks == 1 else machine.ranks * blas_threads(machine.threads)
    for work in solver.work(n, job.columns, job.gaps):
        rate = core_rates[work.dtype] * (
            machine.threads if not work.is_shared else cores if work.stage == "kernel" else sweeping
        )
        if work.is_shared and work.stage != "kernel" and machine.device_memory is not None:
            rate = self_check.gemm_rate(World(), _GEMM_ORDERS["device"], work.dtype, machine.device)
        seconds[work.stage] += work.flops / (rate * efficiency)
    return seconds
