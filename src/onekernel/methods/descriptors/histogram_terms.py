"""What the histograms count."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.methods.descriptors.bonds import Graph, dot


class Terms(NamedTuple):
    molecules: Integers
    kinds: Integers
    places: Floats
    weights: Floats


def unordered(first: Integers, second: Integers, bits: int = 11) -> Integers:
    return np.minimum(first, second) << bits | np.maximum(first, second)


def blocks(graph: Graph) -> Iterator[Terms]:
    z, size, pairs, bonds, strengths = graph.elements, graph.size, graph.pairs, graph.bonds, graph.strengths
    yield Terms(np.arange(len(z)) // size, z, graph.coordinations, np.ones(len(z)))
    yield Terms(
        pairs.first // size,
        unordered(z[pairs.first], z[pairs.second]),
        20 * np.log(pairs.lengths),
        np.minimum(1, (1.5 / pairs.lengths) ** 2),
    )
    tails, heads, directions = z[bonds.first], z[bonds.second], graph.directions
    one, other = graph.angles()
    yield Terms(
        bonds.first[one] // size,
        tails[one] << 22 | unordered(heads[one], heads[other]),
        6 * dot(directions.take(one, 1), directions.take(other, 1)),
        0.5 * strengths[one] * strengths[other],
    )
    before, axis, after = graph.torsions()
    u, v, w = (directions.take(bond, 1) for bond in (before, axis, after))
    ends = tails << 11 | heads
    yield Terms(
        bonds.first[axis] // size,
        unordered(ends[before], ends[after], 22),
        2 * (dot(u, w) - dot(u, v) * dot(w, v)),
        0.2 * strengths[before] * strengths[axis] * strengths[after],
    )
