"""Solves a table that is an exact product. Robust fits take its extreme labels for outliers, or creep towards it."""

import numpy as np

from onekernel.data.dataset import Floats, Integers

_ROUNDING = 1e-4  # the largest residual of an exact table, in standardised values
_SPARE_CELLS = 0.05  # the share of the cells by which they must outnumber the parameters, to rule out chance
_SWEEPS = 12


def _ratio(a: np.ndarray, b: np.ndarray) -> Floats:
    return np.divide(a, b, out=np.zeros(len(a)), where=b > 0)


def _deviations(i: Integers, values: Floats, count: int) -> tuple[Floats, Floats]:
    """The mean of each label, and each value less that of its own."""
    means = _ratio(np.bincount(i, values, count), np.bincount(i, minlength=count))
    return means, values - means[i]


def exact_product(i: Integers, j: Integers, values: Floats, parts: Integers) -> tuple[Floats, Floats, Floats] | None:
    """Offsets, rho and sigma that reproduce the table, or None. `parts` gives the connected part of each rho label.

    Each part's most varied rho label sets its scale. Two known sigmas then fix a line, and a line fixes further
    sigmas. Labels that this never reaches get zeros. Rows must be sorted by `i`, then `j`.
    """
    count = len(parts)
    offsets, centred = _deviations(i, values, count)
    by_variety = np.lexsort((-np.bincount(i, centred**2), parts))
    rho = np.zeros(count)
    rho[by_variety[np.unique(parts[by_variety], return_index=True)[1]]] = 1
    for _ in range(_SWEEPS):
        weight = np.bincount(j, rho[i] ** 2)
        sigma = _ratio(np.bincount(j, rho[i] * (values - offsets[i])), weight)
        known = weight[j] > 0
        own, y = i[known], values[known]
        (x_means, x), (y_means, y) = _deviations(own, sigma[j[known]], count), _deviations(own, y, count)
        extent = np.bincount(own, x**2, count)
        rho = _ratio(np.bincount(own, x * y, count), extent)
        offsets = y_means - rho * x_means
        if np.abs(y - rho[own] * x).max(initial=0) > _ROUNDING:
            return None

    # A repeated cell is no evidence, and a flat line is none for its sigmas.
    distinct = np.diff(i * len(sigma) + j, prepend=-1) > 0
    telling = distinct & known & (rho**2 * extent > _ROUNDING**2)[i]
    parameters = 2 * len(np.unique(i[telling])) + len(np.unique(j[telling]))
    is_borne_out = telling.sum() > max(distinct.sum() / 2, parameters + _SPARE_CELLS * distinct.sum())
    return (offsets, rho, sigma) if is_borne_out else None
