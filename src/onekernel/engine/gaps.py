"""Exact models of subsets of the training rows, from a solver for all of them.

Let E pick out the rows that a property lacks. Filling its gaps with -(E^T K^-1 E)^-1 E^T K^-1 y makes their
coefficients vanish, and the others are then those of the model without these rows (a Schur complement).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onekernel.data.dataset import Flags, Floats, Integers
from onekernel.data.threads import spans
from onekernel.engine.world import World

# Solves with as many leading rows and columns of K as the right sides have rows.
Solve = Callable[[Floats], Floats]

# Rank 0 holds each pattern's small complement. Past this many elements in all, subsets are factored.
COMPLEMENT_ELEMENTS = 1 << 25
_BATCH_ELEMENTS = 1 << 22


@dataclass(frozen=True)
class Pattern:
    """Target columns that use the first `extent` rows, but for the same `missing` ones."""

    columns: Integers
    extent: int
    missing: Integers

    @property
    def present(self) -> Integers:
        return np.delete(np.arange(self.extent), self.missing)


def patterns(known: Flags, extents: Integers) -> list[Pattern]:
    columns: dict[bytes, list[int]] = {}
    for column, extent in enumerate(extents):
        columns.setdefault(known[:extent, column].tobytes(), []).append(column)
    return [
        Pattern(np.array(alike), len(mask), np.flatnonzero(~np.frombuffer(mask, bool)))
        for mask, alike in columns.items()
    ]


def worth_factoring(all_patterns: list[Pattern]) -> list[Pattern]:
    """The patterns with so many gaps that a factor of their own is cheaper than the complement."""
    by_gaps = sorted(all_patterns, key=lambda pattern: len(pattern.missing))
    elements = np.cumsum([len(pattern.missing) ** 2 for pattern in by_gaps])
    return [
        pattern
        for pattern, total in zip(by_gaps, elements, strict=True)
        if 3 * len(pattern.missing) > pattern.extent or total > COMPLEMENT_ELEMENTS
    ]


def inverse_root(matrix: Floats) -> Floats | None:
    """R with R R^T = the matrix's inverse, in its place; None if it is not positive definite."""
    from scipy.linalg import lapack

    upper, failed = lapack.dpotrf(matrix, overwrite_a=True)
    return None if failed else lapack.dtrtri(upper, overwrite_c=True)[0]


class GapSolver:
    """Solves each target column's own system. Raises LinAlgError if a complement is not positive definite."""

    def __init__(self, world: World, solve: Solve, known: Flags, extents: Integers) -> None:
        self._world, self._solve, self._known, self._extents = world, solve, known, extents
        self._gapped = [pattern for pattern in patterns(known, extents) if len(pattern.missing)]
        sizes = [len(pattern.missing) for pattern in self._gapped]
        complements = [np.empty((size, size), order="F") for size in sizes if world.is_root]
        for index, column, solution in self._solve_on_gaps(lambda index, column: np.arange(sizes[index]) == column):
            if world.is_root:
                complements[index][:, column] = solution[self._gapped[index].missing]
        self._roots: list[Any] = [inverse_root(complement) for complement in complements]
        if world.broadcast(any(root is None for root in self._roots)):
            raise np.linalg.LinAlgError

    def _solve_by_extent(self, right_sides: Floats, extents: Integers) -> Floats:
        solution = np.zeros(right_sides.shape)
        for extent in np.unique(extents):
            solution[:extent, extents == extent] = self._solve(right_sides[:extent, extents == extent])
        return solution

    def _solve_on_gaps(self, weights: Callable[[int, int], np.ndarray]) -> Iterator[tuple[int, int, Floats]]:
        """K^-1 E w with its two indices, for each pattern and each of its gaps. Rank 0 gives w for those indices."""
        places = [(index, gap) for index, pattern in enumerate(self._gapped) for gap in range(len(pattern.missing))]
        for batch in spans(len(places), max(64, _BATCH_ELEMENTS // len(self._known))):
            given = self._world.broadcast([weights(*place) for place in places[batch] if self._world.is_root])
            right_sides = np.zeros((len(self._known), len(given)))
            for side, (index, _), values in zip(right_sides.T, places[batch], given, strict=True):
                side[self._gapped[index].missing] = values
            extents = np.array([self._gapped[index].extent for index, _ in places[batch]])
            for place, solution in zip(places[batch], self._solve_by_extent(right_sides, extents).T, strict=True):
                yield *place, solution

    def __call__(self, right_sides: Floats) -> Floats:
        solution = self._solve_by_extent(right_sides, self._extents)
        if self._gapped:
            fillers = np.zeros(right_sides.shape)
            for pattern, root in zip(self._gapped, self._roots, strict=self._world.is_root):
                gaps = np.ix_(pattern.missing, pattern.columns)
                fillers[gaps] = root @ (root.T @ solution[gaps])
            solution -= self._solve_by_extent(self._world.broadcast(fillers), self._extents)
        return solution * self._known

    def diagonal_losses(self) -> Floats:
        """By how much the diagonal of each column's own inverse lies below that of the whole inverse."""
        by_pattern = np.zeros((len(self._gapped), len(self._known)))
        for index, _, solution in self._solve_on_gaps(lambda index, column: self._roots[index][:, column]):
            by_pattern[index] += solution**2
        losses = np.zeros(self._known.shape)
        for pattern, loss in zip(self._gapped, by_pattern, strict=True):
            losses[:, pattern.columns] = loss[:, None]
        return losses
