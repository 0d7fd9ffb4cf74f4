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


def _unordered(one: Integers, other: Integers, *, bits: int = TYPE_BITS) -> Integers:
    return _ordered(np.minimum(one, other), np.maximum(one, other), bits)


def _by_type(graph: Graph, of_bonds: Floats) -> Terms:
    atom, shares, (kinds,) = graph.typed(graph.atoms)
    return Terms(atom, kinds, shares, graph.sum_by_atom(of_bonds)[atom])


def neighbours(graph: Graph) -> Terms:
    """Atoms by type, over the summed radii of their neighbours, which tells CH3 from CH2 from CH."""
    return _by_type(graph, graph.strengths * graph.radii[graph.bonds.second])


def valences(graph: Graph) -> Terms:
    """Atoms by type, over the summed orders of their bonds."""
    return _by_type(graph, graph.orders)


def bonds(graph: Graph) -> Terms:
    """By the two types, over log length, finely enough to read a bond's order."""
    first, second = graph.bonds.first, graph.bonds.second
    once = np.flatnonzero(first < second)
    term, shares, types = graph.typed(first[once], second[once])
    bond = once[term]
    return Terms(first[bond], _unordered(*types), shares * graph.strengths[bond], np.log(graph.bonds.lengths[bond]))


def distances(graph: Graph) -> Terms:
    """Every pair of atoms by its two types, over log distance."""
    pair, shares, types = graph.typed(graph.pairs.first, graph.pairs.second)
    lengths = graph.pairs.lengths[pair]
    return Terms(graph.pairs.first[pair], _unordered(*types), shares / lengths**2, np.log(lengths))


def bearings(graph: Graph) -> Terms:
    """How far each atom leans towards each other one, by the two elements, over log distance."""
    pairs = graph.pairs
    own, other = np.append(pairs.first, pairs.second), np.append(pairs.second, pairs.first)
    kinds = _ordered(graph.elements[own], graph.elements[other])
    amounts = graph.bearings / pairs.lengths**2
    return Terms(own, kinds, amounts.ravel(), np.tile(np.log(pairs.lengths), 2))


def facings(graph: Graph) -> Terms:
    """The product of a pair's two bearings, as between dipoles, by its elements, over log distance."""
    pairs = graph.pairs
    kinds = _unordered(graph.elements[pairs.first], graph.elements[pairs.second])
    return Terms(pairs.first, kinds, graph.bearings.prod(0) / pairs.lengths**3, np.log(pairs.lengths))


def angles(graph: Graph) -> Terms:
    """By the centre's type and the ends' elements, over the cosine."""
    one, other, strengths = graph.angles
    centres, ends = graph.bonds.first[one], graph.elements[graph.bonds.second]
    angle, shares, (centre_types,) = graph.typed(centres)
    kinds = _ordered(_unordered(ends[one], ends[other])[angle], centre_types)
    return Terms(centres[angle], kinds, shares * strengths[angle], graph.bonds.cosines(one, other)[angle])


def triples(graph: Graph) -> Terms:
    """The number of angles, by all three types."""
    one, other, strengths = graph.angles
    centres, ends = graph.bonds.first[one], graph.bonds.second
    angle, shares, (centre_types, *end_types) = graph.typed(centres, ends[one], ends[other])
    return Terms(centres[angle], _ordered(_unordered(*end_types), centre_types), shares * strengths[angle])


def torsions(graph: Graph) -> Terms:
    """By the four elements, over the cosine between the outer bonds, which a straight path has too."""
    before, axis, after, strengths = graph.torsions
    halves = _ordered(graph.elements[graph.bonds.first], graph.elements[graph.bonds.second])
    kinds = _unordered(halves[before], halves[after], bits=2 * TYPE_BITS)
    return Terms(graph.bonds.first[axis], kinds, strengths, graph.bonds.cosines(before, after))


def bends(graph: Graph) -> Terms:
    """Torsions again, each counted by the summed cosines of its two bond angles."""
    before, axis, after, strengths = graph.torsions
    cosines = graph.bonds.cosines(before, axis) - graph.bonds.cosines(after, axis)
    return torsions(graph)._replace(amounts=strengths * cosines)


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
    """Dot products of the types' summed leans: a model's squared dipole is linear in them."""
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
    return Terms(graph.atoms[:: graph.size], np.zeros(graph.count, np.int64), np.sqrt(moments.sum(1) / totals))


def shortest(graph: Graph) -> Terms:
    """One term at the log of the shortest distance, which sets the highest wavenumber. No sum can show it."""
    starts = np.flatnonzero(np.diff(graph.pairs.first // graph.size, prepend=-1))
    lengths = np.minimum.reduceat(graph.pairs.lengths, starts)
    return Terms(graph.pairs.first[starts], np.zeros_like(starts), np.ones(len(starts)), np.log(lengths))


# A stored model's columns mean nothing under another table: a change here needs a new FORMAT_VERSION.
BLOCKS = (
    Block(neighbours, 1.5, 3),
    Block(valences, 2, 5),
    Block(bonds, 1, 50),
    Block(distances, 2.5, 3),
    Block(bearings, 2, 3),
    Block(facings, 5, 3),
    Block(angles, 1, 4),
    Block(triples, 0.6),
    Block(torsions, 0.4, 2),
    Block(bends, 0.4, 1),
    Block(twists, 0.4, 2),
    Block(spans, 0.4, 2),
    Block(polarity, 0.4),
    Block(extent, 3),
    Block(shortest, 2, 100),
)
