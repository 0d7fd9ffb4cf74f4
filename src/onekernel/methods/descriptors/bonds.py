"""A bond graph that is continuous in the coordinates, for a batch of molecules of one size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.data.elements import SYMBOLS

# By atomic number, from Cordero et al., Dalton Trans. 2008, 2832, as ASE lists them. They end at curium.
_RADII_IN_PM = (
    "20 31 28 128 96 84 76 71 66 57 58 166 141 121 111 107 105 102 106 203 176 170 160 153 139 139 132 "
    "126 124 132 122 122 120 119 120 120 116 220 195 190 175 164 154 147 146 142 139 145 144 142 139 139 "
    "138 139 140 244 215 207 204 203 201 199 198 198 196 194 192 192 189 190 187 187 175 170 162 151 144 "
    "141 136 136 132 145 146 148 140 150 150 260 221 215 206 200 196 190 187 180 169 "
)
COVALENT_RADII = np.full(len(SYMBOLS), 2.0)
COVALENT_RADII[:97] = np.array(_RADII_IN_PM.split(), float) / 100

# A bond fades out between these stretches. A stretch is a length over the sum of the two radii.
BOND_FADE = (1.1, 1.3)
# Torsions fade out about atoms of these coordinations: in a metal they are many, and mean little.
TORSION_FADE = (6, 8)

# A type packs an atomic number and a whole coordination.
_COORDINATION_BITS = 4
TYPE_BITS = 7 + _COORDINATION_BITS


def fade(values: Floats, start: float, end: float) -> Floats:
    """1 up to `start` and 0 from `end`, with a continuous slope."""
    left = np.clip((end - values) / (end - start), 0, 1)
    return left * left * (3 - 2 * left)


def dot(a: Floats, b: Floats) -> Floats:
    """Of (3, n) arrays. Written out, it rounds the same wherever a vector stands in its batch."""
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def sums(groups: Integers, vectors: Floats, count: int) -> Floats:
    """The sum of the (3, n) vectors in each group."""
    return np.stack([np.bincount(groups, component, count) for component in vectors])


def ranges(starts: Integers, ends: Integers) -> tuple[Integers, Integers]:
    """Many ranges end to end: which range each member is from, and the member."""
    counts = ends - starts
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (ends - np.cumsum(counts))[owners]


@dataclass(frozen=True)
class Pairs:
    """Pairs of atoms, which are numbered through the whole batch."""

    first: Integers
    second: Integers
    lengths: Floats
    directions: Floats  # (3, pairs), from first to second

    @classmethod
    def between(cls, first: Integers, second: Integers, positions: Floats) -> Self:
        steps = positions.take(second, 1) - positions.take(first, 1)
        lengths = np.sqrt(dot(steps, steps))
        return cls(first, second, lengths, steps / lengths)

    def stretches(self, radii: Floats) -> Floats:
        return self.lengths / (radii[self.first] + radii[self.second])

    def cosines(self, one: Integers, other: Integers) -> Floats:
        return dot(self.directions.take(one, 1), self.directions.take(other, 1))


class Graph:
    """Every pair of atoms once, and every bond in both directions, sorted by its first atom."""

    def __init__(self, numbers: Integers, positions: Floats) -> None:
        self.count, self.size = numbers.shape
        self.atoms = np.arange(numbers.size)
        self.elements = numbers.ravel().astype(np.int64)
        self.radii = COVALENT_RADII[self.elements]
        self.positions = np.ascontiguousarray(positions.reshape(-1, 3).T)
        first, second = ranges(self.atoms + 1, (self.atoms // self.size + 1) * self.size)
        self.pairs = Pairs.between(first, second, self.positions)

        near = np.flatnonzero(self.pairs.stretches(self.radii) < BOND_FADE[1])
        tails, heads = np.append(first[near], second[near]), np.append(second[near], first[near])
        order = np.argsort(tails, kind="stable")
        self.bonds = Pairs.between(tails[order], heads[order], self.positions)
        self.stretches = self.bonds.stretches(self.radii)
        self.strengths = fade(self.stretches, *BOND_FADE)
        self.orders = self.strengths / self.stretches**3  # rises with a bond's order, from about 1
        self.degrees = np.bincount(tails, minlength=numbers.size)
        self.bond_ends = np.cumsum(self.degrees)
        self.coordinations = self.sum_by_atom(self.strengths)

    def sum_by_atom(self, values: Floats) -> Floats:
        """The sum of a value over each atom's bonds."""
        return np.bincount(self.bonds.first, values, len(self.atoms)).astype(float)

    def typed(self, *members: Integers) -> tuple[Integers, Floats, list[Integers]]:
        """Splits terms by the types of their member atoms: which term, its share, and each member's type.

        A carbon of coordination 3.25 is three quarters of a C3 and one quarter of a C4.
        """
        excess, whole = np.modf(np.minimum(self.coordinations, (1 << _COORDINATION_BITS) - 1))
        lower_type = self.elements << _COORDINATION_BITS | whole.astype(np.int64)
        terms, shares = np.arange(len(members[0])), np.ones(len(members[0]))
        types: list[Integers] = []
        for member in members:
            lower, upper_share = lower_type[member[terms]], excess[member[terms]]
            split = np.flatnonzero(upper_share)
            terms = np.append(terms, terms[split])
            shares = np.append(shares * (1 - upper_share), shares[split] * upper_share[split])
            types = [*(np.append(known, known[split]) for known in types), np.append(lower, lower[split] + 1)]
        return terms, shares, types

    @cached_property
    def leans(self) -> Floats:
        """The sum of each atom's bond directions, by their orders. A lone pair lies opposite."""
        return sums(self.bonds.first, self.bonds.directions * self.orders, len(self.atoms))

    @cached_property
    def bearings(self) -> Floats:
        """(2, pairs): how far the first atom leans towards the second, and the second towards the first."""
        pairs = self.pairs
        return dot(self.leans.take([pairs.first, pairs.second], 1), pairs.directions) * [[1], [-1]]

    @cached_property
    def angles(self) -> tuple[Integers, Integers, Floats]:
        """Each two bonds that leave one atom, and their joint strength."""
        one, other = ranges(np.arange(len(self.strengths)) + 1, self.bond_ends[self.bonds.first])
        return one, other, self.strengths[one] * self.strengths[other]

    @cached_property
    def torsions(self) -> tuple[Integers, Integers, Integers, Floats]:
        """Each path of three bonds, and their joint strength. The outer two both point away from the axis."""
        first, second = self.bonds.first, self.bonds.second
        room = fade(self.coordinations, *TORSION_FADE)
        as_axis = self.strengths * room[first] * room[second]
        axes = np.flatnonzero((first < second) & (as_axis > 0))
        owners, before = self._branches(first[axes], second[axes])
        axes = axes[owners]
        owners, after = self._branches(second[axes], first[axes])
        before, axes = before[owners], axes[owners]
        return before, axes, after, self.strengths[before] * as_axis[axes] * self.strengths[after]

    def _branches(self, tails: Integers, heads: Integers) -> tuple[Integers, Integers]:
        """The bonds that leave each tail for any atom but its head: which tail, and the bond."""
        ends = self.bond_ends[tails]
        owners, bonds = ranges(ends - self.degrees[tails], ends)
        onward = np.flatnonzero(self.bonds.second[bonds] != heads[owners])
        return owners[onward], bonds[onward]
