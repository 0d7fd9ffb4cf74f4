"""How well `suggest` chooses, and how fast it and `add-rows` are. Prints Markdown tables.

python benchmarks/loop.py choosing adding
python benchmarks/loop.py yields --tables FOLDER      (with buchwald_hartwig.csv)
"""

import argparse
import logging
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from measure import heading, job, measure, row

import onekernel
from onekernel.data.xyz_writer import write_xyz
from onekernel.inputs.sources import Source, read_dataset

NAMES = ["U0", "homo", "lumo", "gap", "zpve", "mu", "alpha", "Cv"]
FACTORS = ["aryl_halide", "additive", "base", "ligand"]


def choosing(scratch: Path, options: argparse.Namespace) -> None:
    """500 rows from a pool of 5,000 join 100. Errors are geometric means of eight properties."""
    qm9 = read_dataset(Source("qm9", heavy_atoms=9))
    heading("over a random choice, seed", "RMSE on the rest of the pool", "MAE", "RMSE on 5,000 others", "MAE")
    for seed in options.seeds:
        first, pool, others = np.split(np.random.default_rng(seed).permutation(len(qm9))[:10_100], [100, 5100])

        def trained(training: np.ndarray, test: np.ndarray) -> Path:
            write_xyz(scratch / "rows.xyz", qm9.take(np.append(training, test)))
            data = {"source": scratch / "rows.xyz", "properties": NAMES}
            split = {"train": len(training), "shuffle": False}
            return onekernel.run({"data": data, "split": split, "output": scratch / "run"}, force=True).folder

        write_xyz(scratch / "pool.xyz", qm9.take(pool))
        measure("suggest", trained(first, others[:0]), scratch / "pool.xyz", "-n", 500, "-o", scratch / "next.csv")
        chosen = pd.Index(qm9.ids).get_indexer(pd.read_csv(scratch / "next.csv", dtype=str).id)
        scores = []
        for added in chosen, pool[:500]:
            test = np.append(np.setdiff1d(pool, added), others)
            found = pd.read_csv(trained(np.append(first, added), test) / "predictions.csv")
            errors = (found[NAMES] - qm9.take(test).table(NAMES)).abs()
            parts = errors[: -len(others)], errors[-len(others) :]
            scores.append([score for part in parts for score in ((part**2).mean() ** 0.5, part.mean())])
        row(seed, *np.exp(np.log(np.divide(*scores)).mean(axis=1)))


def yields(scratch: Path, options: argparse.Namespace) -> None:
    """From 50 random reactions, five rounds of ten, each followed by a fresh run."""
    table = pd.read_csv(options.tables / "buchwald_hartwig.csv", keep_default_na=False)[[*FACTORS, "yield_percent"]]
    rounds = []
    for seed in range(10):
        known = table.sample(50, random_state=seed)
        for _ in range(5):
            known.to_csv(scratch / "known.csv", index=False)
            data = {"source": scratch / "known.csv", "labels": FACTORS}
            model = onekernel.run({"data": data, "output": scratch / "run"}, force=True)
            picks = model.suggest(table.drop(known.index)[FACTORS], 10, maximize="yield_percent")
            known = pd.concat([known, table.loc[picks.index]])
        picked = known.yield_percent[50:].to_numpy()
        rounds.append([*picked.reshape(5, 10).mean(axis=1), picked.mean(), picked.max()])
    heading("yield, ten seeds", *(f"round {number}" for number in range(1, 6)), "all picks", "the best pick")
    row(f"the table's mean is {table.yield_percent.mean():.0f}", *np.mean(rounds, axis=0))


def adding(scratch: Path, options: argparse.Namespace) -> None:
    """500 rows onto 20,000, with 1,000 test rows; and 500 picks from all the other molecules."""
    qm9 = read_dataset(Source("qm9", heavy_atoms=9))
    old, new, test, others = np.split(np.random.default_rng(0).permutation(len(qm9)), [20_000, 20_500, 21_500])
    for name, rows in {"old": [old, test], "new": [new], "all": [old, new, test]}.items():
        write_xyz(scratch / f"{name}.xyz", qm9.take(np.concatenate(rows)))
    write_xyz(scratch / "library.xyz", qm9.take(np.append(others, old)[:100_000]))

    def train(name: str, rows: int) -> float:
        settings = {"data": f"{{source: {scratch / name}.xyz}}", "split": f"{{train: {rows}, shuffle: false}}"}
        return job("qm9.yaml", scratch / name, learning_curve=[], **settings)[0].seconds

    again = train("all", 20_500)
    shutil.rmtree(scratch / "all")
    train("old", 20_000)
    heading("N = 20,000", "seconds", "GB")
    row("training again", again, "")
    for aim in [], ["--minimize", "gap"]:
        picking = measure(
            "suggest", scratch / "old", scratch / "library.xyz", "-n", 500, "-o", scratch / "next.csv", *aim
        )
        row(" ".join(["`suggest`, 500 of 100,000", *aim]), picking.seconds, picking.gigabytes)
    grown = measure("add-rows", scratch / "old", scratch / "new.xyz")
    row("`add-rows`, 500 rows", grown.seconds, grown.gigabytes)


PARTS = {part.__name__: part for part in (choosing, yields, adding)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--tables", type=Path)
    options = parser.parse_args()
    logging.getLogger("onekernel").setLevel(logging.ERROR)
    for name in options.parts:
        with tempfile.TemporaryDirectory() as folder:
            PARTS[name](Path(folder), options)
