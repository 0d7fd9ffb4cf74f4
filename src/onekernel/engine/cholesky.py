"""Factor, solve and invert, in place, panel by panel, touching only the lower triangle.

Each sweep yields the number of finished columns after every panel, and can start again from any such
number on any grid. Its large updates span the whole grid. The leading n x n block of the factor is the
factor of the first n rows alone.
"""

from collections.abc import Iterator

import numpy as np

from onekernel.data.dataset import Floats
from onekernel.data.threads import spans
from onekernel.engine.matrix import Backend, Matrix


class NotPositiveDefinite(Exception):
    def __init__(self, row: int) -> None:
        self.row = row


def _panels(backend: Backend, order: int, done: int) -> Iterator[tuple[slice, slice, slice]]:
    """The indices before, in and after each panel."""
    for start in range(done, order, backend.panel):
        stop = min(start + backend.panel, order)
        yield slice(0, start), slice(start, stop), slice(stop, order)


def factor(backend: Backend, a: Matrix, done: int = 0) -> Iterator[int]:
    """K becomes L, where K = L L^T."""
    for _, panel, after in _panels(backend, a.shape[0], done):
        if failed := backend.potrf(a[panel, panel]):
            raise NotPositiveDefinite(panel.start + failed - 1)
        backend.trsm("R", "T", 1.0, a[panel, panel], a[after, panel])
        backend.syrk("N", -1.0, a[after, panel], a[after, after])
        yield panel.stop


def invert(backend: Backend, a: Matrix, done: int = 0) -> Iterator[int]:
    """L becomes K^-1 = L^-T L^-1, in one sweep: each row panel of L^-1 is used as soon as it is final."""
    for before, panel, after in _panels(backend, a.shape[0], done):
        diagonal, left, below = a[panel, panel], a[panel, before], a[after, panel]
        backend.trtri(diagonal)
        backend.trmm("R", "N", -1.0, diagonal, below)
        backend.gemm("N", "N", 1.0, below, left, a[after, before])
        backend.trmm("L", "N", 1.0, diagonal, left)

        backend.syrk("T", 1.0, left, a[before, before])
        backend.trmm("L", "T", 1.0, diagonal, left)
        backend.lauum(diagonal)
        yield panel.stop


def solve(backend: Backend, lower: Matrix, right_sides: Floats) -> Floats:
    """Solves with as many leading rows and columns of the factor as `right_sides` has rows."""
    order = len(right_sides)
    scale = np.abs(right_sides).max(axis=0)  # keeps float32 in range
    scale[scale == 0] = 1
    x = Matrix(backend.grid, order, right_sides.shape[1], lower.dtype)
    x.fill_from(right_sides / scale)
    panels = [(panel, slice(panel.stop, order)) for panel in spans(order, backend.panel)]
    for panel, after in panels:
        backend.trsm("L", "N", 1.0, lower[panel, panel], x[panel, :])
        backend.gemm("N", "N", -1.0, lower[after, panel], x[panel, :], x[after, :])
    for panel, after in reversed(panels):
        backend.gemm("T", "N", -1.0, lower[after, panel], x[after, :], x[panel, :])
        backend.trsm("L", "T", 1.0, lower[panel, panel], x[panel, :])
    return x.collect(backend.world) * scale
