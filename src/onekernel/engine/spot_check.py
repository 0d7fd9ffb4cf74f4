"""Checks and mends coefficients from the stored inverse, for a small share of a pass over the kernel.

As K is dense, a wrong coefficient shows in every row, so a sample of rows is a fair check. On a smooth kernel,
rounding in the inverse leaves a residual that is itself smooth, so interpolating it on some rows removes it from all.
"""

import numpy as np

from onekernel.data.dataset import Flags, Floats
from onekernel.data.threads import spans
from onekernel.engine.gaps import patterns
from onekernel.engine.layout import evenly_spaced
from onekernel.engine.predict import cross_products
from onekernel.engine.refine import spreads
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel

# The largest residual that passes, as a share of the spread of the targets.
GOAL = 3e-7
_CHECKED_ROWS = 256
_MENDING_ROWS = 768


def spot_check(
    kernel: Kernel, descriptors: CompactRows, coefficients: Floats, targets: Floats, known: Flags
) -> tuple[Floats, float]:
    """The mended coefficients, and their residual on a sample that includes rows which had no part in the mending."""
    count = _CHECKED_ROWS + (_MENDING_ROWS if kernel.norm == 2 else 0)
    rows = evenly_spaced(len(targets), count)
    sample = descriptors[rows]
    blocks = [kernel.block_type(sample[part]) for part in spans(len(rows), 512)]
    fitted = cross_products(kernel, blocks, descriptors, coefficients)[0] + kernel.ridge * coefficients[rows]
    residual = targets[rows] - fitted

    if kernel.norm == 2:
        coefficients, among = coefficients.copy(), kernel.with_ridge(sample)
        may_mend = known[rows] & (np.arange(len(rows)) % (count // _CHECKED_ROWS) > 0)[:, None]
        for pattern in patterns(may_mend, np.full(known.shape[1], len(rows))):
            mending, columns = pattern.present, pattern.columns
            correction = np.linalg.solve(among[np.ix_(mending, mending)], residual[np.ix_(mending, columns)])
            coefficients[np.ix_(rows[mending], columns)] += correction
            residual[:, columns] -= among[:, mending] @ correction
    return coefficients, float((np.abs(residual * known[rows]) / spreads(targets, known)).max())
