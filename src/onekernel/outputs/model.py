"""The trained model, and model.h5, from which every other file but the inverse can be written again."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onekernel.data import storage
from onekernel.data.dataset import Dataset, Flags, Floats, Labels
from onekernel.engine.kernel_matrix import Survey
from onekernel.frontend import prepared
from onekernel.frontend.fits import Fit
from onekernel.frontend.study import Study
from onekernel.methods.descriptors.compact import CompactRows

KIND = "model"
_USUAL_NEIGHBOURS = 0.995


@dataclass(frozen=True)
class Domain:
    """The distances from a query to the training rows that the training set itself shows."""

    farthest: float
    nearest: float

    @classmethod
    def of(cls, survey: Survey) -> "Domain":
        return cls(survey.largest, float(np.quantile(survey.nearest, _USUAL_NEIGHBOURS, method="higher")))

    def contains(self, nearest: Floats, farthest: Floats) -> Flags:
        rounding = 1 + 1e-9
        return (nearest <= self.nearest * rounding) & (farthest <= self.farthest * rounding)


@dataclass(frozen=True)
class Property:
    fit: Fit
    coefficients: Floats | None  # by kernel row, and zero in the gaps
    errors: Floats | None  # value less prediction on each kernel row while it is held out
    # Half the 95% interval: in kernel standard deviations, or after folds for seen and for unseen labels.
    interval: list[float] | None


@dataclass(frozen=True)
class Model:
    study: Study
    domain: Domain | None
    inverse_diagonal: Floats | None  # present where the inverse was stored
    properties: list[Property]

    @property
    def names(self) -> list[str]:
        return [learnt.fit.name for learnt in self.properties]

    def coefficients(self) -> Floats:
        return np.column_stack([learnt.coefficients for learnt in self.properties])  # type: ignore[misc]


@dataclass(frozen=True)
class Predictions:
    status: Labels
    values: dict[str, Floats]
    intervals: dict[str, Floats]


@dataclass(frozen=True)
class Results:
    """The whole of model.h5."""

    fingerprint: str
    model: Model
    descriptors: CompactRows | None
    test: Dataset
    predictions: Predictions
    metrics: dict[str, Any]

    def save(self, path: Path) -> None:
        storage.save(path, KIND, self)


_RECORD_TYPES = (*prepared.RECORD_TYPES, Domain, Property, Model, Predictions)


def load_part(path: Path, part: str) -> Any:
    return storage.load(path, KIND, _RECORD_TYPES, part)


def load_results(path: Path) -> Results:
    parts = {part: load_part(path, part) for part in ("fingerprint", "model", "test", "predictions", "metrics")}
    return Results(descriptors=prepared.open_descriptors(path, KIND, parts["model"].study.token), **parts)
