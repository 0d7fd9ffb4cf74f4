"""The report's figures. Each function gives None where a run has nothing for it to show."""

from dataclasses import replace
from itertools import combinations

import numpy as np

from onekernel.data.dataset import Floats
from onekernel.outputs.report.content import MODELS, PLOTTED, RANKED, HipPlot, Metrics, PlotData, number
from onekernel.outputs.report.sheet import (
    BLUE,
    FORMATS,
    GREY,
    ORANGE,
    WIDTH,
    Box,
    Panel,
    Scale,
    Sheet,
    grid,
    plain_style,
    shortened,
)

_MODEL_COLORS = {"baseline": GREY, "kernel": ORANGE, "delta": BLUE}
_SYMBOLS = "\N{GREEK SMALL LETTER RHO}", "\N{GREEK SMALL LETTER SIGMA}"
_PAIRS = 4
_SAMPLE = 2000  # rows that suffice to choose the pairs
_EXTREMES = 10  # labels at each end of a long ranking
_BAR = 9.5  # points from one bar to the next


def draw_all(metrics: Metrics, data: PlotData) -> dict[str, bytes | None]:
    """Every plot by its file name, with None for those that this run lacks."""
    units = {name: shortened(metrics["units"].get(name) or "", 14) for name in data.names}
    with plain_style():
        sheets = {
            "learning-curves": learning_curves(metrics["learning_curve"], units),
            "parity": parity(data, units),
            "values": distributions(data.training, units, "Value", trimmed=False),
            "coefficients": distributions(data.coefficients, units, "Coefficient", trimmed=True),
            "pairs": pairs(data, units),
            "hip-rankings": hip_rankings(data.hip[:RANKED]),
            "hip-deviations": hip_deviations(data.hip[:PLOTTED], units),
            "stages": stages(metrics["seconds"]),
        }
        return {
            f"{stem}.{suffix}": sheet.render(suffix) if sheet else None
            for stem, sheet in sheets.items()
            for suffix in FORMATS
        }


def _known(*columns: Floats) -> list[Floats]:
    """The rows that have a number in every column."""
    columns = tuple(np.ascontiguousarray(column) for column in columns)
    complete = np.logical_and.reduce([np.isfinite(column) for column in columns])
    return [column[complete] for column in columns]


def _central(values: Floats) -> Floats:
    """The range of the central 99%, which a few extreme values would otherwise squeeze into one bin."""
    return np.array([np.quantile(values, 0.005, method="lower"), np.quantile(values, 0.995, method="higher")])


def learning_curves(curve: list[Metrics], units: dict[str, str]) -> Sheet | None:
    def errors(name: str) -> tuple[str, dict[str, Floats]]:
        """The measure, and each model's sizes and errors in two rows."""
        measure = "rmae" if any(step["test"].get(name, {}).get("rmae") for step in curve) else "mae"
        points: dict[str, list[tuple[int, float]]] = {}
        for step in sorted(curve, key=lambda step: step["train"]):
            compared = {model: rows["all"] for model, rows in step.get("comparison", {}).items()}
            for model, scores in (compared or {"delta": step["test"]}).items():
                if 0 < (error := scores.get(name, {}).get(measure) or 0) < np.inf:
                    points.setdefault(model, []).append((step["train"], error))
        return measure, {model: np.transpose(line) for model, line in points.items()}

    found = {name: both for name in list(units)[:PLOTTED] if (both := errors(name))[1]}
    if not found:
        return None
    boxes = grid(len(found), aspect=0.85)
    for box, (name, (measure, lines)) in zip(boxes, found.items(), strict=True):
        sizes, heights = np.hstack(list(lines.values()))
        if len(lines) > 1:  # headroom for the key
            heights = np.append(heights, heights.max() * (heights.max() / heights.min()) ** (25 / box.height))
        x = Scale.around(sizes, "Training rows", log=True)
        y = Scale.around(heights, measure.upper(), units[name] if measure == "mae" else "", log=True)
        panel = Panel(box, x, y, name)
        if measure == "rmae" and y.low < 1 < y.high:
            panel.line([x.low, x.high], [1, 1], GREY, ls="--")
        for model, (sizes, heights) in lines.items():
            panel.line(sizes, heights, _MODEL_COLORS[model], lw=1, marker="o", ms=3, mew=0)
        if len(lines) > 1:
            panel.key({MODELS[model]: _MODEL_COLORS[model] for model in lines})
    return boxes[0].sheet


def parity(data: PlotData, units: dict[str, str]) -> Sheet | None:
    columns = zip(data.names[:PLOTTED], data.reference.T, data.predicted.T, strict=False)
    found = {name: both for name, x, y in columns if len((both := _known(x, y))[0])}
    if not found:
        return None
    boxes = grid(len(found))
    for box, (name, (x, y)) in zip(boxes, found.items(), strict=True):
        scale = Scale.around([x.min(), x.max(), y.min(), y.max()], "Reference", units[name])
        panel = Panel(box, scale, replace(scale, label="Predicted"), name)
        panel.cloud(x, y)
        panel.line([scale.low, scale.high], [scale.low, scale.high], GREY, lw=0.4)
        panel.note(f"MAE {number(np.abs(x - y).mean())}")
    return boxes[0].sheet


def _histograms(box: Box, x: Scale, title: str, samples: dict[str, Floats]) -> Panel:
    """A histogram in each colour."""
    bins = int(np.clip(2 * np.sqrt(max(map(len, samples.values()))), 9, 61)) | 1
    edges = np.linspace(x.low, x.high, bins + 1)
    counts = {color: np.histogram(values, bins, (x.low, x.high))[0] for color, values in samples.items()}
    y = Scale(0, 1.08 * np.max(list(counts.values())), "Frequency", ticked=False)
    panel = Panel(box, x, y, title)
    for color, heights in counts.items():
        panel.area(np.repeat(edges, 2), np.pad(np.repeat(heights, 2), 1), color, 0.75)
    return panel


def distributions(table: Floats | None, units: dict[str, str], label: str, trimmed: bool) -> Sheet | None:
    columns = zip(list(units)[:PLOTTED], () if table is None else table.T, strict=False)
    found = {name: values for name, column in columns if len(values := _known(column)[0])}
    if not found:
        return None
    boxes = grid(len(found), aspect=0.55)
    for box, (name, values) in zip(boxes, found.items(), strict=True):
        x = Scale.around(_central(values) if trimmed else values, label, units[name])
        _histograms(box, x, name, {BLUE: values})
    return boxes[0].sheet


def _correlation(x: Floats, y: Floats) -> float:
    return np.corrcoef(x, y)[0, 1] if len(x) > 2 and np.ptp(x) and np.ptp(y) else np.nan


def pairs(data: PlotData, units: dict[str, str]) -> Sheet | None:
    """Pairs of properties from the most to the least correlated, each beside its pair of coefficients."""

    def scale(values: Floats, name: str) -> Scale:
        return Scale.around(values, shortened(name, 22 - len(units[name])), units[name])

    sample = data.training[:: len(data.training) // _SAMPLE + 1, :PLOTTED].T
    strengths = {
        (i, j): abs(r)
        for i, j in combinations(range(len(sample)), 2)
        if np.isfinite(r := _correlation(*_known(sample[i], sample[j])))
    }
    if not strengths:
        return None
    ranked = sorted(strengths, key=lambda pair: -strengths[pair])
    chosen = [ranked[k] for k in np.linspace(0, len(ranked) - 1, min(_PAIRS, len(ranked)), dtype=int)]
    tables = {"Values": data.training, "Coefficients": data.coefficients}
    panels = [(pair, title, table) for pair in chosen for title, table in tables.items() if table is not None]
    boxes = grid(len(panels), columns=min(len(panels), 4))
    for box, ((i, j), title, table) in zip(boxes, panels, strict=True):
        x, y = _known(table[:, i], table[:, j])
        if not len(x):
            continue
        x_range, y_range = (x, y) if table is data.training else (_central(x), _central(y))
        panel = Panel(box, scale(x_range, data.names[i]), scale(y_range, data.names[j]), title)
        panel.cloud(x, y)
        correlation = number(np.round(_correlation(x, y), 2), 2)
        box.sheet.text(box.left + box.width, box.bottom + box.height + 4, f"r {correlation}", 6, ha="right")
    return boxes[0].sheet


def _bars(box: Box, x: Scale, title: str, labels: list[str], values: Floats) -> Panel:
    """A labelled bar for each value, from the top down."""
    panel = Panel(box, x, Scale(len(values) - 0.3, -0.7, ticked=False), title)
    rows = np.arange(len(values))
    panel.area(np.outer(values, [0, 1, 1, 0]).ravel(), np.add.outer(rows, [-0.35, -0.35, 0.35, 0.35]).ravel(), BLUE)
    for label, height in zip(labels, panel.place(0, rows)[1], strict=True):
        box.sheet.text(box.left - 4, height - 2.3, shortened(label, 27), ha="right")
    return panel


def _ranking(labels: list[str], values: Floats) -> tuple[list[str], Floats]:
    """Labels and values from the highest down, without the middle of a long list."""
    order = np.argsort(-values, kind="stable")
    if len(order) <= 2 * _EXTREMES + 1:
        return [labels[k] for k in order], values[order]
    ends = np.r_[order[:_EXTREMES], order[-_EXTREMES:]]
    shown = [labels[k] for k in ends]
    shown.insert(_EXTREMES, f"… {len(order) - len(ends):,} more …")
    return shown, np.insert(values[ends], _EXTREMES, 0)


def hip_rankings(fits: list[HipPlot]) -> Sheet | None:
    if not fits:
        return None
    rankings = [(_ranking(fit.rho_labels, fit.rho), _ranking(fit.sigma_labels, fit.sigma)) for fit in fits]
    heights = [_BAR * max(len(labels) for labels, _ in both) + 45 for both in rankings]
    sheet = Sheet(WIDTH, sum(heights))
    for fit, both, top in zip(fits, rankings, sheet.height - np.cumsum([0, *heights]), strict=False):
        for left, symbol, (labels, values) in zip((115, 115 + WIDTH / 2), _SYMBOLS, both, strict=True):
            box = Box(sheet, left, top - 15 - _BAR * len(labels), 127, _BAR * len(labels))
            panel = _bars(box, Scale.around(np.append(values, 0), symbol), fit.name, labels, values)
            panel.line([0, 0], [panel.y.low, panel.y.high], GREY)
    return sheet


def hip_deviations(fits: list[HipPlot], units: dict[str, str]) -> Sheet | None:
    if not fits:
        return None
    boxes = grid(len(fits), aspect=0.7)
    for box, fit in zip(boxes, fits, strict=True):
        (before,), (after,) = _known(fit.before), _known(fit.after)
        reach = np.abs([_central(before), _central(after)]).max()
        x = Scale.around([-reach, reach], "Deviation", units[fit.name])
        _histograms(box, x, fit.name, {ORANGE: before, BLUE: after}).key({"Before": ORANGE, "After": BLUE})
    return boxes[0].sheet


def stages(seconds: dict[str, float]) -> Sheet | None:
    times = {stage: time for stage, time in seconds.items() if stage != "total"}
    if not times:
        return None
    height = 1.2 * _BAR * len(times)
    box = Box(Sheet(350, height + 33), 90, 27, 240, height)
    values = np.array(list(times.values()), float)
    panel = _bars(box, Scale(0, 1.15 * values.max() or 1, "Time", "s"), "", list(times), values)
    for time, x, y in zip(values, *panel.place(values, np.arange(len(values))), strict=True):
        box.sheet.text(x + 3, y - 2.3, f"{time:,.2f}")
    return box.sheet
