"""Exact models of subsets of the training rows, from a solver for all of them.

Let E pick out the rows that a property lacks. Filling its gaps with -(E^T K^-1 E)^-1 E^T K^-1 y makes their
coefficients vanish, and the others are then those of the model without these rows (a Schur complement).
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from onekernel.data.dataset import Flags, Floats, Integers
from onekernel.data.threads import spans

# Solves with as many leading rows and columns of K as the right sides have rows.
Solve = Callable[[Floats], Floats]

# Every rank holds each pattern's small complement. Past this many elements in all, subsets are factored.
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


class GapSolver:
    """Solves each target column's own system. Raises LinAlgError if a complement is not positive definite."""

    def __init__(self, solve: Solve, known: Flags, extents: Integers) -> None:
        self._solve, self._known, self._extents = solve, known, extents
        self._gapped = [pattern for pattern in patterns(known, extents) if len(pattern.missing)]
        units = [np.eye(len(pattern.missing)) for pattern in self._gapped]
        complements = [np.empty_like(unit) for unit in units]
        for index, column, solution in self._solve_on_gaps(units):
            complements[index][:, column] = solution[self._gapped[index].missing]
        # root root^T is the inverse of the complement.
        self._roots = [np.linalg.inv(np.linalg.cholesky((c + c.T) / 2)).T for c in complements]

    def _solve_by_extent(self, right_sides: Floats, extents: Integers) -> Floats:
        solution = np.zeros(right_sides.shape)
        for extent in np.unique(extents):
            solution[:extent, extents == extent] = self._solve(right_sides[:extent, extents == extent])
        return solution

    def _solve_on_gaps(self, weights: list[Floats]) -> Iterator[tuple[int, int, Floats]]:
        """Each column of K^-1 E W, for each pattern's E and W, with the pattern's and the column's index."""
        places = [(index, column) for index, matrix in enumerate(weights) for column in range(len(matrix))]
        for batch in spans(len(places), max(64, _BATCH_ELEMENTS // len(self._known))):
            right_sides = np.zeros((len(self._known), len(places[batch])))
            for side, (index, column) in zip(right_sides.T, places[batch], strict=True):
                side[self._gapped[index].missing] = weights[index][:, column]
            extents = np.array([self._gapped[index].extent for index, _ in places[batch]])
            for place, solution in zip(places[batch], self._solve_by_extent(right_sides, extents).T, strict=True):
                yield *place, solution

    def __call__(self, right_sides: Floats) -> Floats:
        solution = self._solve_by_extent(right_sides, self._extents)
        if self._gapped:
            fillers = np.zeros(right_sides.shape)
            for pattern, root in zip(self._gapped, self._roots, strict=True):
                gaps = np.ix_(pattern.missing, pattern.columns)
                fillers[gaps] = root @ (root.T @ solution[gaps])
            solution -= self._solve_by_extent(fillers, self._extents)
        return solution * self._known

    def diagonal_losses(self) -> Floats:
        """By how much the diagonal of each column's own inverse lies below that of the whole inverse."""
        by_pattern = np.zeros((len(self._gapped), len(self._known)))
        for index, _, solution in self._solve_on_gaps(self._roots):
            by_pattern[index] += solution**2
        losses = np.zeros(self._known.shape)
        for pattern, loss in zip(self._gapped, by_pattern, strict=True):
            losses[:, pattern.columns] = loss[:, None]
        return losses
