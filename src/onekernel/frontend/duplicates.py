"""Rows that the descriptor cannot tell apart, which would make the kernel singular."""

import numpy as np

from onekernel.data.dataset import Dataset, Flags, Floats, Integers, Molecules
from onekernel.data.threads import spans, thread_map
from onekernel.errors import InputError, some
from onekernel.methods.baselines import Elements
from onekernel.methods.descriptors.compact import CompactRows

# Duplicate molecules have the same interatomic distances, to this many angstrom.
SAME_LENGTH = 1e-3
# How far apart their descriptors may lie, as a share of the median descriptor's norm: enough for coordinates
# rounded to four decimals. Labels and features must agree up to rounding.
TOLERANCES = {"cm": 2e-5, "bob": 2e-5, "histogram": 5e-4}
EXACT_TOLERANCE = 1e-12
# Duplicates differ materially past this share of the spread that element counts leave in a property.
MATERIAL = 0.05


def _same_shape(molecules: Molecules) -> Flags:
    """Which of these molecules have the first one's interatomic distances. Close conformers do not."""
    from scipy.spatial.distance import pdist

    lengths = [np.sort(pdist(atoms)) for atoms in np.split(molecules.positions, molecules.starts[1:])]
    return np.array([len(own) == len(lengths[0]) and (abs(own - lengths[0]) <= SAME_LENGTH).all() for own in lengths])


def group_duplicates(
    descriptors: CompactRows, norm: int, tolerance: float = EXACT_TOLERANCE, molecules: Molecules | None = None
) -> tuple[Integers, float]:
    """A group for each row, numbered as they first appear, and the distance that counts as none.

    A row joins the first earlier row that leads a group and is its duplicate.
    """
    from scipy.spatial import KDTree

    # No distance is shorter than its projection, so a small tree finds every candidate.
    directions = np.random.default_rng(0).choice([-1.0, 1.0], (descriptors.width, 6))
    directions /= 1 if norm == 1 else np.sqrt(descriptors.width)

    def project(rows: slice) -> Floats:
        dense = descriptors[np.arange(rows.start, rows.stop)]
        return np.column_stack([dense @ directions, np.linalg.norm(dense, norm, axis=1)])

    points = np.concatenate(list(thread_map(project, spans(len(descriptors), 512))))
    distance = tolerance * float(np.median(points[:, -1]))
    tree = KDTree(points)
    reach = 1.01 * distance + 1e-300
    has_neighbour = tree.query(points, [2], p=np.inf, distance_upper_bound=reach)[0].ravel() < np.inf

    leaders = np.arange(len(descriptors))
    for row in np.flatnonzero(has_neighbour):
        if leaders[row] == row:
            near = np.array(tree.query_ball_point(points[row], reach, np.inf, return_sorted=True))
            near = near[(near >= row) & (leaders[near] == near)]
            dense = descriptors[near]
            apart = np.linalg.norm(dense - dense[0], norm, axis=1)
            same = apart <= distance * EXACT_TOLERANCE / tolerance
            if molecules is not None:
                same |= (apart <= distance) & _same_shape(molecules.take(near))
            leaders[near[same]] = row
    return np.unique(leaders, return_inverse=True)[1], distance


def merged_rows(groups: Integers) -> list[Integers]:
    """The members of each group that has several."""
    rows = np.flatnonzero(np.bincount(groups)[groups] > 1)
    rows = rows[np.argsort(groups[rows], kind="stable")]
    return np.split(rows, np.flatnonzero(np.diff(groups[rows])) + 1) if len(rows) else []


def check_agreement(training: Dataset, groups: Integers, names: list[str]) -> None:
    """Refuses duplicate molecules that differ in charge or spin, or materially in a value."""
    if not (merged := merged_rows(groups)):
        return
    molecules = training.geometries
    stated_spins = np.where(molecules.multiplicities > 0, molecules.multiplicities, np.nan)
    checks = [("charge", molecules.charges, 0.0), ("spin multiplicity", stated_spins, 0.0)]
    for name in names:
        values = training.values[name]
        known = training.take(np.flatnonzero(~np.isnan(values)))
        residuals = known.values[name] - Elements.fit(known.geometries, known.values[name]).predict(known)
        checks.append((name, values, max(MATERIAL * residuals.std(), 1e-7 * np.nanmax(np.abs(values)))))

    members, starts = np.concatenate(merged), np.cumsum([0, *map(len, merged[:-1])])
    faults = []
    for name, values, allowed in checks:
        ranges = np.fmax.reduceat(values[members], starts) - np.fmin.reduceat(values[members], starts)
        for group in np.flatnonzero(ranges > allowed):
            rows = merged[group]
            faults.append(f"\n  {some(training.ids[rows])} differ in {name}: {some(values[rows].tolist())}")
    if faults:
        more = f"\n  and {len(faults) - 10:,} more" * (len(faults) > 10)
        raise InputError(
            f"Some training molecules are duplicates of each other, but disagree:{''.join(faults[:10])}{more}\n"
            "Correct or remove them, or set `data.duplicates: average` (for add-property, --average-duplicates)."
        )
