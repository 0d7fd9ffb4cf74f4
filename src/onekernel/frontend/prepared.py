"""prepared.h5: what the front end hands to the engine."""

import socket
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onekernel.data import storage
from onekernel.data.dataset import Dataset
from onekernel.errors import InputError
from onekernel.frontend.fits import Fit
from onekernel.frontend.folds import Validation
from onekernel.frontend.study import Study
from onekernel.methods import baselines, hip
from onekernel.methods.descriptors.catalogue import DESCRIPTORS
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel

KIND = "prepared"
RECORD_TYPES = (
    *(Study, Fit, Validation, Kernel, CompactRows, *DESCRIPTORS.values()),
    *(baselines.BaselineChoice, baselines.Constant, baselines.Column, baselines.Elements, baselines.Hip),
    *(baselines.Compositions, *hip.RECORD_TYPES),
)


@dataclass(frozen=True)
class Prepared:
    fingerprint: str
    study: Study
    fits: list[Fit]  # every property at every size of the learning curve; the full size comes last
    test: Dataset
    descriptors: CompactRows | None
    seconds: dict[str, float]
    size: object = None  # the job's size, by which a later attempt checks its own machine

    def save(self, path: Path) -> None:
        storage.save(path, KIND, self)


def open_descriptors(path: Path, kind: str, token: str) -> CompactRows:
    """The training descriptors of a prepared job or of a model that has a kernel, left on disk.

    Each rank opens them itself, so `token` makes sure that it finds the study that rank 0 has read.
    """
    if path.is_file():
        file = storage.open_hdf5(path, kind)
        if storage.read_record(file, part="study.token" if kind == KIND else "model.study.token") == token:
            return storage.read_record(file, [CompactRows], "descriptors", lazy=True)
    raise InputError(
        f"On {socket.gethostname()}, {path} is missing or belongs to another run. "
        "Its folder must be on a file system that all nodes share. If the run has been replaced, load it again."
    )


def load_prepared(path: Path) -> Prepared:
    with storage.open_hdf5(path, KIND) as file:
        parts: dict[str, Any] = {
            part: storage.read_record(file, RECORD_TYPES, part)
            for part in ("fingerprint", "study", "fits", "test", "seconds")
        }
    return Prepared(descriptors=open_descriptors(path, KIND, parts["study"].token), **parts)
