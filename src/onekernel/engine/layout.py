"""Who owns what in a block-cyclic matrix: integers in, integers out."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from onekernel.data.dataset import Integers

BLOCK = 256  # also the tile of stored matrices, so that any grid reads and writes whole tiles


def block_count(length: int) -> int:
    return -(-length // BLOCK)


def evenly_spaced(length: int, count: int) -> Integers:
    """Up to `count` distinct indices below `length`."""
    return np.unique(np.linspace(0, length - 1, count).astype(int))


@dataclass(frozen=True)
class Axis:
    """One rank's place among the `parts` that share the rows, or the columns."""

    part: int
    parts: int

    def blocks(self, length: int) -> range:
        return range(self.part, block_count(length), self.parts)

    def count(self, length: int) -> int:
        """How many indices below `length` it owns; so also the local place of the next one that it owns."""
        cycles, rest = divmod(length, BLOCK * self.parts)
        return cycles * BLOCK + min(max(rest - self.part * BLOCK, 0), BLOCK)

    def indices(self, length: int) -> Integers:
        block, within = np.divmod(np.arange(self.count(length)), BLOCK)
        return (block * self.parts + self.part) * BLOCK + within

    def local(self, block: int) -> slice:
        """Where it keeps one of its blocks."""
        start = block // self.parts * BLOCK
        return slice(start, start + BLOCK)


@dataclass(frozen=True)
class Grid:
    """One rank's place in the process grid, which is numbered by rows."""

    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, ranks: int, rank: int = 0) -> Self:
        """The squarest grid that uses every rank, and wide rather than tall, which is faster."""
        height = next(h for h in range(math.isqrt(ranks), 0, -1) if ranks % h == 0)
        row, column = divmod(rank, ranks // height)
        return cls(Axis(row, height), Axis(column, ranks // height))

    def __str__(self) -> str:
        return f"{self.rows.parts} x {self.columns.parts}"

    def lower_blocks(self, order: int) -> list[tuple[int, int]]:
        """The blocks on and below the diagonal that this rank owns, column by column."""
        return [(i, j) for j in self.columns.blocks(order) for i in self.rows.blocks(order) if i >= j]

    def lower_elements(self, order: int) -> int:
        """How many elements those blocks hold."""
        height = self.rows.count(order)
        return sum(
            (height - self.rows.count(j * BLOCK)) * min(BLOCK, order - j * BLOCK) for j in self.columns.blocks(order)
        )
