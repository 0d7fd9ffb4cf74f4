"""The part of `onekernel run` that every rank takes part in."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onekernel.data.dataset import Dataset
from onekernel.data.progress import Stopwatch
from onekernel.engine import inverse
from onekernel.engine.checkpoints import Checkpoints
from onekernel.engine.kernel_matrix import Survey
from onekernel.engine.matrix import Matrix
from onekernel.engine.predict import KernelPredictions, Predictor
from onekernel.engine.tile_file import PendingFile
from onekernel.engine.train import IllConditioned, Solution, Targets, Trainer, explained
from onekernel.engine.world import World
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel
from onekernel.outputs.folder import Folder


@dataclass(frozen=True)
class EngineJob:
    token: str
    kernel: Kernel
    descriptor: Descriptor
    targets: Targets
    inverse_path: Path | None


@dataclass(frozen=True)
class EngineResult:
    kernel: Kernel
    survey: Survey
    solution: Solution
    predictions: KernelPredictions


def run_engine(
    world: World,
    folder: Folder,
    job: EngineJob,
    descriptors: CompactRows,
    ids: list[str],
    test: Dataset | None,
    checkpoints: Checkpoints,
    stopwatch: Stopwatch,
) -> EngineResult:
    """Only rank 0 has the ids of the kernel's rows and the test rows."""
    trainer = Trainer(world, job.kernel, descriptors, checkpoints, stopwatch)
    checkpoints.pause()
    kernel = trainer.settle_sigma()

    def store(matrix: Matrix) -> PendingFile:
        assert job.inverse_path is not None
        attributes = {"token": np.bytes_(job.token), "kernel": np.bytes_(kernel.name)}
        numbers = {"sigma": kernel.sigma, "lambda": kernel.ridge}
        return PendingFile(world, job.inverse_path, inverse.KIND, matrix, attributes | numbers, ids)

    try:
        solution = trainer.train(job.targets, store if job.inverse_path else None)
    except IllConditioned as failure:
        world.on_root(folder.clear_checkpoints)
        raise explained(failure, kernel, ids) from None
    survey = trainer.survey()
    del trainer  # with its packed descriptors
    with stopwatch.stage("predictions"):
        predictor = Predictor(kernel, job.descriptor, descriptors, solution.coefficients)
        predictions = predictor.predict(world, test, checkpoints)
    with stopwatch.stage("writing the inverse" if job.inverse_path else "checkpoints"):
        checkpoints.settle()
    if path := job.inverse_path:
        with checkpoints.advising():  # an earlier attempt may have written it
            world.on_root(lambda: bool(inverse.StoredInverse(path, job.token)))
    return EngineResult(kernel, survey, solution, predictions)
