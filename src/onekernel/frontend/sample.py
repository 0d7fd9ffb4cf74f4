"""The training rows on which the front end tunes and validates a kernel."""

import numpy as np

from onekernel.data.dataset import Flags, Integers

SMALL_SAMPLE = 2500
LARGEST_SAMPLE = 8000
# Evaluations of the search on the small sample, and on the larger one.
WIDE_STEPS = 18
FINE_STEPS = 7


def sample_size(order: int) -> int:
    """A quarter of a large set: an evaluation then costs a hundredth of the full inverse."""
    return min(order, int(np.clip(order // 4, SMALL_SAMPLE, LARGEST_SAMPLE)))


def draw(rows: Integers, size: int) -> Integers:
    return np.sort(np.random.default_rng(0).permutation(rows)[:size])


def complete_rows(known: Flags) -> tuple[Integers, Flags]:
    """Enough rows for a sample, and the properties that have no gap in them. Only sparse ones are left out."""
    size = sample_size(len(known))
    by_coverage = np.argsort(-known.sum(axis=0), kind="stable")
    usable = known[:, by_coverage[0]]
    for column in by_coverage[1:]:
        if 2 * (usable & known[:, column]).sum() > size:
            usable = usable & known[:, column]
    return np.flatnonzero(usable), np.asarray(known[usable].all(axis=0))
