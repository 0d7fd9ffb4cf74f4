"""Fits `offset_i + rho_i sigma_j` to standardised values."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from onekernel.data.dataset import Floats, Integers
from onekernel.methods.hip.exact import exact_product
from onekernel.methods.hip.groups import Group
from onekernel.methods.hip.hierarchy import Hierarchy, outer
from onekernel.methods.hip.theil_sen import medians, theil_sen_rho

_TAIL = 5.0  # degrees of freedom of the Student-t noise
_MIN_NOISE = 1e-13  # a variance; far below it the normal equations lose their digits
_TOLERANCE = 2e-3  # of a round's change, relative to the noise
_MAX_ROUNDS = 1000
_EXACT_ROUNDS = 100  # an exact table's residuals are settled from the start, but not its sub-labels' effects
_START_ROWS = 200_000


def robust_spread(deviations: Floats) -> float:
    """About the standard deviation, but deaf to outliers and to a majority of zeros."""
    return 1.5 * float(np.median(np.abs(deviations[deviations != 0]))) if deviations.any() else 0.0


def connected_parts(i: Integers, j: Integers) -> tuple[Integers, Integers]:
    """For the labels of rho and of sigma, the part of the table that shared measurements tie each to."""
    count, total = i.max() + 1, i.max() + j.max() + 2
    links = sparse.coo_array((np.ones(len(i), bool), (i, j + count)), shape=(total, total))
    parts = connected_components(links, directed=False)[1]
    return parts[:count], parts[count:]


def fit_rank_one(
    rho_group: Group, sigma_group: Group, i: Integers, j: Integers, values: Floats, parts: Integers
) -> tuple[Hierarchy, Hierarchy, Floats, float]:
    """The posteriors of (offset, rho) and of sigma, each row's weight, and the variance of the noise.

    Rows must be sorted by `i`, then `j`. `parts` gives the connected part of each rho label.
    """
    counts = np.bincount(i)
    lines, sigma, residuals, noise = _start(rho_group, sigma_group, i, j, values, parts)
    weights = (_TAIL + 1) / (_TAIL + residuals**2 / noise)
    table = sparse.csr_array((values, j, np.append(0, np.cumsum(counts))), (len(counts), len(sigma_group)))

    def weighted(entries: Floats) -> sparse.csr_array:
        table.data = entries
        return table

    fewest_rounds = _EXACT_ROUNDS if noise == _MIN_NOISE else 0
    for done in range(_MAX_ROUNDS):
        precision = weights / noise
        pull = precision * values

        # Sigma is a weighted average of (value - offset) / rho.
        moments = outer(lines.mean) + lines.covariance
        cross, square = (weighted(precision).T @ moments[:, 1]).T
        sigma.update(square[:, None, None], (weighted(pull).T @ lines.mean[:, 1] - cross)[:, None])

        # Offset and rho are refined by weighted least squares on sigma.
        basis = np.column_stack([np.ones(len(sigma_group)), sigma.mean])
        moments = outer(basis)
        moments[:, 1, 1] += sigma.covariance[:, 0, 0]
        normal = (weighted(precision) @ moments.reshape(-1, 4)).reshape(-1, 2, 2)
        lines.update(normal, weighted(pull) @ basis)

        offset, rho = (np.repeat(column, counts) for column in lines.mean.T)
        s, s_variance = sigma.mean[:, 0][j], sigma.covariance[:, 0, 0][j]
        v00, v01, v11 = (np.repeat(lines.covariance[:, a, b], counts) for a, b in ((0, 0), (0, 1), (1, 1)))
        previous, residuals = residuals, values - offset - rho * s
        squares = residuals**2 + v00 + s * (2 * v01 + s * v11) + s_variance * (rho**2 + v11)
        previous_noise, noise = noise, max(float(weights @ squares / weights.sum()), _MIN_NOISE)
        weights = (_TAIL + 1) / (_TAIL + squares / noise)
        previous -= residuals
        is_settled = previous @ previous / len(values) < _TOLERANCE**2 * noise
        if is_settled and noise > (1 - _TOLERANCE) * previous_noise and done >= fewest_rounds:
            break
    return lines, sigma, weights, noise


def _start(
    rho_group: Group, sigma_group: Group, i: Integers, j: Integers, values: Floats, parts: Integers
) -> tuple[Hierarchy, Hierarchy, Floats, float]:
    """The first posteriors, residuals and noise."""
    exact = exact_product(i, j, values, parts)
    offsets, rho, sigma = exact or _from_medians(i, j, values)
    variance = max(robust_spread(values - offsets[i]) ** 2, _MIN_NOISE)
    return (
        Hierarchy(rho_group, np.column_stack([offsets, rho]), 1 + np.array([offsets.var(), rho.var()])),
        Hierarchy(sigma_group, sigma[:, None], np.array([variance + sigma.var()])),
        values - offsets[i] - rho[i] * sigma[j],
        _MIN_NOISE if exact else variance / 2,
    )


def _from_medians(i: Integers, j: Integers, values: Floats) -> tuple[Floats, Floats, Floats]:
    """Offsets, rho and sigma that outliers cannot lead astray."""
    offsets = medians(i, values, i.max() + 1)
    # Whole labels of sigma are kept or dropped, so that the overlaps survive.
    kept = j % -(-len(values) // _START_ROWS) == 0
    rho = theil_sen_rho(i[kept], j[kept], values[kept], offsets, np.bincount(i))
    # It takes three measurements to tell an extreme label from an outlier.
    sigma = np.where(np.bincount(j) >= 3, medians(j, (values - offsets[i]) / rho[i], j.max() + 1), 0.0)
    return offsets, rho, sigma
