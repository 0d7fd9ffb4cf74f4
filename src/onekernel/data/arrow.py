"""Arrays to and from pyarrow by their buffers, since its own converters spend 0.3 s importing pandas."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onekernel.data.dataset import Floats


def to_numpy(array: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A copy of numbers without nulls."""
    chunks = array.chunks if isinstance(array, pa.ChunkedArray) else [array]
    return np.concatenate([np.from_dlpack(chunk) for chunk in chunks])


def from_texts(texts: Sequence[str] | np.ndarray) -> pa.Array:
    encoded = [text.encode() for text in texts]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int32)
    return pa.StringArray.from_buffers(len(texts), pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded)))


def scalar(text: str) -> pa.Scalar:
    return from_texts([text])[0]


def shortest_texts(values: Floats) -> pa.Array:
    """The fewest digits that read back as the same numbers; null for NaN."""
    buffers = np.packbits(~np.isnan(values), bitorder="little"), np.ascontiguousarray(values, np.float64)
    array = pa.Array.from_buffers(pa.float64(), len(values), [pa.py_buffer(part) for part in buffers])
    return pc.cast(array, pa.string())


def lines(columns: Sequence[np.ndarray], separator: str) -> pa.Buffer:
    """Columns of text or numbers, side by side."""
    cells = [from_texts(column) if column.dtype.kind in "OU" else shortest_texts(column) for column in columns]
    rows = pc.binary_join_element_wise(*cells, scalar(separator), null_handling="replace")
    return pc.binary_join_element_wise(rows, scalar(""), scalar("\n")).buffers()[2]
