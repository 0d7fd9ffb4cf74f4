"""Products with the stored inverse, streamed from disk in bounded memory."""

from collections.abc import Iterator
from functools import reduce
from pathlib import Path

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.data.threads import thread_count, thread_each, thread_map
from onekernel.engine.layout import BLOCK, block_count
from onekernel.engine.tile_file import TileFile
from onekernel.engine.world import World
from onekernel.errors import InputError

KIND = "inverse"
_TILES_AT_A_TIME = 4
_PRODUCT_BYTES = 1 << 29  # for all threads, each of which sums a product of its own


class StoredInverse:
    def __init__(self, path: Path, token: str) -> None:
        self._file = TileFile.open(path, KIND)
        if self._file.attributes["token"] != token.encode():
            raise InputError(f"{path} belongs to another run than the model beside it.")

    def _strip(self, column: int) -> Iterator[tuple[slice, Floats]]:
        """The rows and blocks of one column of tiles of H, where K^-1 = H + H^T."""
        blocks = block_count(self._file.order)
        for row in range(column, blocks, _TILES_AT_A_TIME):
            block = self._file.read(row, column, min(_TILES_AT_A_TIME, blocks - row))
            if row == column:
                block[np.diag_indices(block.shape[1])] /= 2
            yield slice(row * BLOCK, row * BLOCK + len(block)), block

    def solve(self, world: World, right_sides: Floats) -> Floats:
        """K^-1 times a thin array that every rank has. The ranks share the reading."""
        right_sides = np.ascontiguousarray(right_sides)
        workers = min(thread_count(), max(2, _PRODUCT_BYTES // right_sides.nbytes))
        columns = range(world.rank, block_count(len(right_sides)), world.size)

        def share(worker: int) -> Floats:
            product = np.zeros(right_sides.shape)
            for column in columns[worker::workers]:
                own = slice(column * BLOCK, (column + 1) * BLOCK)
                for rows, block in self._strip(column):
                    product[rows] += block @ right_sides[own]
                    product[own] += block.T @ right_sides[rows]
            return product

        with world.together():
            total = reduce(np.add, thread_map(share, range(workers)))
        return world.combine(total)

    def submatrices(self, row_sets: list[Integers]) -> list[Floats]:
        """K^-1 among each set of rising rows, column-major, on this rank alone."""
        halves = [np.zeros((len(rows), len(rows))) for rows in row_sets]

        def gather(column: int) -> None:
            for strip, block in self._strip(column):
                for rows, half in zip(row_sets, halves, strict=True):
                    edges = np.searchsorted(rows, [strip.start, strip.stop, column * BLOCK, (column + 1) * BLOCK])
                    down, across = slice(*edges[:2]), slice(*edges[2:])
                    half[down, across] = block[np.ix_(rows[down] - strip.start, rows[across] - column * BLOCK)]

        thread_each(gather, sorted({row // BLOCK for rows in row_sets for row in rows.tolist()}))
        for half in halves:
            half += half.T
        return [half.T for half in halves]

    def quadratic_form(self, vectors: Floats) -> Floats:
        """k^T K^-1 k for each column k, on this rank alone."""

        def strip_sum(column: int) -> Floats:
            product = sum(block.T @ vectors[rows] for rows, block in self._strip(column))
            return np.einsum("ij,ij->j", product, vectors[column * BLOCK : (column + 1) * BLOCK])

        return 2 * np.sum(list(thread_map(strip_sum, range(block_count(len(vectors))))), axis=0)
