"""Training rows that are merged, as the descriptor cannot tell them apart, and the check that they agree."""

from dataclasses import replace

import numpy as np

from onekernel.data.dataset import Dataset, Integers
from onekernel.errors import InputError, some
from onekernel.methods.baselines.linear import ElementsChoice

# Duplicates differ materially past this share of the spread that element counts leave in a property.
_MATERIAL = 0.05
_ROUNDING = 1e-7  # of the largest value
_FAULTS_SHOWN = 10


def merged_rows(groups: Integers) -> list[Integers]:
    """The members of each group that has several."""
    rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []


def check_agreement(training: Dataset, groups: Integers, names: list[str], accepted: int = 0) -> None:
    """Refuses duplicate molecules that differ materially in a value, unless all are among the first `accepted`."""
    if not (merged := [rows for rows in merged_rows(groups) if rows[-1] >= accepted]):
        return
    members, starts = np.concatenate(merged), np.cumsum([0, *map(len, merged[:-1])])
    molecules, faults = replace(training, values={}), []
    for name in names:
        values = training.values[name]
        ranges = np.fmax.reduceat(values[members], starts) - np.fmin.reduceat(values[members], starts)
        known = np.flatnonzero(~np.isnan(values))
        rows = molecules.take(known)
        residuals = values[known] - ElementsChoice().fit(rows, values[known]).predict(rows)
        allowed = max(_MATERIAL * residuals.std(), _ROUNDING * np.abs(values[known]).max())
        for group in np.flatnonzero(ranges > allowed):
            same = merged[group]
            faults.append(f"\n  {some(training.ids[same])} differ in {name}: {some(values[same].tolist())}")
    if faults:
        more = f"\n  and {len(faults) - _FAULTS_SHOWN:,} more" * (len(faults) > _FAULTS_SHOWN)
        shown = "".join(faults[:_FAULTS_SHOWN]) + more
        raise InputError(
            f"Some training molecules are duplicates of each other, but disagree:{shown}\n"
            "Correct or remove them, or set `data.duplicates: average` (--average-duplicates)."
        )
