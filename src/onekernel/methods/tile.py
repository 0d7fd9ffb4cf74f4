"""The one door to the C core (src/tile): packing descriptors, and turning two blocks into a tile."""

import ctypes
import itertools
import os
from ctypes import CFUNCTYPE, POINTER, Structure, c_char_p, c_double, c_int, c_int64, c_void_p
from functools import cache
from importlib.util import find_spec

import numpy as np

from onekernel.data.dataset import Flags, Floats
from onekernel.errors import InputError, suggestion

SHAPES = ("distance", "laplacian", "gaussian", "matern")
PANEL = 16
MAX_ROWS = 1024


class _Block(Structure):
    _fields_ = (
        *((name, c_int64) for name in ("count", "length", "has_negative")),
        *((name, c_void_p) for name in ("values", "sums", "order", "runs", "first_run")),
    )


class _Entries(Structure):
    _fields_ = (("count", c_int64), ("values", c_void_p), ("chosen", c_void_p))


class _Output(Structure):
    _fields_ = (
        ("shape", c_int64),
        ("sigma", c_double),
        ("out", c_void_p),
        ("stride", c_int64),
        ("nearest", c_void_p),
        ("farthest", c_void_p),
    )


class _Variant(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("manhattan", CFUNCTYPE(c_int, POINTER(_Block), POINTER(_Block), POINTER(_Output))),
        ("add_products", CFUNCTYPE(c_int, c_int64, POINTER(_Entries), POINTER(_Entries), POINTER(_Output))),
        ("in_place", CFUNCTYPE(c_int, c_int64, c_int64, c_void_p, c_void_p, POINTER(_Output))),
    )


@cache
def load_core() -> ctypes.CDLL:
    """Loads the library globally, so that a ScaLAPACK loaded later finds its `pilaenv_`."""
    spec = find_spec("onekernel.methods._tile")
    if spec is None:
        raise ImportError("onekernel's C core is not built: install the package with pip.")
    return ctypes.CDLL(spec.origin, ctypes.RTLD_GLOBAL)


@cache
def variants() -> dict[str, _Variant]:
    """The builds of the tile that this processor runs, by instruction set, fastest first."""
    variant_at = load_core().onekernel_variant
    variant_at.restype = POINTER(_Variant)
    found = itertools.takewhile(bool, map(variant_at, itertools.count()))
    return {variant.contents.name.decode(): variant.contents for variant in found}


def instruction_set() -> str:
    name = os.environ.get("ONEKERNEL_ISA") or next(iter(variants()))
    if name not in variants():
        raise InputError(f"This processor cannot run ONEKERNEL_ISA={name}. {suggestion(name, variants())}")
    return name


def _run(routine: str, inputs: tuple, shape: str, sigma: float, out: Floats, extremes: Floats | None) -> Floats:
    if len(out) > MAX_ROWS or (len(out) > 1 and out.strides[0] != 8):
        raise ValueError(f"A tile has contiguous columns of at most {MAX_ROWS} rows.")
    nearest, farthest = (None, None) if extremes is None else (row.ctypes.data for row in extremes)
    output = _Output(SHAPES.index(shape), sigma, out.ctypes.data, out.strides[1] // 8, nearest, farthest)
    if getattr(variants()[instruction_set()], routine)(*inputs, output):
        raise MemoryError
    return out


def reshape_distances(out: Floats, shape: str, sigma: float) -> None:
    """Turns a column-major tile of distances into kernel values, in place."""
    _run("in_place", (*out.shape, None, None), shape, sigma, out, None)


class ManhattanBlock:
    """Descriptors packed for L1 distances: sorted so that a panel's zeros coincide, which are left out."""

    ROWS = 512  # whose panels fit the second-level cache

    def __init__(self, rows: Floats) -> None:
        self.count = len(rows)
        pattern = np.packbits(rows != 0, axis=1)
        order = np.argsort(np.ascontiguousarray(pattern).view(f"S{pattern.shape[1]}").ravel(), kind="stable")
        panels = np.append(order, np.repeat(order[-1], -len(order) % PANEL)).reshape(-1, PANEL)
        stored = np.unpackbits(np.bitwise_or.reduce(pattern[panels], axis=1), axis=1).view(bool)

        panel, entry = np.nonzero(stored)
        values = rows.ravel().take(panels[panel] * rows.shape[1] + entry[:, None])
        begins = np.flatnonzero(np.diff(panel * (stored.shape[1] + 1) + entry, prepend=-2) > 1)
        runs = np.column_stack([entry[begins], entry[begins] + np.diff(begins, append=len(entry)), begins])
        first_run = np.searchsorted(panel[begins], np.arange(len(panels) + 1))

        self._arrays = (values, rows.sum(axis=1)[panels], order, runs, first_run)
        self._block = _Block(*rows.shape, bool(values.min(initial=0) < 0), *(a.ctypes.data for a in self._arrays))
        self.nbytes = values.nbytes

    def tile(self, other: "ManhattanBlock", shape: str, sigma: float, out: Floats, extremes: Floats | None) -> Floats:
        return _run("manhattan", (self._block, other._block), shape, sigma, out, extremes)


class EuclideanBlock:
    """Descriptors packed for L2 distances through GEMM, without the entries that are zero in all of them."""

    ROWS = MAX_ROWS
    # An entry that is nonzero on both sides in a smaller share of the pairs is faster outside GEMM.
    _SPARSE = 0.02

    def __init__(self, rows: Floats) -> None:
        self.count = len(rows)
        self._density = np.count_nonzero(rows, axis=0) / len(rows)
        self._entries = np.ascontiguousarray(rows.T[self._density > 0], float)
        self._squares = np.einsum("ij,ij->i", rows, rows)
        self.nbytes = self._entries.nbytes

    def _select(self, wanted: Flags) -> Floats:
        wanted = wanted[self._density > 0]
        return self._entries if wanted.all() else self._entries[wanted]

    def tile(self, other: "EuclideanBlock", shape: str, sigma: float, out: Floats, extremes: Floats | None) -> Floats:
        density = self._density * other._density
        dense = density > self._SPARSE
        np.matmul(other._select(dense).T, self._select(dense), out=out.T)
        if (sparse := (density > 0) & ~dense).any():
            own, theirs = (np.flatnonzero(sparse[block._density > 0]) for block in (self, other))
            a = _Entries(self.count, self._entries.ctypes.data, own.ctypes.data)
            b = _Entries(other.count, other._entries.ctypes.data, theirs.ctypes.data)
            _run("add_products", (len(own), a, b), shape, sigma, out, None)
        squares = self._squares.ctypes.data, other._squares.ctypes.data
        return _run("in_place", (*out.shape, *squares), shape, sigma, out, extremes)
