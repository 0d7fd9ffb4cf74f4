"""A float32 factor as an approximate solver for the float64 kernel."""

import numpy as np

from onekernel.data.dataset import Floats
from onekernel.engine import cholesky
from onekernel.engine.gaps import Solve
from onekernel.engine.kernel_matrix import KernelMatrix
from onekernel.engine.layout import evenly_spaced
from onekernel.engine.matrix import Backend, Matrix

# The share by which the diagonal grows, above the rounding that near-duplicates would otherwise turn negative.
JITTER = 1e-6
CLOSE_ROWS = 32
_SHIFT_ROWS = 512


def common_part(kernel: KernelMatrix) -> Floats:
    """A vector u such that K - u u^T is small and still positive definite, which leaves float32's digits to the rest.

    For any w, u = K w / sqrt(w^T K w) would make it just singular. Here w is 1 on a sample of the rows.
    """
    sample = evenly_spaced(kernel.order, _SHIFT_ROWS)
    sums = kernel.multiply_columns(sample, np.ones((len(sample), 1)))[:, 0]
    return 0.999 * sums / np.sqrt(sums[sample].sum())


def approximate_solver(backend: Backend, kernel: KernelMatrix, lower: Matrix, shift: Floats) -> Solve:
    """Given the factor of K - shift shift^T.

    Float32 cannot tell near-duplicates apart, so the rows with the smallest pivots and their nearest neighbours
    are solved again in float64. That spares a pass or two over the kernel.
    """
    weakest = np.sort(np.argsort(lower.diagonal(backend.world))[: CLOSE_ROWS // 2])
    columns = kernel.multiply_columns(weakest, np.eye(len(weakest)))
    columns[weakest, np.arange(len(weakest))] = 0
    close = np.union1d(weakest, columns.argmax(axis=0))
    columns = kernel.multiply_columns(close, np.eye(len(close)))

    def solve(right_sides: Floats) -> Floats:
        order = len(right_sides)
        u = shift[:order]
        w, x = np.hsplit(cholesky.solve(backend, lower, np.column_stack([u, right_sides])), [1])
        x = x - w * (u @ x / (1 + u @ w))  # Sherman and Morrison
        rows = close[close < order]
        theirs = columns[:order, : len(rows)]
        x[rows] += np.linalg.solve(theirs[rows], right_sides[rows] - theirs.T @ x)
        return x

    return solve
