"""`onekernel add-property`: new properties from the stored inverse, at O(N^2) each."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onekernel.commands.amending import check_rewriting, claim_results
from onekernel.data.dataset import Dataset, Integers
from onekernel.data.progress import Stopwatch, log
from onekernel.engine.checkpoints import NoCheckpoints
from onekernel.engine.world import World
from onekernel.errors import InputError, some, suggestion
from onekernel.model.evaluation import Evaluation, evaluate
from onekernel.model.learning import Course, Learner
from onekernel.model.model import Model
from onekernel.model.probes import check_libraries
from onekernel.model.results import Results, store_of
from onekernel.model.study import check_names
from onekernel.outputs.folder import Folder, inverse_name

ReadValues = Callable[[Results], Dataset]


def _check_names(model: Model, table: Dataset, force: bool) -> None:
    names = list(table.values)
    if not names:
        raise InputError("The table has no column of numbers to learn.")
    if stray := sorted(table.units.keys() - names):
        raise InputError(f"A unit is given for '{stray[0]}', which is no new property. {suggestion(stray[0], names)}")
    check_names({*model.names, *names})
    if taken := set(model.study.recipe.baseline.numbers) & set(names):
        raise InputError(f"'{some(taken)}' is the baseline column. Leave it out with --properties.")
    if known := [name for name in names if name in model.names]:
        if not force:
            raise InputError(f"The model already has {some(known)}. Leave it out, or replace it with --force.")
        log.info("Replacing %s whole: the earlier unit, test values and learning curve go too.", some(known))


def _places(results: Results, table: Dataset) -> tuple[Integers, Integers]:
    """Each training row's and each test row's place in the table, or -1."""
    from onekernel.inputs.ids import match_ids

    training, test = results.model.study.training, results.test
    skipped = np.array([row["id"] for row in results.metrics.get("skipped", [])], object)
    known = np.concatenate([training.ids, test.ids, skipped])
    owners = match_ids(table.ids, known)
    if len(strangers := table.ids[owners < 0]):
        raise InputError(f"These ids are neither training nor test rows of the model: {some(strangers)}.")
    if len(repeated := known[np.flatnonzero(np.bincount(owners) > 1)]):
        raise InputError(f"The table has several rows for {some(repeated)}.")
    places = np.full(len(known), -1)
    places[owners] = np.arange(len(table))
    if absent := int((places[: len(training)] < 0).sum()):
        log.info("%s training rows have no row in the table, and count as gaps.", f"{absent:,}")
    return places[: len(training)], places[len(training) : len(training) + len(test)]


def _joined(rows: Dataset, table: Dataset, places: Integers) -> Dataset:
    values = {name: np.append(column, np.nan)[places] for name, column in table.values.items()}
    units = {name: unit for name, unit in rows.units.items() if name not in values}
    return replace(rows, values=rows.values | values, units=units | table.units)


@dataclass(frozen=True)
class _Addition:
    """Rank 0's part: the checked new values, with their baselines."""

    old: Results
    names: list[str]
    course: Course
    test: Dataset
    outliers: dict[str, Any]

    @property
    def has_test_values(self) -> bool:
        return any(name in self.test.values for name in self.names)


def _addition(old: Results, table: Dataset, average: bool) -> _Addition:
    from onekernel.frontend.fits import Fitter
    from onekernel.frontend.prepare import announce_own_kernels, checked_values

    model, names = old.model, list(table.values)
    in_training, in_test = _places(old, table)
    study = replace(model.study, training=_joined(model.study.training, table, in_training))
    study, outliers = checked_values(study, old.descriptions, names, average)
    fitter = Fitter(study, old.descriptions)
    kernels = fitter.choose_kernels(names, model.factors)
    announce_own_kernels(kernels[len(model.factors) or 1 :])
    lessons = [fitter.lesson(choice, own) for choice, own in kernels]
    test = _joined(old.test, table, in_test)
    test = replace(test, values={name: v for name, v in test.values.items() if not np.isnan(v).all()})
    kept = Model(study, model.factors, [learnt for learnt in model.properties if learnt.fit.name not in names])
    return _Addition(old, names, Course(kept, lessons, kept.names + names), test, outliers)


def _write(
    stage: Path, folder: Folder, addition: _Addition, model: Model, evaluation: Evaluation | None
) -> dict[str, Any]:
    from onekernel.outputs.metrics import merged, without
    from onekernel.outputs.publish import write_tables
    from onekernel.outputs.report import write_page
    from onekernel.outputs.results import scored

    old, names = addition.old, addition.names
    metrics = merged(without(old.metrics, names), {"outliers": addition.outliers})
    metrics = scored(metrics, model, [learnt for learnt in model.properties if learnt.fit.name in names], evaluation)
    values = {name: column for name, column in old.predictions.values.items() if name not in names}
    predictions = evaluation.predictions if evaluation else replace(old.predictions, values=values)
    test = evaluation.test if evaluation else addition.test
    write_tables(stage, replace(old, model=model, test=test, predictions=predictions, metrics=metrics))
    write_page(stage, metrics, folder.path / "plots")
    return metrics


def add_property(
    world: World, path: Path, read: ReadValues, force: bool = False, average: bool = False, inputs: Sequence[Path] = ()
) -> tuple[dict[str, Any], list[str]] | None:
    """On rank 0, which calls `read` for the table, returns all the metrics and the new names."""
    folder, addition, stage = Folder(path), None, None
    with ExitStack() as transaction:
        with world.together():
            if world.is_root:
                old = claim_results(folder, transaction)
                check_rewriting(folder, old, [], inputs)
                table = read(old)
                _check_names(old.model, table, force)
                addition = _addition(old, table, average)
                folder.check(map(inverse_name, range(len(old.model.factors) or 1, len(addition.course.lessons))))
                if addition.has_test_values:
                    check_libraries(old.model.study, old.descriptions)
                stage = transaction.enter_context(folder.updating())
        token, stage, is_tested = world.broadcast(addition and (addition.old.token, stage, addition.has_test_values))
        store = store_of(folder.model, token, stage)
        learner = Learner(world, store, lambda index: stage / inverse_name(index), NoCheckpoints(), Stopwatch())
        learnt = learner.learn(addition.course if addition else None)
        model, test = (learnt.model, addition.test) if learnt and addition else (None, None)
        # All the test rows or none, so that no row is left with a status but no value.
        evaluation = evaluate(world, model, test, store, NoCheckpoints()) if is_tested else None
        with world.together():
            metrics = _write(stage, folder, addition, model, evaluation) if addition and model else None
    return (metrics, addition.names) if metrics and addition else None
