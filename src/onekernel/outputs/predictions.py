"""From the kernel's part of a prediction to the rows that users see."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from onekernel.data.dataset import Dataset, Flags, Floats, Labels
from onekernel.data.elements import SYMBOLS
from onekernel.data.progress import log
from onekernel.engine.predict import KernelPredictions
from onekernel.frontend.fits import Fit
from onekernel.frontend.folds import seen_by
from onekernel.frontend.study import Study
from onekernel.methods.descriptors.tabular import OneHot
from onekernel.outputs.model import Model, Predictions

# Where several apply, the last is given.
_STATUSES = ("ok", "outside domain", "unseen label", *(f"unseen element {symbol}" for symbol in SYMBOLS[1:]))


def columns_by_fit(fits: list[Fit], table: Floats) -> Iterator[tuple[Fit, list[Floats]]]:
    """Each fit with its own columns of a table that has the same number, perhaps none, for all of them."""
    return zip(fits, map(list, np.split(table.T, len(fits))), strict=True)


def labels_seen(study: Study, fit: Fit, rows: Dataset) -> Flags:
    seen = seen_by(fit.baseline, rows)
    return seen & study.descriptor.seen(rows) if isinstance(study.descriptor, OneHot) else seen


def status(model: Model, rows: Dataset, kernel: KernelPredictions | None) -> Labels:
    codes = np.zeros(len(rows), int)
    if model.domain is not None and kernel is not None:
        codes[~model.domain.contains(kernel.nearest, kernel.farthest)] = 1
    strangers, outside = [], {}
    for fit in (learnt.fit for learnt in model.properties):
        codes = np.maximum(codes, 2 * ~labels_seen(model.study, fit, rows))
        if fit.compositions is not None:
            strangers.append(fit.compositions.stranger(rows.geometries))
            outside[fit.name] = (strangers[-1] > 0) | ~fit.compositions.contain(rows.geometries)
            codes = np.maximum(codes, outside[fit.name])
    for_all = np.all(list(outside.values()), axis=0)
    for name, flags in outside.items():
        if count := np.count_nonzero(flags & ~for_all):
            log.info(
                "%s rows are outside the domain of '%s', whose gaps leave it fewer compositions.", f"{count:,}", name
            )
    if strangers:  # an element is unseen only where no property has it
        stranger = np.min(strangers, axis=0)
        codes = np.where(stranger, 2 + stranger, codes)
    names = Labels.of(_STATUSES)
    return Labels(names.codes[codes], names.levels)


def assemble(model: Model, rows: Dataset, kernel: KernelPredictions | None, uncertainty: bool) -> Predictions:
    """`kernel` has one column for each property."""
    values, intervals = {}, {}
    for index, learnt in enumerate(model.properties):
        fit = learnt.fit
        values[fit.name] = fit.predict(rows, [] if kernel is None else [kernel.values[:, index]])["model"]
        if uncertainty and learnt.interval is None:
            log.warning("'%s' has too few training values to calibrate an interval.", fit.name)
            intervals[fit.name] = np.full(len(rows), np.nan)
        elif uncertainty and learnt.interval is not None:
            if fit.validation is None and kernel is not None:
                half_width = learnt.interval[0] * np.sqrt(kernel.variances[:, index])
            else:
                half_width = np.where(seen_by(fit.baseline, rows), *learnt.interval)
            intervals[fit.name] = np.where(np.isnan(values[fit.name]), np.nan, half_width)
    return Predictions(status(model, rows, kernel), values, intervals)


def as_columns(predictions: Predictions, rows: Dataset) -> list[tuple[str, np.ndarray]]:
    columns: list[tuple[str, np.ndarray]] = [("id", rows.ids), ("status", predictions.status.texts())]
    for name, values in predictions.values.items():
        columns.append((name, values))
        if name in rows.values:
            columns.append((f"{name}_reference", rows.values[name]))
        if name in predictions.intervals:
            columns.append((f"{name}_ci95", predictions.intervals[name]))
    return columns


def write_predictions(path: Path, predictions: Predictions, rows: Dataset) -> None:
    from onekernel.data.csv_text import write_csv

    write_csv(path, as_columns(predictions, rows))


def status_counts(status: Labels) -> dict[str, int]:
    counts = np.bincount(status.codes, minlength=len(status.levels))
    return {level: int(count) for level, count in zip(status.levels, counts, strict=True) if count}
