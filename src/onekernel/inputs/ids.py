"""Row ids, and joins by them."""

import re
from collections.abc import Sequence
from dataclasses import replace
from unicodedata import normalize

import numpy as np

from onekernel.data.dataset import Integers, Texts
from onekernel.errors import InputError, some
from onekernel.inputs.columns import Table, refuse_rows
from onekernel.inputs.files import name_parts

POSITION = "position"

# Names and SMILES have dots and slashes too, so only a chemist's file name makes an id a path.
_FILE_NAME = re.compile(r"\.(e?xyz|extxyz|sdf?|mol2?|pdb|log|out|com|gjf|inp|f?chk)(\.(gz|bz2|xz))?(:[0-9]+)?$", re.I)


def id_stem(text: str) -> str:
    """`qm7/0001.xyz` gives `0001`, and `a.xyz:2` gives `a:2`. An id that is no path stays as it is."""
    text = normalize("NFC", text)  # macOS decomposes the accents in file names
    if not (match := _FILE_NAME.search(text)):
        return text
    frame = match[4] or ""
    return name_parts(text.removesuffix(frame))[0] + frame


def positions(count: int) -> Texts:
    return np.array(list(map(str, range(1, count + 1))), object)


def check_unique(table: Table, ids: Texts) -> None:
    if len(set(ids)) == len(ids):
        return
    first: dict[str, int] = {}
    repeated = np.array([first.setdefault(text, row) != row for row, text in enumerate(ids)])
    refuse_rows(
        repeated,
        table.where,
        lambda row: f"the id '{ids[row]}' is repeated from {table.where(first[ids[row]])}.",
    )


def identify(table: Table, column: str | None, required: bool = False) -> Table:
    """The table with unique ids: those of this column, or its own, or of a column `id`, or positions."""
    if column == POSITION:
        return replace(table, ids=positions(table.size))
    if column in (None, "id") and table.ids is not None:
        check_unique(table, table.ids)
        return table
    if not (name := (column != "id" and column) or table.find("id") or column):
        if not required:
            return replace(table, ids=positions(table.size))
        raise InputError(
            f"{table.name} has no column 'id'. Name its id column in data.id (--id), or set that to "
            f"'{POSITION}' to join row by row. Its columns are: {some(table.columns, 20)}."
        )
    ids = table.column(name).texts()
    refuse_rows(ids == "", table.where, lambda _: f"the id ('{name}') is empty.")
    check_unique(table, ids)
    return replace(table, ids=ids, bookkeeping=table.bookkeeping | {name})


def match_ids(ids: Sequence[str] | Texts, known: Sequence[str] | Texts) -> Integers:
    """Each id's index among the known ones, or -1. Ids match as written, or else by the stems of paths."""
    exact = {text: index for index, text in enumerate(known)}
    found = np.array([exact.get(text, -1) for text in ids], int)
    if len(missing := np.flatnonzero(found < 0)):
        by_stem: dict[str, int] = {}
        for index, stem in enumerate(map(id_stem, known)):
            by_stem[stem] = -1 if stem in by_stem else index
        for row in missing.tolist():
            stem = id_stem(ids[row])
            found[row] = by_stem.get(stem, by_stem.get(re.split(r"[/\\]", stem)[-1], -1) if _is_path(stem) else -1)
    return found


def _is_path(text: str) -> bool:
    """Whether this is like `qm7/0001`, rather than the SMILES `C/C=C/C`."""
    return bool(re.fullmatch(r"[^=()\[\]]+", text))


def join(source: Table, kept: Integers, values: Table, column: str | None) -> Table:
    """The kept rows of a source, with the columns of a table that has one row for each."""
    known = np.asarray(source.ids)
    if column == POSITION:
        if values.size not in (source.size, len(kept)):
            raise InputError(
                f"A join by position needs equal counts, but {source.name} has {source.size:,} entries "
                f"and {values.name} has {values.size:,} rows."
            )
        rows = kept if values.size == source.size else np.arange(len(kept))
    else:
        values = identify(values, column, required=True)
        ids = np.asarray(values.ids)
        owners = match_ids(ids, known)
        refuse_rows(
            owners < 0,
            values.where,
            lambda row: f"the id '{ids[row]}' matches nothing in {source.name}, whose ids are {some(known, 3)}.",
        )
        check_unique(values, known[owners])
        rows = np.full(source.size, -1)
        rows[owners] = np.arange(values.size)
        rows = rows[kept]
        refuse_rows(
            rows < 0,
            lambda row: source.where(int(kept[row])),
            lambda row: f"the id '{known[kept[row]]}' has no row in {values.name}. Give it one; cells may be empty.",
        )
    source = source.take(kept)
    return replace(
        source,
        name=f"{source.name} with {values.name}",
        columns=source.columns | values.take(rows).columns,
        units={name: unit for name, unit in source.units.items() if name not in values.columns},
        bookkeeping=(source.bookkeeping - set(values.columns)) | values.bookkeeping,
    )
