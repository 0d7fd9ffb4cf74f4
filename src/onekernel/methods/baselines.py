"""Cheap models of one property, whose residuals the kernel learns."""

from dataclasses import dataclass, field
from typing import Literal, Protocol, Self

import numpy as np

from onekernel.data.dataset import Dataset, Flags, Floats, Integers, Molecules
from onekernel.methods.hip import HipModel, fit_hip


class Baseline(Protocol):
    def predict(self, rows: Dataset) -> Floats: ...


@dataclass(frozen=True)
class Constant:
    value: float

    def predict(self, rows: Dataset) -> Floats:
        return np.full(len(rows), self.value)


@dataclass(frozen=True)
class Column:
    """A cheaper level of theory, given for every row."""

    name: str

    def predict(self, rows: Dataset) -> Floats:
        return rows.values[self.name]


@dataclass(frozen=True)
class Hip:
    model: HipModel

    def predict(self, rows: Dataset) -> Floats:
        return self.model.predict(rows.labels)


def _with_ones(counts: Integers) -> Floats:
    return np.column_stack([counts, np.ones(len(counts))])


def _unspanned(gram: Floats) -> Floats:
    """A basis of the directions in which a matrix of integers has no extent, from its Gram matrix."""
    extents, directions = np.linalg.eigh(gram)
    return directions[:, extents <= 1e-13 * extents[-1]]


@dataclass(frozen=True)
class Elements:
    """Least squares on element counts and a constant."""

    elements: Integers
    weights: Floats
    constant: float

    @classmethod
    def fit(cls, molecules: Molecules, values: Floats) -> Self:
        design = _with_ones(molecules.counts(molecules.elements()))
        gram = design.T @ design
        # Where the counts span the constant, keeping it would wreck predictions for molecules of other sizes.
        if _unspanned(gram).shape[1] > _unspanned(gram[:-1, :-1]).shape[1]:
            gram[-1] = gram[:, -1] = design[:, -1] = 0
        inverse = np.linalg.pinv(gram, 1e-13, hermitian=True)
        weights = inverse @ (values @ design)
        weights += inverse @ ((values - design @ weights) @ design)  # wins back what the normal equations lose
        return cls(molecules.elements(), weights[:-1], float(weights[-1]))

    def predict(self, rows: Dataset) -> Floats:
        return rows.geometries.counts(self.elements) @ self.weights + self.constant


@dataclass(frozen=True)
class Compositions:
    """The span of a training set's compositions."""

    elements: Integers
    unspanned: Floats

    @classmethod
    def of(cls, molecules: Molecules) -> Self:
        design = _with_ones(molecules.counts(molecules.elements()))
        return cls(molecules.elements(), _unspanned(design.T @ design))

    def contain(self, molecules: Molecules) -> Flags:
        offsets = molecules.counts(self.elements) @ self.unspanned[:-1] + self.unspanned[-1]
        return (np.abs(offsets) < 1e-4).all(axis=1)

    def stranger(self, molecules: Molecules) -> Integers:
        """The atomic number of an element in each molecule that the training set lacks, or 0."""
        strangers = np.setdiff1d(molecules.elements(), self.elements)
        return ((molecules.counts(strangers) > 0) * strangers).max(axis=1, initial=0)


@dataclass(frozen=True)
class BaselineChoice:
    """The run file's `baseline`."""

    name: str  # none, mean, elements, column or hip
    column: str = ""
    rho: list[str] = field(default_factory=list)
    sigma: list[str] = field(default_factory=list)
    rank: int | Literal["auto"] = 1

    @property
    def columns(self) -> list[str]:
        """The numbers that every row must bring."""
        return [self.column] if self.column else []

    def fit(self, rows: Dataset, values: Floats) -> Baseline:
        match self.name:
            case "mean":
                return Constant(float(values.mean()))
            case "elements":
                return Elements.fit(rows.geometries, values)
            case "column":
                return Column(self.column)
            case "hip":
                return Hip(fit_hip(rows.labels, values, self.rho, self.sigma, self.rank))
        return Constant(0.0)
