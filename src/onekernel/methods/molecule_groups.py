"""Which rows are of one molecule, or of one scaffold, and so must be held out together."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from onekernel.data.dataset import Flags, Floats, Integers, Molecules
from onekernel.data.threads import spans, thread_map
from onekernel.methods.connectivity import BATCH_PAIRS, Connectivity
from onekernel.methods.duplicates import group_by_leader

# Sums of 8,192 products of such integers are exact in float64, so no order of summing changes a hash.
_COLOUR_BITS = 20
_MOST_ATOMS_BY_PAIRS = 200
_ROUNDS_BY_ATOMS = 32

# What can make two SMILES of one bond graph differ: stereo marks, several fragments, and atoms in brackets.
_DECORATED = re.compile(r"[/\\.]|\[(?!nH\])")
_ISOTOPES_AND_MAPS = re.compile(r"(?<=\[)\d+|:\d+(?=\])")

# Near-copies are this many times closer to each other than to any other row.
COPY_GAP = 8
MOST_COPIES = 500
_PROBES = 200
# So many probes at least must have copies, and so many times more than chance would give.
_LEAST_PROBES = 4
_BEYOND_CHANCE = 5
# Distances are measured in the first number of dimensions, and a tree finds candidates in the second.
_PROBING_WIDTH = 40
_SEARCHING_WIDTH = 12


def bond_graphs(molecules: Molecules) -> Integers:
    """A hash of each molecule's elements and connectivity. Conformers, stereoisomers and charge states share it."""
    return _hash_each(molecules, _skeleton)


def scaffolds_of(molecules: Molecules) -> Integers:
    """A hash of each molecule's rings and the chains between them. All molecules without a ring share one."""
    return _hash_each(molecules, _rings_and_linkers)


def _hash_each(molecules: Molecules, choose_atoms: Callable[[Connectivity], Flags]) -> Integers:
    def hash_batch(batch: tuple[Integers, NDArray[np.uint8], Floats]) -> tuple[Integers, Integers]:
        graph = Connectivity.of(*batch[1:])
        return batch[0], _subgraph_hashes(graph, choose_atoms(graph))

    hashes = np.empty(len(molecules), np.int64)
    for rows, values in thread_map(hash_batch, molecules.batches(BATCH_PAIRS)):
        hashes[rows] = values
    return hashes


def _skeleton(graph: Connectivity) -> Flags:
    """All atoms but the hydrogens on heavy atoms, which those atoms' degrees already count."""
    kept = np.ones(len(graph.elements), bool)
    kept[graph.second[(graph.elements[graph.second] == 1) & (graph.elements[graph.first] != 1)]] = False
    return kept


def _rings_and_linkers(graph: Connectivity) -> Flags:
    ends = np.stack([graph.first, graph.second])
    while True:
        kept = np.bincount(ends.ravel(), minlength=len(graph.elements)) > 1
        inner = kept[ends].all(axis=0)
        if inner.all():
            return kept
        ends = ends[:, inner]


def _subgraph_hashes(graph: Connectivity, kept: Flags) -> Integers:
    """Of the kept atoms of each molecule, coloured by element and by their degree in the whole molecule."""
    colours = 2 + graph.elements + 128 * graph.degrees()
    by_molecule = kept.reshape(graph.count, graph.size)
    sizes, places = by_molecule.sum(axis=1), by_molecule.cumsum(axis=1).ravel() - 1
    inner = kept[graph.first] & kept[graph.second]
    owners, first, second = graph.first[inner] // graph.size, places[graph.first[inner]], places[graph.second[inner]]

    hashes = np.zeros(graph.count, np.int64)
    for size in np.unique(sizes[sizes > 0]).tolist():
        chosen = sizes == size
        bonds = np.flatnonzero(chosen[owners])
        slots = (chosen.cumsum() - 1)[owners[bonds]]
        matrices = np.zeros((chosen.sum(), size, size), np.uint64)
        matrices[slots, first[bonds], second[bonds]] = matrices[slots, second[bonds], first[bonds]] = 1
        np.einsum("maa->ma", matrices)[:] = colours[(by_molecule & chosen[:, None]).ravel()].reshape(-1, size)
        hashes[chosen] = _refined_hashes(matrices)
    return hashes


def _refined_hashes(matrices: NDArray[np.uint64]) -> Integers:
    """Weisfeiler-Leman refinement of the colours of pairs of atoms, which tells rings apart as that of atoms cannot.

    Squaring a matrix of colours sums, for each pair, over every third atom. Each squaring sees twice as far.
    That is too slow for a large molecule, whose atoms alone are refined, a bond further in each round.
    """

    def small(colours: NDArray[np.uint64]) -> Floats:
        return (colours >> np.uint64(64 - _COLOUR_BITS)).view(np.int64).astype(float)

    if (size := matrices.shape[1]) > _MOST_ATOMS_BY_PAIRS:
        links, colours = matrices.astype(float), _scrambled(np.ones((len(matrices), size, 1), np.int64))
        for _ in range(_ROUNDS_BY_ATOMS):
            colours = _scrambled((links @ small(colours)).astype(np.int64))
    else:
        colours = _scrambled(matrices)
        for _ in range(max(size - 2, 1).bit_length()):
            pairs = small(colours)
            colours = _scrambled((pairs @ pairs).astype(np.int64))
    return colours.sum(axis=(1, 2)).view(np.int64)


def _scrambled(values: Integers) -> NDArray[np.uint64]:
    """A hash of each 64-bit integer, whose upper bits are the most random."""
    hashes = values.view(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    hashes ^= hashes >> np.uint64(32)
    hashes *= np.uint64(0xD6E8FEB86659FD93)
    return hashes


def smiles_graphs(levels: Sequence[str]) -> Integers:
    """A hash of each canonical SMILES, shared by its stereoisomers, isotopologues, protonation states and salts."""
    return _text_hashes(_parent(smiles) if _DECORATED.search(smiles) else smiles for smiles in levels)


def scaffolds(levels: Sequence[str]) -> Integers:
    """A hash of each SMILES's Bemis-Murcko scaffold, without stereochemistry. All without a ring share one."""
    from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles

    # Of the parent, so that the rows of one molecule never have two scaffolds.
    parents = (_parent(smiles) if _DECORATED.search(smiles) else smiles for smiles in levels)
    return _text_hashes(MurckoScaffoldSmiles(smiles) if smiles else "" for smiles in parents)


def _text_hashes(texts: Iterable[str]) -> Integers:
    return np.fromiter((xxh3_64_intdigest(text.encode()) for text in texts), np.uint64).view(np.int64)


@cache
def _standardisers() -> tuple[Callable, Callable]:
    from rdkit.Chem.MolStandardize.rdMolStandardize import Uncharger
    from rdkit.Chem.SaltRemover import SaltRemover

    return SaltRemover().StripMol, Uncharger(force=True).uncharge


def _parent(smiles: str) -> str:
    """The neutral molecule without RDKit's usual counter-ions and water. A mixture keeps each component once."""
    from rdkit import Chem, rdBase

    strip_salts, uncharge = _standardisers()
    with rdBase.BlockLogs():
        molecule = Chem.MolFromSmiles(_ISOTOPES_AND_MAPS.sub("", smiles))
        Chem.RemoveStereochemistry(molecule)
        if "." in smiles:
            molecule = strip_salts(molecule, dontRemoveEverything=True)
        fragments = Chem.MolToSmiles(Chem.RemoveHs(uncharge(molecule))).split(".")
    return ".".join(dict.fromkeys(fragments))


def near_copies(features: Floats) -> Integers:
    """A group for each row, numbered as they first appear. Rows share one if they are near-copies, or equal."""
    # Every column gets the same spread, so none can hide the others. One that varies only by rounding gets none.
    lowest, highest = features.min(axis=0), features.max(axis=0)
    varies = highest - lowest > 1e-12 * np.maximum(abs(lowest), abs(highest))
    if not varies.any():
        return np.zeros(len(features), int)
    blocks = spans(len(features), max(1, BATCH_PAIRS // features.shape[1]))
    scales = varies / np.where(varies, highest - lowest, 1)
    means = sum(((features[rows] - lowest) * scales).sum(axis=0) for rows in blocks) / len(features)
    variances = sum((((features[rows] - lowest) * scales - means) ** 2).sum(axis=0) for rows in blocks) / len(features)
    scales = scales / np.sqrt(np.where(varies, variances, 1))

    def sketch(width: int) -> Floats:
        """The scaled rows in fewer dimensions, at about the same distances."""
        projection = np.diag(scales)
        if len(scales) > width:
            projection = scales[:, None] * np.random.default_rng(0).normal(size=(len(scales), width)) / np.sqrt(width)
        return np.concatenate([(features[rows] - lowest) @ projection for rows in blocks])

    def are_close(first: Integers, second: Integers) -> Flags:
        parts = spans(len(first), blocks[0].stop)
        steps = ((features[first[part]] - features[second[part]]) * scales for part in parts)
        return np.concatenate([np.linalg.norm(step, axis=1) <= radius for step in steps])

    radius = _copy_radius(sketch(_PROBING_WIDTH))
    return group_by_leader(sketch(_SEARCHING_WIDTH), 1.5 * radius, 2, are_close)


def _copy_radius(points: Floats) -> float:
    """How far apart near-copies lie, judged by the gaps in a few rows' sorted distances to all the others."""
    rounding = 1e-11 * float(np.abs(points).max())
    points = points[np.unique(np.round(points.sum(axis=1) / rounding), return_index=True)[1]]
    # A few large clusters are the shape of the data, and no copies.
    most = min(MOST_COPIES, len(points) // 10)
    if most < 2:
        return rounding
    probes = points[np.random.default_rng(0).choice(len(points), min(_PROBES, len(points)), replace=False)]
    norms = np.einsum("rx,rx->r", points, points)

    def nearest(part: slice) -> Floats:
        rows = np.argpartition(norms - 2 * probes[part] @ points.T, most)[:, : most + 1]
        return np.sort(np.linalg.norm(points[rows] - probes[part, None], axis=2))[:, 1:]

    distances = np.maximum(np.concatenate([*thread_map(nearest, spans(len(probes), 10))]), rounding)

    # Among independent rows in d dimensions, k log(r[k + 1] / r[k]) is exponential with mean 1 / d.
    gaps, ranks = np.diff(np.log(distances)), np.arange(1, most)
    dimensions = np.log(2) / max(np.median(gaps * ranks), 1e-3)
    chance = len(probes) * np.sum(float(COPY_GAP) ** (-ranks * dimensions))
    copied = np.flatnonzero(gaps.max(axis=1) > np.log(COPY_GAP))
    if len(copied) < _LEAST_PROBES + _BEYOND_CHANCE * chance:
        return rounding
    # The outermost gap, as copies may have closer copies of their own.
    last = ((gaps[copied] > np.log(COPY_GAP)) * ranks).argmax(axis=1)
    within, spacing = np.quantile(distances[copied, last], 0.9), np.median(distances[copied, last + 1])
    return float(np.clip(3 * within, spacing / 10, spacing / 4))
