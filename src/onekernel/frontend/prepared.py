"""prepared.h5: what the front end hands to the engine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onekernel.data import storage
from onekernel.data.dataset import Dataset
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


def open_descriptors(path: Path, kind: str) -> CompactRows:
    """The training descriptors of a prepared job or of a model that has a kernel, left on disk."""
    return storage.read_record(storage.open_hdf5(path, kind), [CompactRows], "descriptors", lazy=True)


def load_prepared(path: Path) -> Prepared:
    with storage.open_hdf5(path, KIND) as file:
        parts: dict[str, Any] = {
            part: storage.read_record(file, RECORD_TYPES, part)
            for part in ("fingerprint", "study", "fits", "test", "seconds")
        }
    return Prepared(descriptors=open_descriptors(path, KIND), **parts)
