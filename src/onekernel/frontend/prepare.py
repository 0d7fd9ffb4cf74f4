"""The costly part of the front end, once the training rows are described: merge duplicates, tune, and fit baselines."""

import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onekernel.data.dataset import Integers
from onekernel.data.progress import Stopwatch, log
from onekernel.data.sparse import Descriptions
from onekernel.data.spool import subset
from onekernel.errors import InputError, some
from onekernel.frontend.draft import Draft
from onekernel.frontend.duplicates import check_agreement, merged_rows
from onekernel.frontend.fits import Fitter
from onekernel.frontend.groups import in_order_of_appearance
from onekernel.frontend.outliers import find_outliers
from onekernel.frontend.tuning import Choice
from onekernel.methods.duplicates import group_duplicates
from onekernel.model.describing import Described
from onekernel.model.prepared import Prepared
from onekernel.model.probes import installed
from onekernel.model.study import Study

_LARGEST_VALUE = 1e100  # whose squares and sums stay finite


def _without_failures(draft: Draft, described: Described) -> tuple[Draft, Described, list[dict[str, Any]]]:
    """Also the list of all the rows that were skipped, whether in reading or in describing."""
    training, failed = draft.training, np.flatnonzero(described.faults != "")
    if not len(failed):
        return draft, described, training.skipped
    reasons = some([f"{training.ids[row]} ({described.faults[row]})" for row in failed])
    if not draft.skips_bad_rows or len(training) - len(failed) < 2:
        raise InputError(
            f"Some training rows cannot be described: {reasons}. `data.bad_rows: skip` leaves such rows out."
        )
    log.warning("Skipped the training rows that cannot be described: %s.", reasons)

    good, gone = np.flatnonzero(described.faults == ""), np.sort(draft.source_rows[failed])
    count = len(training) + len(draft.test) + len(training.skipped)
    places = np.setdiff1d(np.arange(1, count + 1), [row["row"] for row in training.skipped])[draft.source_rows]
    skipped = [{"row": int(places[row]), "id": training.ids[row], "reason": described.faults[row]} for row in failed]
    draft = replace(
        draft,
        training=training.take(good),
        source_rows=draft.source_rows[good] - np.searchsorted(gone, draft.source_rows[good]),
        groups=draft.groups._replace(numbers=draft.groups.numbers[good]),
    )
    return draft, described.take(good), sorted(training.skipped + skipped, key=lambda row: row["row"])


def _kernel_rows(draft: Draft, descriptions: Descriptions) -> Integers:
    recipe, training = draft.recipe, draft.training
    if not recipe.descriptors:
        return np.arange(len(training))
    rows = group_duplicates(descriptions, *recipe.sameness, training.molecules if recipe.of_coordinates else None)
    if merged := merged_rows(rows):
        listed = some([" = ".join(training.ids[members[:3]]) for members in merged])
        log.info("Merged duplicate training rows, as repeated measurements: %s.", listed)
    return rows


def _study(draft: Draft, described: Described) -> tuple[Study, Descriptions]:
    recipe, descriptions = draft.recipe, described.descriptions
    kernel_rows = _kernel_rows(draft, descriptions)
    _, leaders, counts = np.unique(kernel_rows, return_index=True, return_counts=True)
    study = Study(
        uuid.uuid4().hex,
        recipe,
        draft.configuration,
        installed(["onekernel", "numpy", "scipy", *recipe.libraries]),
        replace(draft.training, features=None, covariates=described.covariates, skipped=[]),
        draft.source_rows,
        kernel_rows,
        counts.astype(float),
        in_order_of_appearance(draft.groups.numbers[leaders]),
        draft.groups.name,
        draft.test_groups,
    )
    study = replace(study, stored_geometry_kind=study.geometry_kind)
    return study, subset(descriptions, leaders) if len(leaders) < len(kernel_rows) else descriptions


def checked_values(
    study: Study, descriptions: Descriptions, names: list[str], average: bool = False, accepted: int = 0
) -> tuple[Study, dict[str, list[dict[str, Any]]]]:
    """Refuses what cannot be learnt, and turns outliers into gaps. Also lists those, by property.

    The first `accepted` rows are a model's already, and may disagree among themselves.
    """
    recipe, training = study.recipe, study.training
    if empty := [name for name in names if np.isnan(training.values[name]).all()]:
        raise InputError(f"No training row has a value of {some(empty)}.")
    for name in names:
        if len(huge := training.ids[np.abs(training.values[name]) > _LARGEST_VALUE]):
            raise InputError(f"'{name}' is beyond {_LARGEST_VALUE:g} for {some(huge)}. Leave a missing value empty.")
    # Rows with the same labels, features or SMILES are repeated measurements. A computed geometry has one value.
    if recipe.of_coordinates and not (recipe.averages_duplicates or average):
        check_agreement(training, study.kernel_rows, names, accepted)

    values, listed = dict(training.values), {}
    for name in names if recipe.descriptors and not recipe.keeps_outliers else ():
        if outliers := find_outliers(study, descriptions, name):
            values[name] = np.where(np.isin(np.arange(len(training)), [o.row for o in outliers]), np.nan, values[name])
            listed[name] = [{"id": training.ids[o.row], "value": o.value, "expected": o.expected} for o in outliers]
            shown = some([f"{o['id']} ({o['value']:.8g}, where {o['expected']:.8g} is expected)" for o in listed[name]])
            log.warning("'%s' has outliers, which count as gaps: %s. `data.outliers: keep` keeps them.", name, shown)
    return replace(study, training=replace(training, values=values)), listed


def announce_own_kernels(kernels: Sequence[tuple[Choice | None, list[str]]]) -> None:
    for _, names in kernels:
        log.info("Sharing a kernel would cost %s over a tenth in accuracy: factoring another.", some(names))


def prepare(draft: Draft, described: Described, stopwatch: Stopwatch) -> Prepared:
    with stopwatch.stage("duplicates"):
        draft, described, skipped = _without_failures(draft, described)
        study, descriptions = _study(draft, described)
    if elements := study.elements:
        log.info("Elements: %s.", ", ".join(elements))

    with stopwatch.stage("tuning"):
        study, outliers = checked_values(study, descriptions, draft.names)
        fitter = Fitter(study, descriptions)
        kernels = fitter.choose_kernels(draft.names)
    announce_own_kernels(kernels[1:])
    with stopwatch.stage("baseline"):
        curve = sorted({min(size, len(study.training)) for size in draft.curve})  # whole groups may fall short
        lessons = [fitter.lesson(choice, names, curve) for choice, names in kernels]
    related = int(np.isin(draft.test_groups, draft.groups.numbers).sum())
    notes = {"elements": elements, "skipped": skipped, "outliers": outliers, "test_rows_with_relatives": related}
    return Prepared(study.token, study, descriptions, lessons, draft.names, curve, draft.test, notes)
