"""Smooth histograms of a molecule's atoms, distances, angles and torsions. See docs/histogram.md."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.threads import thread_each, thread_map
from onekernel.errors import InputError
from onekernel.methods.descriptors.bonds import Graph
from onekernel.methods.descriptors.histogram_terms import BLOCKS, KIND_BITS

# Angles cost the square of this. The metal atom in a fullerene cage has about 60.
MOST_BONDS = 100

Batch = tuple[Integers, Integers, Floats]

_BIN_BITS = 14


@dataclass(frozen=True)
class Histogram:
    """A column for each cell that the training molecules reach. A cell is one bin of one histogram."""

    cells: Integers  # rising keys, which pack the block, the kind and the bin

    @classmethod
    def fit(cls, training: Dataset) -> Self:
        def reached(batch: Batch) -> Integers:
            graph = _graph(training, batch)
            return np.concatenate([_Placed(graph, block).cells() for block in range(len(BLOCKS))])

        return cls(reduce(np.union1d, thread_map(reached, _batches(training)), np.empty(0, np.int64)))

    @property
    def width(self) -> int:
        return len(self.cells) + 1

    def transform(self, rows: Dataset, norm: int) -> Floats:
        result = np.zeros((len(rows), self.width))

        def fill(batch: Batch) -> None:
            members, graph = batch[0], _graph(rows, batch)
            surplus = np.zeros(len(members))
            for block in range(len(BLOCKS)):
                cells, heights = _Placed(graph, block).histograms()
                columns = np.searchsorted(self.cells, cells)
                known = self.cells.take(columns, mode="clip") == cells
                result[np.ix_(members, columns[known])] = heights[:, known]
                surplus += (np.abs(heights[:, ~known]) ** norm).sum(1)
            result[members, -1] = surplus ** (1 / norm)

        thread_each(fill, _batches(rows))
        return result


class _Placed:
    """The terms of one block, each at its nearest bin."""

    def __init__(self, graph: Graph, block: int) -> None:
        terms_of, self.weight, resolution = BLOCKS[block]
        self.graph, self.terms = graph, terms_of(graph)
        places = np.zeros(1) if self.terms.places is None else self.terms.places * resolution
        bins = np.rint(places)
        self.offsets = places - bins
        self.reach = np.array([0] if self.terms.places is None else [-1, 0, 1])[:, None]
        self.keys = ((block << KIND_BITS | self.terms.kinds) << _BIN_BITS) + bins.astype(np.int64)

    def cells(self) -> Integers:
        return np.unique(np.unique(self.keys) + self.reach)

    def histograms(self) -> tuple[Integers, Floats]:
        """The cells that the batch reaches, and each molecule's height in them."""
        keys, which = np.unique(self.keys, return_inverse=True)
        cells = np.unique(keys + self.reach)
        slots = self.terms.atoms // self.graph.size * len(cells) + np.searchsorted(cells, keys)[which]
        amounts = self.terms.amounts * self.weight
        if self.terms.places is not None:
            amounts = amounts * _quadratic_spline(self.offsets)
        heights = np.bincount((slots + self.reach).ravel(), amounts.ravel(), self.graph.count * len(cells))
        return cells, np.asarray(heights, float).reshape(self.graph.count, len(cells))


def _quadratic_spline(offsets: Floats) -> Floats:
    """The shares of the bin below, the nearest bin and the bin above."""
    return np.stack([(0.5 - offsets) ** 2 / 2, 0.75 - offsets**2, (0.5 + offsets) ** 2 / 2])


def _batches(rows: Dataset) -> Iterator[Batch]:
    if rows.molecules is None:
        raise InputError("`descriptor: histogram` needs molecules, and the data has none.")
    return rows.molecules.batches()


def _graph(rows: Dataset, batch: Batch) -> Graph:
    members, numbers, positions = batch
    graph = Graph(numbers, positions)
    if graph.degrees.max() > MOST_BONDS:
        molecule, atom = divmod(int(graph.degrees.argmax()), graph.size)
        raise InputError(
            f"Atom {atom + 1} of molecule {rows.ids[members[molecule]]} is within bonding distance of "
            f"{graph.degrees.max()} others, and the limit is {MOST_BONDS}. Are the coordinates in angstrom?"
        )
    return graph
