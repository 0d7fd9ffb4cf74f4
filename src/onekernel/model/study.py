"""The training rows, and all that is settled about them before any property is learnt."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.elements import SYMBOLS
from onekernel.data.records import record
from onekernel.errors import InputError, some
from onekernel.methods.geometry_kind import GeometryKind
from onekernel.model.recipe import Recipe

BY_ROW = "row"


@record("study")
@dataclass(frozen=True)
class Study:
    token: str  # ties descriptions, checkpoints and inverses to this study
    recipe: Recipe
    configuration: dict[str, Any]  # the resolved run file, kept for the record alone
    versions: dict[str, str]  # of the program and the libraries that described the rows
    training: Dataset
    source_rows: Integers  # each training row's place in the source; the test rows fill the others in order
    # The kernel's row for each training row. Duplicates share one, and rows appear in rising order.
    kernel_rows: Integers
    counts: Floats  # by kernel row: the measurements that it stands for, which divide its noise
    groups: Integers  # by kernel row: those of a group are held out together
    held_out_by: str  # what a group is: BY_ROW, a molecule, a scaffold, ...
    test_groups: Integers  # by test row
    stored_geometry_kind: GeometryKind | None = None

    def order(self, size: int | None = None) -> int:
        """The size of the kernel of the first `size` training rows."""
        return int(self.kernel_rows[:size].max()) + 1

    @cached_property
    def leaders(self) -> Integers:
        """The first training row in each row of the kernel."""
        return np.unique(self.kernel_rows, return_index=True)[1]

    @cached_property
    def baseline_inputs(self) -> Dataset:
        """The training rows with only the values that a baseline reads, so that taking some copies no others."""
        values = self.training.values
        return replace(self.training, values={name: values[name] for name in self.recipe.baseline.numbers})

    @property
    def elements(self) -> list[str]:
        covariates = self.training.covariates
        return [SYMBOLS[number] for number in covariates.occurring()] if covariates else []

    def kernel_ids(self) -> list[str]:
        return self.training.ids[self.leaders].tolist()

    def merge(self, values: Floats) -> Floats:
        """Values of the first training rows, averaged into all the rows of the kernel. NaN marks a gap."""
        known = ~np.isnan(values)
        rows, order = self.kernel_rows[: len(values)][known], len(self.counts)
        counts = np.bincount(rows, minlength=order)
        return np.bincount(rows, values[known], order) / np.where(counts, counts, np.nan)

    def merged_values(self, names: list[str]) -> Floats:
        """These properties side by side, by kernel row."""
        return np.column_stack([self.merge(self.training.values[name]) for name in names])

    def scatter(self, values: Floats) -> Floats:
        """How far each training row's value lies from the average of those that it is merged with."""
        return values - self.merge(values)[self.kernel_rows]

    @cached_property
    def geometry_kind(self) -> GeometryKind | None:
        """What tells the training set's geometries from those of another method, where given ones are used."""
        if self.stored_geometry_kind or not self.recipe.of_coordinates:
            return self.stored_geometry_kind
        return GeometryKind.fit(self.training.geometries, self.groups[self.kernel_rows])


def check_names(names: Iterable[str]) -> None:
    """Refuses property names that would collide with other columns of the predictions."""
    names = list(names)
    taken = {"id", "status", *(name + suffix for name in names for suffix in ("_reference", "_ci95"))}
    if clashes := [name for name in names if name in taken]:
        raise InputError(f"The predictions have another column named {some(clashes)}. Rename or leave it out.")
