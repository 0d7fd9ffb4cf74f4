"""Kernels as functions of a distance: Laplacian of the L1 distance, Gaussian and Matern 3/2 of the L2."""

import math
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any, Self

import numpy as np

from onekernel.data.dataset import Floats
from onekernel.data.threads import spans, thread_each, thread_map
from onekernel.errors import InputError, suggestion
from onekernel.methods.tile import MAX_ROWS, EuclideanBlock, ManhattanBlock, reshape_distances

Block = Any  # of the kernel's `block_type`

# The distance, in units of sigma, at which each kernel has fallen to one half.
HALF_DISTANCE = {"laplacian": math.log(2), "gaussian": math.sqrt(2 * math.log(2)), "matern": 0.96899408647}


@dataclass(frozen=True)
class Kernel:
    name: str
    sigma: float | None = None  # None until it is chosen
    ridge: float = 0.0  # lambda

    @property
    def norm(self) -> int:
        return 1 if self.name == "laplacian" else 2

    @property
    def block_type(self) -> type[ManhattanBlock] | type[EuclideanBlock]:
        return ManhattanBlock if self.norm == 1 else EuclideanBlock

    def spanning(self, largest_distance: float) -> Self:
        """This kernel, as wide as keeps all its elements between 0.5 and 1 up to that distance."""
        return replace(self, sigma=(largest_distance or 1.0) / HALF_DISTANCE[self.name])

    def tile(self, a: Block, b: Block, out: Floats | None = None, extremes: Floats | None = None) -> Floats:
        """The column-major kernel between two blocks; their distances while sigma is not chosen.

        `extremes` holds the nearest and the farthest distance of each of a's rows so far, and is updated.
        """
        if out is None:
            out = np.empty((a.count, b.count), order="F")
        return a.tile(b, "distance" if self.sigma is None else self.name, self.sigma or 1.0, out, extremes)

    def reshape(self, distances: Floats) -> None:
        """Turns a column-major tile of distances into kernel values, in place."""
        reshape_distances(distances, self.name, self.sigma or 1.0)

    def matrix(self, a: Floats, b: Floats | None = None) -> Floats:
        """The whole of `tile` between the rows of two arrays, or of one with itself, on all threads."""
        origin = np.median(a[:MAX_ROWS], axis=0) if self.norm == 2 else None  # GEMM loses digits far from it

        def packed(array: Floats) -> list[tuple[slice, Block]]:
            def pack(rows: slice) -> tuple[slice, Block]:
                return rows, self.block_type(array[rows] if origin is None else array[rows] - origin)

            return list(thread_map(pack, spans(len(array), self.block_type.ROWS)))

        a_blocks = packed(a)
        b_blocks = a_blocks if b is None else packed(b)
        out = np.empty((len(a), len(a if b is None else b)))

        def fill(place: tuple[int, int]) -> None:
            (rows, a_block), (columns, b_block) = a_blocks[place[0]], b_blocks[place[1]]
            tile = self.tile(b_block, a_block, out[rows, columns].T)
            if b is None and rows != columns:
                out[columns, rows] = tile

        thread_each(fill, (p for p in np.ndindex(len(a_blocks), len(b_blocks)) if b is not None or p[1] <= p[0]))
        if b is None:
            np.fill_diagonal(out, 0 if self.sigma is None else 1)
        return out

    def with_ridge(self, rows: Floats) -> Floats:
        """K + lambda I, column-major, among the rows of an array."""
        out = self.matrix(rows).T
        np.fill_diagonal(out, 1 + self.ridge)
        return out

    def of_distances(self, distances: Floats) -> Floats:
        """K + lambda I, column-major, from the symmetric matrix of distances."""
        out = distances.copy().T
        thread_each(lambda rows: self.reshape(out[rows]), spans(len(out), MAX_ROWS))
        np.fill_diagonal(out, 1 + self.ridge)
        return out


def thin_product(tile: Floats, x: Floats) -> Floats:
    """`tile @ x`, the way round in which BLAS packs a column-major tile faster."""
    return (x.T @ tile.T).T


def checked_kernel(name: str, sigma: float | None, ridge: float = 0.0) -> Kernel:
    if name not in HALF_DISTANCE:
        raise InputError(f"'{name}' is no kernel. {suggestion(name, HALF_DISTANCE)}")
    if sigma is not None and not (isinstance(sigma, Real) and 0 < sigma < math.inf):
        raise InputError(f"sigma must be a number above 0, not {sigma}.")
    if not (isinstance(ridge, Real) and 0 <= ridge < math.inf):
        raise InputError(f"lambda must be a number of 0 or more, not {ridge}.")
    return Kernel(name, sigma, ridge)
