"""The Hammett-inspired product as a baseline."""

from dataclasses import asdict, dataclass
from typing import Any, Literal

from onekernel.data.dataset import Dataset, Flags, Floats
from onekernel.data.records import record
from onekernel.methods.baselines.base import Baseline, BaselineChoice
from onekernel.methods.hip import HipModel, fit_hip
from onekernel.methods.hip.fit import fit_seconds


@record("hip baseline")
@dataclass(frozen=True)
class Hip(Baseline):
    model: HipModel

    def predict(self, rows: Dataset) -> Floats:
        return self.model.predict(rows.labels)

    def seen(self, rows: Dataset) -> Flags:
        return self.model.seen(rows.labels)

    @property
    def product(self) -> HipModel:
        return self.model


@record("hip choice")
@dataclass(frozen=True)
class HipChoice(BaselineChoice):
    name = "hip"
    is_estimate = True
    needs_folds = True

    rho: list[str]
    sigma: list[str]
    rank: int | Literal["auto"] = 1

    def fit(self, rows: Dataset, values: Floats) -> Hip:
        return Hip(fit_hip(rows.labels, values, self.rho, self.sigma, self.rank))

    def seconds(self, rows: int) -> float:
        return fit_seconds(rows, len(self.labels), self.rank)

    @property
    def label_groups(self) -> list[list[str]]:
        return [self.rho, self.sigma]

    @property
    def setting(self) -> dict[str, Any]:
        return {self.name: asdict(self)}
