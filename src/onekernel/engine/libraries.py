"""Finds the ScaLAPACK that belongs to the running MPI, and loads it."""

import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from onekernel.errors import InputError
from onekernel.methods.tile import load_core

OVERRIDE = "ONEKERNEL_SCALAPACK"

_libc = ctypes.CDLL(None)
_dlopen = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int)(("dlopen", _libc))
_dlerror = ctypes.CFUNCTYPE(ctypes.c_char_p)(("dlerror", _libc))


def _open(path: str, scope: int) -> ctypes.CDLL:
    # Not ctypes.CDLL(path), which binds every symbol at once: MKL's libraries refer to each other in a circle.
    if not (handle := _dlopen(os.fsencode(path), os.RTLD_LAZY | scope)):
        raise OSError(os.fsdecode(_dlerror()))
    return ctypes.CDLL(path, handle=handle)


def _mpi_of(library: ctypes.CDLL) -> int | None:
    """The address of the MPI_Init that a library was linked against, if any."""
    return ctypes.cast(library.MPI_Init, ctypes.c_void_p).value if hasattr(library, "MPI_Init") else None


def _installed(folder: Path, name: str) -> list[str]:
    return [str(path) for path in sorted(folder.glob(f"{name}.so*"))[:1]]


def candidates(open_mpi: bool) -> Iterator[list[str]]:
    """Sets of libraries that may make a ScaLAPACK, each in loading order, the most specific first."""
    if override := os.environ.get(OVERRIDE):
        yield override.split(":")
        return
    variables = ("CRAY_LIBSCI_PREFIX_DIR", "CRAY_LIBSCI_PREFIX", "EBROOTSCALAPACK", "MKLROOT")
    prefixes = [Path(os.environ[name]) for name in variables if os.environ.get(name)] + [Path(sys.prefix)]
    blacs = "blacs_openmpi_lp64" if open_mpi else "blacs_intelmpi_lp64"  # Intel's serves MPICH too
    for folder in (prefix / lib for prefix in prefixes for lib in ("lib", "lib64", "lib/intel64")):
        for name in ("libsci_*_mpi", "libscalapack"):
            if found := _installed(folder, name):
                yield found
        parts = ("core", "sequential", "intel_lp64", blacs, "scalapack_lp64")
        mkl = [path for part in parts for path in _installed(folder, f"libmkl_{part}")]
        if len(mkl) == len(parts):
            yield mkl
    for name in ("libscalapack-openmpi" if open_mpi else "libscalapack-mpich", "libscalapack"):
        for version in ("", ".2.2", ".2"):
            yield [f"{name}.so{version}"]


def load_scalapack() -> tuple[ctypes.CDLL, list[str]]:
    """A handle with ScaLAPACK's symbols, and the files that it came from."""
    from mpi4py import MPI

    vendor = MPI.get_vendor()[0]
    open_mpi = vendor == "Open MPI"
    load_core()
    running_mpi = _mpi_of(_open(MPI.__file__, os.RTLD_GLOBAL))  # MKL's BLACS expects to find MPI loaded

    def check(path: str) -> None:
        name = Path(path).name
        if "ilp64" in name:
            raise OSError(f"{path} uses 64-bit integers, and onekernel needs the LP64 build")
        other_blacs = name.startswith("libmkl_blacs") and ("openmpi" in name) != open_mpi
        if other_blacs or _mpi_of(_open(path, os.RTLD_LOCAL)) not in (None, running_mpi):
            raise OSError(f"{path} was built for another MPI")

    faults = []
    for paths in candidates(open_mpi):
        try:
            for path in paths:
                check(path)
                _open(path, os.RTLD_GLOBAL)
            if not all(hasattr(_libc, name) for name in ("pdpotrf_", "blacs_gridinit_")):
                raise OSError(f"{':'.join(paths)} lacks ScaLAPACK or BLACS")
            return _libc, paths
        except OSError as fault:
            if OVERRIDE in os.environ or not str(fault).startswith(f"{paths[0]}: cannot open"):
                faults.append(f"\n  {fault}")
    raise InputError(
        f"Found no ScaLAPACK for the running MPI ({vendor}). Install or load one, or set {OVERRIDE} to the "
        f"paths of its libraries, separated by colons.{''.join(faults)}"
    )
