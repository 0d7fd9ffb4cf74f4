"""From SMILES to predictions, through whole commands."""

import itertools

import ase.io
import numpy as np
import pandas as pd
import pytest
from rdkit import Chem
from rdkit.Chem import Crippen
from rdkit.Chem.Scaffolds.MurckoScaffold import MurckoScaffoldSmiles
from support import MPICH, OPEN_MPI, assert_same, metrics, predictions, run_file, table

import onekernel
from onekernel.engine.signals import stop_requested
from onekernel.estimators import KernelRegressor
from onekernel.model import describing

RINGS = [
    *("c1ccccc1", "c1ccncc1", "C1CCCCC1", "c1ccoc1", "c1ccsc1", "C1CCOC1", "C1CCNC1", "c1cncnc1", "C1CC1", "C1CCC1"),
    *("c1ccc2ccccc2c1", "C1CCOCC1", "c1cc[nH]c1", "C1CCCC1", "c1cnccn1"),
]
GROUPS = [
    "C",
    "CC",
    "CCC",
    "O",
    "N",
    "F",
    "Cl",
    "CO",
    "OC",
    "N#C",
    "CC(=O)",
    "OC(=O)",
    "CN",
    "FC(F)(F)",
    "CS",
    "NC(=O)",
]


@pytest.fixture(scope="module")
def compounds():
    """A property that no descriptor holds, but that follows the structure."""
    smiles = [group + ring for ring, group in itertools.product(RINGS, GROUPS)]
    molecules = list(map(Chem.MolFromSmiles, smiles))
    values = [
        np.tanh(Crippen.MolLogP(m) - 1) + 0.3 * sum(a.GetIsAromatic() for a in m.GetAtoms()) ** 0.5 for m in molecules
    ]
    return pd.DataFrame({"SMILES": smiles, "y": values}).sample(frac=1, random_state=0).reset_index(drop=True)


def smiles_run(folder, rows, name="run", *, train=180, data=None, **settings):
    rows.to_csv(folder / f"{name}.csv", index=False)
    data = {"source": f"{name}.csv", "properties": None} | (data or {})
    return run_file(folder, name, train=train, data=data, **{"descriptor": None} | settings)


def respelt(smiles):
    return Chem.MolToRandomSmilesVect(Chem.MolFromSmiles(smiles), 1, randomSeed=7)[0]


@pytest.fixture(scope="module")
def trained(compounds, tmp_path_factory):
    return onekernel.run(smiles_run(tmp_path_factory.mktemp("smiles"), compounds))


def test_a_table_of_smiles_needs_no_setting_and_predicts_a_library(trained, compounds, cli, tmp_path):
    assert trained.metrics["descriptor"] == "graph" and trained.metrics["test"]["y"]["r2"] > 0.95
    lines = [f" {respelt(smiles)} name{row}" for row, smiles in enumerate(compounds.SMILES[180:])]
    (tmp_path / "library.smi").write_text("\n".join([*lines, "C1CC bad", "CB(O)O boron", "C[N+](C)(C)C ion"]))
    cli("predict", trained.folder, tmp_path / "library.smi", "-o", tmp_path / "p.csv", "--uncertainty")
    found = table(tmp_path / "p.csv")
    assert_same(found.y[:60], predictions(trained.folder).y)
    assert found.status["bad"].startswith("failed: ")
    assert found.status[-2:].tolist() == ["unseen element B", "unseen state"]
    assert found[["y", "y_ci95"]].isna().all(axis=1).tolist() == [False] * 60 + [True, False, True]
    assert len(pd.read_csv(trained.folder / "training.csv")) == 180


def test_python_takes_strings_molecules_and_frames(trained, compounds):
    queries, expected = compounds.SMILES[180:190], predictions(trained.folder).y[:10]
    for given in list(queries), queries, list(map(Chem.MolFromSmiles, queries)), compounds[180:190]:
        assert_same(trained.predict(given).y, expected)
    assert trained.predict(queries[180]).y[0] == pytest.approx(expected.iloc[0])
    assert_same(KernelRegressor().fit(compounds.SMILES[:180], compounds.y[:180]).predict(queries), expected, 1e-6)


def test_a_bad_smiles_in_training_is_an_error_or_is_skipped(compounds, cli, tmp_path):
    rows = compounds[:60].replace({compounds.SMILES[4]: "c1ccc1("})
    path = smiles_run(tmp_path, rows, train=None)
    printed = cli("run", path, status=2)
    assert "line 6" in printed and "bad_rows" in printed
    cli("run", path, "--set", "data.bad_rows=skip")
    assert (metrics(tmp_path / "run")["train"], [row["id"] for row in metrics(tmp_path / "run")["skipped"]]) == (
        59,
        ["5"],
    )
    rows[["y"]].rename(columns={"y": "again"}).to_csv(tmp_path / "v.csv", index=False)
    cli("add-property", tmp_path / "run", tmp_path / "v.csv", "--id", "position")
    found = onekernel.load(tmp_path / "run").predict(compounds[60:80])
    assert_same(found.again, found.y, 1e-6)


def test_no_scaffold_is_on_both_sides_of_a_scaffold_split(compounds, tmp_path):
    model = onekernel.run(smiles_run(tmp_path, compounds, split={"train": 0.8, "by": "scaffold"}))
    scaffolds = compounds.SMILES.map(MurckoScaffoldSmiles)
    is_test = compounds.index.isin(predictions(model.folder).index.astype(int) - 1)
    assert is_test.sum() == 48 and not set(scaffolds[is_test]) & set(scaffolds[~is_test])
    assert model.metrics["loo"]["y"]["mae"] > model.metrics["loo_by_row"]["y"]["mae"]


@pytest.mark.mpi
@pytest.mark.parametrize(("stack", "ranks"), [(OPEN_MPI, 3), (MPICH, 2)], ids=["openmpi", "mpich"])
def test_a_sum_of_kernels_on_several_ranks(stack, ranks, trained, compounds, tmp_path):
    stack.run(ranks, "run", smiles_run(tmp_path, compounds))
    assert_same(predictions(tmp_path / "run").y, predictions(trained.folder).y, 1e-5)
    assert predictions(tmp_path / "run").status.equals(predictions(trained.folder).status)


def test_rebuilt_geometries_serve_coordinates_and_smiles_alike(molecules, cli, tmp_path):
    ase.io.write(tmp_path / "m.xyz", molecules[:70])
    data = {"source": "m.xyz", "properties": ["U0"]}
    given = onekernel.run(run_file(tmp_path, "given", train=60, data=data, descriptor=None))
    with pytest.raises(onekernel.InputError, match=r"data\.geometry: rebuilt"):
        given.predict(["CCO"])
    model = onekernel.run(run_file(tmp_path, train=60, data=data | {"geometry": "rebuilt"}, descriptor="histogram"))
    shaken = [atoms.copy() for atoms in molecules[60:70]]
    for atoms in shaken:
        atoms.rattle(0.01)
    assert_same(model.predict(shaken).U0, predictions(model.folder).U0)
    smiles = pd.read_csv(model.folder / "training.csv").smiles[:10]
    assert_same(model.predict(list(map(respelt, smiles))).U0, model.predict(molecules[:10]).U0)


@pytest.fixture(scope="module")
def solvation(compounds):
    rng = np.random.default_rng(0)
    lines = {f"solvent {n}": (rng.normal(), rng.uniform(0.5, 2)) for n in range(5)}
    rows = [
        (smiles, name, a + b * y + rng.normal(0, 0.02))
        for smiles, y in compounds[:120].to_numpy()
        for name, (a, b) in lines.items()
    ]
    return pd.DataFrame(rows, columns=["solute", "solvent", "dG"])


@pytest.mark.parametrize("by", ["auto", "molecule"])
def test_under_hip_a_solute_that_was_never_measured_is_predicted_from_its_structure(by, solvation, tmp_path):
    known, new = solvation[:450].sample(frac=0.8, random_state=0), solvation[450:]
    settings = {"baseline": {"hip": {"rho": "solvent", "sigma": "solute"}}, "split": {"by": by}}
    model = onekernel.run(smiles_run(tmp_path, known, data={"smiles": "solute"}, **settings))
    found = model.predict(new, uncertainty=True)
    errors = (found.dG - new.dG).abs()
    assert set(found.status) == {"unseen label"}
    assert errors.mean() < 0.3 * (new.dG - new.groupby("solvent").dG.transform("mean")).abs().mean()
    assert (errors <= found.dG_ci95).mean() > 0.85
    cells = solvation[:450].drop(known.index)
    assert (model.predict(cells).dG - cells.dG).abs().median() < 0.03


def test_several_molecules_and_a_feature_in_one_row(compounds, tmp_path):
    rng = np.random.default_rng(0)
    first, second, heat = rng.integers(30, size=300), rng.integers(30, 45, size=300), rng.random(300)
    y = compounds.y.to_numpy()
    rows = pd.DataFrame(
        {"a": compounds.SMILES[first].to_numpy(), "b": compounds.SMILES[second].to_numpy(), "T": 300 + 50 * heat}
    )
    model = onekernel.run(
        smiles_run(
            tmp_path,
            rows.assign(y=y[first] * (1 + y[second]) + 2 * heat),
            train=240,
            data={"smiles": ["a", "b"], "features": ["T"]},
        )
    )
    assert model.metrics["descriptor"] == "graph + features" and model.metrics["test"]["y"]["r2"] > 0.95


def test_a_restart_keeps_the_molecules_that_were_described(compounds, cli, tmp_path, monkeypatch):
    described, original = [], describing.Describer._new_molecules

    def stopping(self, smiles):
        described.extend(smiles)
        if len(described) == 30:
            stop_requested.set()
        return original(self, smiles)

    path = smiles_run(tmp_path, compounds, train=None)
    monkeypatch.setattr(describing, "batch_rows", lambda recipe: 30)
    monkeypatch.setattr(describing.Describer, "_new_molecules", stopping)
    monkeypatch.setattr("onekernel.commands.admission.job_size", lambda draft: None)  # which describes a sample
    cli("run", path, status=75)
    assert len(described) == 30
    cli("run", path)
    assert len(described) == len(set(described)) == 240


def test_a_job_prepared_with_another_library_is_prepared_again(compounds, cli, tmp_path, monkeypatch):
    path = smiles_run(tmp_path, compounds[:60], train=50)
    with monkeypatch.context() as earlier:
        earlier.setattr("onekernel.model.probes.version", lambda name: "2020.1")
        cli("prepare", path)
    assert "prepared with rdkit 2020.1" in cli("run", path)
    assert metrics(tmp_path / "run")["versions"]["rdkit"] != "2020.1"


def test_submit_leaves_costly_molecules_to_the_job(compounds, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("onekernel.cluster.script.submit", lambda *_: "41")
    job = {"site": "slurm", "nodes": 1, "walltime": "30min"}
    cli("run", smiles_run(tmp_path, compounds[:60], train=40))
    path = smiles_run(tmp_path, compounds[:60], train=50, job=job)
    assert "Submitted job 41" in cli("submit", path, "--force")
    assert metrics(tmp_path / "run")["train"] == 40 and not (tmp_path / "run" / "prepared.h5").exists()
    cli("run", path)  # as the job script has it, without --force
    assert metrics(tmp_path / "run")["train"] == 50


def test_a_library_that_describes_differently_is_refused(trained, monkeypatch):
    original = describing.Describer._new_molecules

    def drifted(self, smiles):
        found = original(self, smiles)
        found.descriptions.channels[0].values[::7] *= 1.05
        return found

    monkeypatch.setattr(describing.Describer, "_new_molecules", drifted)
    with pytest.raises(onekernel.InputError, match=f"pip install rdkit=={trained.metrics['versions']['rdkit']}"):
        onekernel.load(trained.folder).predict("CCO")


@pytest.mark.parametrize("descriptor", [None, "none"])
def test_queries_may_spell_and_name_their_smiles_otherwise(descriptor, solvation, cli, tmp_path):
    settings = {"baseline": {"hip": {"rho": "solvent", "sigma": "solute"}}, "descriptor": descriptor, "train": None}
    model = onekernel.run(smiles_run(tmp_path, solvation[:150], data={"smiles": "solute"}, **settings))
    queries = solvation[:150].assign(structure=lambda rows: rows.solute.map(respelt)).drop(columns="solute")
    queries.to_csv(tmp_path / "q.csv", index=False)
    cli("predict", model.folder, tmp_path / "q.csv", "--smiles", "structure", "-o", tmp_path / "p.csv")
    assert set(table(tmp_path / "p.csv").status) == {"ok"}
    assert_same(table(tmp_path / "p.csv").dG, model.predict(solvation[:150]).dG)


def test_the_estimator_minds_its_columns(compounds):
    rows = pd.DataFrame({"a": compounds.SMILES[:60], "b": ["O", "CO"] * 30, "T": np.arange(60.0)})
    fitted = KernelRegressor().fit(rows, compounds.y[:60])
    with pytest.raises(ValueError, match="order"):
        fitted.predict(rows[["b", "a", "T"]])
    as_lists = rows.to_numpy().tolist()
    assert_same(KernelRegressor().fit(as_lists, compounds.y[:60]).predict(as_lists), fitted.predict(rows))
    assert KernelRegressor().fit(list(rows.a), compounds.y[:60]).predict("CCO").shape == (1,)
