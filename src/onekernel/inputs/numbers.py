"""Numbers as people, spreadsheets and Fortran write them.

A column is parsed to floats in which NaN is a gap, and the two infinities mark the cells that hold no
usable number. Whether those are errors depends on what the column turns out to be wanted for.
"""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from onekernel.data.dataset import Floats, Texts

TEXT = np.inf  # nothing like a number
FAULTY = -np.inf  # meant as a number: NaN, infinity, 5%, 1.2 eV, an ambiguous 1,234

GAP_MARKS = frozenset({"", "na", "n/a", "#n/a", "#na", "<na>", "n.a.", "null", "none", "-", "\u2013", "\u2014"})

_EXPONENT = re.compile(r"(?<=[0-9.])(?:\*\^|[dD])(?=[-+]?[0-9])")
_SPACED_GROUP = re.compile(r"(?<=[0-9])[ '\u2019\xa0\u2009\u202f](?=[0-9]{3}(?![0-9]))")
_POINT = re.compile(r"[-+]?(([0-9]+|[1-9][0-9]{0,2}(,[0-9]{3})+)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SWAP_MARKS = str.maketrans(".,", ",.")
_FAULTY = re.compile(r"[-+]?(nan|inf|infinity|[0-9.,]+ ?%|[0-9]*[.,][0-9]+ \S+|\*{3,})|#[a-z/0]+[!?]", re.I)


def respell(text: str) -> str:
    """Text with Fortran's and Mathematica's exponents, and typeset minus signs, as Python writes them."""
    return _EXPONENT.sub("e", text).replace("\u2212", "-").replace("\u2013", "-")


def _with_point(text: str) -> float:
    if not _POINT.fullmatch(text):
        return TEXT
    value = float(text.replace(",", ""))
    return FAULTY if abs(value) == np.inf else value


def _readings(text: str) -> tuple[float, float]:
    """A cell's value if the decimal mark is a point, and if it is a comma."""
    text = text.strip()
    if text.lower() in GAP_MARKS:
        return np.nan, np.nan
    if _FAULTY.fullmatch(text):
        return FAULTY, FAULTY
    text = _SPACED_GROUP.sub("", respell(text))
    return _with_point(text), _with_point(text.translate(_SWAP_MARKS))


def is_number(text: str) -> bool:
    return any(np.isfinite(_readings(text)))


def has_decimal_comma(text: str) -> bool:
    point, comma = _readings(text)
    return point == TEXT and bool(np.isfinite(comma))


def mark_faults(values: Floats) -> Floats:
    """Marks the NaN and infinities that a plain parser let through."""
    return np.where(np.isfinite(values), values, FAULTY)


def parse_numbers(texts: Sequence[str] | Texts, decimal_comma: bool = False) -> Floats:
    """One column, with one decimal mark. `decimal_comma` says that its table has such numbers elsewhere."""
    if not decimal_comma and "_" not in "".join(texts):  # Python reads 1_2 as 12
        is_gap = [text.lower() in GAP_MARKS for text in texts]
        with suppress(ValueError):
            plain = np.array(["0" if gap else text for text, gap in zip(texts, is_gap, strict=True)], float)
            return np.where(is_gap, np.nan, mark_faults(plain))
    point, comma = np.fromiter(map(_readings, texts), (float, 2), len(texts)).T
    only_point = np.count_nonzero(np.isfinite(point) & (comma == TEXT))
    only_comma = np.count_nonzero(np.isfinite(comma) & (point == TEXT))
    if only_point or only_comma:
        chosen, other = (point, comma) if only_point >= only_comma else (comma, point)
        return np.where((chosen == TEXT) & np.isfinite(other), FAULTY, chosen)
    # Nothing in the column tells 1,234 from 1.234. Only the usual reading of the table's own mark is safe.
    own, foreign = (comma, ".") if decimal_comma else (point, ",")
    return np.where(np.isfinite(own) & np.array([foreign in text for text in texts], bool), FAULTY, own)


def number_texts(values: Floats) -> Texts:
    """The shortest text of each number, without a fraction where it is whole."""
    return np.array([repr(x).removesuffix(".0") if x == x else "" for x in values.tolist()], object)


def is_numeric(values: Floats) -> bool:
    """Whether at least half of the cells that are filled were meant as numbers."""
    texts, filled = int(np.count_nonzero(values == TEXT)), int(np.count_nonzero(~np.isnan(values)))
    return max(texts, 1) <= filled - texts


def cell_text(value: object) -> str:
    """A value as a file would hold it. To Python's libraries, None and NaN are gaps."""
    if isinstance(value, float | np.floating):
        return "" if np.isnan(value) else repr(float(value)).removesuffix(".0")
    return "" if value is None else str(value).strip()
