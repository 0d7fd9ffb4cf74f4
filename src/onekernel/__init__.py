"""Exact kernel ridge regression for computational chemists, from a laptop to a cluster."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onekernel.errors import InputError, OnekernelError, Stopped

if TYPE_CHECKING:
    from onekernel.api import TrainedModel, describe, kernel_matrix, load, run

__all__ = [
    "InputError",
    "OnekernelError",
    "Stopped",
    "TrainedModel",
    "describe",
    "kernel_matrix",
    "load",
    "run",
]


def __getattr__(name: str) -> Any:
    # On first use, so that the command line imports only what its command needs.
    if name in __all__:
        return getattr(import_module("onekernel.api"), name)
    raise AttributeError(f"module 'onekernel' has no attribute '{name}'")
