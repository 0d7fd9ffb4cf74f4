"""What every reader gives: named columns, which become labels or numbers once their use is known."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

from onekernel.data.dataset import Floats, Integers, Labels, Molecules, Texts
from onekernel.errors import InputError, suggestion
from onekernel.inputs.numbers import FAULTY, number_texts, parse_numbers

Where = Callable[[int], str]  # a row's file and line, for a message


@dataclass(frozen=True)
class Column(ABC):
    where: Where

    @abstractmethod
    def texts(self) -> Texts:
        """The cells as written."""

    def labels(self) -> Labels:
        return Labels.of(self.texts())

    def numbers(self) -> Floats:
        """The cells as `parse_numbers` marks them."""
        return parse_numbers(self.texts())

    def take(self, rows: Integers) -> "Column":
        return _SomeRows(lambda row: self.where(int(rows[row])), self, rows)


@dataclass(frozen=True)
class TextColumn(Column):
    cells: Texts

    def texts(self) -> Texts:
        return self.cells


@dataclass(frozen=True)
class TypedColumn(Column):
    """Numbers, text or both, from a source that tells them apart."""

    values: Floats | None = None
    written: Labels | None = None

    def texts(self) -> Texts:
        if self.written is not None:
            return self.written.texts()
        return number_texts(np.asarray(self.values))

    def labels(self) -> Labels:
        return super().labels() if self.written is None else self.written

    def numbers(self) -> Floats:
        if self.values is not None:
            return np.where(np.isinf(self.values), FAULTY, self.values)
        labels = self.labels()
        return parse_numbers(labels.levels)[labels.codes]


@dataclass(frozen=True)
class _SomeRows(Column):
    whole: Column
    rows: Integers

    def texts(self) -> Texts:
        return self.whole.texts()[self.rows]

    def numbers(self) -> Floats:
        return self.whole.numbers()[self.rows]


@dataclass(frozen=True)
class Table:
    """A source as it was read."""

    name: str
    size: int
    where: Where
    columns: dict[str, Column] = field(default_factory=dict)
    ids: Texts | None = None  # where the format itself names its rows
    molecules: Molecules | None = None
    features: Floats | None = None
    units: dict[str, str] = field(default_factory=dict)
    bookkeeping: frozenset[str] = frozenset()  # columns that are properties only on request

    def column(self, name: str) -> Column:
        if name not in self.columns:
            raise InputError(f"{self.name} has no column or key '{name}'. {suggestion(name, self.columns)}")
        return self.columns[name]

    def find(self, *names: str) -> str | None:
        """The first of these lower-case names that a column has, in any case."""
        spellings = {name.lower(): name for name in reversed(self.columns)}
        return next((n if n in self.columns else spellings[n] for n in names if n in spellings), None)

    def take(self, rows: Integers) -> Self:
        return replace(
            self,
            size=len(rows),
            where=lambda row: self.where(int(rows[row])),
            columns={name: column.take(rows) for name, column in self.columns.items()},
            ids=None if self.ids is None else self.ids[rows],
            molecules=None if self.molecules is None else self.molecules.take(rows),
            features=None if self.features is None else self.features[rows],
        )


def refuse_rows(faulty: np.ndarray, where: Where, cause: Callable[[int], str]) -> None:
    """Raises an error for the first of the rows that are flagged, if there are any."""
    if count := np.count_nonzero(faulty):
        row = int(np.argmax(faulty))
        others = f" The same goes for {count - 1:,} more." if count > 1 else ""
        raise InputError(f"{where(row)}: {cause(row)}{others}")
