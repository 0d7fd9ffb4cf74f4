"""What an output folder still needs of a job, and whether the machine and the folder can take it."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from onekernel.cluster.plan import JobSize, Machine, Plan
from onekernel.cluster.sizing import job_size
from onekernel.data import storage
from onekernel.data.progress import Stopwatch, log
from onekernel.errors import InputError, some
from onekernel.frontend.draft import Draft, fingerprint
from onekernel.frontend.resolve import source_of
from onekernel.inputs.runfile.config import NO_DESCRIPTOR, RunConfig
from onekernel.inputs.sources import source_files
from onekernel.model import prepared
from onekernel.model.probes import installed
from onekernel.model.results import load_part
from onekernel.outputs.folder import Folder, inverse_name
from onekernel.outputs.publish import report_files, table_files, training_files

_LONG_JOB_FLOPS_A_CORE = 3e13  # a quarter of an hour, after which a job writes its first checkpoint


@dataclass(frozen=True)
class Admission:
    fingerprint: str
    stopwatch: Stopwatch
    is_finished: bool = False
    draft: Draft | None = None  # of a job that is yet to be prepared
    size: JobSize | None = None  # by which a later attempt checks its own machine


def _check_machine(size: JobSize | None, config: RunConfig, machine: Machine | None) -> None:
    if size is not None and machine is not None:
        is_long = size.order**3 / (machine.ranks * machine.threads) > _LONG_JOB_FLOPS_A_CORE
        has_limit = config.job is not None or {"ONEKERNEL_DEADLINE", "SLURM_JOB_END_TIME"} & set(os.environ)
        Plan(size, machine).check(config.output, bool(is_long or has_limit or config.checkpoint.every is not None))


def _results_of(config: RunConfig) -> list[str]:
    """The names that a run may write, as far as they can be told before its data are read."""
    hip = bool(config.baseline_choice and config.baseline_choice.label_groups)
    names = [*table_files(hip=hip), *report_files(hip=hip, learning_curve=bool(config.learning_curve))]
    return names + [inverse_name()] * (config.descriptor != [NO_DESCRIPTOR] and config.solver == "inverse")


def _prepared_for(folder: Folder, force: bool) -> str | None:
    """The fingerprint of the job that was prepared here. Under `force`, a damaged file counts as none."""
    try:
        if force:
            storage.load(folder.prepared, prepared.KIND)
        return storage.load(folder.prepared, prepared.KIND, "fingerprint")
    except InputError as error:
        if folder.holds_long_work() and not force:
            raise InputError(f"{error} Pass --force to start again.") from error
        return None


def _has_same_libraries(folder: Folder) -> bool:
    """Or the test rows would not be described as the prepared training rows were."""
    recipe, then = (storage.load(folder.prepared, prepared.KIND, f"study.{part}") for part in ("recipe", "versions"))
    if changed := [f"{name} {then[name]}" for name, now in installed(recipe.libraries).items() if now != then[name]]:
        log.warning("The job in %s was prepared with %s, which is no longer installed.", folder.path, some(changed))
    return not changed


def admit(config: RunConfig, machine: Machine | None, force: bool, draft: Callable[[RunConfig], Draft]) -> Admission:
    """The caller has claimed the folder. Earlier results stay in it until the new job has finished."""
    folder, stopwatch, inputs = Folder(config.output), Stopwatch(), source_files(source_of(config))
    with stopwatch.stage("fingerprint"):
        current = fingerprint(config)
    is_next = not folder.model.exists() or folder.is_under_way(current)
    if not is_next and not force and load_part(folder.model, "fingerprint") == current:
        return Admission(current, stopwatch, is_finished=True)
    folder.check_run(_results_of(config), inputs)
    if is_next and _prepared_for(folder, force) == current and _has_same_libraries(folder):
        log.info("Using the prepared job in %s.", folder.path)
        _check_machine(storage.load(folder.prepared, prepared.KIND, "size"), config, machine)
        return Admission(current, stopwatch)
    if not force and (not is_next or folder.holds_long_work()):
        obstacle = "a checkpoint" if is_next else "a finished model"
        advice = "Choose another output, or pass --force to replace it."
        raise InputError(f"{folder.path} holds {obstacle} of other data or settings. {advice}")

    with stopwatch.stage("reading"):
        drafted = draft(config)
    folder.check(training_files(drafted.recipe, drafted.training), inputs)
    log.info("Training on %s rows, and testing on %s.", f"{len(drafted.training):,}", f"{len(drafted.test):,}")
    size = job_size(drafted) if drafted.recipe.descriptors else None
    _check_machine(size, config, machine)
    return Admission(current, stopwatch, draft=drafted, size=size)
