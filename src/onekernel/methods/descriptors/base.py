"""What the engine asks of a descriptor."""

from typing import Protocol, Self

from onekernel.data.dataset import Dataset, Floats


class Descriptor(Protocol):
    """A record (see `data.storage`) that fixes the columns of a descriptor from the training rows."""

    @classmethod
    def fit(cls, training: Dataset) -> Self: ...

    @property
    def width(self) -> int:
        """The number of columns, the surplus column included."""

    def transform(self, rows: Dataset, norm: int) -> Floats:
        """One descriptor a row.

        A query may have entries for which no training row has a column. The last column holds their
        1-norm or 2-norm, and is zero for training rows, so every distance to a training row is exact.
        """
