"""The descriptors by the names that users give them."""

from onekernel.data.dataset import Dataset
from onekernel.errors import InputError
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.descriptors.coulomb import BagOfBonds, CoulombMatrix
from onekernel.methods.descriptors.histogram import Histogram
from onekernel.methods.descriptors.tabular import Features, OneHot

DESCRIPTORS: dict[str, type[Descriptor]] = {
    "cm": CoulombMatrix,
    "bob": BagOfBonds,
    "histogram": Histogram,
    "onehot": OneHot,
    "features": Features,
}
GEOMETRIC = ("cm", "bob", "histogram")
MAX_WIDTH = 100_000


def fit_descriptor(name: str, training: Dataset) -> Descriptor:
    descriptor = DESCRIPTORS[name].fit(training)
    if descriptor.width - 1 > MAX_WIDTH:
        hint = " `descriptor: histogram` does not grow with the molecules." if name in ("cm", "bob") else ""
        raise InputError(
            f"`descriptor: {name}` would have {descriptor.width - 1:,} entries on this training set, "
            f"and the limit is {MAX_WIDTH:,}.{hint}"
        )
    return descriptor
