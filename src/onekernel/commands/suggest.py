"""`onekernel suggest`: what to compute or measure next."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from onekernel.commands.predict import open_model
from onekernel.commands.queries import read_queries
from onekernel.data.csv_text import write_csv
from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.data.joining import concatenated
from onekernel.data.ownership import exporting
from onekernel.data.progress import log
from onekernel.engine.world import World
from onekernel.errors import InputError, suggestion
from onekernel.frontend.cells import cell_columns, is_measured, unmeasured_cells
from onekernel.frontend.posterior import pool_size, posterior
from onekernel.inputs.sources import Source
from onekernel.methods.selection import most_informative, most_promising
from onekernel.model.fit import MODEL
from onekernel.model.inference import Inferred, Request, inference
from onekernel.model.model import Model
from onekernel.model.predictions import assemble
from onekernel.model.results import load_part, store_of
from onekernel.outputs.exports import check_table, trained_on
from onekernel.outputs.folder import Folder
from onekernel.outputs.predictions import Columns

_BOLDNESS = 1.0  # standard deviations that a candidate gains by being uncertain
_POOL_A_PICK = 2  # at least
_LEAST_DRAWN = 256  # at a time, as each draw passes over all training rows


class Aim(NamedTuple):
    name: str
    sign: int

    @classmethod
    def of(cls, maximize: str | None, minimize: str | None) -> Self | None:
        if maximize is not None and minimize is not None:
            raise InputError("Give either maximize or minimize, not both.")
        return cls(maximize, 1) if maximize is not None else cls(minimize, -1) if minimize is not None else None


class _Chooser:
    def __init__(self, folder: Folder, model: Model, count: int, aim: Aim | None) -> None:
        if aim is not None and aim.name not in model.names:
            raise InputError(f"The model has no property '{aim.name}'. {suggestion(aim.name, model.names)}")
        if not (model.factors or model.study.recipe.all_labels):
            raise InputError("This model is a plain baseline, which cannot tell one candidate from another.")
        self._pool_size = pool_size(model)
        if not 1 <= count <= self._pool_size // _POOL_A_PICK:
            raise InputError(
                f"Choose from 1 to {self._pool_size // _POOL_A_PICK:,} candidates at a time, not {count:,}."
            )
        self._model, self._count, self._aim, self._store = model, count, aim, store_of(folder.model, model.study.token)
        shared = next(learnt for learnt in model.properties if learnt.factor == min(p.factor for p in model.properties))
        self._property = model.properties[model.names.index(aim.name)] if aim else shared
        self._infer = inference(World(), model, self._store, Request(neighbours=int(bool(model.factors)), repeats=True))

    def _inferred(self, rows: Dataset) -> Inferred:
        inferred = self._infer(rows)
        assert inferred is not None
        return inferred

    def _merits(self, rows: Dataset) -> Floats:
        """The aim's predictions, or zeros; NaN for a row that fails, or that training has a value for."""
        inferred, study = self._inferred(rows), self._model.study
        is_open, merits = inferred.faults == "", np.zeros(len(rows))
        names = [self._aim.name] if self._aim else self._model.names
        if columns := cell_columns(self._model):
            is_open &= ~is_measured(rows, study.training, columns, names)
        elif self._model.factors:
            known = np.isfinite(study.merged_values(names)).sum(axis=1) > 0
            is_open &= ~(inferred.is_repeat & known[inferred.neighbours[:, 0]])
        if self._aim:
            merits = self._aim.sign * self._property.fit.predict(inferred.complete(rows), inferred.values)[MODEL]
        return np.where(is_open, merits, np.nan)

    def _lots(self, rows: Dataset, rng: np.random.Generator) -> Floats:
        """A random rank for enough open candidates to fill the pool, and NaN for the rest, which are not looked at."""
        lots, ranks = rng.random(len(rows)), np.full(len(rows), np.nan)
        waiting = np.argsort(-lots)
        while len(waiting) and (room := self._pool_size - int(np.isfinite(ranks).sum())) > 0:
            drawn, waiting = np.split(waiting, [max(room, _LEAST_DRAWN)])
            ranks[drawn] = lots[drawn] + self._merits(rows.take(drawn))
        return ranks

    def _pool(self, batches: Iterable[Dataset]) -> tuple[Dataset, Integers, Floats]:
        """The most promising candidates, or else a random sample, with their places among all and their ranks."""
        rng, seen = np.random.default_rng(len(self._model.study.training)), 0  # another sample in each round
        pool: list[Dataset] = []
        places, ranks = np.empty(0, int), np.empty(0)
        for rows in batches:
            places = np.append(places, seen + np.arange(len(rows)))
            ranks = np.append(ranks, self._merits(rows) if self._aim else self._lots(rows, rng))
            size = min(self._pool_size, np.count_nonzero(~np.isnan(ranks)))
            best = np.sort(np.argsort(-ranks, kind="stable")[:size])
            pool, places, ranks = [concatenated([*pool, rows]).take(best)], places[best], ranks[best]
            seen += len(rows)
        if not len(ranks):
            raise InputError("No candidate is left to choose: they are all training rows, or cannot be predicted.")
        return pool[0], places, ranks

    def choose(self, batches: Iterable[Dataset]) -> tuple[Integers, Columns]:
        pool, places, merits = self._pool(batches)
        left = posterior(self._model, self._store, self._property, pool, shared=self._aim is None)
        if self._aim:
            picks = most_promising(merits, left.covariance, left.noise, self._count, _BOLDNESS * left.unit)
        else:
            picks = most_informative(left.covariance, left.noise, self._count)
        if len(picks) < self._count:
            log.info("Only %s distinct candidates are left to choose from.", f"{len(picks):,}")
        chosen, scores = map(np.array, zip(*picks, strict=True))
        rows = pool.take(chosen)
        predictions = assemble(self._model, rows, self._inferred(rows))
        inputs = rows.labels | rows.smiles
        # Nothing goes under a property's own name, which add-rows would take for measurements.
        score = "score_of_pick" if "score" in {*self._model.names, *inputs} else "score"
        columns: Columns = [("id", rows.ids), *((name, side.texts()) for name, side in inputs.items())]
        columns += [("status", predictions.status.texts()), (score, scores * (self._aim.sign if self._aim else 1))]
        return places[chosen], columns + [(f"{name}_predicted", values) for name, values in predictions.values.items()]


def suggest(
    folder: Folder, model: Model, batches: Iterable[Dataset] | None, count: int, aim: Aim | None
) -> tuple[Integers, Columns]:
    """The places of the chosen candidates, the best first, and their columns."""
    chooser = _Chooser(folder, model, count, aim)
    if batches is None:
        batches = [unmeasured_cells(model, load_part(folder.model, "test"), [aim.name] if aim else model.names)]
    return chooser.choose(batches)


def write_suggestions(path: Path, source: Source | None, count: int, aim: Aim | None, output: Path) -> int:
    folder = Folder(path)
    model = open_model(folder)
    batches, inputs = read_queries(model, source) if source else (None, [])
    check_table(output, [*inputs, *trained_on(model.study.configuration)])
    places, columns = suggest(folder, model, batches, count, aim)
    with exporting(output) as partial:
        write_csv(partial, columns)
    return len(places)
