"""A bond graph that is continuous in the coordinates, for a batch of molecules of one size."""

from dataclasses import dataclass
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

# A bond fades out between these multiples of the sum of its atoms' radii.
WHOLE_BOND, NO_BOND = 1.15, 1.35


def fade(values: Floats, start: float, end: float) -> Floats:
    """1 up to `start` and 0 from `end`, with a continuous slope."""
    left = np.clip((end - values) / (end - start), 0, 1)
    return left * left * (3 - 2 * left)


def dot(first: Floats, second: Floats) -> Floats:
    return np.einsum("xi,xi->i", first, second)


def ranges(starts: Integers, counts: Integers) -> tuple[Integers, Integers]:
    """Many ranges end to end: which range each member is from, and the member."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (starts - np.cumsum(counts) + counts)[owners]


@dataclass(frozen=True)
class Pairs:
    """Pairs of atoms, which are numbered through the whole batch."""

    first: Integers
    second: Integers
    lengths: Floats


@dataclass(frozen=True)
class Graph:
    size: int  # atoms in a molecule
    elements: Integers
    positions: Floats  # (3, atoms)
    pairs: Pairs  # every pair within a molecule, once
    bonds: Pairs  # in both directions, sorted by first atom
    strengths: Floats  # of each bond, in (0, 1]
    directions: Floats  # (3, bonds)
    degrees: Integers  # how many bonds each atom has
    coordinations: Floats  # the sum of their strengths

    @classmethod
    def of(cls, numbers: Integers, positions: Floats) -> Self:
        size = numbers.shape[1]
        elements = numbers.ravel().astype(np.int64)
        points = np.ascontiguousarray(positions.reshape(-1, 3).T)
        first, second = (
            np.add.outer(np.arange(0, len(elements), size), atoms).ravel()
            for atoms in np.triu_indices(size, 1)
        )
        steps = points.take(second, 1) - points.take(first, 1)
        lengths = np.sqrt(dot(steps, steps))
        radii = COVALENT_RADII[elements]
        stretches = lengths / (radii[first] + radii[second])

        near = np.flatnonzero(stretches < NO_BOND)
        tails, heads = np.append(first[near], second[near]), np.append(second[near], first[near])
        order = np.argsort(tails, kind="stable")
        near = np.tile(near, 2)[order]
        bonds = Pairs(tails[order], heads[order], lengths[near])
        strengths = fade(stretches[near], WHOLE_BOND, NO_BOND)
        return cls(
            size,
            elements,
            points,
            Pairs(first, second, lengths),
            bonds,
            strengths,
            (points.take(bonds.second, 1) - points.take(bonds.first, 1)) / bonds.lengths,
            np.bincount(bonds.first, minlength=len(elements)),
            np.bincount(bonds.first, strengths, len(elements)).astype(float),
        )

    def angles(self) -> tuple[Integers, Integers]:
        """Each pair of bonds that leave one atom."""
        bonds = np.arange(len(self.strengths))
        return ranges(bonds + 1, np.cumsum(self.degrees)[self.bonds.first] - bonds - 1)

    def branches(self, tails: Integers, heads: Integers) -> tuple[Integers, Integers]:
        """The bonds that leave each tail for any atom but its head: which tail, and the bond."""
        owners, bonds = ranges((np.cumsum(self.degrees) - self.degrees)[tails], self.degrees[tails])
        onward = np.flatnonzero(self.bonds.second[bonds] != heads[owners])
        return owners[onward], bonds[onward]

    def torsions(self) -> tuple[Integers, Integers, Integers]:
        """Each path of three bonds: one that leaves the axis's first atom, the axis, and one from its second."""
        first, second = self.bonds.first, self.bonds.second
        axes = np.flatnonzero((first < second) & (self.degrees[first] > 1) & (self.degrees[second] > 1))
        owners, before = self.branches(first[axes], second[axes])
        axes = axes[owners]
        owners, after = self.branches(second[axes], first[axes])
        return before[owners], axes[owners], after
