"""The blocks of the histogram descriptor: what each counts, how finely, and with what weight."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.methods.descriptors.bonds import TYPE_BITS, Graph, dot, ranges, sums

KIND_BITS = 4 * TYPE_BITS


class Terms(NamedTuple):
    """Each term adds its amount to the histogram of its kind, at its place."""

    atoms: Integers  # any atom of the term's molecule
    kinds: Integers  # up to four elements or types, packed
    amounts: Floats
    places: Floats | None = None  # None where a kind has a single bin


class Block(NamedTuple):
    terms: Callable[[Graph], Terms]
    weight: float
    resolution: float = 0  # bins to a unit of place


def _ordered(first: Integers, second: Integers, bits: int = TYPE_BITS) -> Integers:
    return first << bits | second


def _unordered(one: Integers, other: Integers, bits: int = TYPE_BITS) -> Integers:
    return _ordered(np.minimum(one, other), np.maximum(one, other), bits)


def _damping(lengths: Floats) -> Floats:
    return (2 / lengths) ** 3


def atoms(graph: Graph) -> Terms:
    """By type, over the summed radii of the neighbours, which tells CH3 from CH2 from CH."""
    crowding = graph.sum_by_atom(graph.strengths * graph.radii[graph.bonds.second])
    atom, shares, (kinds,) = graph.typed(graph.atoms)
    return Terms(atom, kinds, shares, crowding[atom])


def bonds(graph: Graph) -> Terms:
    """By the two types, over log length, finely enough to read a bond's order."""
    first, second = graph.bonds.first, graph.bonds.second
    once = np.flatnonzero(first < second)
    term, shares, types = graph.typed(first[once], second[once])
    bond = once[term]
    return Terms(
        first[bond], _unordered(*types), shares * graph.strengths[bond], np.log(graph.bonds.lengths[bond])
    )


def distances(graph: Graph) -> Terms:
    """Every pair of atoms by its two types, over log distance."""
    pair, shares, types = graph.typed(graph.pairs.first, graph.pairs.second)
    lengths = graph.pairs.lengths[pair]
    return Terms(graph.pairs.first[pair], _unordered(*types), shares * _damping(lengths), np.log(lengths))


def bearings(graph: Graph) -> Terms:
    """How far each atom leans towards each other one, by the two elements, over log distance."""
    pairs = graph.pairs
    own, other = np.stack([pairs.first, pairs.second]), np.stack([pairs.second, pairs.first])
    towards = dot(graph.leans.take(own, 1), pairs.directions) * [[1], [-1]]
    kinds = _ordered(graph.elements[own], graph.elements[other])
    amounts = towards * _damping(pairs.lengths)
    return Terms(own.ravel(), kinds.ravel(), amounts.ravel(), np.tile(np.log(pairs.lengths), 2))


def angles(graph: Graph) -> Terms:
    """By the centre's type and the ends' elements, over the cosine."""
    one, other, strengths = graph.angles
    centres, ends = graph.bonds.first[one], graph.elements[graph.bonds.second]
    angle, shares, (centre_types,) = graph.typed(centres)
    kinds = _ordered(_unordered(ends[one], ends[other])[angle], centre_types)
    return Terms(centres[angle], kinds, shares * strengths[angle], graph.bonds.cosines(one, other)[angle])


def arms(graph: Graph) -> Terms:
    """The log stretch of each arm of an angle, by the three elements, over the cosine."""
    one, other, strengths = graph.angles
    arm, opposite = np.append(one, other), np.append(other, one)
    centres, ends = graph.bonds.first[arm], graph.elements[graph.bonds.second]
    kinds = _ordered(_ordered(ends[arm], ends[opposite]), graph.elements[centres])
    amounts = np.tile(strengths, 2) * np.log(graph.stretches)[arm]
    return Terms(centres, kinds, amounts, np.tile(graph.bonds.cosines(one, other), 2))


def torsions(graph: Graph) -> Terms:
    """By the four elements, over the cosine between the outer bonds, which a straight path has too."""
    before, axis, after, strengths = graph.torsions
    halves = _ordered(graph.elements[graph.bonds.first], graph.elements[graph.bonds.second])
    kinds = _unordered(halves[before], halves[after], 2 * TYPE_BITS)
    return Terms(graph.bonds.first[axis], kinds, strengths, graph.bonds.cosines(before, after))


def twists(graph: Graph) -> Terms:
    """Torsions by the two types on the axis, over the dihedral's cosine times the sines of both angles."""
    before, axis, after, strengths = graph.torsions
    cosines, first = graph.bonds.cosines, graph.bonds.first[axis]
    across = cosines(before, after) - cosines(before, axis) * cosines(after, axis)
    path, shares, types = graph.typed(first, graph.bonds.second[axis])
    return Terms(first[path], _unordered(*types), shares * strengths[path], across[path])


def spans(graph: Graph) -> Terms:
    """Torsions by the two end elements, over the distance between them, which shows small rings."""
    before, _, after, strengths = graph.torsions
    start, end = graph.bonds.second[before], graph.bonds.second[after]
    steps = graph.positions.take(end, 1) - graph.positions.take(start, 1)
    kinds = _unordered(graph.elements[start], graph.elements[end])
    return Terms(start, kinds, strengths, np.sqrt(dot(steps, steps)))


def polarity(graph: Graph) -> Terms:
    """Dot products of each type's summed leans: the squared dipole is linear in them, for any electronegativities."""
    atom, shares, (types,) = graph.typed(graph.atoms)
    groups, group = np.unique(_ordered(atom // graph.size, types), return_inverse=True)
    molecules, types = np.divmod(groups, 1 << TYPE_BITS)
    leans = sums(group, graph.leans.take(atom, 1) * shares, len(groups))
    # Scaled to grow as a dipole does, not as its square.
    leans = leans / (1 + np.bincount(molecules, dot(leans, leans)))[molecules] ** 0.25
    one, other = ranges(np.arange(len(groups)), np.searchsorted(molecules, molecules, "right"))
    products = dot(leans.take(one, 1), leans.take(other, 1))
    return Terms(molecules[one] * graph.size, _ordered(types[one], types[other]), products)


def extent(graph: Graph) -> Terms:
    """The root of the nuclear charges' second moment about their centre."""
    charges, pairs = graph.elements, graph.pairs
    moments = (charges[pairs.first] * charges[pairs.second] * pairs.lengths**2).reshape(graph.count, -1)
    totals = charges.reshape(graph.count, -1).sum(1)
    return Terms(
        graph.atoms[:: graph.size], np.zeros(graph.count, np.int64), np.sqrt(moments.sum(1) / totals)
    )


def shortest(graph: Graph) -> Terms:
    """One term at the log of the shortest distance, which sets the highest wavenumber. No sum can show it."""
    starts = np.flatnonzero(np.diff(graph.pairs.first // graph.size, prepend=-1))
    lengths = np.minimum.reduceat(graph.pairs.lengths, starts)
    return Terms(graph.pairs.first[starts], np.zeros_like(starts), np.ones(len(starts)), np.log(lengths))


# A stored model's columns mean nothing under another table: a change here needs a new FORMAT_VERSION.
BLOCKS = (
    Block(atoms, 2, 3),
    Block(bonds, 1, 50),
    Block(distances, 0.6, 4),
    Block(bearings, 0.6, 3),
    Block(angles, 1, 4),
    Block(arms, 5, 2),
    Block(torsions, 0.3, 2),
    Block(twists, 0.5, 2),
    Block(spans, 0.4, 2),
    Block(polarity, 0.5),
    Block(extent, 4),
    Block(shortest, 3, 100),
)
