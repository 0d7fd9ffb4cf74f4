"""`onekernel run`, the whole job, and `onekernel prepare`, its front end.

All ranks go through the same steps. What only rank 0 has is None on the others, which never import what it takes.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from onekernel.cluster.plan import Machine
from onekernel.data import workers
from onekernel.data.progress import Stopwatch, log
from onekernel.engine.checkpoints import Checkpoints, NoCheckpoints
from onekernel.engine.resources import release_free_memory
from onekernel.engine.signals import stopping_on_signals
from onekernel.engine.system import IllConditioned
from onekernel.engine.world import World
from onekernel.model.describing import describe_all
from onekernel.model.evaluation import Evaluation, evaluate
from onekernel.model.learning import Learner, Learnt
from onekernel.model.prepared import KIND, Prepared, load_prepared
from onekernel.model.probes import installed
from onekernel.model.store import OnDisk
from onekernel.outputs.folder import Folder

if TYPE_CHECKING:
    from onekernel.commands.admission import Admission
    from onekernel.frontend.draft import Draft
    from onekernel.inputs.runfile.config import RunConfig

MakeDraft = Callable[["RunConfig"], "Draft"] | None  # a stand-in for `draft`


@dataclass(frozen=True)
class _Job:
    """What every rank needs to know of the run file."""

    folder: Folder
    checkpoint_every: float | None
    device: str

    @classmethod
    def of(cls, config: "RunConfig") -> Self:
        return cls(Folder(config.output), config.checkpoint.every, config.device)


def run(
    world: World, configure: Callable[[], "RunConfig"], force: bool = False, make_draft: MakeDraft = None
) -> tuple[Path, dict[str, Any] | None]:
    """Returns the output folder and, on rank 0, the metrics. Only rank 0 calls `configure`."""
    start, stopwatch = time.perf_counter(), Stopwatch()
    with stopping_on_signals(), ExitStack() as claim:
        config = world.on_root(configure)
        job: _Job = world.broadcast(world.given(config, _Job.of))
        machine = Machine.of(world, job.device)  # a wrong library or a missing device should show before any work
        folder = job.folder
        world.on_root(lambda: claim.enter_context(folder.claimed()))

        # Read and split the rows, unless the folder already holds more.
        admission = world.given(config, lambda config: _admit(config, machine, force, make_draft))
        if world.broadcast(admission and admission.is_finished):
            return folder.path, world.on_root(lambda: _already_finished(folder))

        # Describe the training rows, tune the kernels and fit the baselines.
        _prepare(world, job, admission)
        prepared = world.on_root(lambda: load_prepared(folder.prepared))
        admission = None  # with its rows, which would stay beside the matrix
        release_free_memory()

        # Factor each kernel, solve and invert.
        token = world.broadcast(prepared and prepared.token)
        store = OnDisk(folder.prepared, KIND, token, pending=folder.checkpoints)
        checkpoints = Checkpoints(world, folder.checkpoints, token, job.checkpoint_every, stopwatch)
        learner = Learner(world, store, folder.pending_inverse, checkpoints, stopwatch, job.device)
        try:
            learnt = learner.learn(prepared.course if prepared else None)
        except IllConditioned:
            world.on_root(folder.clear_checkpoints)
            raise

        # Predict the test rows, and write the outputs.
        with stopwatch.stage("predictions"), checkpoints.advising():
            model, test = (learnt.model, prepared.test) if learnt and prepared else (None, None)
            evaluation = evaluate(world, model, test, store, checkpoints)
        metrics = world.on_root(lambda: _finish(folder, prepared, learnt, evaluation, world.size, stopwatch, start))
    return folder.path, metrics


def prepare_only(config: "RunConfig", force: bool, queued_on: Machine | None = None) -> bool:
    """Leaves prepared.h5 current, and returns True; or returns False if this very job has finished.

    A job that is to be queued is only checked if its molecules are costly to describe: its ranks will share that.
    """
    job = _Job.of(config)
    with job.folder.claimed():
        admission = _admit(config, queued_on, force, None)
        if queued_on and admission.draft and admission.draft.recipe.libraries:
            job.folder.expect(admission.fingerprint)
        else:
            _prepare(World(), job, admission)
    return not admission.is_finished


def _admit(config: "RunConfig", machine: Machine | None, force: bool, make_draft: MakeDraft) -> "Admission":
    from onekernel.commands.admission import admit
    from onekernel.frontend.draft import draft

    return admit(config, machine, force, make_draft or draft)


def _prepare(world: World, job: _Job, admission: "Admission | None") -> None:
    """Writes prepared.h5 for a new job."""
    draft = admission.draft if admission else None
    recipe, fingerprint = world.broadcast(admission and (draft and draft.recipe, admission.fingerprint))
    if recipe is None:
        return
    stopwatch = admission.stopwatch if admission else Stopwatch()
    with stopwatch.stage("descriptors"):
        scratch = world.from_root(
            lambda: job.folder.pieces("-".join([fingerprint, *installed(recipe.libraries).values()]))
        )
        kept = NoCheckpoints()
        if recipe.libraries:
            kept = Checkpoints(world, scratch, fingerprint, job.checkpoint_every, stopwatch, job.folder.path)
        described = describe_all(world, recipe, draft.training if draft else None, kept, scratch)
        workers.dismiss()

    with world.together():
        if admission and draft and described:
            from onekernel.frontend.prepare import prepare

            prepared = prepare(draft, described, stopwatch)
            notes = prepared.notes | {"seconds": stopwatch.seconds}
            with job.folder.preparing(fingerprint) as path:
                replace(prepared, notes=notes, fingerprint=fingerprint, size=admission.size).save(path)


def _already_finished(folder: Folder) -> dict[str, Any]:
    from onekernel.commands.report import redraw
    from onekernel.model.results import load_part

    log.info("This job has already finished in %s. Pass --force to run it again.", folder.path)
    if not (folder.path / "report.html").exists():
        redraw(folder)
    return load_part(folder.model, "metrics")


def _finish(
    folder: Folder,
    prepared: Prepared | None,
    learnt: Learnt | None,
    evaluation: Evaluation | None,
    ranks: int,
    stopwatch: Stopwatch,
    start: float,
) -> dict[str, Any]:
    from onekernel.outputs import publish
    from onekernel.outputs.results import results_of

    assert prepared and learnt and evaluation
    with folder.finishing() as stage:
        with stopwatch.stage("outputs"):
            results = results_of(prepared, learnt, evaluation, ranks)
            publish.write_training(stage, prepared.study)
        seconds = results.metrics["seconds"] | stopwatch.seconds | {"total": time.perf_counter() - start}
        results.metrics["seconds"] = {name: round(value, 3) for name, value in seconds.items()}
        publish.write_tables(stage, results)
        publish.draw_report(stage, results)
    return results.metrics
