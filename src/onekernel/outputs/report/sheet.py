"""Small multiples on one matplotlib Axes, laid out in points.

An Axes of its own for each panel, with its tick objects, would take most of the report's time.
"""

import io
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from unicodedata import east_asian_width

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager
from matplotlib.lines import Line2D
from matplotlib.patches import Polygon
from matplotlib.ticker import MaxNLocator
from numpy.typing import ArrayLike

from onekernel.data.dataset import Floats

INK, GREY, BLUE, ORANGE = "#222222", "#8c8c8c", "#0b62a4", "#d55e00"
WIDTH = 504  # points: two columns of a journal page
FORMATS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 1}},
    "svg": {"metadata": {"Date": None}},
}

_MOST_DOTS = 500  # more points than this are shown as a density
_CELLS = 64  # along each side of a density
_TICK = 2.5
_SUPERSCRIPTS = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")
_CJK_FONTS = {"Noto Sans CJK JP", "Noto Sans CJK SC", "WenQuanYi Zen Hei", "Arial Unicode MS"}


@contextmanager
def plain_style() -> Iterator[None]:
    """Matplotlib's defaults, whatever the user's own are, and text that is never read as markup."""
    fallbacks = sorted(_CJK_FONTS & {font.name for font in fontManager.ttflist})
    style: dict[Any, Any] = {
        "font.family": ["sans-serif", *fallbacks],
        "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
        "text.parse_math": False,
        "svg.fonttype": "none",
        "svg.hashsalt": "onekernel",  # the same run gives the same file
    }
    with mpl.rc_context({**mpl.rcParamsDefault, **style}), warnings.catch_warnings():
        # Only the PNG shows a box for such a character: in the SVG, the browser finds a font.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def shortened(text: str, room: int) -> str:
    """One printable line of about `room` letters. It keeps the end, where similar names often differ."""
    text = "".join(letter if letter.isprintable() else " " for letter in text)
    width = sum(2 if east_asian_width(letter) in "WF" else 1 for letter in text)
    if width <= room:
        return text
    kept = max(3, (room - 1) * len(text) // width)
    return f"{text[: kept - kept // 3]}…{text[-(kept // 3) :]}"


@dataclass(frozen=True)
class Scale:
    """One axis of a panel."""

    low: float
    high: float
    label: str = ""
    unit: str = ""
    log: bool = False
    ticked: bool = True

    @classmethod
    def around(cls, values: ArrayLike, label: str = "", unit: str = "", log: bool = False) -> "Scale":
        """A scale that holds all the values, with a margin."""
        numbers = np.asarray(values, float)
        low, high = (math.log10(end) if log else float(end) for end in (numbers.min(), numbers.max()))
        size = max(abs(low), abs(high))
        margin = 0.07 * (high - low) if high - low > 1e-12 * size else 0.1 * size or 0.1
        low, high = low - margin, high + margin
        return cls(10**low, 10**high, label, unit, log) if log else cls(low, high, label, unit)

    def share(self, values: ArrayLike) -> Floats:
        """How far along the axis the values lie, from 0 to 1."""
        numbers = np.asarray(values, float)
        if self.log:
            return np.log(numbers / self.low) / math.log(self.high / self.low)
        return (numbers - self.low) / (self.high - self.low)

    def ticks(self) -> Floats:
        """A few round values."""

        def inside(ticks: ArrayLike) -> Floats:
            return np.array([tick for tick in np.ravel(ticks) if self.low <= tick <= self.high])

        if not self.ticked:
            return np.empty(0)
        if self.log:
            decades = 10.0 ** np.arange(math.floor(math.log10(self.low)), math.log10(self.high))
            for steps in ([1, 2, 5], [1, 3], [1]):
                if 2 <= len(ticks := inside(np.outer(decades, steps))) <= 4:
                    return ticks
            if len(ticks) > 4:
                return ticks[:: math.ceil(len(ticks) / 4)]
        ticks = inside(MaxNLocator(4, steps=[1, 2, 5, 10]).tick_values(self.low, self.high))
        return ticks[::2] if len(ticks) > 3 - (ticks.min() <= -1000) and np.abs(ticks).max() >= 1000 else ticks

    def lettering(self) -> tuple[list[str], str]:
        """Short texts for the ticks, and the axis label, which takes their common offset and power of ten."""
        ticks, label, unit = self.ticks(), self.label, self.unit
        if len(ticks) and not self.log:
            if np.ptp(ticks) < 1e-3 * abs(ticks[0]):
                label += f" {'+' if ticks[0] < 0 else '-'} {abs(ticks[0]):.13g}"
                ticks = ticks - ticks[0]
            power = math.floor(math.log10(np.abs(ticks).max() or 1))
            if not -3 < power < 5:
                ticks, unit = ticks / 10.0**power, f"10{str(power).translate(_SUPERSCRIPTS)} {unit}".strip()
        texts = [f"{tick / 1000:g}k" if self.log and 1e3 <= tick < 1e7 else f"{tick:.5g}" for tick in ticks]
        return [text.replace("-", "\N{MINUS SIGN}") for text in texts], f"{label} ({unit})" if unit else label


class Sheet:
    """A figure whose coordinates are points, from its lower left corner."""

    def __init__(self, width: float, height: float) -> None:
        self.width, self.height = width, height
        self.figure = Figure((width / 72, height / 72), dpi=200)
        self.axes: Axes = self.figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(0, height))
        self.axes.set_axis_off()

    def text(self, x: float, y: float, text: str, size: float = 6.5, **style: Any) -> None:
        if text:
            self.figure.text(x / self.width, y / self.height, text, size=size, **{"color": INK, **style})

    def line(self, x: ArrayLike, y: ArrayLike, color: str = INK, lw: float = 0.6, **style: Any) -> None:
        self.axes.add_artist(Line2D(x, y, color=color, lw=lw, **style))

    def render(self, suffix: str) -> bytes:
        file = io.BytesIO()
        self.figure.savefig(file, format=suffix, **FORMATS[suffix])
        return file.getvalue()


@dataclass(frozen=True)
class Box:
    """The place of a panel's frame."""

    sheet: Sheet
    left: float
    bottom: float
    width: float
    height: float


def grid(count: int, aspect: float = 1, columns: int = 0) -> list[Box]:
    """A new sheet with room for so many panels, in reading order."""
    columns = columns or (3 if count in (5, 6, 9) else min(count, 4))
    rows = math.ceil(count / columns)
    left, right, below, above = 39, 7, 27, 15
    width = min(WIDTH / columns - left - right, 170)
    across, down = left + width + right, below + aspect * width + above
    sheet = Sheet(columns * across + 4, rows * down)
    return [
        Box(
            sheet,
            k % columns * across + left,
            (rows - 1 - k // columns) * down + below,
            width,
            aspect * width,
        )
        for k in range(count)
    ]


class Panel:
    """A frame with ticks and labels, and marks placed by data values."""

    def __init__(self, box: Box, x: Scale, y: Scale, title: str) -> None:
        self.box, self.sheet, self.x, self.y = box, box.sheet, x, y
        left, bottom, right, top = box.left, box.bottom, box.left + box.width, box.bottom + box.height
        across, up = self.place(x.ticks(), y.ticks())
        strokes = [(left, bottom), (right, bottom), (right, top), (left, top), (left, bottom)]
        gap = (np.nan, np.nan)
        (x_texts, x_label), (y_texts, y_label) = x.lettering(), y.lettering()
        for at, text in zip(across, x_texts, strict=True):
            strokes += [gap, (at, bottom), (at, bottom - _TICK)]
            self.sheet.text(at, bottom - 10, text, ha="center")
        for at, text in zip(up, y_texts, strict=True):
            strokes += [gap, (left, at), (left - _TICK, at)]
            self.sheet.text(left - 4, at - 2.3, text, ha="right")
        self.sheet.line(*np.transpose(strokes), zorder=3)

        indent = 8 + 4.1 * max(map(len, y_texts), default=0)
        upright: dict[str, Any] = {"rotation": 90, "rotation_mode": "anchor", "ha": "center"}
        self.sheet.text((left + right) / 2, bottom - 20, x_label, 7, ha="center")
        self.sheet.text(left - min(indent, 32), (bottom + top) / 2, y_label, 7, **upright)
        self.sheet.text(left, top + 4, shortened(title, int(box.width / 4.8)), 7.5, weight="bold")

    def place(self, x: ArrayLike, y: ArrayLike) -> tuple[Floats, Floats]:
        box = self.box
        return box.left + box.width * self.x.share(x), box.bottom + box.height * self.y.share(y)

    def line(self, x: ArrayLike, y: ArrayLike, color: str, **style: Any) -> None:
        self.sheet.line(*self.place(x, y), color, **style)

    def area(self, x: ArrayLike, y: ArrayLike, color: str, alpha: float = 0.85) -> None:
        self.sheet.axes.add_artist(Polygon(np.transpose(self.place(x, y)), fc=color, alpha=alpha))

    def note(self, text: str) -> None:
        """A figure of merit, in the upper left corner."""
        self.sheet.text(self.box.left + 4, self.box.bottom + self.box.height - 9.5, text)

    def key(self, colors: dict[str, str]) -> None:
        """Names the colours, in the upper right corner."""
        right, top = self.box.left + self.box.width, self.box.bottom + self.box.height
        for row, (text, color) in enumerate(colors.items(), 1):
            self.sheet.text(right - 4, top - 1 - 8.5 * row, text, ha="right", color=color)

    def cloud(self, x: Floats, y: Floats) -> None:
        """Dots, or their density where they are many. Points beyond the scales are left out."""
        across, up = self.x.share(x), self.y.share(y)
        inside = (across >= 0) & (across < 1) & (up >= 0) & (up < 1)
        if len(x) <= _MOST_DOTS:
            self.line(x[inside], y[inside], BLUE, ls="", marker="o", ms=2.4, mew=0, alpha=0.7)
            return
        cells = (up[inside] * _CELLS).astype(int) * _CELLS + (across[inside] * _CELLS).astype(int)
        counts = np.bincount(cells, minlength=_CELLS**2).reshape(_CELLS, _CELLS)
        depth = np.log(np.maximum(counts, 1)) / math.log(counts.max(initial=2))
        pixels = mpl.colormaps["YlGnBu"](0.35 + 0.65 * depth, bytes=True)
        pixels[counts == 0] = 255
        box = self.box
        extent = (box.left, box.left + box.width, box.bottom, box.bottom + box.height)
        self.sheet.axes.imshow(pixels, extent=extent, origin="lower", aspect="auto", interpolation="none")
