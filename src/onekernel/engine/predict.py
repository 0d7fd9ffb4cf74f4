"""Kernel predictions for any number of queries, in bounded memory, shared among the ranks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from onekernel.data.dataset import Dataset, Flags, Floats, Integers
from onekernel.data.progress import progress
from onekernel.data.threads import spans, thread_count, thread_each, thread_map
from onekernel.engine.checkpoints import NoCheckpoints
from onekernel.engine.inverse import StoredInverse
from onekernel.engine.layout import evenly_spaced
from onekernel.engine.variances import LANDMARKS, Variances
from onekernel.engine.world import World
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Block, Kernel, thin_product

# What a rank may hold of packed queries, or of their kernel rows when variances are wanted.
BATCH_BYTES = 1 << 27
TRAINING_BLOCKS = 2  # packed at a time, for each thread


@dataclass(frozen=True)
class KernelPredictions:
    nearest: Floats  # the distance to the nearest training row
    farthest: Floats
    values: Floats  # (queries, columns)
    variances: Floats  # likewise, or with no columns unless the inverse was given


def cross_products(
    kernel: Kernel,
    queries: list[Block],
    training: CompactRows,
    coefficients: Floats,
    kept: Floats | None = None,
) -> tuple[Floats, Floats]:
    """K(queries, training) times the coefficients, and each query's nearest and farthest distance.

    The training descriptors pass through once. `kept` receives the kernel itself, one query a column.
    """
    edges = np.cumsum([0, *(block.count for block in queries)])
    products = np.zeros((edges[-1], coefficients.shape[1]))
    extremes = np.array([[np.inf], [0.0]]).repeat(edges[-1], axis=1)

    def pack(members: slice) -> tuple[slice, Block]:
        return members, kernel.block_type(training[np.arange(members.start, members.stop)])

    def accumulate(index: int) -> None:
        rows = slice(edges[index], edges[index + 1])
        for members, block in group:
            tile = kernel.tile(
                queries[index], block, None if kept is None else kept[members, rows].T, extremes[:, rows]
            )
            products[rows] += thin_product(tile, coefficients[members])

    remaining = iter(spans(len(training), kernel.block_type.ROWS))
    while group := list(thread_map(pack, islice(remaining, TRAINING_BLOCKS * thread_count()))):
        thread_each(accumulate, range(len(queries)))
        group.clear()  # before the next one is packed
    return products, extremes


def batch_rows(width: int, entries: float, columns: int) -> int:
    """How many queries a rank takes at a time, if descriptors have so many nonzero entries."""
    packed = min(width, 2 * entries)  # packing leaves out only the zeros that a whole panel or block shares
    return int(np.clip(BATCH_BYTES // (8 * (packed + columns)), 128, 1 << 15))


def _alike_together(queries: Dataset) -> Integers:
    """An order in which neighbours have zeros in the same places, which the tiles skip."""
    if queries.molecules is None:
        return np.arange(len(queries))
    counts = queries.molecules.counts(queries.molecules.elements()).T
    return np.lexsort((*counts[::-1], *(counts > 0)))


@dataclass(frozen=True)
class Predictor:
    """What each rank needs to predict."""

    kernel: Kernel
    descriptor: Descriptor
    training: CompactRows
    coefficients: Floats
    # For variances: the inverse, and which training rows each column of coefficients has.
    inverse: StoredInverse | None = None
    known: Flags | None = None

    def _packed(self, count: int, described: Callable[[slice], Floats]) -> list[Block]:
        """Equal blocks, as many for each thread."""
        blocks_a_thread = -(-count // (self.kernel.block_type.ROWS * thread_count()))
        step = -(-count // (blocks_a_thread * thread_count()))
        return list(thread_map(lambda rows: self.kernel.block_type(described(rows)), spans(count, step)))

    @cached_property
    def _variances(self) -> Variances:
        assert self.inverse is not None and self.known is not None
        landmarks = evenly_spaced(len(self.training), LANDMARKS)
        theirs = np.empty((len(self.training), len(landmarks)))
        blocks = self._packed(len(landmarks), lambda part: self.training[landmarks[part]])
        cross_products(self.kernel, blocks, self.training, self.coefficients[:, :0], theirs)
        theirs[landmarks, np.arange(len(landmarks))] = 1 + self.kernel.ridge
        return Variances(self.kernel, self.training, self.inverse, self.known, landmarks, theirs)

    @property
    def _width(self) -> int:
        """Of a table with the fields of KernelPredictions side by side."""
        return 2 + self.coefficients.shape[1] * (2 if self.inverse else 1)

    def _batch(self, queries: Dataset) -> Floats:
        if not len(queries):
            return np.empty((0, self._width))
        norm = self.kernel.norm
        blocks = self._packed(len(queries), lambda rows: self.descriptor.transform(queries.take(rows), norm))
        kept = np.empty((len(self.training), len(queries))) if self.inverse else None
        products, extremes = cross_products(self.kernel, blocks, self.training, self.coefficients, kept)
        return np.column_stack([*extremes, products, *([] if kept is None else [self._variances(kept)])])

    def _shares(self, order: Integers, ranks: int) -> Iterator[list[Integers]]:
        """The rows of each rank in each round. They are dealt out in hands, as similar rows cost the same."""
        columns = self.coefficients.shape[1] + (len(self.training) if self.inverse else 0)
        batch = batch_rows(self.training.width, len(self.training.values) / len(self.training), columns)
        for rows in np.array_split(order, -(-len(order) // (ranks * batch))):
            hands = ranks * -(-len(rows) // (ranks * self.kernel.block_type.ROWS))
            rank_of = np.arange(len(rows)) * hands // len(rows) % ranks
            yield [rows[rank_of == rank] for rank in range(ranks)]

    def predict(
        self, world: World, queries: Dataset | None, checkpoints: NoCheckpoints | None = None
    ) -> KernelPredictions:
        """Rank 0 has the queries, and gets the predictions."""
        checkpoints = checkpoints or NoCheckpoints()
        saved = checkpoints.recall("predictions")
        table = np.empty((0, self._width))
        rounds: list[list[Integers]] = []
        if queries is not None and len(queries):
            queries = Dataset(queries.ids, queries.molecules, queries.features, queries.labels)
            table = saved[0] if saved else np.full((len(queries), table.shape[1]), np.nan)
            order = _alike_together(queries)
            if len(order := order[np.isnan(table[order, 0])]):
                rounds = list(self._shares(order, world.size))

        count = world.broadcast(len(rounds))
        with progress("predictions") as report:
            for done in range(count):
                batch = world.scatter(None if queries is None else [queries.take(rows) for rows in rounds[done]])
                with world.together():
                    results = self._batch(batch)
                for rank, part in enumerate(world.gather(results)):
                    table[rounds[done][rank]] = part
                report((done + 1) / count)
                checkpoints.pause(lambda: checkpoints.save("predictions", [table]), table.nbytes)
        return KernelPredictions(table[:, 0], table[:, 1], *np.hsplit(table[:, 2:], [self.coefficients.shape[1]]))
