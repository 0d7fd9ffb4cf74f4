"""`sigma: auto` and `lambda: auto`: one pair for all properties, by validation on a sample of the training rows."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import numpy as np
from scipy.linalg import cho_solve, lapack

from onekernel.data.dataset import Flags, Floats, Integers
from onekernel.errors import InputError
from onekernel.frontend.sample import FINE_STEPS, SMALL_SAMPLE, WIDE_STEPS, draw, sample_size
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel

# The mean absolute error of each property on held-out rows, given the Cholesky factor of the sample's kernel.
Errors = Callable[[Floats], Floats]

_OCTAVES = (-10, 7)  # of sigma, from the width at which the kernel falls to one half across the sample
_FARTHEST = 5  # times the median distance
_DECADES = (-9, 2)  # of lambda
_LARGEST_COEFFICIENTS = 1e9  # their norm, over the size of the targets; rounding then leaves a residual of 2e-6
_SINGULAR = 1e6  # the loss where the factorisation fails


def cholesky(kernel: Kernel, distances: Floats) -> Floats:
    lower, failed = lapack.dpotrf(kernel.of_distances(distances), lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError
    return lower


def inverse_from(lower: Floats) -> Floats:
    inverse = lapack.dpotri(lower, lower=True, overwrite_c=True)[0]
    inverse += np.tril(inverse, -1).T
    return inverse.T  # the same matrix, with contiguous rows


def _reach(distances: Floats) -> float:
    """The largest distance, unless outliers put that far beyond the usual ones."""
    return float(min(distances.max(), _FARTHEST * np.median(distances[:: 1 + len(distances) // 256])))


def leave_one_out(targets: Floats, order: int) -> Errors:
    """On a sample of `order` rows.

    An error beyond that of predicting zero hardly counts: no kernel helps noise, which should not sway the rest.
    Coefficients too large for the whole set to be solved accurately count against all.
    """
    unaided = np.abs(targets).mean(axis=0)
    allowed = _LARGEST_COEFFICIENTS * np.sqrt(len(targets) / order) * unaided + 1e-300

    def errors(lower: Floats) -> Floats:
        coefficients = cho_solve((lower, True), targets, check_finite=False)
        root = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
        found = np.abs(coefficients / np.einsum("ij,ij->j", root, root)[:, None]).mean(axis=0)
        excess = np.max(np.linalg.norm(coefficients, axis=0) / allowed, initial=1)
        return excess * np.minimum(found, unaided**0.95 * found**0.05)

    return errors


def _search(
    kernel: Kernel,
    distances: Floats,
    errors: Errors,
    free: Flags,
    starts: list[Kernel],
    steps: Floats,
    evaluations: int,
) -> Kernel:
    """Nelder and Mead's search, over the octaves of sigma and the decades of lambda that are `free`."""
    from scipy.optimize import minimize

    spanning = kernel.spanning(_reach(distances)).sigma or 1.0
    width = kernel.sigma or spanning
    bounds = np.array([_OCTAVES, _DECADES])[free]

    def at(point: Floats) -> Kernel:
        sigma = float(spanning * 2 ** point[0]) if free[0] else width
        return Kernel(kernel.name, sigma, float(10 ** point[-1]) if free[1] else kernel.ridge)

    @cache
    def loss(*point: float) -> float:
        try:
            return float(np.log(errors(cholesky(at(np.array(point)), distances)) + 1e-300).mean())
        except np.linalg.LinAlgError:
            return _SINGULAR

    points = [[np.log2((start.sigma or spanning) / spanning), np.log10(start.ridge or 1)] for start in starts]
    start = min(np.array(points)[:, free].clip(*bounds.T), key=lambda point: loss(*point))
    simplex = [start, *(start + np.diag(steps[free]))]
    options = {"initial_simplex": simplex, "maxfev": evaluations, "xatol": 0.4, "fatol": 2e-3}
    best = minimize(lambda point: loss(*point), start, method="Nelder-Mead", bounds=bounds, options=options)
    if best.fun >= _SINGULAR:
        raise InputError(f"The kernel is singular at every sigma with lambda = {kernel.ridge:g}. Try `lambda: auto`.")
    return at(best.x)


def tune(
    kernel: Kernel,
    descriptors: CompactRows,
    rows: Integers,
    errors_on: Callable[[Integers], Errors],
    *,
    sigma: bool,
    ridge: bool,
) -> Kernel:
    """Chooses sigma, lambda or both, for the least geometric mean of the errors on a sample of these rows.

    A wide search on a small sample comes first. A large set then gets a few steps on a larger one.
    """
    metric, free = Kernel(kernel.name), np.array([sigma, ridge])
    sample = draw(rows, SMALL_SAMPLE)
    distances = metric.matrix(descriptors[sample])
    # The error is flat wherever lambda is far too small, so the search starts from the best of a coarse scan.
    if ridge:
        scan = [replace(kernel, ridge=10.0**decade) for decade in (-7, -5, -3, -1)]
    else:
        scan = [kernel.spanning(_reach(distances) * 2.0**octave) for octave in (-6, -3, 0, 3)]
    best = _search(kernel, distances, errors_on(sample), free, scan, np.array([1.5, -1.0]), WIDE_STEPS)
    if (size := sample_size(len(rows))) > len(sample):
        sample = draw(rows, size)
        distances = metric.matrix(descriptors[sample])
        best = _search(kernel, distances, errors_on(sample), free, [best], np.array([-0.6, 0.5]), FINE_STEPS)
    return best if sigma else replace(best, sigma=kernel.sigma)
