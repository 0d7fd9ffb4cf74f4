"""Smooth histograms of a molecule's distances, angles and torsions. See docs/histogram.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np
from numpy.typing import NDArray

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.threads import thread_each, thread_map
from onekernel.errors import InputError
from onekernel.methods.descriptors.bonds import Graph
from onekernel.methods.descriptors.histogram_terms import Terms, blocks

Batch = tuple[Integers, NDArray[np.uint8], Floats]

# A cell is one bin of one histogram. Its key packs the block, the kind of term and the bin.
_BIN_BITS, _KIND_BITS = 14, 44
_BINS_A_TERM = 3


@dataclass(frozen=True)
class Histogram:
    cells: Integers  # the key of each column, rising

    @classmethod
    def fit(cls, training: Dataset) -> Self:
        def reached(batch: Batch) -> Integers:
            firsts = [_first_cells(*block) for block in enumerate(blocks(Graph.of(*batch[1:])))]
            return _with_following(np.unique(np.concatenate(firsts)))

        return cls(reduce(np.union1d, thread_map(reached, _batches(training)), np.empty(0, np.int64)))

    @property
    def width(self) -> int:
        return len(self.cells) + 1

    def transform(self, rows: Dataset, norm: int) -> Floats:
        result = np.zeros((len(rows), self.width))

        def fill(batch: Batch) -> None:
            members, numbers, positions = batch
            surplus = np.zeros(len(members))
            for block, terms in enumerate(blocks(Graph.of(numbers, positions))):
                cells, heights = _histograms(block, terms, len(members))
                known = np.isin(cells, self.cells)
                result[np.ix_(members, np.searchsorted(self.cells, cells[known]))] = heights[:, known]
                surplus += (np.abs(heights[:, ~known]) ** norm).sum(1)
            result[members, -1] = surplus ** (1 / norm)

        thread_each(fill, _batches(rows))
        return result


def _batches(rows: Dataset) -> Iterator[Batch]:
    if rows.molecules is None:
        raise InputError("The histogram descriptor needs molecules, and the data has none.")
    return rows.molecules.batches()


def _first_cells(block: int, terms: Terms) -> Integers:
    bins = np.rint(terms.places).astype(np.int64) + (1 << _BIN_BITS - 1)
    return (block << _KIND_BITS | terms.kinds) << _BIN_BITS | bins


def _with_following(firsts: Integers) -> Integers:
    return np.unique(firsts[:, None] + np.arange(_BINS_A_TERM))


def _histograms(block: int, terms: Terms, count: int) -> tuple[Integers, Floats]:
    """The cells that a batch reaches, and each molecule's height in them."""
    firsts, which = np.unique(_first_cells(block, terms), return_inverse=True)
    cells = _with_following(firsts)
    slots = terms.molecules * len(cells) + np.searchsorted(cells, firsts)[which]
    # A quadratic B-spline shares each weight among the nearest bin and its two neighbours.
    offsets = terms.places - np.rint(terms.places)
    shares = np.stack([(0.5 - offsets) ** 2 / 2, 0.75 - offsets**2, (0.5 + offsets) ** 2 / 2]) * terms.weights
    heights = np.bincount(
        (slots + np.arange(_BINS_A_TERM)[:, None]).ravel(), shares.ravel(), count * len(cells)
    )
    return cells, heights.reshape(count, len(cells))
