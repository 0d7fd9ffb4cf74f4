"""Rounds of work: `suggest`, `add-rows`, and the neighbours behind a prediction."""

import itertools
import shutil
from dataclasses import replace

import ase.io
import numpy as np
import oracle
import pandas as pd
import pytest
from ase.build import molecule
from support import OPEN_MPI, SAMPLE, assert_same, metrics, predictions, run_file, table

import onekernel
from onekernel.commands.add_rows import add_rows
from onekernel.data.xyz_writer import write_xyz
from onekernel.engine.world import World
from onekernel.inputs.sources import Source, read_dataset
from onekernel.methods.selection import most_informative
from onekernel.model.results import Results

NAMES = ["U0", "mu"]
SMOOTH = {"descriptor": "histogram", "kernel": {"name": "gaussian", "sigma": 40, "lambda": 1e-6}}


def on_molecules(folder, name, rows, **settings):
    ase.io.write(folder / f"{name}.xyz", rows)
    return onekernel.run(run_file(folder, name, train=None, data={"source": f"{name}.xyz"}, **settings))


def on_table(folder, name, rows, data, **settings):
    rows.to_csv(folder / f"{name}.csv", index=False)
    content = {"data": {"source": folder / f"{name}.csv"} | data, "split": {"shuffle": False}, "output": folder / name}
    return onekernel.run(content | settings)


def assert_same_model(grown, fresh, queries, names=NAMES):
    found, expected = (model.predict(queries, uncertainty=True) for model in (grown, fresh))
    assert_same(found[names], expected[names], 1e-6)
    assert found.status.equals(expected.status)
    for name in names:
        np.testing.assert_allclose(found[f"{name}_ci95"], expected[f"{name}_ci95"], rtol=5e-3)
        assert grown.metrics["loo"][name]["mae"] == pytest.approx(fresh.metrics["loo"][name]["mae"], rel=5e-3)


@pytest.mark.parametrize("settings", [SMOOTH, {"kernel": {"sigma": 1000}}], ids=["smooth", "paper"])
def test_twenty_rounds_equal_a_fresh_run(settings, molecules, tmp_path):
    grown = on_molecules(tmp_path, "grown", molecules[:600], **settings)
    for start in range(600, 800, 10):
        grown.add_rows(molecules[start : start + 10])
    assert_same_model(grown, on_molecules(tmp_path, "fresh", molecules[:800], **settings), molecules[2000:2100])
    assert len(ase.io.read(grown.folder / "training.xyz", ":")) == grown.metrics["train"] == 800


def test_new_elements_gaps_conformers_and_duplicates(molecules, tmp_path):
    rng, more = np.random.default_rng(0), [atoms.copy() for atoms in molecules[:60]]
    for place, atoms in enumerate(more):
        atoms.positions += rng.normal(0, 0.01 * (place > 2), atoms.positions.shape)
        atoms.info["id"] = f"new{place}"
        if place % 4 == 3:
            del atoms.info["mu"]
    thiol = molecule("CH3SH")
    thiol.info = {"id": "thiol", "U0": -450.0, "mu": 1.5}
    settings = SMOOTH | {"split": {"shuffle": False}}
    grown = on_molecules(tmp_path, "grown", molecules[:200], **settings)
    assert grown.predict(thiol).status[0] == "unseen element S"
    grown.add_rows([*more, thiol])
    fresh = on_molecules(tmp_path, "fresh", [*molecules[:200], *more, thiol], **settings)
    assert grown.metrics["held_out_by"] == "molecule" and len(grown.ids) == 258
    assert_same_model(grown, fresh, [*molecules[2000:2100], thiol])


@pytest.fixture(scope="module")
def yields():
    rng = np.random.default_rng(0)
    a, b, c = rng.normal(size=8), rng.normal(size=9), rng.normal(size=10)
    cells = [
        (f"a{i}", f"b{j}", f"c{k}", a[i] + b[j] * (1 + c[k] / 2) + c[k])
        for i, j, k in itertools.product(*map(range, (8, 9, 10)))
    ]
    return pd.DataFrame(cells, columns=["a", "b", "c", "y"]).sample(frac=1, random_state=0).reset_index(drop=True)


@pytest.mark.parametrize(
    "settings",
    [
        {"kernel": {"sigma": 8, "lambda": 0.01}},
        {"kernel": {"sigma": 8, "lambda": 0.01}, "baseline": {"hip": {"rho": "a", "sigma": ["b", "c"]}}},
        {"descriptor": "none", "baseline": {"hip": {"rho": "a", "sigma": ["b", "c"]}}},
    ],
    ids=["kernel", "delta", "hip"],
)
def test_a_table_grows_by_new_labels_and_replicates(settings, yields, cli, tmp_path):
    first, data = yields[:200].query("a != 'a0'"), {"labels": ["a", "b", "c"]}
    more = pd.concat([yields[200:260], first[:5].assign(y=lambda rows: rows.y + 0.1)])
    grown = on_table(tmp_path, "grown", first, data, **settings)
    more.to_csv(tmp_path / "more.csv", index=False)
    assert "1~2" in cli("add-rows", grown.folder, tmp_path / "more.csv")
    assert "the model has already" in cli("add-rows", grown.folder, tmp_path / "more.csv")
    fresh = on_table(tmp_path, "fresh", pd.concat([first, more]), data, **settings)
    assert_same_model(onekernel.load(grown.folder), fresh, yields[400:], ["y"])


def test_a_bad_value_cannot_be_added_but_can_be_queried(yields, tmp_path):
    grown = on_table(tmp_path, "grown", yields[:200], {"labels": ["a", "b", "c"]}, kernel={"sigma": 8, "lambda": 0.01})
    more = yields[200:202].assign(y=["1.5", "1.5 eV"])
    for arguments in [more], [more.drop(columns="y"), more[["y"]]]:
        with pytest.raises(onekernel.InputError, match=r"'y' is '1\.5 eV'"):
            grown.add_rows(*arguments)
    assert grown.predict(more).y.notna().all()


@pytest.mark.parametrize("ranks", [1, pytest.param(3, marks=pytest.mark.mpi)])
def test_added_test_rows_leave_the_test_set(ranks, molecules, tmp_path):
    ase.io.write(tmp_path / "more.xyz", molecules[600:650])
    grown = onekernel.run(run_file(tmp_path, **SMOOTH)).folder
    OPEN_MPI.run(ranks, "add-rows", grown, tmp_path / "more.xyz")
    fresh = onekernel.run(run_file(tmp_path, "fresh", train=650, **SMOOTH)).folder
    assert predictions(grown).index.equals(predictions(fresh).index)
    assert_same(predictions(grown)[NAMES].dropna(), predictions(fresh)[NAMES].dropna(), 1e-6)
    assert metrics(grown)["test"]["U0"]["mae"] == pytest.approx(metrics(fresh)["test"]["U0"]["mae"], rel=1e-4)


def test_a_failed_addition_leaves_the_old_model(molecules, cli, tmp_path, monkeypatch):
    folder = on_molecules(tmp_path, "run", molecules[:100]).folder
    before = {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}
    ase.io.write(tmp_path / "bare.xyz", [molecule("CH4")])
    assert "no value of U0, mu" in cli("add-rows", folder, tmp_path / "bare.xyz", status=2)
    cation = molecules[100].copy()
    cation.info["charge"] = 1
    ase.io.write(tmp_path / "cation.xyz", [cation])
    assert "another charge or spin" in cli("add-rows", folder, tmp_path / "cation.xyz", status=2)

    def interrupted(results, path):
        raise KeyboardInterrupt

    ase.io.write(tmp_path / "more.xyz", molecules[100:120])
    monkeypatch.setattr(Results, "save", interrupted)
    cli("add-rows", folder, tmp_path / "more.xyz", status=1)
    assert {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()} == before


def test_a_model_that_has_outgrown_its_settings_says_so(molecules, tmp_path):
    model = on_molecules(tmp_path, "run", molecules[:100], descriptor=None)
    model.add_rows(molecules[100:105])
    assert "A fresh run" not in " ".join(model.metrics["warnings"])
    model.add_rows(molecules[105:400])
    assert "A fresh run" in " ".join(model.metrics["warnings"])


def test_neighbours_are_the_most_similar_training_rows(molecules, cli, tmp_path):
    cli("run", run_file(tmp_path, train=300, kernel={"sigma": 1000}, solver="cholesky"))
    for _ in range(2):
        cli("predict", tmp_path / "run", SAMPLE, "-o", tmp_path / "p.csv", "--neighbours", 3)
    found, x = table(tmp_path / "p.csv")[290:340], onekernel.describe(molecules, "cm")
    kernel, ids = oracle.kernel(x[290:340], x[:300], 1000), np.array([atoms.info["id"] for atoms in molecules])
    np.testing.assert_array_equal(found.filter(like="neighbour_"), ids[np.argsort(-kernel, axis=1)[:, :3]])
    np.testing.assert_allclose(found.filter(like="similarity_"), -np.sort(-kernel, axis=1)[:, :3])


def brute_force_picks(covariance, noise, count):
    picks = []
    for _ in range(count):

        def left(chosen):
            among = covariance[np.ix_(chosen, chosen)] + noise * np.eye(len(chosen))
            return np.trace(covariance - covariance[:, chosen] @ np.linalg.solve(among, covariance[chosen]))

        picks.append(min(set(range(len(covariance))) - set(picks), key=lambda row: left([*picks, row])))
    return picks


def test_each_pick_removes_the_most_variance():
    x = np.random.default_rng(0).normal(size=(60, 3))
    covariance = oracle.kernel(x, x, 1.5, "gaussian")
    assert [pick for pick, _ in most_informative(covariance, 0.01, 12)] == brute_force_picks(covariance, 0.01, 12)


@pytest.mark.parametrize("from_inverse", [False, True])
def test_suggestions_follow_the_posterior_and_skip_training_rows(from_inverse, molecules, tmp_path, monkeypatch):
    if from_inverse:
        monkeypatch.setattr("onekernel.frontend.posterior._FACTORED_ROWS", 100)
    model = on_molecules(tmp_path, "run", molecules[:600], **SMOOTH)
    found = model.suggest(molecules[590:680], 6)
    kernel = oracle.kernel(*[onekernel.describe(molecules[:680])] * 2, 40, "gaussian")
    explained = kernel[600:, :600] @ np.linalg.solve(kernel[:600, :600] + 1e-6 * np.eye(600), kernel[:600, 600:])
    expected = brute_force_picks(kernel[600:, 600:] - explained, 1e-6, 6)
    assert list(found.index) == [10 + pick for pick in expected]
    assert list(found.id) == [str(molecules[600 + pick].info["id"]) for pick in expected]


@pytest.mark.parametrize(
    "settings", [{}, {"descriptor": "none", "baseline": {"hip": {"rho": "a", "sigma": ["b", "c"]}}}]
)
@pytest.mark.parametrize("aim", ["--maximize", "--minimize"])
def test_the_promising_cells_of_a_table_are_new_and_good(aim, settings, yields, cli, tmp_path):
    model = on_table(tmp_path, "run", yields[:150], {"labels": ["a", "b", "c"]}, **settings)
    for _ in range(2):
        cli("suggest", model.folder, "-n", 10, aim, "y", "-o", tmp_path / "next.csv")
    chosen = pd.read_csv(tmp_path / "next.csv")
    assert chosen.columns[0] == "id" and "y" not in chosen
    measured = chosen.merge(yields[150:])
    assert len(measured.drop_duplicates()) == 10
    assert (
        measured.y.mean() > yields.y.quantile(0.9)
        if aim == "--maximize"
        else measured.y.mean() < yields.y.quantile(0.1)
    )
    measured.to_csv(tmp_path / "measured.csv", index=False)
    cli("add-rows", model.folder, tmp_path / "measured.csv")
    assert metrics(model.folder)["train"] == 160


def test_suggest_names_what_is_wrong(molecules, cli, tmp_path):
    folder = on_molecules(tmp_path, "run", molecules[:50]).folder
    for arguments, cause in [
        ([], "Give the candidates"),
        ([SAMPLE, "--maximize", "U1"], "no property 'U1'"),
        ([tmp_path / "run.xyz"], "all training rows"),
    ]:
        assert cause in cli("suggest", folder, *arguments, "-n", 3, "-o", tmp_path / "next.csv", status=2)
    mine = shutil.copy(tmp_path / "run.yaml", tmp_path / "mine.csv")
    assert "In the way" in cli("suggest", folder, SAMPLE, "-n", 3, "-o", mine, status=2)


def test_a_table_of_the_source_still_joins_after_test_rows_were_added(yields, cli, tmp_path):
    rows = yields[:120].assign(w=lambda rows: rows.y.where(rows.index % 2 == 0))
    settings = {"split": {"train": 80}, "kernel": {"sigma": 8, "lambda": 0.01}}
    model = on_table(tmp_path, "run", rows, {"labels": ["a", "b", "c"]}, **settings)
    model.add_rows(rows.iloc[predictions(model.folder).index[:5].astype(int) - 1])
    model.add_rows(
        rows.iloc[np.array(model.ids[:20], int) - 1].assign(w=lambda rows: rows.y, id=model.ids[:20])
    )  # which fills gaps
    assert model.metrics["loo"]["y"]["count"] == 85
    pd.DataFrame({"id": rows.index + 1, "by_id": rows.y}).to_csv(tmp_path / "v.csv", index=False)
    cli("add-property", model.folder, tmp_path / "v.csv")
    found = onekernel.load(model.folder).predict(yields[200:])
    assert_same(found.by_id, found.y, 1e-6)


def test_a_join_by_position_outlasts_added_test_rows(yields, cli, tmp_path):
    settings = {"split": {"train": 80}, "kernel": {"sigma": 8, "lambda": 0.01}}
    model = on_table(tmp_path, "run", yields[:120], {"labels": ["a", "b", "c"]}, **settings)
    model.add_rows(yields.iloc[predictions(model.folder).index[:5].astype(int) - 1])
    yields.y[:120].rename("again").to_csv(tmp_path / "v.csv", index=False)
    cli("add-property", model.folder, tmp_path / "v.csv", "--id", "position")
    assert_same(predictions(model.folder).again, predictions(model.folder).y, 1e-6)


def test_suggested_cells_are_possible_and_unmeasured(yields, tmp_path):
    rows = yields[:150].assign(alias=lambda rows: "other name of " + rows.a)
    model = on_table(tmp_path, "run", rows, {"labels": ["a", "b", "c", "alias"]})
    chosen = model.suggest(n=30)
    assert (chosen.alias == "other name of " + chosen.a).all()
    hip = {"descriptor": "none", "baseline": {"hip": {"rho": "a", "sigma": ["b", "c"]}}}
    assert on_table(tmp_path, "hip", yields[:150], {}, **hip).suggest(yields[:160], 5, maximize="y").index.min() >= 150


def test_suggest_fills_its_pool_with_open_candidates_and_draws_anew(yields, tmp_path, monkeypatch):
    monkeypatch.setattr("onekernel.frontend.posterior._POOL", 40)
    monkeypatch.setattr("onekernel.commands.suggest._LEAST_DRAWN", 4)
    model = on_table(tmp_path, "run", yields[:600], {"labels": ["a", "b", "c"]}, kernel={"sigma": 8, "lambda": 0.01})
    chosen = []
    for _ in range(6):
        chosen += list((picks := model.suggest(yields, 20)).index)
        model.add_rows(yields.loc[picks.index])
    assert sorted(chosen) == list(range(600, 720))


def test_no_suggested_column_passes_for_a_property(yields, tmp_path):
    model = on_table(tmp_path, "run", yields[:100].rename(columns={"y": "score"}), {"labels": ["a", "b", "c"]})
    assert list(model.suggest(n=3)) == ["id", "a", "b", "c", "status", "score_of_pick", "score_predicted"]


def test_added_values_in_another_unit_or_under_another_name(molecules, cli, tmp_path):
    data = {"source": SAMPLE, "properties": NAMES, "units": {"mu": "e bohr"}}
    folder = onekernel.run(run_file(tmp_path, train=100, data=data)).folder
    rows = read_dataset(Source(str(SAMPLE), properties=NAMES)).take(slice(100, 110))
    with pytest.raises(onekernel.InputError, match="'mu' in D, and the model has it in e bohr"):
        add_rows(World(), folder, lambda _: (replace(rows, units={"mu": "D"}), []))
    write_xyz(tmp_path / "more.xyz", replace(rows, values={"U0": rows.values["U0"], "mu_D": rows.values["mu"]}))
    assert "no column or key named mu" in cli("add-rows", folder, tmp_path / "more.xyz")


def test_duplicates_that_were_averaged_do_not_block_later_rounds(molecules, tmp_path):
    model, again = on_molecules(tmp_path, "run", molecules[:100]), molecules[0].copy()
    again.info |= {"id": "again", "mu": again.info["mu"] + 1}
    with pytest.raises(onekernel.InputError, match="disagree"):
        model.add_rows([again])
    model.add_rows([again], average_duplicates=True)
    model.add_rows(molecules[100:110])
    assert model.metrics["train"] == 111


def test_streamed_predictions_stay_under_their_header(molecules, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("onekernel.commands.queries._ROWS_AT_ONCE", 10)
    monkeypatch.setattr("onekernel.inputs.sources._LEAST_ROWS", 10)
    model, queries = on_molecules(tmp_path, "run", molecules[:100]), [atoms.copy() for atoms in molecules[100:160]]
    for place, atoms in enumerate(queries):
        del atoms.info["mu" if place < 30 else "U0"]
    ase.io.write(tmp_path / "queries.xyz", queries)
    assert "Left out mu_reference" in cli("predict", model.folder, tmp_path / "queries.xyz", "-o", tmp_path / "p.csv")
    found = table(tmp_path / "p.csv")
    assert_same(found[NAMES], model.predict(queries)[NAMES])
    assert found.U0_reference.notna().tolist() == [True] * 30 + [False] * 30


def test_a_model_says_when_it_has_outgrown_its_settings(yields, cli, tmp_path):
    grown = on_table(tmp_path, "grown", yields[:100], {"labels": ["a", "b", "c"]})
    for rows, has_outgrown in (yields[100:103], False), (yields[103:300], True):
        rows.to_csv(tmp_path / "more.csv", index=False)
        assert ("outgrown its settings" in cli("add-rows", grown.folder, tmp_path / "more.csv")) == has_outgrown
