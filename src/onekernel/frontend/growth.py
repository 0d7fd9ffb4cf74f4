"""A model's study with further training rows, as a fresh run on all of them would have it."""

import itertools
import uuid
from collections.abc import Hashable
from dataclasses import dataclass, replace

import numpy as np

from onekernel.data.dataset import Dataset, Integers, Texts
from onekernel.data.joining import concatenated
from onekernel.data.progress import log
from onekernel.data.sparse import Descriptions
from onekernel.errors import InputError, some
from onekernel.frontend.groups import groups_of, in_order_of_appearance
from onekernel.methods.duplicates import group_duplicates
from onekernel.model.describing import Described
from onekernel.model.model import Model
from onekernel.model.results import Results
from onekernel.model.study import Study

_SAME_PLACE = 1e-3  # angstrom
_COPY = "~"  # between an id that is taken and the number that sets it apart


@dataclass(frozen=True)
class Grown:
    study: Study
    descriptions: Descriptions
    test: Dataset
    added: int
    relatives: int  # test rows whose group also trains


def _with_features(results: Results) -> Dataset:
    """The training rows, whose features are kept only as their descriptions."""
    study = results.model.study
    reads = [part.descriptor.reads for part in study.recipe.parts for _ in part.descriptor.channels]
    if "features" not in reads:
        return study.training
    features = results.descriptions.channels[reads.index("features")].take(study.kernel_rows).dense()
    return replace(study.training, features=features)


def _contents(rows: Dataset, study: Study) -> list[Hashable]:
    """Equal for rows that are the same input, but for the positions of their atoms."""
    columns = [rows.labels[name].texts() for name in study.recipe.all_labels]
    columns += [rows.smiles[name].texts() for name in study.recipe.smiles]
    if study.recipe.reading("features") and rows.features is not None:
        columns.append(np.array([row.tobytes() for row in rows.features], object))
    if study.recipe.coordinates:
        molecules = rows.geometries
        columns += [np.array([part.tobytes() for part in np.split(molecules.numbers, molecules.starts[1:])], object)]
        columns += list(molecules.covariates().states.T)
    return list(zip(*columns, strict=True)) if columns else list(rows.ids)


def _same_rows(new: Dataset, old: Dataset, study: Study) -> list[list[int]]:
    """For each new row, the old ones that are the same input."""
    by_content: dict[Hashable, list[int]] = {}
    for row, content in enumerate(_contents(old, study) if len(old) else ()):
        by_content.setdefault(content, []).append(row)
    alike = [by_content.get(content, []) for content in _contents(new, study)]
    if not study.recipe.coordinates:
        return alike

    def in_place(row: int, others: list[int]) -> list[int]:
        own, theirs = (
            new.geometries.take(slice(row, row + 1)).positions,
            old.geometries.take(np.array(others)).positions,
        )
        is_same = np.abs(theirs.reshape(len(others), -1) - own.ravel()).max(axis=1) < _SAME_PLACE
        return np.array(others)[is_same].tolist()

    return [in_place(row, others) if others else [] for row, others in enumerate(alike)]


def _check_values(model: Model, rows: Dataset) -> None:
    if np.isnan(rows.table(model.names)).all():
        raise InputError(f"The new rows have no value of {some(model.names)}. Give a table of them with --values.")
    for name, unit in rows.units.items():
        if (own := model.study.training.units.get(name, unit)).lower() != unit.lower():
            raise InputError(
                f"The new rows have '{name}' in {unit}, and the model has it in {own}. "
                f"Give a table of the values in {own} with --values."
            )
    if absent := [name for name in model.names if name not in rows.values]:
        log.warning("The new rows have no column or key named %s, so they get gaps there.", some(absent))


def novel_rows(results: Results, rows: Dataset) -> Dataset:
    """Without the values that the model has under the same id, and the rows that then have none.

    The same value under another id is a duplicate, as in a fresh run; unless the whole file has been added before.
    """
    _check_values(results.model, rows)
    study, names = results.model.study, results.model.names
    values = rows.table(names)
    has_value = ~np.isnan(values).all(axis=1)
    known, outliers = study.training.table(names), results.metrics.get("outliers", {})
    for column, name in enumerate(names):
        for outlier in outliers.get(name, ()):
            known[study.training.ids == outlier["id"], column] = outlier["value"]
    same = _same_rows(rows, _with_features(results), study)
    is_repeat = all(
        ((known[olds] == own).any(axis=0) | np.isnan(own)).all() for own, olds in zip(values, same, strict=True)
    )
    for name, own, olds in zip(rows.ids, values, same, strict=True):
        namesakes = [
            old for old in olds if is_repeat or name in (given := study.training.ids[old], given.rpartition(_COPY)[0])
        ]
        own[(known[namesakes] == own).any(axis=0)] = np.nan
    is_novel = ~np.isnan(values).all(axis=1)
    for flags, reason in (~has_value, "have no value"), (has_value & ~is_novel, "the model has already"):
        if flags.any():
            log.info("Left out the rows that %s: %s.", reason, some(rows.ids[flags]))
    return replace(rows, values=rows.values | dict(zip(names, values.T, strict=True))).take(np.flatnonzero(is_novel))


def _ids(results: Results, rows: Dataset, origins: Integers) -> Texts:
    """A test row keeps its id. Files number their rows from 1, so others may recur, and get a suffix."""
    taken = {*results.model.study.training.ids, *results.test.ids}
    ids, avoided = rows.ids.copy(), taken | set(rows.ids)
    ids[origins >= 0] = results.test.ids[origins[origins >= 0]]
    clashes = [row for row in np.flatnonzero(origins < 0) if ids[row] in taken]
    for row in clashes:
        ids[row] = next(name for copy in itertools.count(2) if (name := f"{rows.ids[row]}{_COPY}{copy}") not in avoided)
    if clashes:
        log.info("Other rows of the model have these ids, so the new ones are %s.", some(ids[clashes]))
    return ids


def _origins(results: Results, rows: Dataset) -> Integers:
    """The test row that each new row is, or -1."""
    origins, taken = np.full(len(rows), -1), set[int]()
    for row, same in enumerate(_same_rows(rows, results.test, results.model.study)):
        if free := [other for other in same if other not in taken]:
            origins[row] = next((other for other in free if results.test.ids[other] == rows.ids[row]), free[0])
            taken.add(int(origins[row]))
    if taken:
        log.info(
            "%s test rows now train, and leave the test set: %s. They keep these ids, and have only the new values.",
            f"{len(taken):,}",
            some(results.test.ids[sorted(taken)]),
        )
    return origins


def _source_rows(study: Study, test_rows: int, origins: Integers) -> Integers:
    """A test row keeps its place, so that a table of the source's rows still joins by position. Others follow."""
    count = len(study.training) + test_rows
    of_test = np.append(np.setdiff1d(np.arange(count), study.source_rows), 0)
    return np.append(study.source_rows, np.where(origins < 0, count + np.cumsum(origins < 0) - 1, of_test[origins]))


def _check_states(study: Study, training: Dataset) -> None:
    recipe, before, after = study.recipe, study.training.covariates, training.covariates
    is_blind = recipe.reading("geometry") and not recipe.reading("smiles") and not recipe.by_state
    if is_blind and before and after and len(after.distinct_states()) > len(before.distinct_states()):
        raise InputError(
            "The new rows have another charge or spin, which this model's kernel cannot see. Train anew on all rows."
        )


def _kernel_rows(study: Study, training: Dataset, both: Descriptions) -> Integers:
    """Of the new rows, given the descriptions of the old kernel's rows and then theirs."""
    order, recipe, added = study.order(), study.recipe, np.arange(len(study.training), len(training))
    if not recipe.descriptors:
        return added
    molecules = training.geometries.take(np.append(study.leaders, added)) if recipe.of_coordinates else None
    groups = group_duplicates(both, *recipe.sameness, molecules)
    leaders = np.unique(groups, return_index=True)[1][groups[order:]]
    return np.searchsorted(np.union1d(np.arange(order), leaders), leaders)


def grown(results: Results, rows: Dataset, described: Described) -> Grown:
    study, origins = results.model.study, _origins(results, rows)
    test = results.test.take(np.setdiff1d(np.arange(len(results.test)), origins))
    rows = replace(rows, ids=_ids(results, rows, origins), covariates=described.covariates)
    training = concatenated([_with_features(results), rows])
    _check_states(study, training)

    both = Descriptions.concatenate([results.descriptions, described.descriptions])
    new_rows, order = _kernel_rows(study, training, both), study.order()
    kernel_rows = np.append(study.kernel_rows, new_rows)
    counts = np.bincount(new_rows, minlength=order) + np.pad(study.counts, (0, kernel_rows.max() + 1 - order))
    leaders = np.unique(kernel_rows, return_index=True)[1]
    kept = np.append(np.arange(order), leaders[order:] - len(study.training) + order)

    groups = groups_of(concatenated([training, test]), study.recipe)
    own_groups, test_groups = np.split(groups.numbers, [len(training)])
    study = replace(
        study,
        token=uuid.uuid4().hex,
        training=replace(training, features=None),
        source_rows=_source_rows(study, len(results.test), origins),
        kernel_rows=kernel_rows,
        counts=counts.astype(float),
        groups=in_order_of_appearance(own_groups[leaders]),
        held_out_by=groups.name,
        test_groups=test_groups,
        stored_geometry_kind=None,
    )
    study = replace(study, stored_geometry_kind=study.geometry_kind)
    return Grown(study, both.take(kept), test, len(rows), int(np.isin(test_groups, own_groups).sum()))
