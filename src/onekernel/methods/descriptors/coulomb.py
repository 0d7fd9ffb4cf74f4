"""The sorted Coulomb matrix and the bag of bonds, in atomic units."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.elements import BOHR_IN_ANGSTROM, SYMBOLS

# Relative differences that count as ties: well above the effect of rounding coordinates to six decimals.
NORM_TIE = 1e-4
ENTRY_TIE = 1e-3


def coulomb_matrices(numbers: Integers, positions: Floats) -> Floats:
    """The unsorted matrices of molecules of one size."""
    charges = numbers.astype(float)
    centred = (positions - positions.mean(axis=1, keepdims=True)) / BOHR_IN_ANGSTROM
    squares = np.einsum("mix,mix->mi", centred, centred)
    matrices = centred @ (-2 * centred).transpose(0, 2, 1)
    matrices += squares[:, :, None]
    matrices += squares[:, None, :]
    diagonal = np.einsum("mii->mi", matrices)
    diagonal[:] = 1
    np.divide(charges[:, :, None], np.sqrt(matrices, out=matrices), out=matrices)
    matrices *= charges[:, None, :]
    diagonal[:] = 0.5 * charges**2.4
    return matrices


def _falls(values: Floats, tie: float) -> Integers:
    """1 where a value lies more than a tie below the one before it."""
    falls = np.zeros(values.shape, int)
    falls[:, 1:] = values[:, 1:] < values[:, :-1] * (1 - tie)
    return falls


def canonical_order(matrices: Floats) -> Integers:
    """Atoms by falling row norm. Tied atoms go by falling interaction with the first atom, the second, ...

    What then remains tied is related by symmetry, so either choice gives the same matrix.
    """
    norms = np.sqrt(np.einsum("mij,mij->mi", matrices, matrices))
    order = np.argsort(-norms, axis=1)
    # Atoms share a rank while they are tied. `ranks` follows `order`.
    ranks = _falls(np.take_along_axis(norms, order, 1), NORM_TIE).cumsum(axis=1)
    size = order.shape[1]
    tied = np.arange(len(order))
    for place in range(size - 1):
        tied = tied[ranks[tied, -1] < size - 1]
        if not len(tied):
            break
        molecule, atoms, old_ranks = tied[:, None], order[tied], ranks[tied]
        entries = matrices[molecule, atoms[:, place, None], atoms]
        entries[:, place] = np.inf
        by_entry = np.lexsort((-entries, old_ranks))
        splits = _falls(np.take_along_axis(entries, by_entry, 1), ENTRY_TIE)
        splits[:, 1:] |= np.diff(old_ranks)
        atoms, ranks[tied] = np.take_along_axis(atoms, by_entry, 1), splits.cumsum(axis=1)
        order[tied] = np.take_along_axis(atoms, np.lexsort((-norms[molecule, atoms], ranks[tied])), 1)
    return order


@dataclass(frozen=True)
class CoulombMatrix:
    """The lower triangle, by rows, of the matrix in `canonical_order`."""

    atoms: int  # of the largest training molecule

    @classmethod
    def fit(cls, training: Dataset) -> Self:
        return cls(int(training.geometries.sizes.max()))

    @property
    def width(self) -> int:
        return self.atoms * (self.atoms + 1) // 2 + 1

    def transform(self, rows: Dataset, norm: int) -> Floats:
        out = np.zeros((len(rows), self.width))
        for batch, numbers, positions in rows.geometries.batches():
            matrices = coulomb_matrices(numbers, positions)
            order, size = canonical_order(matrices), numbers.shape[1]
            i, j = np.tril_indices(size)
            row_starts = (order + size * np.arange(len(batch))[:, None]) * size
            entries = matrices.ravel().take(row_starts[:, i] + order[:, j])
            kept = min(len(i), self.width - 1)
            out[batch, :kept] = entries[:, :kept]
            if kept < len(i):
                out[batch, -1] = np.linalg.norm(entries[:, kept:], norm, axis=1)
        return out


@dataclass(frozen=True)
class BagOfBonds:
    """A bag for each element, then one for each pair of elements, each sorted falling."""

    elements: Integers
    capacities: Integers  # of each bag: the most that a training molecule puts in it

    @classmethod
    def fit(cls, training: Dataset) -> Self:
        elements = training.geometries.elements()
        counts = training.geometries.counts(elements)
        pairs = [
            (counts[:, a] * (counts[:, a] - 1) // 2 if a == b else counts[:, a] * counts[:, b]).max()
            for a, b in zip(*np.triu_indices(len(elements)), strict=True)
        ]
        return cls(elements, np.append(counts.max(axis=0), pairs))

    @property
    def width(self) -> int:
        return int(self.capacities.sum()) + 1

    def transform(self, rows: Dataset, norm: int) -> Floats:
        # Atomic number 0 stands in as the partner of an atom's own entry. A last bag of no size takes strangers.
        bag_of = np.full((len(SYMBOLS), len(SYMBOLS)), len(self.capacities))
        a, b = (self.elements[side] for side in np.triu_indices(len(self.elements)))
        bag_of[self.elements, 0] = np.arange(len(self.elements))
        bag_of[a, b] = bag_of[b, a] = len(self.elements) + np.arange(len(a))
        ends = np.append(np.cumsum(self.capacities), self.width - 1)
        starts = np.append(0, ends[:-1])

        out = np.zeros((len(rows), self.width))
        for batch, numbers, positions in rows.geometries.batches():
            i, j = np.tril_indices(numbers.shape[1])
            entries = coulomb_matrices(numbers, positions)[:, i, j]
            bags = bag_of.ravel().take(numbers[:, i].astype(int) * len(SYMBOLS) + numbers[:, j] * (i != j))
            place = np.arange(len(i))
            order = np.argsort(bags + 1 / (2 + entries), axis=1) + len(i) * np.arange(len(batch))[:, None]
            entries, bags = entries.take(order), bags.take(order)
            first_of_bag = np.maximum.accumulate(place * (np.diff(bags, prepend=-1) > 0), axis=1)
            columns = starts.take(bags) + (place - first_of_bag)
            surplus = columns >= ends.take(bags)
            columns[surplus] = self.width - 1
            out.put(columns + self.width * batch[:, None], entries)
            if surplus.any():
                out[batch, -1] = np.linalg.norm(entries * surplus, norm, axis=1)
        return out
