"""HIP and Delta-ML on real tables, with default settings, as the mean of five random splits.

python benchmarks/tables.py FOLDER_OF_TABLES [--rows N] [--only NAME]
"""

import argparse
import tempfile
import timeit
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import heading, row

import onekernel
from onekernel.estimators import HipRegressor


@dataclass(frozen=True)
class Case:
    rho: list[str]
    sigma: list[str]
    value: str
    train: int
    rows: str = "all"
    measure: str = "mae"


CASES = {
    "solvatum": Case(["solvent"], ["solute"], "dG_solv_kcal_mol", 2200, "seen", "rmse"),
    "elpasolites": Case(["D"], ["A", "B", "C"], "formation_energy_eV_per_cell", 4000),
    "qmrxn20_sn2_lccsd": Case(["leaving_group", "nucleophile"], ["r1", "r2", "r3", "r4"], "barrier_kcal_mol", 1800),
    "mamun_adsorption": Case(["adsorbate"], ["metal_a", "metal_b", "structure"], "adsorption_energy_eV", 1200),
    "tmc_gaps": Case(["metal", "oxidation_state"], [f"ligand_{i}" for i in range(1, 7)], "gap_low_spin_eV", 1400),
}


def one_split(
    case: Case, table: pd.DataFrame, source: Path, train: int, seed: int, rank: int | str
) -> dict[str, float]:
    model = onekernel.run(
        {
            "data": {"source": source, "properties": [case.value]},
            "split": {"train": train, "seed": seed},
            "baseline": {"hip": {"rho": case.rho, "sigma": case.sigma, "rank": rank}},
            "output": source.parent / "run",
        },
        force=True,
    )
    metrics = model.metrics
    found = {part: scores[case.rows][case.value][case.measure] for part, scores in metrics["comparison"].items()}
    tested = pd.read_csv(model.folder / "predictions.csv").id - 1
    predicted = model.predict(table.iloc[tested], uncertainty=True)
    errors = (predicted[case.value] - predicted[f"{case.value}_reference"]).abs()
    return found | {
        "coverage": (errors <= predicted[f"{case.value}_ci95"]).mean(),
        "seconds": metrics["seconds"]["total"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, help="train on so many rows of each table")
    parser.add_argument("--only", choices=CASES, nargs="+", default=list(CASES))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()
    heading("table", "rows", "measure", "rank", "HIP", "kernel", "Delta-ML", "against the better", "coverage", "s")
    fits = {}
    for name in options.only:
        case = CASES[name]
        table = pd.read_csv(options.folder / f"{name}.csv", dtype=str, keep_default_na=False).astype(
            {case.value: float}
        )
        table = table.groupby(case.rho + case.sigma, as_index=False)[case.value].mean()
        train = options.rows or case.train
        sample = table.sample(train, random_state=0)
        fit = partial(HipRegressor(case.rho, case.sigma).fit, sample, sample[case.value])
        fits[name] = min(timeit.repeat(fit, number=1, repeat=3))
        with tempfile.TemporaryDirectory() as scratch:
            table.to_csv(source := Path(scratch) / "table.csv", index=False)
            for rank in (1, "auto"):
                mean = pd.DataFrame(
                    [one_split(case, table, source, train, seed, rank) for seed in options.seeds]
                ).mean()
                excess = mean.delta / np.minimum(mean.baseline, mean.kernel) - 1
                measure, errors = f"{case.measure.upper()}, {case.rows}", (mean.baseline, mean.kernel, mean.delta)
                row(name, train, measure, rank, *errors, f"{excess:+.1%}", f"{mean.coverage:.1%}", mean.seconds)
    heading("table", "seconds for one rank-1 fit")
    for name, seconds in fits.items():
        row(name, seconds)


if __name__ == "__main__":
    main()
