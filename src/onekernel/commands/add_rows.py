"""`onekernel add-rows`: grows a model by bordering its stored inverse, at O(N^2) for each new row."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from onekernel.commands.amending import check_rewriting, claim_results
from onekernel.data import storage, workers
from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.progress import Stopwatch, log
from onekernel.data.sparse import Descriptions
from onekernel.engine import train as engine
from onekernel.engine.border import border
from onekernel.engine.checkpoints import NoCheckpoints
from onekernel.engine.inverse import InverseFile
from onekernel.engine.predict import Predictor
from onekernel.engine.system import IllConditioned, System
from onekernel.engine.world import World
from onekernel.errors import InputError, some
from onekernel.model.describing import Described, describe_all
from onekernel.model.evaluation import Evaluation, evaluate
from onekernel.model.learning import Course, Learner, Learnt
from onekernel.model.model import Domain, Factor, Model
from onekernel.model.prepared import KIND, Prepared
from onekernel.model.probes import check_libraries
from onekernel.model.results import Results, store_of
from onekernel.model.store import OnDisk
from onekernel.outputs.folder import Folder

ReadRows = Callable[[Model], tuple[Dataset, list[Path]]]

_SURVEYED_ORDER = 8000  # past this, a few more rows hardly move the distance between neighbours
# Times the rows that the kernel was tuned on. Below the first, tuning's sample would hold too few new rows to tell.
_MAY_DRIFT, _HAS_DRIFTED = 1.05, 3
_UNCHANGED = "Train anew on all the rows, with `kernel.lambda: auto`. The model is unchanged."


@dataclass(frozen=True)
class _Borders:
    """What every rank needs to grow the factors."""

    old_token: str
    token: str
    factors: list[Factor]
    old_order: int
    counts: Floats
    groups: Integers


def _novel_rows(folder: Folder, old: Results, read: ReadRows) -> Dataset:
    from onekernel.frontend.growth import novel_rows
    from onekernel.outputs.publish import training_files

    study, inverses = old.model.study, [str(factor.inverse) for factor in old.model.factors]
    check_libraries(study, old.descriptions)
    rows, inputs = read(old.model)
    check_rewriting(folder, old, [*training_files(study.recipe, study.training), *inverses], inputs)
    return novel_rows(old, rows)


def _prepare(old: Results, rows: Dataset, described: Described, average: bool, skip: bool) -> Prepared:
    from onekernel.frontend.fits import Fitter
    from onekernel.frontend.growth import grown
    from onekernel.frontend.prepare import checked_values
    from onekernel.frontend.tuning import Choice

    model, good = old.model, np.flatnonzero(described.faults == "")
    if failures := [f"{name} ({fault})" for name, fault in zip(rows.ids, described.faults, strict=True) if fault]:
        if not (skip and len(good)):
            raise InputError(
                f"Some rows cannot be described: {some(failures)}. `--bad-rows skip` leaves such rows out."
            )
        log.warning("Skipped the rows that cannot be described: %s.", some(failures))
    larger = grown(old, rows.take(good), described.take(good))
    study, outliers = checked_values(larger.study, larger.descriptions, model.names, average, len(model.study.training))
    fitter = Fitter(study, larger.descriptions)
    shares = [[learnt.fit.name for learnt in model.properties if learnt.factor == i] for i in range(len(model.factors))]
    choices: list[Choice | None] = [Choice(factor.kernel, factor.ridge, []) for factor in model.factors]
    lessons = [
        fitter.lesson(choice, names) for choice, names in zip(choices or [None], shares or [model.names], strict=True)
    ]

    tuned_on = old.metrics.get("tuned_on", old.metrics["train"])
    is_tuned = bool(model.factors) and (study.recipe.sigma is None or study.recipe.ridge is None)
    growth = len(study.training) / tuned_on if is_tuned else 1
    has_drifted = growth >= _HAS_DRIFTED or (
        growth >= _MAY_DRIFT and len(fitter.choose_kernels(model.names, model.factors)) > len(choices)
    )
    earlier = old.metrics.get("outliers", {})
    notes = {
        "elements": study.elements,
        "skipped": old.metrics.get("skipped", []),
        "outliers": {name: earlier.get(name, []) + outliers.get(name, []) for name in earlier | outliers},
        "test_rows_with_relatives": larger.relatives,
        "tuned_on": tuned_on,
        "has_drifted": has_drifted,
        "seconds": old.metrics["seconds"],
    }
    log.info("Adding %s rows to %s.", f"{larger.added:,}", f"{len(model.study.training):,}")
    return Prepared(
        study.token, study, larger.descriptions, lessons, model.names, [], larger.test, notes, old.fingerprint
    )


def _domain(world: World, system: System, borders: _Borders, old: Domain) -> Domain:
    if len(system) <= _SURVEYED_ORDER:
        return Domain.of(engine.survey(world, system, borders.groups))
    new_rows = np.arange(borders.old_order, len(system))[world.rank :: world.size]
    least = np.array([old.least])
    if len(new_rows):
        least = np.minimum(
            least, Predictor(system, np.empty((len(system), 0)))(system.rows.take(new_rows)).farthest.min()
        )
    return replace(old, least=float(world.combine(least, "MIN")[0]))


def _border(
    world: World, folder: Folder, stage: Path, borders: _Borders, rows: Descriptions, ids: list[str]
) -> list[Factor]:
    factors = []
    for index, factor in enumerate(borders.factors):
        with world.together():
            inverse = store_of(folder.model, borders.old_token).inverse(factor)
        system = factor.system(rows, borders.counts)
        file = InverseFile(stage / str(factor.inverse), f"{borders.token}-{index}", ids)
        try:
            border(world, system, inverse, file)
        except IllConditioned as failure:
            raise engine.explained(failure, system, ids, _UNCHANGED) from None
        factors.append(replace(factor, domain=_domain(world, system, borders, factor.domain), token=file.token))
    return factors


def _write(
    stage: Path, folder: Folder, prepared: Prepared, learnt: Learnt, evaluation: Evaluation, ranks: int
) -> dict[str, Any]:
    from onekernel.outputs.publish import write_tables, write_training
    from onekernel.outputs.report import write_page
    from onekernel.outputs.results import results_of

    results = results_of(prepared, learnt, evaluation, ranks)
    write_training(stage, prepared.study)
    write_tables(stage, results)
    write_page(stage, results.metrics, folder.path / "plots")
    return results.metrics


def add_rows(
    world: World, path: Path, read: ReadRows, average: bool = False, skip: bool = False
) -> dict[str, Any] | None:
    """On rank 0, which calls `read` for the rows and the files that they came from, returns the metrics."""
    folder, stopwatch = Folder(path), Stopwatch()
    old = rows = prepared = borders = stage = None
    with ExitStack() as transaction:
        with world.together():
            if world.is_root:
                old = claim_results(folder, transaction)
                rows = _novel_rows(folder, old, read)
        if not (recipe := world.broadcast(old.model.study.recipe if old and rows else None)):
            return old.metrics if old else None
        described = describe_all(world, recipe, rows, NoCheckpoints())
        workers.dismiss()

        with world.together():
            if old and rows and described:
                prepared = _prepare(old, rows, described, average, skip)
                stage = transaction.enter_context(folder.updating())
                storage.save(stage / "prepared.h5", KIND, replace(prepared, lessons=[]))  # for the other ranks to read
                study = prepared.study
                borders = _Borders(
                    old.token, study.token, old.model.factors, old.model.study.order(), study.counts, study.groups
                )
        shared, stage = world.broadcast((borders, stage))
        store = OnDisk(stage / "prepared.h5", KIND, shared.token)
        with stopwatch.stage("bordering"):
            with world.together():
                descriptions = store.descriptions()
            factors = _border(
                world, folder, stage, shared, descriptions, prepared.study.kernel_ids() if prepared else []
            )

        course = Course(Model(prepared.study, factors, []), prepared.lessons, prepared.names) if prepared else None
        learnt = Learner(world, store, lambda _: stage, NoCheckpoints(), stopwatch).learn(course)
        model, test = (learnt.model, prepared.test) if learnt and prepared else (None, None)
        evaluation = evaluate(world, model, test, store, NoCheckpoints())
        with world.together():
            metrics = (
                _write(stage, folder, prepared, learnt, evaluation, world.size)
                if prepared and learnt and evaluation
                else None
            )
            if world.is_root:
                store.path.unlink()
    return metrics
