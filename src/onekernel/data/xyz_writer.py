"""Molecules as extended XYZ that reads back unchanged."""

import re
from pathlib import Path

import numpy as np

from onekernel.data.csv_text import lines
from onekernel.data.dataset import Dataset
from onekernel.data.elements import SYMBOLS
from onekernel.data.storage import replacing

# Keys with a meaning of their own, which a label or property of the same name must not take.
_RESERVED = {"id", "charge", "multiplicity", "properties", "lattice", "pbc"}
_PLAIN = re.compile(r"[\w.+\-]+")
_SPECIAL = re.compile(r'["\\\x00-\x1f]')
_ESCAPE = re.compile(r'\\(["\\])|\\u(00[01][0-9a-f])')


def quote(text: str) -> str:
    if _PLAIN.fullmatch(text):
        return text
    return '"' + _SPECIAL.sub(lambda m: "\\" + (m[0] if m[0] >= " " else f"u{ord(m[0]):04x}"), text) + '"'


def unescape(text: str) -> str:
    """The text that stood between quotes."""
    return _ESCAPE.sub(lambda match: match[1] or chr(int(match[2], 16)), text)


def write_xyz(path: Path, dataset: Dataset) -> None:
    """Writes ids, labels, values, and any charge and spin as keys. A gap has no key."""
    molecules = dataset.molecules
    if molecules is None:
        raise ValueError("The data set has no molecules.")
    texts = {"id": dataset.ids}
    texts |= {name: column.texts() for name, column in dataset.labels.items() if name.lower() not in _RESERVED}
    numbers = {name: column for name, column in dataset.values.items() if name.lower() not in _RESERVED}
    for name, column in ("charge", molecules.charges), ("multiplicity", molecules.multiplicities):
        numbers[name] = np.where(column == 0, np.nan, column)

    keys = [[f"{quote(name)}={quote(text)} " for text in column] for name, column in texts.items()]
    for name, column in numbers.items():
        key, written = quote(name), b"".join(lines([column], "")).decode().splitlines()
        keys.append([f"{key}={number.removesuffix('.0')} " if number else "" for number in written])

    # Each frame's first two lines go in front of its first symbol.
    first_words = np.array(SYMBOLS, object)[molecules.numbers]
    heads = [f"{size}\n{''.join(row)[:-1]}\n" for size, *row in zip(molecules.sizes, *keys, strict=True)]
    first_words[molecules.starts] = np.array(heads, object) + first_words[molecules.starts]
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(lines([first_words, *molecules.positions.T], " "))
