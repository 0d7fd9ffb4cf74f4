"""Descriptors that need no geometry: one-hot labels, and the user's own features."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onekernel.data.dataset import Dataset, Flags, Floats, Texts
from onekernel.errors import InputError


@dataclass(frozen=True)
class OneHot:
    """A column for each label that occurs in training, in each label column."""

    levels: dict[str, Texts]

    @classmethod
    def fit(cls, training: Dataset) -> Self:
        return cls({name: column.used_levels() for name, column in training.labels.items()})

    @property
    def width(self) -> int:
        return sum(map(len, self.levels.values())) + 1

    def seen(self, rows: Dataset) -> Flags:
        return np.all([rows.labels[name].codes_among(known) >= 0 for name, known in self.levels.items()], axis=0)

    def transform(self, rows: Dataset, norm: int) -> Floats:
        out = np.zeros((len(rows), self.width))
        start = 0
        for name, known in self.levels.items():
            codes = rows.labels[name].codes_among(known)
            out[np.arange(len(rows)), np.where(codes < 0, -1, start + codes)] += 1
            start += len(known)
        out[:, -1] **= 1 / norm
        return out


@dataclass(frozen=True)
class Features:
    """The user's matrix, less a typical row: distances stay the same, and zeros and digits are gained."""

    origin: Floats

    @classmethod
    def fit(cls, training: Dataset) -> Self:
        return cls(np.median(_features(training)[:1001], axis=0))

    @property
    def width(self) -> int:
        return len(self.origin) + 1

    def transform(self, rows: Dataset, norm: int) -> Floats:
        features = _features(rows)
        if features.shape[1] != len(self.origin):
            raise InputError(f"The rows have {features.shape[1]} features, and the model has {len(self.origin)}.")
        out = np.zeros((len(rows), self.width))
        np.subtract(features, self.origin, out=out[:, :-1])
        return out


def _features(rows: Dataset) -> Floats:
    if rows.features is None:
        raise InputError("`descriptor: features` needs a feature matrix: give `data.features` or `--features`.")
    return rows.features
