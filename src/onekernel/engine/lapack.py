"""The back end for one process: SciPy's LAPACK, with threads."""

import ctypes
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_void_p, py_object
from typing import Any

from scipy.linalg import cython_blas, cython_lapack

from onekernel.data.threads import spans
from onekernel.engine.matrix import Backend, View

_capsule_name = ctypes.PYFUNCTYPE(c_char_p, py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, py_object, c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)

# OpenBLAS's threaded syrk, and the potrf built on it, crash from an order of about 24,000.
_LARGEST_SYRK = 4096


class Lapack(Backend):
    panel = 768

    def _routine(self, name: str) -> Callable[..., None]:
        # SciPy's Python wrappers would copy each sub-block.
        capsule = cython_blas.__pyx_capi__.get(name) or cython_lapack.__pyx_capi__[name]
        return ctypes.CFUNCTYPE(None)(_capsule_pointer(capsule, _capsule_name(capsule)))

    def _arguments(self, view: View) -> tuple[Any, ...]:
        matrix = view.matrix
        offset = (view.column * matrix.stride + view.row) * matrix.dtype.itemsize
        return c_void_p(matrix.address + offset), byref(c_int(matrix.stride))

    def syrk(self, op: str, alpha: float, a: View, c: View) -> None:
        def rows_of_a(rows: slice) -> View:
            return a[rows, :] if op == "N" else a[:, rows]

        for strip in spans(c.width, _LARGEST_SYRK):
            below = slice(strip.stop, None)
            super().syrk(op, alpha, rows_of_a(strip), c[strip, strip])
            self.gemm(
                op, "T" if op == "N" else "N", alpha, rows_of_a(below), rows_of_a(strip), c[below, strip]
            )
