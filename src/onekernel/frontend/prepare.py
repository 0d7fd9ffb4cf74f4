"""The costly part of the front end: describe the training rows, merge duplicates, tune, and fit baselines."""

import uuid
from dataclasses import replace

import numpy as np

from onekernel.data.dataset import Integers
from onekernel.data.progress import Stopwatch, log
from onekernel.errors import some
from onekernel.frontend import duplicates
from onekernel.frontend.draft import Draft, tunes_kernel, tunes_sigma
from onekernel.frontend.fits import Fitter
from onekernel.frontend.prepared import Prepared
from onekernel.frontend.study import Study
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.descriptors.catalogue import fit_descriptor
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel


def descriptor_of(draft: Draft) -> Descriptor | None:
    name, training = draft.configuration["descriptor"], draft.training
    if name == "onehot":
        training = replace(training, labels={c: training.labels[c] for c in draft.configuration["data"]["labels"]})
    return None if name == "none" else fit_descriptor(name, training)


def _describe(draft: Draft, descriptor: Descriptor, norm: int) -> tuple[CompactRows, Integers, float]:
    """The descriptors of the kernel's rows, each training row's place among them, and the duplicate distance."""
    descriptors = CompactRows.describe(descriptor, draft.training, norm)
    if tolerance := duplicates.TOLERANCES.get(draft.configuration["descriptor"]):
        groups, distance = duplicates.group_duplicates(descriptors, norm, tolerance, draft.training.molecules)
    else:
        groups, distance = duplicates.group_duplicates(descriptors, norm)
    if merged := duplicates.merged_rows(groups):
        descriptors = descriptors.subset(np.unique(groups, return_index=True)[1])
        listed = some([" = ".join(draft.training.ids[rows[:3]]) for rows in merged])
        log.info("Merged duplicate training rows, and averaged their values: %s.", listed)
    return descriptors, groups, distance


def prepare(draft: Draft, descriptor: Descriptor | None, fingerprint: str, stopwatch: Stopwatch) -> Prepared:
    configuration, size = draft.configuration, len(draft.training)
    names, settings = configuration["data"]["properties"], configuration["kernel"]
    kernel, descriptors, distance = None, None, 0.0
    kernel_rows: Integers = np.arange(size)
    if descriptor is not None:
        sigma, ridge = (None if settings[key] == "auto" else settings[key] for key in ("sigma", "lambda"))
        kernel = Kernel(settings["name"], sigma, ridge or 0.0)
        with stopwatch.stage("descriptors"):
            descriptors, kernel_rows, distance = _describe(draft, descriptor, kernel.norm)
    training = replace(draft.training, features=None, units=configuration["data"]["units"])
    token = uuid.uuid4().hex
    study = Study(
        token, configuration, descriptor, kernel, draft.baseline, training, draft.source_rows, kernel_rows, distance
    )

    fitter = Fitter(study, descriptors)
    fitter.check(names)
    if kernel is not None and tunes_kernel(configuration):
        with stopwatch.stage("tuning"):
            fitter.tune(names, sigma=tunes_sigma(configuration), ridge=settings["lambda"] == "auto")
    with stopwatch.stage("baseline"):
        fits = [fitter.fit(name, n) for n in sorted({*configuration["learning_curve"], size}) for name in names]
    return Prepared(fingerprint, fitter.study, fits, draft.test, descriptors, stopwatch.seconds)
