"""From rows to descriptions, by a recipe."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

from onekernel.data.covariates import Covariates
from onekernel.data.dataset import Dataset, Integers, Labels, Texts
from onekernel.data.records import record
from onekernel.data.sparse import Descriptions
from onekernel.data.spool import Spool, subset
from onekernel.data.threads import thread_count
from onekernel.engine.checkpoints import NoCheckpoints
from onekernel.engine.spread import spread
from onekernel.engine.world import World
from onekernel.errors import InputError
from onekernel.methods import formulas
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.descriptors.catalogue import DESCRIPTORS
from onekernel.model.recipe import STATE, Recipe

_MOLECULES_KEPT = 20_000  # so that one that recurs, such as a solvent, is described once
_COSTLY_ROWS_A_THREAD = 1024
_CHEAP_ROWS = 1 << 15


def batch_rows(recipe: Recipe) -> int:
    """The most rows that a rank describes at a time."""
    return _COSTLY_ROWS_A_THREAD * thread_count() if recipe.libraries else _CHEAP_ROWS


@record("described rows")
@dataclass(frozen=True)
class Described:
    descriptions: Descriptions
    covariates: Covariates | None
    faults: Texts  # why each row could not be described, or ""

    def __len__(self) -> int:
        return len(self.faults)

    def take(self, rows: Integers) -> Self:
        return type(self)(
            subset(self.descriptions, rows), self.covariates and self.covariates.take(rows), self.faults[rows]
        )

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """One below another."""
        covariates = [part.covariates for part in parts if part.covariates]
        return cls(
            Descriptions.concatenate([part.descriptions for part in parts]),
            Covariates.concatenate(covariates) if covariates else None,
            np.concatenate([part.faults for part in parts]),
        )


def _first_faults(count: int, candidates: Sequence[Texts]) -> Texts:
    faults = np.full(count, "", object)
    for reasons in reversed(candidates):
        faults = np.where(reasons != "", reasons, faults)
    return faults


def _by_row(count: int, failures: dict[int, str]) -> Texts:
    reasons = np.full(count, "", object)
    reasons[list(failures)] = list(failures.values())
    return reasons


def _apply(descriptors: Sequence[Descriptor], rows: Dataset, covariates: Covariates | None = None) -> Described:
    channels, faults, scalars = [], [], [np.empty((len(rows), 0))]
    for descriptor in descriptors:
        described, failures = descriptor.describe(rows)
        channels += described.channels
        faults.append(_by_row(len(rows), failures))
        for channel, columns in zip(descriptor.channels, described.channels, strict=True):
            if channel.in_baseline:
                scalars.append(columns.aligned(np.sort(columns.keys)).dense())
    covariates = covariates and replace(covariates, scalars=np.hstack(scalars))
    return Described(Descriptions(channels), covariates, _first_faults(len(rows), faults))


def describe_all(
    world: World, recipe: Recipe, rows: Dataset | None, checkpoints: NoCheckpoints, scratch: Path | None = None
) -> Described | None:
    """On all ranks. Rank 0 has the rows, and gets the result, which goes to disk in `scratch` if it is large."""
    inputs, spool, covariates, faults = None if rows is None else replace(rows, values={}), Spool(scratch), [], []
    is_costly = bool(recipe.libraries)
    for part in spread(world, Describer(recipe), inputs, batch_rows(recipe), "descriptors", checkpoints, is_costly):
        spool.append(part.descriptions)
        covariates += [part.covariates] if part.covariates else []
        faults.append(part.faults)
    if not faults:
        return None
    return Described(spool.whole(), Covariates.concatenate(covariates) if covariates else None, np.concatenate(faults))


class Describer:
    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self._places: dict[str, int] = {}
        self._kept: list[Described] = []

    def _new_molecules(self, smiles: list[str]) -> Described:
        texts = np.array(smiles, object)
        rows, failures = Dataset(texts, smiles={"smiles": Labels.of(smiles)}), dict[int, str]()
        if self._recipe.rebuilds:
            from onekernel.methods.conformers import rebuild

            molecules, failures = rebuild(smiles)
            rows = replace(rows, molecules=molecules)
        described = _apply(self._recipe.of_smiles, rows, formulas.of_smiles(smiles))
        faults = _first_faults(len(rows), [_by_row(len(rows), failures), described.faults])
        return replace(described, faults=np.where(texts == "", "", faults))  # an absent component has no geometry

    def _molecules(self, column: Labels) -> Described:
        wanted = column.used_levels().tolist()
        if len(self._places) > _MOLECULES_KEPT:
            self._places, self._kept = {}, []
        if new := [smiles for smiles in wanted if smiles not in self._places]:
            self._places |= {smiles: place for place, smiles in enumerate(new, len(self._places))}
            self._kept = [Described.concatenate([*self._kept, self._new_molecules(new)])]
        return self._kept[0].take(np.array([self._places[smiles] for smiles in column.texts()]))

    def __call__(self, rows: Dataset) -> Described:
        """The channels are those of the recipe's parts, in order."""
        recipe, parts = self._recipe, []
        if recipe.coordinates:
            parts.append(_apply(recipe.of_coordinates, rows, rows.geometries.covariates()))
        parts += [self._molecules(rows.smiles[column]) for column in recipe.smiles]
        of_molecules = [part.covariates for part in parts[: 1 if recipe.coordinates else None] if part.covariates]
        covariates = Covariates.total(of_molecules) if of_molecules else None

        if rows.features is not None and recipe.feature_count not in (0, rows.features.shape[1]):
            raise InputError(
                f"The rows have {rows.features.shape[1]} features, and the model has {recipe.feature_count}."
            )
        parts.append(_apply(recipe.reading("features"), rows))
        for part, names in recipe.label_parts:
            parts.append(_apply([part.descriptor], Dataset(rows.ids, labels={n: rows.labels[n] for n in names})))
        if recipe.by_state and covariates:
            states = Labels.of([f"{charge} {spin}" for charge, spin in covariates.states.tolist()])
            parts.append(_apply([DESCRIPTORS["onehot"]], Dataset(rows.ids, labels={STATE: states})))

        unread = [] if rows.faults is None else [rows.faults.texts()]
        faults = _first_faults(len(rows), [*unread, *(part.faults for part in parts)])
        channels = [channel for part in parts for channel in part.descriptions.channels]
        return Described(Descriptions(channels), covariates, faults)
