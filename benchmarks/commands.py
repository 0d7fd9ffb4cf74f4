"""Times every command on data of many shapes, with default settings. Prints a Markdown table of seconds.

python benchmarks/commands.py FOLDER [--only NAME ...]

The folder is the one that `reliability.py` takes. `add-property` gives the first property again under a new name.
"""

import argparse
import os
import re
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import yaml
from measure import heading, measure, row

from onekernel.data.dataset import Dataset, Molecules
from onekernel.data.xyz_writer import write_xyz
from onekernel.inputs.sources import Source, read_dataset

NEW_SHARE = 0.2  # as many rows as this share of the training set are predicted, chosen from and added


class Shape(NamedTuple):
    rows: Dataset | pd.DataFrame
    train: int
    data: dict
    settings: dict


def _qm9(count: int) -> Dataset:
    return read_dataset(Source("qm9", heavy_atoms=9)).take(np.random.default_rng(2).permutation(109_031)[:count])


def few_molecules(folder: Path) -> Shape:
    """300 molecules of QM9, 13 properties"""
    return Shape(_qm9(360), 300, {}, {})


def many_molecules(folder: Path) -> Shape:
    """10,000 molecules of QM9, 13 properties"""
    return Shape(_qm9(12_000), 10_000, {}, {})


def many_properties(folder: Path) -> Shape:
    """1,000 molecules, 1,000 properties with 20% gaps"""
    rows, rng = _qm9(1200), np.random.default_rng(0)
    table = rows.table(["homo", "lumo", "mu", "alpha"])
    table = table / table.std(axis=0) @ rng.normal(size=(4, 1000))
    table[rng.random(table.shape) < 0.2] = np.nan
    return Shape(replace(rows, values={f"p{i}": column for i, column in enumerate(table.T)}), 1000, {}, {})


def large_molecules(folder: Path) -> Shape:
    """ten clusters of 2,000 atoms"""
    rng, count = np.random.default_rng(0), 12
    lattice = 1.5 * np.indices((10, 10, 20)).reshape(3, -1).T
    positions = np.tile(lattice, (count, 1)) + rng.normal(0, 0.05, (count * 2000, 3))
    numbers = rng.choice(np.array([1, 6, 7, 8], np.uint8), count * 2000)
    molecules = Molecules(np.full(count, 2000), numbers, positions, np.zeros(count), np.zeros(count))
    ids = np.arange(count).astype(str).astype(object)
    return Shape(Dataset(ids, molecules, values={"E": rng.normal(size=count)}), 10, {}, {})


def conformers(folder: Path) -> Shape:
    """2,000 drug-like conformers"""
    return Shape(read_dataset(Source(str(folder / "conformers/druglike.xyz.gz"), properties=["E"])), 2000, {}, {})


def smiles(folder: Path) -> Shape:
    """3,500 SMILES of Lipophilicity"""
    return Shape(pd.read_csv(folder / "smiles/lipophilicity.csv")[["exp", "smiles"]], 3500, {}, {})


def features(folder: Path) -> Shape:
    """5,000 rows of 200 features"""
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(6000, 200)).round(4)).add_prefix("x")
    rows = pd.concat([np.sin(table.x0) + table.x1 * table.x2, table], axis=1).rename(columns={0: "y"})
    return Shape(rows, 5000, {"features": list(table)}, {})


def labels(folder: Path) -> Shape:
    """4,000 elpasolites, Delta-ML on HIP with `rank: auto`"""
    table = pd.read_csv(folder / "tables/elpasolites.csv").sample(frac=1, random_state=0).iloc[:, ::-1]
    return Shape(table, 4000, {}, {"baseline": {"hip": {"rho": "D", "sigma": ["A", "B", "C"], "rank": "auto"}}})


SHAPES: dict[str, Callable[[Path], Shape]] = {
    shape.__name__: shape
    for shape in (
        few_molecules,
        many_molecules,
        many_properties,
        large_molecules,
        conformers,
        smiles,
        features,
        labels,
    )
}


def _write(scratch: Path, shape: Shape) -> tuple[Path, Path, Path]:
    """The training rows, the new rows, and a further property of the former."""
    rows, parts = shape.rows, {"old": slice(shape.train), "new": slice(shape.train, int(shape.train * (1 + NEW_SHARE)))}
    is_table = isinstance(rows, pd.DataFrame)
    paths = [scratch / f"{name}.{'csv' if is_table else 'xyz'}" for name in parts]
    for path, part in zip(paths, parts.values(), strict=True):
        rows[part].to_csv(path, index=False) if is_table else write_xyz(path, rows.take(part))
    first = rows.iloc[:, 0].to_numpy() if is_table else next(iter(rows.values.values()))
    pd.DataFrame({"again": first[: shape.train]}).to_csv(scratch / "again.csv", index=False, na_rep="NA")
    return *paths, scratch / "again.csv"


def time_commands(scratch: Path, shape: Shape) -> list[float]:
    old, new, again = _write(scratch, shape)
    run_file, run, out = scratch / "run.yaml", scratch / "run", ("-o", scratch / "out.csv")
    run_file.write_text(
        yaml.safe_dump({"data": {"source": old.name} | shape.data, "output": run.name} | shape.settings)
    )
    plan = measure("plan", run_file)
    planned = pd.Timedelta(re.findall(r"^time +(.+?), at", plan.printed, re.MULTILINE)[0]).total_seconds()
    trained = measure("run", run_file)
    copy = shutil.copytree(run, scratch / "copy", copy_function=os.link)
    commands = [
        ("predict", run, new, *out),
        ("predict", run, new, *out, "--uncertainty"),
        ("suggest", run, new, "-n", -(-shape.train // 50), "-o", scratch / "next.csv"),
        ("add-property", copy, again, "--id", "position"),
        ("add-rows", run, new),
    ]
    return [plan.seconds, planned, trained.seconds, *(measure(*command).seconds for command in commands)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", choices=SHAPES, nargs="+", default=list(SHAPES))
    options = parser.parse_args()
    names = ("run", "predict", "--uncertainty", "suggest", "add-property", "add-rows")
    heading("training data", "`plan`", "its forecast", *(f"`{name}`" for name in names))
    for name in options.only:
        with tempfile.TemporaryDirectory() as scratch:
            row(SHAPES[name].__doc__, *time_commands(Path(scratch), SHAPES[name](options.folder.resolve())))
