"""`sigma: auto` and `lambda: auto`: one pair for all properties, by validation on a sample of the training rows."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import cho_solve, lapack

from onekernel.data.dataset import Floats
from onekernel.errors import InputError
from onekernel.methods.kernels import Kernel

# The mean absolute error of each property on held-out rows, given the Cholesky factor of the sample's kernel.
Errors = Callable[[Floats], Floats]

_OCTAVES = (-10, 7)  # of sigma, from the width at which the kernel falls to one half across the sample
_DECADES = (-9, 2)  # of lambda
_EVALUATIONS = 18


def cholesky(kernel: Kernel, distances: Floats) -> Floats:
    lower, failed = lapack.dpotrf(kernel.of_distances(distances), lower=True, overwrite_a=True)
    if failed:
        raise np.linalg.LinAlgError
    return lower


def inverse_from(lower: Floats) -> Floats:
    inverse = lapack.dpotri(lower, lower=True, overwrite_c=True)[0]
    inverse += np.tril(inverse, -1).T
    return inverse.T  # the same matrix, with contiguous rows


def leave_one_out(targets: Floats) -> Errors:
    def errors(lower: Floats) -> Floats:
        coefficients = cho_solve((lower, True), targets, check_finite=False)
        root = lapack.dtrtri(lower, lower=True, overwrite_c=True)[0]
        return np.abs(coefficients / np.einsum("ij,ij->j", root, root)[:, None]).mean(axis=0)

    return errors


def tune(kernel: Kernel, distances: Floats, errors: Errors, *, sigma: bool, ridge: bool) -> Kernel:
    """Chooses sigma, lambda or both, for the least geometric mean of the errors."""
    from scipy.optimize import minimize

    width = kernel.sigma or kernel.spanning(distances.max()).sigma or 1.0
    free = np.array([sigma, ridge])

    def at(point: Floats) -> Kernel:
        return replace(
            kernel,
            sigma=float(width * 2 ** point[0] if sigma else width),
            ridge=float(10 ** point[-1]) if ridge else kernel.ridge,
        )

    def loss(point: Floats) -> float:
        try:
            return float(np.log(errors(cholesky(at(point), distances)) + 1e-300).mean())
        except np.linalg.LinAlgError:
            return 1e6

    # The error is flat wherever lambda is far too small, so a coarse scan comes first.
    scan = [(0, decade) for decade in (-7, -5, -3, -1)] if ridge else [(octave, 0) for octave in (-6, -3, 0, 3)]
    start = min((np.array(point, float)[free] for point in scan), key=loss)
    steps = np.diag([1.5, -1.0])[np.ix_(free, free)]
    options = {
        "initial_simplex": [start, *(start + steps)],
        "maxfev": _EVALUATIONS,
        "xatol": 0.4,
        "fatol": 2e-3,
    }
    best = minimize(loss, start, method="Nelder-Mead", bounds=np.array([_OCTAVES, _DECADES])[free], options=options)
    if best.fun >= 1e6:
        raise InputError(f"The kernel is singular at every sigma with lambda = {kernel.ridge:g}. Try `lambda: auto`.")
    return at(best.x) if sigma else replace(at(best.x), sigma=kernel.sigma)
