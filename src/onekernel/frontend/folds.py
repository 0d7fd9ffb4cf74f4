"""Cross-validation that refits the baseline, for HIP and for models without a kernel."""

from dataclasses import dataclass

import numpy as np

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.frontend.study import Study
from onekernel.methods.baselines import Baseline, Hip

FOLDS = 5

# Weights, in tenths, of the baseline alone, the kernel alone and the kernel on the baseline's residuals.
_BLENDS = np.array([(a, b, 10 - a - b) for a in range(11) for b in range(11 - a)]) / 10


def assign_folds(rows: Dataset, columns: list[str], folds: int = FOLDS) -> Integers:
    """Folds that keep repeated cells of these label columns together, and ignore the order of the rows."""
    cells = np.zeros(len(rows), int) if columns else np.arange(len(rows))
    for name in sorted(columns):
        labels = rows.labels[name]
        if (int(cells.max()) + 1) * len(labels.levels) >= 2**63:
            cells = np.unique(cells, return_inverse=True)[1]
        cells = cells * len(labels.levels) + labels.codes
    distinct, cells = np.unique(cells, return_inverse=True)
    return np.random.default_rng(0).permutation(len(distinct))[cells] % folds


def seen_by(baseline: Baseline, rows: Dataset) -> np.ndarray:
    return baseline.model.seen(rows.labels) if isinstance(baseline, Hip) else np.ones(len(rows), bool)


@dataclass(frozen=True)
class Validation:
    """Errors on held-out rows of the kernel; NaN on rows that were not validated."""

    errors: Floats  # value less prediction
    seen: np.ndarray  # whether the row's labels occur outside its fold
    blend: list[float]


class Folds:
    """One property on the first `size` training rows, with the baselines fitted once for each fold."""

    def __init__(self, study: Study, name: str, size: int) -> None:
        rows = study.training.take(slice(size))
        values = rows.values[name]
        known = ~np.isnan(values)
        self.values = study.merge(values)
        if study.kernel is None:
            self._fold = assign_folds(rows, study.baseline.rho + study.baseline.sigma)
        else:
            self._fold = np.random.default_rng(0).permutation(study.order(size)) % FOLDS
        fold_of_row = self._fold[study.kernel_rows[:size]]

        choices = [study.baseline] if study.plain_baseline is None else [study.baseline, study.plain_baseline]
        self._baselines = np.full((FOLDS, len(choices), study.order()), np.nan)
        seen = np.full(size, np.nan)
        for fold in range(FOLDS):
            inside, outside = (np.flatnonzero(known & side) for side in (fold_of_row != fold, fold_of_row == fold))
            if not (len(inside) and len(outside)):
                continue
            fitted = [choice.fit(rows.take(inside), values[inside]) for choice in choices]
            seen[outside] = seen_by(fitted[0], rows.take(outside))
            wanted = outside if study.kernel is None else np.flatnonzero(known)  # a kernel learns the rest
            for baseline, merged in zip(fitted, self._baselines[fold], strict=True):
                predicted = np.full(size, np.nan)
                predicted[wanted] = baseline.predict(rows.take(wanted))
                merged[:] = study.merge(predicted)
        self._seen = study.merge(seen) == 1

    def of_baseline(self) -> Validation:
        errors = np.full(len(self.values), np.nan)
        rows = np.arange(len(self._fold))
        errors[rows] = self.values[rows] - self._baselines[self._fold, 0, rows]
        return Validation(errors, self._seen, [1.0, 0.0, 0.0])

    def errors_of_parts(self, sample: Integers, inverse: Floats) -> Floats:
        """Held-out errors of the three parts of a blend, given the kernel's inverse on a sample of its rows."""
        from scipy.linalg import cho_factor, cho_solve

        errors = np.full((3, len(sample)), np.nan)
        for fold, baselines in enumerate(self._baselines):
            residuals = (self.values - baselines)[:, sample]
            outside = np.flatnonzero(self._fold[sample] == fold)
            if len(outside) and not np.isnan(residuals).any():
                # Leaving out the rows F gives the errors (K^-1)_FF^-1 (K^-1 y)_F.
                strip = inverse[outside]
                delta, plain = cho_solve(cho_factor(strip[:, outside]), strip @ residuals.T).T
                errors[:, outside] = residuals[0, outside], plain, delta
        return errors

    def of_delta(self, sample: Integers, inverse: Floats) -> Validation:
        parts = self.errors_of_parts(sample, inverse)
        blend = best_blend(parts)
        errors = np.full(len(self.values), np.nan)
        errors[sample] = blend @ parts
        return Validation(errors, self._seen, blend.tolist())


def best_blend(errors_of_parts: Floats) -> Floats:
    """The weights with the least mean absolute error."""
    return _BLENDS[np.nansum(np.abs(_BLENDS @ errors_of_parts), axis=1).argmin()]
