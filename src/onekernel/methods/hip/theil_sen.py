"""The paper's first two steps: ratios of rho by Theil-Sen slopes, and the linear system that joins them."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import cg

from onekernel.data.dataset import Floats, Integers

_MAX_PAIRS = 200_000  # of cells; the result is only a start, so large tables are thinned
_MAX_REACH = 12  # partners of one cell


def medians(group: Integers, values: Floats, count: int) -> Floats:
    """The median of each group, or 0 for an empty one."""
    order = np.argsort(values)
    ordered = np.append(values[order][np.argsort(group[order], kind="stable")], 0.0)
    sizes = np.bincount(group, minlength=count)
    starts = np.cumsum(sizes) - sizes
    return np.where(sizes > 0, (ordered[starts + (sizes - 1) // 2] + ordered[starts + sizes // 2]) / 2, 0.0)


def theil_sen_rho(i: Integers, j: Integers, values: Floats, offsets: Floats, counts: Integers) -> Floats:
    """Rho for each label `i`, from its slopes against the others over the labels `j` that they share."""
    count = len(offsets)
    # Labels pair up by their data, not by their names.
    place = np.argsort(np.lexsort((offsets, counts)))
    a, b, slopes = _slopes(place[i], j, values, count)
    pairs, pair = np.unique(a * count + b, return_inverse=True)
    log_ratio = medians(pair, np.log(np.abs(slopes)), len(pairs))
    votes = np.bincount(pair, np.sign(slopes), len(pairs))
    # A pair counts by how far its slopes agree in sign beyond chance.
    weight = np.maximum(np.abs(votes) - np.sqrt(np.bincount(pair)), 0.0)

    def matrix(entries: Floats) -> sparse.csr_array:
        return sparse.csr_array((entries, np.divmod(pairs, count)), shape=(count, count))

    overlap, ratios, agreement = matrix(weight), matrix(weight * log_ratio), matrix(weight * np.sign(votes))
    overlap, agreement = overlap + overlap.T, agreement + agreement.T
    degree = overlap.sum(axis=1) + 1  # the 1 shrinks rho towards 1, in place of a reference label
    log_rho = cg(sparse.diags_array(degree) - overlap, (ratios.T - ratios).sum(axis=1), maxiter=200)[0]

    # The signs are the leading eigenvector of the agreements, by power iteration in every part at once.
    sign = 1 + np.arange(count) / count
    for _ in range(50):
        sign += agreement @ sign / degree
    return (np.where(sign < 0, -1, 1) * np.exp(log_rho))[place]


def _slopes(i: Integers, j: Integers, values: Floats, count: int) -> tuple[Integers, Integers, Floats]:
    """Pairs of labels `a < b`, each time with one slope of b's values against a's."""
    order = np.argsort(j * count + i, kind="stable")
    i, j, values = i[order], j[order], values[order]
    reach = min(max(_MAX_PAIRS // len(i), 1), _MAX_REACH)
    first = np.repeat(np.arange(len(i)), reach)
    second = first + np.tile(np.arange(1, reach + 1), len(i))
    first, second = first[second < len(i)], second[second < len(i)]
    shared = (j[first] == j[second]) & (i[first] != i[second])
    first, second = first[shared], second[shared]

    # Theil's short form: each point of the lower half is joined to its match in the upper half.
    pair = i[first] * count + i[second]
    order = np.lexsort((values[first], pair))
    first, second = first[order], second[order]
    _, starts, sizes = np.unique(pair[order], return_index=True, return_counts=True)
    high = np.arange(len(pair)) + np.repeat((sizes + 1) // 2, sizes)
    low = np.flatnonzero(high < np.repeat(starts + sizes, sizes))
    run, rise = (values[cells[high[low]]] - values[cells[low]] for cells in (first, second))
    sloped = np.minimum(np.abs(run), np.abs(rise)) > 1e-9
    return i[first[low[sloped]]], i[second[low[sloped]]], rise[sloped] / run[sloped]
