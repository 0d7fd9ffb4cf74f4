"""The training kernel as a source of tiles: each rank computes those of its own part of the lower triangle."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.data.progress import progress
from onekernel.data.threads import spans, thread_map
from onekernel.engine.layout import BLOCK, Axis, Grid
from onekernel.engine.matrix import Matrix
from onekernel.engine.world import World
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Block, Kernel, thin_product

T = TypeVar("T")


@dataclass(frozen=True)
class Survey:
    """Distances within the training set."""

    largest: float
    nearest: Floats  # from each row to another


@dataclass(frozen=True)
class Chunk:
    """Consecutive local rows or columns."""

    local: slice
    indices: Integers  # global
    block: Block


def _diagonal(rows: Chunk, columns: Chunk) -> tuple[Integers, Integers]:
    """Where a tile meets the diagonal."""
    return np.intersect1d(rows.indices, columns.indices, assume_unique=True, return_indices=True)[1:]


def _is_below_diagonal(rows: Chunk, columns: Chunk) -> bool:
    return rows.indices[0] > columns.indices[-1]


class KernelMatrix:
    """K + lambda I between some `members` of the training descriptors."""

    def __init__(self, world: World, kernel: Kernel, descriptors: CompactRows, members: Integers) -> None:
        self.world, self.kernel, self.members, self.order = world, kernel, members, len(members)
        self.grid = Grid.of(world.size, world.rank)
        self._pack = lambda indices: kernel.block_type(descriptors[members[indices]])

        def chunks(axis: Axis) -> list[Chunk]:
            owned = axis.indices(self.order)
            parts = spans(len(owned), kernel.block_type.ROWS)
            return list(thread_map(lambda local: Chunk(local, owned[local], self._pack(owned[local])), parts))

        with world.together():
            self._rows = rows = chunks(self.grid.rows)
            columns = rows if self.grid.rows == self.grid.columns else chunks(self.grid.columns)
        self._tiles = [(r, c) for c in columns for r in rows if r.indices[-1] >= c.indices[0]]

    def _over_tiles(self, label: str, work: Callable[[Chunk, Chunk], T]) -> Iterator[tuple[Chunk, Chunk, T]]:
        with progress(label) as report:
            for done, result in enumerate(thread_map(lambda tile: work(*tile), self._tiles)):
                yield *self._tiles[done], result
                report((done + 1) / len(self._tiles))

    def survey(self, use: Callable[[Chunk, Chunk, Floats], None] | None = None) -> Survey:
        """`use` gets each tile of distances once it is measured, with infinities on the diagonal."""
        metric = replace(self.kernel, sigma=None)

        def extremes(rows: Chunk, columns: Chunk) -> tuple[float, Floats, Floats]:
            distances = metric.tile(rows.block, columns.block)
            largest = distances.max()
            if not _is_below_diagonal(rows, columns):
                distances[_diagonal(rows, columns)] = np.inf
            found = largest, distances.min(axis=1), distances.min(axis=0)
            if use:
                use(rows, columns, distances)
            return found

        largest, nearest = np.zeros(1), np.full(self.order, np.inf)
        for rows, columns, (most, by_row, by_column) in self._over_tiles("kernel" if use else "distances", extremes):
            largest = np.maximum(largest, most)
            np.minimum.at(nearest, rows.indices, by_row)
            np.minimum.at(nearest, columns.indices, by_column)
        return Survey(float(self.world.combine(largest, "MAX")[0]), self.world.combine(nearest, "MIN"))

    def build(self, dtype: Any = np.float64, shift: Floats | None = None, jitter: float = 0.0) -> tuple[Matrix, Survey]:
        """The lower triangle of K + lambda I - shift shift^T, with its diagonal larger by the share `jitter`."""
        matrix = Matrix(self.grid, self.order, self.order, dtype)

        def fill(rows: Chunk, columns: Chunk, tile: Floats) -> None:
            target = matrix.local[rows.local, columns.local]
            self.kernel.reshape(tile)
            if shift is not None:
                tile -= np.outer(shift[columns.indices], shift[rows.indices]).T
            if not _is_below_diagonal(rows, columns):
                places = _diagonal(rows, columns)
                shifted = 0 if shift is None else shift[rows.indices[places[0]]] ** 2
                tile[places] = (1 + self.kernel.ridge - shifted) * (1 + jitter)
            for block in spans(len(columns.indices), BLOCK):
                top = np.searchsorted(rows.indices, columns.indices[block.start])
                target[top:, block] = tile[top:, block]

        return matrix, self.survey(fill)

    def multiply(self, x: Floats) -> Floats:
        """(K + lambda I) x in float64, from tiles that are computed anew and not kept."""

        def products(rows: Chunk, columns: Chunk) -> tuple[Floats, Floats]:
            tile = self.kernel.tile(rows.block, columns.block)
            if not _is_below_diagonal(rows, columns):
                tile *= (columns.indices[:, None] < rows.indices).T
            return thin_product(tile, x[columns.indices]), tile.T @ x[rows.indices]

        product = np.zeros(x.shape)
        for rows, columns, (by_row, by_column) in self._over_tiles("checking", products):
            product[rows.indices] += by_row
            product[columns.indices] += by_column
        return self.world.combine(product) + (1 + self.kernel.ridge) * x

    def multiply_columns(self, columns: Integers, x: Floats) -> Floats:
        """A few columns of K + lambda I, given in rising order, times x."""
        product = np.zeros((self.order, x.shape[1]))
        with self.world.together():
            block, own = self._pack(columns), self._rows[self.grid.columns.part :: self.grid.columns.parts]
            for rows, part in zip(own, thread_map(lambda r: self.kernel.tile(r.block, block) @ x, own), strict=True):
                product[rows.indices] = part
        product = self.world.combine(product)
        product[columns] += self.kernel.ridge * x
        return product
