"""The training descriptors without their zeros, in memory or left in an HDF5 file."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import h5py
import numpy as np
from numpy.typing import NDArray

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.storage import reading
from onekernel.data.threads import spans, thread_map
from onekernel.methods.descriptors.base import Descriptor


@dataclass(frozen=True)
class CompactRows:
    width: int
    nonzero: NDArray[np.uint8]  # a bit for each entry, packed by rows
    values: Floats  # the nonzero entries, row after row
    starts: Integers  # of each row in `values`, and one past the last

    @classmethod
    def describe(cls, descriptor: Descriptor, rows: Dataset, norm: int) -> Self:
        def compact(batch: slice) -> tuple[Integers, Floats]:
            dense = descriptor.transform(rows.take(batch), norm)
            nonzero = dense != 0
            return np.packbits(nonzero, axis=1), dense[nonzero]

        step = int(np.clip((1 << 22) // descriptor.width, 1, 2048))
        nonzero, values = map(np.concatenate, zip(*thread_map(compact, spans(len(rows), step)), strict=True))
        return cls(descriptor.width, nonzero, values, np.append(0, np.bitwise_count(nonzero).sum(1, int).cumsum()))

    def __len__(self) -> int:
        return len(self.nonzero)

    def subset(self, keep: Integers) -> Self:
        """Only these rows, given in rising order."""
        lengths = np.diff(self.starts)
        values = self.values[np.repeat(np.isin(np.arange(len(self)), keep), lengths)]
        return type(self)(self.width, self.nonzero[keep], values, np.append(0, lengths[keep].cumsum()))

    def __getitem__(self, rows: Integers) -> Floats:
        """These rows, given in rising order, as a dense array."""
        out = np.zeros((len(rows), self.width))
        on_disk = isinstance(self.values, h5py.Dataset)
        # Rows that lie close together are read in one go.
        edges = np.flatnonzero((np.diff(rows, prepend=-np.inf) > 16) | (np.arange(len(rows)) % 1024 == 0))
        with reading(Path(self.values.file.filename)) if on_disk else nullcontext():  # type: ignore[attr-defined]
            for start, stop in zip(edges, [*edges[1:], len(rows)], strict=True):
                first, end = rows[start], rows[stop - 1] + 1
                nonzero = np.unpackbits(self.nonzero[first:end], axis=1, count=self.width).view(bool)
                values = self.values[self.starts[first] : self.starts[end]]
                if end - first > stop - start:
                    wanted = np.isin(np.arange(first, end), rows[start:stop])
                    values, nonzero = values[np.repeat(wanted, nonzero.sum(axis=1))], nonzero[wanted]
                out[start:stop][nonzero] = values
        return out
