"""CSV files that the user names: the output of `predict`, and HIP's completed table."""

import csv
from collections.abc import Iterable, Sequence
from pathlib import Path

from onekernel.data import ownership
from onekernel.data.csv_text import unguard
from onekernel.errors import InputError
from onekernel.model.inference import MOST_NEIGHBOURS
from onekernel.outputs.folder import Folder
from onekernel.outputs.ledger import is_run_file


def _header(path: Path) -> list[str]:
    with path.open(encoding="utf-8", errors="replace", newline="") as file:
        try:
            return [unguard(name) for name in next(csv.reader(file), [])]
        except csv.Error:
            return []


def trained_on(configuration: dict) -> list[Path]:
    """The files that a resolved run file names as its data."""
    names = (configuration["data"].get(key) for key in ("source", "values", "features"))
    return [Path(name) for name in names if isinstance(name, str)]


def check_table(path: Path, inputs: Iterable[Path], starts: Sequence[str] = (), columns: Iterable[str] = ()) -> None:
    """Refuses a name for CSV output that is taken, misleading or cannot be written.

    A file without a note passes for earlier output if its header `starts` so, and has only these `columns` besides.
    """
    beside = Folder(path.parent)
    if is_run_file(path.name) and (beside.model.exists() or beside.prepared.exists()):
        raise InputError(f"Writing {path} would overwrite a file of the run. Choose another name.")
    if path.suffix.lower() not in (".csv", ".txt"):
        raise InputError(f"The output is CSV, so its name should end in .csv, unlike {path}.")

    def looks_own(path: Path) -> bool:
        names = _header(path)
        rest = set(names[len(starts) :])
        return names[: len(starts)] == list(starts) and bool(rest) and rest <= set(columns)

    ownership.check_export(path, inputs, looks_own)


def check_predictions(path: Path, inputs: Iterable[Path], properties: list[str]) -> None:
    columns = [name + suffix for name in properties for suffix in ("", "_reference", "_ci95")]
    columns += [f"{kind}_{place}" for kind in ("neighbour", "similarity") for place in range(1, MOST_NEIGHBOURS + 1)]
    check_table(path, inputs, ["id", "status"], columns)
