"""Cross-validation that refits the baseline, for HIP and for models without a kernel."""

import numpy as np

from onekernel.data.dataset import Floats, Integers
from onekernel.frontend.groups import BY_CELL, cells
from onekernel.frontend.sample import FINE_FOLDS, cross_validated, deal, errors_without
from onekernel.model.fit import Blend
from onekernel.model.study import BY_ROW, Study
from onekernel.model.validation import ByFolds

FOLDS = 5
# Weights, in tenths, of the baseline alone, the kernel alone and the kernel on the baseline's residuals.
_BLENDS = np.array([(a, b, 10 - a - b) for a in range(11) for b in range(11 - a)]) / 10


def best_blend(errors_of_parts: Floats) -> Floats:
    """The weights with the least mean absolute error."""
    return _BLENDS[np.nansum(np.abs(_BLENDS @ errors_of_parts), axis=1).argmin()]


def holds_labels_out(study: Study) -> bool:
    """Whether the study's groups take whole labels with them, so that a held-out row is never a seen one."""
    groups = study.groups[study.kernel_rows]
    for columns in study.recipe.baseline.label_groups if study.held_out_by != BY_ROW else ():
        labels = cells(study.training, columns)
        if np.unique(labels * (groups.max() + 1) + groups).size == labels.max() + 1:
            return True
    return False


def label_groups_with_structure(study: Study) -> list[Integers]:
    """Ways to group the kernel's rows by a label that the kernel can predict without having seen it."""
    recipe = study.recipe
    if not recipe.descriptors:
        return []
    if holds_labels_out(study):
        return [study.groups]
    return [
        study.training.labels[name].codes[study.leaders] for name in recipe.baseline.labels if name in recipe.smiles
    ]


class Folds:
    """One property on the first `size` training rows, with the baselines fitted once for each fold."""

    def __init__(self, study: Study, name: str, size: int) -> None:
        self._study, recipe, rows = study, study.recipe, study.baseline_inputs.take(slice(size))
        values = study.training.values[name][:size]
        known = ~np.isnan(values)
        self.values = study.merge(values)
        self._holds_labels_out = bool(recipe.descriptors) and holds_labels_out(study)
        groups = study.groups[: study.order(size)]
        if self._holds_labels_out:  # which leaves nothing to choose the blend for seen labels by
            groups = np.arange(len(groups))
        elif not recipe.descriptors and recipe.baseline.labels and study.held_out_by in (BY_ROW, BY_CELL):
            groups = cells(rows, recipe.baseline.labels)
        self._fold = deal(groups, FOLDS)
        fold_of_row = self._fold[study.kernel_rows[:size]]

        choices = list(filter(None, (recipe.baseline, recipe.plain_baseline)))
        self._baselines = np.full((FOLDS, len(choices), study.order()), np.nan)
        seen = np.full(size, np.nan)
        for fold in range(FOLDS):
            inside, outside = (np.flatnonzero(known & side) for side in (fold_of_row != fold, fold_of_row == fold))
            if not (len(inside) and len(outside)):
                continue
            fitted = [choice.fit(rows.take(inside), values[inside]) for choice in choices]
            seen[outside] = fitted[0].seen(rows.take(outside))
            wanted = np.flatnonzero(known) if recipe.descriptors else outside  # a kernel learns the rest
            for baseline, merged in zip(fitted, self._baselines[fold], strict=True):
                predicted = np.full(size, np.nan)
                predicted[wanted] = baseline.predict(rows.take(wanted))
                merged[:] = study.merge(predicted)
        self._seen = study.merge(seen) == 1

    def of_baseline(self) -> ByFolds:
        rows = np.arange(len(self._fold))
        return ByFolds(self._by_row(rows, self.values[rows] - self._baselines[self._fold, 0, rows]), self._seen)

    def _by_row(self, sample: Integers, errors: Floats) -> Floats:
        everywhere = np.full(len(self.values), np.nan)
        everywhere[sample] = errors
        return everywhere

    def errors_of_parts(self, sample: Integers, inverse: Floats) -> Floats:
        """Held-out errors of the three parts of a blend, given the kernel's inverse on a sample of its rows."""
        errors = np.full((3, len(sample)), np.nan)
        for fold, baselines in enumerate(self._baselines):
            residuals = (self.values - baselines)[:, sample]
            outside = np.flatnonzero(self._fold[sample] == fold)
            if len(outside) and not np.isnan(residuals).any():
                delta, plain = errors_without(inverse, outside, residuals.T).T
                errors[:, outside] = residuals[0, outside], plain, delta
        return errors

    def of_delta(self, sample: Integers, inverse: Floats, plain_residuals: Floats) -> tuple[Blend, ByFolds]:
        parts = self.errors_of_parts(sample, inverse)
        blend, unseen = best_blend(parts), None
        if groupings := label_groups_with_structure(self._study):
            tries = [cross_validated(inverse, deal(g[sample], FINE_FOLDS), plain_residuals[sample]) for g in groupings]
            unseen = self._by_row(sample, max(tries, key=lambda errors: np.abs(errors).mean()))
        validation = ByFolds(self._by_row(sample, blend @ parts), self._seen, unseen, self._holds_labels_out)
        return Blend(*blend.tolist()), validation
