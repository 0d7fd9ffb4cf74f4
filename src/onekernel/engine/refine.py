"""Conjugate gradients in float64, which check every solve and repair an inexact one.

With a float64 factor as the preconditioner the first pass is only the check. With a float32 factor
each pass gains two or three digits.
"""

from collections.abc import Callable

import numpy as np

from onekernel.data.dataset import Flags, Floats
from onekernel.data.progress import log

# The largest residual, as a share of the spread of the targets.
GOAL = 1e-9
# An ill-conditioned kernel has coefficients so large that rounding alone exceeds the goal. Past this, it fails.
LIMIT = 1e-5
_MOST_PASSES = 30
_EPSILON = np.finfo(float).eps


class NoConvergence(Exception):
    def __init__(self, residual: float) -> None:
        self.residual = residual


def spreads(targets: Floats, known: Flags) -> Floats:
    """The standard deviation of each column, or a small share of its size where it is nearly constant."""
    least = np.maximum(1e-4 * np.abs(targets).max(axis=0), np.finfo(float).tiny)
    return np.maximum(targets.std(axis=0, where=known), least)


def column_dots(a: Floats, b: Floats) -> Floats:
    return np.einsum("ij,ij->j", a, b)


def _ratio(a: Floats, b: Floats) -> Floats:
    return np.divide(a, b, out=np.zeros_like(a), where=b != 0)


def refine(
    multiply: Callable[[Floats], Floats],
    precondition: Callable[[Floats], Floats],
    targets: Floats,
    known: Flags,
    agree: Callable[[tuple[float, bool]], tuple[float, bool]],
) -> tuple[Floats, float]:
    """The coefficients and their residual. Targets are zero where not `known`; `agree` gives rank 0's verdict."""
    scale = spreads(targets, known)
    residual = targets / scale
    x = np.zeros(targets.shape)
    direction = preconditioned = precondition(residual)
    errors: list[float] = []
    for _ in range(_MOST_PASSES):
        image = multiply(direction) * known
        weight = column_dots(residual, preconditioned)
        step = _ratio(weight, column_dots(direction, image))
        x += step * direction
        residual -= step * image

        left, rounding = np.abs(residual).max(axis=0), 8 * _EPSILON * np.sqrt(column_dots(x, x))
        # Another pass over the kernel is not worth a last digit.
        is_done = bool((left <= np.maximum(GOAL, 20 * rounding)).all())
        error, converged = agree((float((left + rounding).max()), is_done))
        log.debug("Pass %d leaves a residual of %.1e.", len(errors) + 1, error)
        if converged and error <= LIMIT:
            return x * scale, error
        errors.append(error)
        if (converged and len(errors) > 1) or (len(errors) > 4 and not error < errors[-5] / 10):
            break
        preconditioned = precondition(residual)
        # Polak and Ribiere's form, which tolerates the rounding in a float32 solve.
        direction = preconditioned - _ratio(step * column_dots(image, preconditioned), weight) * direction
    raise NoConvergence(errors[-1])
