"""All that is settled before any property is looked at, and shared by every property."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.errors import InputError, some
from onekernel.methods.baselines import BaselineChoice
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.kernels import Kernel


@dataclass(frozen=True)
class Study:
    token: str  # ties checkpoints and the inverse to this study
    configuration: dict[str, Any]  # the run file, with every default resolved
    descriptor: Descriptor | None  # None, like the kernel, for a baseline alone
    kernel: Kernel | None
    baseline: BaselineChoice
    training: Dataset
    source_rows: Integers  # each training row's place in the source; the test rows fill the others in order
    # The kernel's row for each training row. Duplicates share one, and rows appear in rising order.
    kernel_rows: Integers
    duplicate_distance: float

    def order(self, size: int | None = None) -> int:
        """The size of the kernel of the first `size` training rows."""
        return int(self.kernel_rows[:size].max()) + 1

    def kernel_ids(self) -> list[str]:
        """The id of the first training row in each row of the kernel."""
        return self.training.ids[np.unique(self.kernel_rows, return_index=True)[1]].tolist()

    def merge(self, values: Floats) -> Floats:
        """Values of the first training rows, averaged into all the rows of the kernel. NaN marks a gap."""
        known = ~np.isnan(values)
        rows, order = self.kernel_rows[: len(values)][known], self.order()
        counts = np.bincount(rows, minlength=order)
        return np.bincount(rows, values[known], order) / np.where(counts, counts, np.nan)

    def merged_values(self, names: list[str]) -> Floats:
        """These properties side by side, by kernel row."""
        return np.column_stack([self.merge(self.training.values[name]) for name in names])

    @property
    def feature_columns(self) -> list[str] | None:
        features = self.configuration["data"]["features"]
        return features if isinstance(features, list) else None

    @property
    def validates_by_folds(self) -> bool:
        """Leave-one-out over a HIP baseline that has seen every row would be optimistic by half."""
        return self.kernel is None or self.baseline.name == "hip"

    @property
    def plain_baseline(self) -> BaselineChoice | None:
        """Under Delta-ML, the baseline that the kernel would have alone."""
        if self.kernel is None or self.baseline.name not in ("hip", "column"):
            return None
        return BaselineChoice("mean" if self.training.molecules is None else "elements")


def check_names(names: Iterable[str]) -> None:
    """Refuses property names that would collide with other columns of the predictions."""
    names = list(names)
    taken = {"id", "status", *(name + suffix for name in names for suffix in ("_reference", "_ci95"))}
    if clashes := [name for name in names if name in taken]:
        raise InputError(f"The predictions have another column named {some(clashes)}. Rename or leave it out.")
