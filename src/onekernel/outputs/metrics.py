"""The content of metrics.json, and the table that a command prints."""

from typing import Any

import numpy as np

from onekernel.data.dataset import Dataset, Floats
from onekernel.frontend.fits import Fit
from onekernel.frontend.study import Study
from onekernel.methods.baselines import Hip
from onekernel.outputs.model import Model, Property
from onekernel.outputs.predictions import columns_by_fit, labels_seen
from onekernel.outputs.validation import suspects

Metrics = dict[str, Any]

# The accuracy targets of Ramakrishnan and von Lilienfeld, Chimia 69, 182 (2015), by name and unit.
TARGETS = {
    **{(name, "kcal/mol"): 1.0 for name in ("U0", "U", "H", "G", "homo", "lumo", "gap")},
    **{(name, "1/cm"): 10.0 for name in ("zpve", "omega1")},
    ("mu", "D"): 0.1,
    ("alpha", "bohr^3"): 0.1,
}
PARTS = {"baseline": "baseline", "kernel": "kernel", "delta": "model"}


def merged(first: Metrics, second: Metrics) -> Metrics:
    """Both nested mappings in one; the second's numbers prevail."""
    both = dict(first)
    for key, value in second.items():
        both[key] = merged(both[key], value) if isinstance(both.get(key), dict) else value
    return both


def without(metrics: Metrics, names: list[str]) -> Metrics:
    """The metrics less the entries of these properties."""

    def prune(by_name: Metrics, depth: int = 0) -> Metrics:
        if depth:
            return {key: prune(inner, depth - 1) for key, inner in by_name.items()}
        return {name: entry for name, entry in by_name.items() if name not in names}

    depths = {"test": 0, "loo": 0, "suspects": 0, "hip": 0, "units": 0, "comparison": 2}
    pruned = metrics | {key: prune(metrics[key], depth) for key, depth in depths.items() if key in metrics}
    if "learning_curve" in metrics:
        pruned["learning_curve"] = [without(point, names) for point in metrics["learning_curve"]]
    return pruned


def _scores(study: Study, name: str, errors: Floats) -> Metrics:
    if not len(errors := errors[~np.isnan(errors)]):
        return {}
    scores = {
        "mae": float(np.abs(errors).mean()),
        "rmse": float(np.sqrt(np.mean(errors**2))),
        "count": len(errors),
    }
    if target := TARGETS.get((name, study.training.units.get(name, ""))):
        scores["rmae"] = scores["mae"] / target
    return {name: scores}


def test_scores(study: Study, fits: list[Fit], test: Dataset, learnt: Floats) -> Metrics:
    """`test`, and under HIP or Delta-ML `comparison`, given the kernel's predictions of the fits' targets."""
    found: Metrics = {"test": {}}
    for fit, columns in columns_by_fit(fits, learnt) if len(test) else ():
        errors = {part: values - test.values[fit.name] for part, values in fit.predict(test, columns).items()}
        found["test"] |= _scores(study, fit.name, errors["model"])
        if fit.plain is not None or isinstance(fit.baseline, Hip):
            seen = labels_seen(study, fit, test)
            for label, part in (PARTS if fit.plain is not None else {"baseline": "model"}).items():
                by_rows = {"all": errors[part], "seen": errors[part][seen]}
                scores = {rows: _scores(study, fit.name, values) for rows, values in by_rows.items()}
                found = merged(found, {"comparison": {label: scores}})
    return found


def validation_scores(model: Model, properties: list[Property]) -> Metrics:
    """`loo`, `suspects` and `hip`, where the model has them."""
    study, ids = model.study, model.study.kernel_ids()
    found: Metrics = {}
    for learnt in properties:
        fit = learnt.fit
        if learnt.errors is not None:
            found["validation"] = "leave-one-out" if fit.validation is None else "folds"
            found.setdefault("loo", {}).update(_scores(study, fit.name, learnt.errors))
            found.setdefault("suspects", {})[fit.name] = suspects(model, learnt, ids)
        if isinstance(fit.baseline, Hip):
            values = study.training.values[fit.name]
            unexplained = np.nanmean((values - fit.baseline.predict(study.training)) ** 2)
            summary = {key: getattr(study.baseline, key) for key in ("rho", "sigma", "rank")}
            summary["variance_explained"] = float(1 - unexplained / (np.nanvar(values) or 1))
            if study.kernel is not None:
                summary["blend"] = dict(zip(PARTS, fit.blend, strict=True))
            found.setdefault("hip", {})[fit.name] = summary
    return found


def _aligned(rows: list[list[str]], text_columns: int) -> str:
    """Rows as a plain table, without the columns that are empty below the heading."""
    kept = [column for column in range(len(rows[0])) if any(row[column] for row in rows[1:])]
    widths = {column: max(len(row[column]) for row in rows) for column in kept}
    return "\n".join(
        "  ".join(f"{row[c]:{'<' if c < text_columns else '>'}{widths[c]}}" for c in kept).rstrip() for row in rows
    )


def _cell(scores: Metrics, name: str, key: str) -> str:
    value = scores.get(name, {}).get(key)
    return "" if value is None else f"{value:,.0f}" if value >= 1000 else f"{value:#.4g}"


def summary(metrics: Metrics, names: list[str] | None = None) -> str:
    names = names or metrics["properties"]
    heading = f"{metrics['train']:,} training rows, {metrics['test_rows']:,} test rows"
    if metrics["kernel"]:
        heading += f"; {metrics['descriptor']}, {metrics['kernel']} kernel"
        heading += f", sigma {metrics['sigma']:.6g}, lambda {metrics['lambda']:.3g}"
    held_out = "CV" if metrics.get("validation") == "folds" else "LOO"
    rows = [["property", "unit", "MAE", "RMSE", "RMAE", f"{held_out} MAE", f"{held_out} RMSE", "HIP explains"]]
    for name in names:
        explained = metrics.get("hip", {}).get(name, {}).get("variance_explained")
        rows.append(
            [
                *(name, metrics["units"].get(name, "")),
                *(_cell(metrics["test"], name, key) for key in ("mae", "rmse", "rmae")),
                *(_cell(metrics.get("loo", {}), name, key) for key in ("mae", "rmse")),
                "" if explained is None else f"{explained:.1%}",
            ]
        )
    tables = [heading, _aligned(rows, 2)]

    if comparison := metrics.get("comparison"):
        labels = {"baseline": "baseline alone", "kernel": "kernel alone", "delta": "Delta-ML"}
        rows = [["property", "model", "MAE", "RMSE", "MAE, seen labels", "RMSE, seen labels"]]
        rows += [
            [
                name,
                labels[part],
                *(_cell(scores[r], name, key) for r in ("all", "seen") for key in ("mae", "rmse")),
            ]
            for name in names
            for part, scores in comparison.items()
        ]
        tables.append(_aligned(rows if metrics.get("hip") else [row[:4] for row in rows], 2))
    if curve := [point for point in metrics["learning_curve"] if set(names) & set(point["test"])]:
        rows = [["MAE by training rows", *(f"{point['train']:,}" for point in curve)]]
        rows += [[name, *(_cell(point["test"], name, "mae") for point in curve)] for name in names]
        tables.append(_aligned(rows, 1))
    return "\n\n".join(tables)
