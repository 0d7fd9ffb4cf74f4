"""What the rest of the program asks of a baseline, before and after it is fitted."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from onekernel.data.dataset import Dataset, Flags, Floats
from onekernel.methods.hip import HipModel


class Baseline(ABC):
    """One property's fitted baseline. Each kind is a record."""

    @abstractmethod
    def predict(self, rows: Dataset) -> Floats: ...

    @property
    def parameters(self) -> int:
        """How many numbers were fitted, where leave-one-out holds them fixed."""
        return 0

    @property
    def counts_elements(self) -> bool:
        return False

    def seen(self, rows: Dataset) -> Flags:
        """Whether training had the labels that each row needs."""
        return np.ones(len(rows), bool)

    @property
    def product(self) -> HipModel | None:
        """The fit whose rho and sigma are ranked in the outputs."""
        return None


class BaselineChoice(ABC):
    """The run file's `baseline`. Each kind is a record."""

    name: ClassVar[str]
    uses_elements: ClassVar[bool] = False
    # Whether it is a model in its own right, which Delta-ML compares and blends with the kernel alone.
    is_estimate: ClassVar[bool] = False
    # Whether it fits its own rows so closely that validation must fit it again without them.
    needs_folds: ClassVar[bool] = False

    @abstractmethod
    def fit(self, rows: Dataset, values: Floats) -> Baseline: ...

    def seconds(self, rows: int) -> float:
        """About how long one fit takes, where that counts beside the kernel."""
        return 0.0

    @property
    def label_groups(self) -> list[list[str]]:
        """The label columns that every row must bring, in the groups that act as one label."""
        return []

    @property
    def labels(self) -> list[str]:
        return [name for group in self.label_groups for name in group]

    @property
    def numbers(self) -> list[str]:
        """The numeric columns that every row must bring."""
        return []

    @property
    def setting(self) -> str | dict[str, Any]:
        """As a run file has it."""
        return self.name
