"""Groups of related rows, duplicates, and the kind of a geometry."""

from contextlib import suppress
from dataclasses import replace
from itertools import product

import ase.build
import numpy as np
import pandas as pd
import pytest
from rdkit import Chem
from rdkit.Chem import AllChem, rdDetermineBonds
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from scipy.spatial.distance import pdist
from scipy.spatial.transform import Rotation

from onekernel.data.dataset import Molecules
from onekernel.data.sparse import Descriptions, SparseRows
from onekernel.data.storage import load, save
from onekernel.inputs.sources import Source, read_dataset
from onekernel.methods.duplicates import group_by_leader, group_duplicates, repeats
from onekernel.methods.geometry_kind import GeometryKind
from onekernel.methods.molecule_groups import bond_graphs, near_copies, scaffolds, scaffolds_of, smiles_graphs


def packed(frames):
    """Molecules from pairs of atomic numbers and positions."""
    numbers, positions = zip(*frames, strict=True)
    sizes, none = np.array([len(own) for own in numbers]), np.zeros(len(numbers))
    return Molecules(sizes, np.concatenate(numbers).astype(np.uint8), np.concatenate(positions), none, none)


def embedded(smiles, seed=1):
    molecule = Chem.AddHs(Chem.MolFromSmiles(smiles))
    AllChem.EmbedMolecule(molecule, randomSeed=seed)
    AllChem.MMFFOptimizeMolecule(molecule)
    return np.array([atom.GetAtomicNum() for atom in molecule.GetAtoms()]), molecule.GetConformer().GetPositions()


def in_rdkit(atoms):
    molecule, conformer = Chem.RWMol(), Chem.Conformer(len(atoms))
    for number in atoms.numbers.tolist():
        molecule.AddAtom(Chem.Atom(number))
    conformer.SetPositions(atoms.positions)
    molecule.AddConformer(conformer)
    return molecule


def numbered(values):
    return pd.factorize(np.asarray(values))[0].tolist()


def described(*matrices):
    return Descriptions([SparseRows.from_dense(matrix) for matrix in matrices])


def read(path, **options):
    return read_dataset(Source(str(path), id="position", properties=[], **options))


@pytest.fixture(scope="module")
def sample(molecules):
    return packed((atoms.numbers, atoms.positions) for atoms in molecules)


def test_bond_graphs_part_molecules_as_rdkit_does(molecules, sample):
    def connectivity(atoms):
        molecule = in_rdkit(atoms)
        rdDetermineBonds.DetermineConnectivity(molecule)
        return Chem.MolToSmiles(molecule, isomericSmiles=False)

    assert numbered(bond_graphs(sample)) == numbered([connectivity(atoms) for atoms in molecules])


def test_bond_graphs_ignore_order_pose_charge_and_heat(molecules, sample):
    rng = np.random.default_rng(0)

    def shaken(atoms):
        order = rng.permutation(len(atoms))
        moved = Rotation.random(random_state=rng).apply(atoms.positions[order]) + 1000
        return atoms.numbers[order], moved + rng.normal(0, 0.05, moved.shape)

    hot = packed(shaken(atoms) for atoms in molecules[::-1])
    assert np.mean(bond_graphs(replace(hot, charges=hot.charges + 1))[::-1] == bond_graphs(sample)) > 0.98


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("C1CCC2CCCCC2C1", "C1CCC(C1)C1CCCC1"),  # decalin and bicyclopentyl
        ("C12C3C4C1C5C2C3C45", "C12C3C1C4C5C4C3C25"),  # cubane and cuneane
        ("CC(=O)C", "CC(O)=C"),
        ("CCCCCCCCCCC(C)CCCCCCCCCCCC", "CCCCCCCCCCCC(C)CCCCCCCCCCC"),
    ],
)
def test_isomers_have_their_own_graphs_and_conformers_do_not(one, other):
    assert numbered(bond_graphs(packed([embedded(one), embedded(other), embedded(one, seed=2)]))) == [0, 1, 0]


def test_large_isomers_have_their_own_graphs_in_any_order_of_atoms():
    def branched_chain(branch, seed):
        positions = np.vstack([np.outer(np.arange(300), [1.5, 0, 0]), [1.5 * branch, 1.5, 0]])
        return np.full(301, 6), np.random.default_rng(seed).permutation(positions)

    chains = [branched_chain(branch, seed) for seed, branch in enumerate([20, 21, 20, 279])]
    assert numbered(bond_graphs(packed(chains))) == [0, 1, 0, 0]


def test_atoms_and_molecules_of_hydrogen_have_graphs():
    frames = [ase.build.molecule(name) for name in ("H", "H2", "O", "OH", "H2O", "Na2", "H2")]
    assert numbered(bond_graphs(packed((a.numbers, a.positions) for a in frames))) == [0, 1, 2, 3, 4, 5, 1]


def test_real_conformers_and_frames_share_their_graph(shared_data):
    conformers = read(shared_data / "conformers" / "druglike.xyz.gz", labels=["compound"])
    assert numbered(bond_graphs(conformers.molecules)) == numbered(conformers.labels["compound"].codes)
    assert len(set(bond_graphs(read(shared_data / "conformers" / "acetylacetone_300K.xyz.gz").molecules))) == 1


def test_a_complex_keeps_its_graph_in_a_higher_spin_state():
    def hexaaqua(length):
        frames = [([26], np.zeros((1, 3)))]
        for axis in np.vstack([np.eye(3), -np.eye(3)]):
            side = 0.77 * np.roll(axis, 1)
            frames.append(
                ([8, 1, 1], np.outer([length, length + 0.58, length + 0.58], axis) + np.outer([0, 1, -1], side))
            )
        return [np.concatenate(part) for part in zip(*frames, strict=True)]

    assert numbered(bond_graphs(packed(map(hexaaqua, (1.9, 2.3, 3.5))))) == [0, 0, 1]


def test_smiles_of_one_parent_share_a_graph_and_a_scaffold():
    families = [
        ["CC(N)C(=O)O", "C[C@H](N)C(=O)O", "C[C@@H]([NH3+])C(=O)[O-]", "[13CH3]C(N)C(=O)O", "CC(N)C(=O)O.Cl"],
        ["CC=CC", "C/C=C/C", "C/C=C\\C", "[2H]C(C)=CC"],
        ["CC(=O)O", "CC(=O)[O-].[Na+]", "CC(=O)[O-].CC(=O)[O-].[Ca+2]"],
        ["c1ccncc1", "c1cc[nH+]cc1.[Cl-]", "c1ccncc1.Cc1ccc(cc1)S(=O)(=O)O", "c1cc[n:1]cc1"],
        ["CC(=N)CC", "[H]/N=C(/C)CC"],
        ["CCO", "CCO.O"],
        ["CCO.c1ccccc1"],
        ["c1ccccc1"],
        ["O"],
    ]
    levels = [Chem.CanonSmiles(smiles) for family in families for smiles in family]
    expected = [place for place, family in enumerate(families) for _ in family]
    assert numbered(smiles_graphs(levels)) == expected
    assert len({*zip(expected, scaffolds(levels), strict=True)}) == len(families)


def test_scaffolds_from_smiles_and_from_coordinates_are_bemis_and_murckos():
    smiles = ["CCO", "CCCC#N", "Cc1ccccc1", "OCCc1ccccc1Cl", "CC1CCCCC1", "Cc1ccncc1", "c1ccccc1Cc1ccccc1"]
    smiles += ["c1ccccc1C(C)c1ccccc1O", "c1ccccc1CCc1ccccc1", "C1CCC2CCCCC2C1", "C1CCC(C1)C1CCCC1"]
    expected = numbered([MurckoScaffoldSmiles(text) for text in smiles])
    assert expected == [0, 0, 1, 1, 2, 3, 4, 4, 5, 6, 7]
    assert numbered(scaffolds([Chem.CanonSmiles(text) for text in smiles])) == expected
    assert numbered(scaffolds_of(packed(map(embedded, smiles)))) == expected


@pytest.mark.parametrize(("width", "copies"), [(4, 2), (10, 3), (200, 2), (30, 40)])
def test_near_copies_are_found_whatever_the_scales(width, copies):
    rng = np.random.default_rng(0)
    origins = rng.permutation(np.repeat(np.arange(1200 // copies), copies))
    features = rng.normal(size=(1200, width))[origins] + rng.normal(0, 1e-3, (1200, width))
    features[:, 0] = np.exp(20 * features[:, 0])
    features[:, 1:] *= np.geomspace(1e-20, 1e20, width - 1)
    found = near_copies(features)
    assert len({*zip(found, origins, strict=True)}) == len(set(found)) <= 1.01 * 1200 / copies


@pytest.mark.parametrize("kind", ["line", "plane", "wide", "skewed", "grid", "narrow grid", "scan", "decades", "two"])
def test_rows_that_are_no_copies_stay_single(kind):
    rng, steps = np.random.default_rng(0), np.linspace(0, 6, 1000)
    features = {
        "line": rng.random((1000, 1)),
        "plane": rng.random((1000, 2)),
        "wide": rng.normal(size=(1000, 100)),
        "skewed": np.exp(3 * rng.normal(size=(1000, 3))),
        "grid": np.array([*product(range(10), repeat=3)], float),
        "narrow grid": np.array([*product(range(300), range(3))], float),
        "scan": np.column_stack([np.sin(steps), np.cos(steps), steps**2]),
        "decades": np.array([*product(10.0 ** np.arange(4), range(50))]),
        "two": np.eye(2),
    }[kind]
    assert near_copies(features).tolist() == list(range(len(features)))


def leaders_by_brute_force(count, same):
    leaders, groups = [], []
    for row in range(count):
        groups.append(next((group for group, leader in enumerate(leaders) if same(leader, row)), len(leaders)))
        leaders += [row] * (groups[-1] == len(leaders))
    return groups


@pytest.mark.parametrize("norm", [1, 2])
def test_duplicates_are_those_of_the_definition(norm):
    rng = np.random.default_rng(norm)
    start = rng.normal(size=(6, 3))
    walk = start + np.cumsum(rng.normal(0, 6e-5, (200, 6, 3)), axis=0)
    others = rng.normal(size=(30, 6, 3))[rng.integers(30, size=100)] + rng.normal(0, 2e-4, (100, 6, 3))
    frames = rng.permutation(np.concatenate([walk, others, walk[:20], -others[:20]]))
    lengths = np.sort([pdist(frame) for frame in frames])
    rows, states = np.exp(-lengths), rng.integers(2, size=(len(frames), 1))
    molecules = packed((np.full(6, 6), frame) for frame in frames)

    for tolerance in (1e-4, 1e-3):
        radius = tolerance * np.median(np.linalg.norm(rows, norm, axis=1))

        def same(a, b, radius=radius):
            close = np.linalg.norm(rows[a] - rows[b], norm) <= radius and states[a] == states[b]
            return close and abs(lengths[a] - lengths[b]).max() <= 1e-3

        expected = leaders_by_brute_force(len(frames), same)
        assert 40 < max(expected) < 300
        assert group_duplicates(described(rows, states), tolerance, norm, molecules).tolist() == expected


def test_a_huge_column_hides_no_difference_and_rounding_makes_none():
    rows = np.array(
        [
            [1e30, 0.3, 0, 1e-20],
            [1e30, 0.4, 0, 1e-20],
            [1e30, 0.3, 0, 2e-20],
            [1e30 * (1 + 1e-15), 0.1 + 0.2, 0.1 + 0.2 - 0.3, 1e-20],
            [1, 0, 1, 0],
            [2, 0, 1, 0],
            [0, 0, 0, 0],
            [0, 0, 0, 0],
        ]
    )
    assert group_duplicates(described(rows), 0, 2, None).tolist() == [0, 1, 2, 0, 3, 4, 5, 5]
    training, queries = described(rows[[0, 4]]), described(rows)
    assert np.flatnonzero(repeats(training, np.repeat([0, 1], 4), queries, 0, 2)).tolist() == [0, 3, 4]


def test_repeats_go_by_the_tolerance_by_keys_and_by_every_channel():
    training = described(np.array([[3.0, 4], [4, 3]]), np.ones((2, 1)))
    near = np.array([[4, 3.004, 0], [4, 3.006, 0], [4, 3, 0.006], [4, 3, 0]])
    queries = Descriptions(
        [SparseRows.from_dense(near, np.array([1, 0, 7])), SparseRows.from_dense(np.array([[1], [1], [1], [2]]))]
    )
    assert repeats(training, np.zeros(4, int), queries, 1e-3, 2).tolist() == [True, False, False, False]


@pytest.mark.parametrize("step", [0, 1e-9, 0.01, 0.3])
def test_tiny_steps_and_many_copies_take_few_comparisons(step):
    points, compared = np.arange(3000)[:, None] * step, []

    def are_close(first, second):
        compared.append(len(first))
        return abs(points[first] - points[second])[:, 0] < 0.995

    groups = group_by_leader(points, 2, 2, are_close)
    assert np.array_equal(groups, np.arange(3000) // {0.01: 100, 0.3: 4}.get(step, 3000))
    assert sum(compared) < 10 * len(points)


@pytest.fixture(scope="module")
def geometries(molecules, sample):
    """A fit to 400 DFT geometries, 400 more of them, and 60 of those relaxed with each force field."""
    order = np.random.default_rng(0).permutation(len(sample))
    training, relaxed = sample.take(order[:400]), {"MMFF": [], "UFF": []}
    for row, method in product(order[400:460], relaxed):
        molecule = in_rdkit(molecules[row])
        with suppress(ValueError):  # RDKit finds no bond orders for a few
            rdDetermineBonds.DetermineBonds(molecule)
            if getattr(AllChem, f"{method}OptimizeMolecule")(molecule, maxIters=2000) == 0:
                relaxed[method].append((molecules[row].numbers, molecule.GetConformer().GetPositions()))
    sets = {method: packed(frames) for method, frames in relaxed.items()} | {"DFT": sample.take(order[400:800])}
    return GeometryKind.fit(training, bond_graphs(training)), sets


@pytest.mark.parametrize("method", ["MMFF", "UFF"])
def test_force_field_geometries_are_marked_alone_in_a_file_and_in_a_mixture(method, geometries):
    kind, sets = geometries
    scores, own = kind.scores(sets[method]), kind.scores(sets["DFT"])[:200]
    assert np.mean([kind.foreign(score[None]) for score in scores]) > 0.5
    assert kind.foreign(scores[:20]).mean() >= 0.95
    mixture = kind.foreign(np.concatenate([own, scores]))
    assert mixture[200:].mean() > 0.85 and mixture[:200].mean() < 0.07


def test_the_training_sets_kind_is_left_alone(geometries):
    kind, sets = geometries
    scores = kind.scores(sets["DFT"])
    assert kind.foreign(scores).mean() <= 0.01
    # Many frames of one somewhat unusual molecule prove no more than one does.
    unusual = scores[np.argmin(abs(scores[:, 0] - 2.3))]
    assert unusual[0] > 2 and not kind.foreign(np.tile(unusual, (50, 1))).any()


def test_scores_depend_on_no_order_pose_batch_or_storage(geometries, tmp_path):
    kind, sets = geometries
    own, rng = sets["DFT"], np.random.default_rng(0)
    save(tmp_path / "kind.h5", "model", kind)
    atoms = [start + rng.permutation(size) for start, size in zip(own.starts, own.sizes, strict=True)]
    moved = packed((own.numbers[order], 5 - own.positions[order]) for order in atoms[::-1] * 2)
    scores = load(tmp_path / "kind.h5", "model").scores(moved)
    np.testing.assert_allclose(scores[: len(own)][::-1], kind.scores(own), atol=1e-4)
    np.testing.assert_allclose(scores[: len(own)], scores[len(own) :], atol=1e-4)


def test_what_cannot_be_judged_is_not_marked(geometries, sample):
    kind, _ = geometries
    strangers = packed((a.numbers, a.positions) for a in map(ase.build.molecule, ("Na2", "SiH4", "H")))
    for rows in (slice(None), slice(2, 3), slice(0)):
        queries = strangers.take(rows)
        assert kind.foreign(kind.scores(queries)).tolist() == [False] * len(queries)
    assert GeometryKind.fit(sample.take(slice(30)), np.arange(30)) is None
    assert GeometryKind.fit(strangers.take(np.full(100, 2)), np.zeros(100, int)) is None


def test_a_rigid_scan_accepts_rounded_frames_and_judges_no_other_molecule(sample):
    scan = [ase.build.molecule("CH3CH2OH") for _ in range(120)]
    for step, atoms in enumerate(scan):
        atoms.set_dihedral(0, 1, 2, 3, 3 * step)
    frames = packed((atoms.numbers, atoms.positions) for atoms in scan)
    kind = GeometryKind.fit(frames, bond_graphs(frames))
    for positions, expected in ((frames.positions.round(3), False), (1.01 * frames.positions, True)):
        assert set(kind.foreign(kind.scores(replace(frames, positions=positions)))) == {expected}
    assert kind.foreign(kind.scores(sample.take(slice(100)))).mean() < 0.1


@pytest.mark.parametrize(
    ("name", "known"),
    [("conformers/druglike", 1954), ("conformers/acetylacetone_300K", 250), ("complexes/training", 0)],
)
def test_new_conformers_frames_and_ligands_are_of_their_own_kind(name, known, shared_data):
    every = read(shared_data / f"{name}.xyz.gz").molecules
    training, new = every.take(slice(known or None)), every.take(slice(known, None))
    if not known:
        new = read(shared_data / "complexes" / "new_ligands.xyz.gz").molecules
    kind = GeometryKind.fit(training, bond_graphs(training))
    scores = kind.scores(new)
    assert np.isfinite(scores).mean() > 0.95 and kind.foreign(scores).mean() <= 0.01
