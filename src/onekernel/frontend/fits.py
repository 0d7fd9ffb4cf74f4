"""Fits each property's baseline, and chooses the kernels for what the baselines leave."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache, partial

import numpy as np

from onekernel.data.dataset import Flags, Floats, Integers
from onekernel.data.sparse import Descriptions
from onekernel.errors import InputError
from onekernel.frontend import tuning
from onekernel.frontend.folds import Folds, best_blend, label_groups_with_structure
from onekernel.frontend.sample import Sample, cross_validated, wish_of
from onekernel.frontend.tuning import Choice
from onekernel.methods.compositions import Compositions
from onekernel.model.fit import KERNEL_ALONE, MODEL, Blend, Fit
from onekernel.model.learning import Lesson, Task
from onekernel.model.model import Factor
from onekernel.model.study import Study
from onekernel.model.validation import ByInverse

# Rows of the kernel on which folds validate, on which a column is weighed, and on which that weight is first guessed.
_FOLDS_SAMPLE = 8000
_BLEND_SAMPLE = 2500
_GUESS_SAMPLE = 1000
_SHARES = np.linspace(0, 1, 21)
_REACH = 3  # times the most that a baseline column adds to the plain baseline in training
_FEWEST_TO_BLEND = 20
_EXACT = 1e-12  # of the largest value: all that a baseline leaves of a constant, or of a count of atoms


def _complete_rows(known: Flags) -> tuple[Integers, Flags]:
    """Enough rows for a sample, and the properties that have no gap in them. Only sparse ones are left out."""
    by_coverage = np.argsort(-known.sum(axis=0), kind="stable")
    usable = known[:, by_coverage[0]]
    for column in by_coverage[1:]:
        if 2 * (usable & known[:, column]).sum() > min(len(known), _BLEND_SAMPLE):
            usable = usable & known[:, column]
    return np.flatnonzero(usable), np.asarray(known[usable].all(axis=0))


class Fitter:
    """Tuning and the fits share the costly folds."""

    def __init__(self, study: Study, descriptions: Descriptions) -> None:
        self._study, self._descriptions, self._size = study, descriptions, len(study.training)
        self._folds = cache(lambda name, size: Folds(study, name, size))
        self._rows = lru_cache(1)(lambda rows: study.baseline_inputs.take(np.frombuffer(rows, np.intp)))
        self._compositions = lru_cache(1)(self._compositions_of)
        self._fit = cache(self._unblended)
        self._inverted: tuple[Choice, Integers, Floats] | None = None

    def _compositions_of(self, rows: bytes) -> Compositions | None:
        covariates = self._rows(rows).covariates
        return Compositions.of(covariates) if covariates and self._study.recipe.knows_elements else None

    def _unblended(self, name: str, size: int) -> Fit:
        recipe, values = self._study.recipe, self._study.training.values[name]
        known = np.flatnonzero(~np.isnan(values[:size]))
        if not len(known):
            raise InputError(f"None of the first {size:,} training rows has a value of '{name}'.")
        rows, plain = self._rows(known.tobytes()), recipe.plain_baseline
        compositions = self._compositions(known.tobytes())
        baseline = recipe.baseline.fit(rows, values[known])
        alone = plain.fit(rows, values[known]) if plain else None
        if compositions and not (
            recipe.reading("geometry") or baseline.counts_elements or (alone and alone.counts_elements)
        ):
            compositions = replace(compositions, needs_elements=False)
        fit = Fit(name, size, baseline, alone, compositions, Blend())
        if fit.plain is None or not recipe.baseline.numbers:
            return fit
        return replace(fit, reach=_REACH * float(np.abs(baseline.predict(rows) - fit.plain.predict(rows)).max()))

    def _targets(self, fit: Fit, part: str = MODEL) -> Floats:
        return self._study.merge(fit.residuals(self._study.training)[part])

    def _sample(self, targets: Floats, size: int) -> Sample:
        return Sample.draw(self._study, self._descriptions, np.flatnonzero(~np.isnan(targets)), size)

    def _inverse(self, sample: Sample, choice: Choice) -> Floats:
        """Properties with the same gaps share it."""
        last = self._inverted
        if last is None or last[0] is not choice or not np.array_equal(last[1], sample.rows):
            self._inverted = last = choice, sample.rows, sample.inverse(choice)
        return last[2]

    def _weighed(self, fit: Fit, choice: Choice, size: int) -> Fit:
        """With the share of the baseline that leaves the kernel the least error. A noisy estimate gets none."""
        both = np.column_stack([self._targets(fit), self._targets(fit, KERNEL_ALONE)])
        sample = self._sample(both[:, 0], size)
        if len(sample.rows) < _FEWEST_TO_BLEND:
            return fit
        errors = cross_validated(self._inverse(sample, choice), sample.folds(), both[sample.rows])
        share = float(_SHARES[np.abs(errors @ [_SHARES, 1 - _SHARES]).sum(axis=0).argmin()])
        return replace(fit, blend=Blend(0.0, 1 - share, share))

    def _guessed(self, fit: Fit) -> Fit:
        """Weighed with a kernel that suits the kernel alone, so that a poor estimate cannot sway the tuning."""
        plain = self._targets(fit, KERNEL_ALONE)
        problem = self._sample(plain, _GUESS_SAMPLE).problem(plain[:, None])
        return self._weighed(fit, tuning.tune(problem, wish_of(self._study.recipe))[0], _GUESS_SAMPLE)

    def _problem_by_folds(self, names: list[str]) -> tuple[tuning.Problem, list[str]]:
        targets = np.column_stack([self._targets(self._fit(name, self._size), KERNEL_ALONE) for name in names])
        rows, complete = _complete_rows(~np.isnan(targets))
        names = [name for name, is_complete in zip(names, complete, strict=True) if is_complete]

        def errors(sample: Integers, inverse: Floats) -> Floats:
            parts = [self._folds(name, self._size).errors_of_parts(rows[sample], inverse) for name in names]
            # The kernel alone counts too: it is a fair rival only at a sigma and lambda that suit it.
            return np.nansum(np.abs([(best_blend(own) @ own, own[1]) for own in parts]), axis=2)

        problem = Sample(self._study, self._descriptions, rows).problem(targets[:, complete])
        return replace(problem, errors_on=lambda sample: partial(errors, sample)), names

    def _problem(self, names: list[str]) -> tuple[tuning.Problem, list[str]]:
        """What tuning is to serve, and the properties that have a say in it."""
        study, fits = self._study, [self._fit(name, self._size) for name in names]
        part = KERNEL_ALONE if study.recipe.validates_by_folds else MODEL
        largest = {name: np.nanmax(np.abs(study.training.values[name])) for name in names}
        fits = [fit for fit in fits if np.nanstd(self._targets(fit, part)) > _EXACT * largest[fit.name]] or fits
        if study.recipe.validates_by_folds:
            return self._problem_by_folds([fit.name for fit in fits])
        targets = np.column_stack([self._targets(fit if fit.plain is None else self._guessed(fit)) for fit in fits])
        return Sample(study, self._descriptions, np.arange(len(targets))).problem(targets), [fit.name for fit in fits]

    def choose_kernels(self, names: list[str], factors: Sequence[Factor] = ()) -> list[tuple[Choice | None, list[str]]]:
        """Each kernel with the properties that share it. Those of the model's own factors come first."""
        if not self._study.recipe.descriptors:
            return [(None, names)]
        choices, wish = [Choice(factor.kernel, factor.ridge, []) for factor in factors], wish_of(self._study.recipe)
        if choices and self._study.recipe.validates_by_folds:
            return [(choices[0], names)]
        problem, voters = self._problem(names)
        choices = tuning.assign(problem, wish, choices) if choices else tuning.tune(problem, wish)
        place = {voters[column]: index for index, choice in enumerate(choices) for column in choice.columns}
        shares = [[name for name in names if place.get(name, 0) == index] for index in range(len(choices))]
        return list(zip(choices, shares, strict=True))

    def _task(self, name: str, size: int, choice: Choice | None) -> Task:
        fit = self._fit(name, size)
        if choice is None:  # only the final model's errors are reported
            return Task(fit, self._folds(name, size).of_baseline() if size == self._size else ByInverse())
        if self._study.recipe.validates_by_folds:
            plain = self._targets(fit, KERNEL_ALONE)
            sample = self._sample(plain, _FOLDS_SAMPLE)
            blend, validation = self._folds(name, size).of_delta(sample.rows, self._inverse(sample, choice), plain)
            return Task(
                replace(fit, blend=blend, by_structure=bool(label_groups_with_structure(self._study))), validation
            )
        return Task(fit if fit.plain is None else self._weighed(fit, choice, _BLEND_SAMPLE), ByInverse())

    def lesson(self, choice: Choice | None, names: list[str], curve: Sequence[int] = ()) -> Lesson:
        tasks = [self._task(name, size, choice) for size in sorted({*curve, self._size}) for name in names]
        return (
            Lesson(None, 0.0, False, tasks)
            if choice is None
            else Lesson(choice.kernel, choice.ridge, choice.spans, tasks)
        )
