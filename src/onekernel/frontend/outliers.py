"""Training values, such as typos, that are both far out and measurably harm the other rows."""

from dataclasses import dataclass

import numpy as np

from onekernel.data.dataset import Flags, Floats, Integers
from onekernel.data.sparse import Descriptions
from onekernel.frontend.sample import Sample, cross_validated, errors_without, wish_of
from onekernel.frontend.tuning import tune
from onekernel.model.study import Study

# A suspect's residual from the baseline is this many times the one that nine rows in ten stay within,
_FAR_FROM_BASELINE = 6
# and this many times that of any row that is no suspect. A long tail has no such gap.
_GAP = 2
_MOST_SUSPECTS = 0.05  # of the rows
_FEWEST_ROWS = 20
_REFITS = 4
# In robust standard deviations, for a row like most others and for an odd one. True extremes are odd molecules:
# QM9's largest polarizability lies 65 away.
_FAR_FROM_KERNEL = 15
_FAR_FOR_AN_ODD_ROW = 150
_USUAL_ROWS = 0.9
_HARM = 1.05  # the factor on the other rows' error
_SAMPLE = 800
_ROUNDING = 1e-9  # of the largest value


@dataclass(frozen=True)
class Outlier:
    name: str
    row: int  # of the training set
    value: float
    expected: float


def _residuals(study: Study, name: str, fitted_on: Flags) -> Floats:
    recipe, rows, values = study.recipe, study.baseline_inputs, study.training.values[name]
    # HIP would fit a label's only value, however wrong.
    choice = recipe.default_baseline if recipe.baseline.needs_folds else recipe.baseline
    return values - choice.fit(rows.take(np.flatnonzero(fitted_on)), values[fitted_on]).predict(rows)


def _apart(residuals: Floats, floor: float) -> Flags:
    sizes = np.abs(residuals)
    falling = -np.sort(-sizes[~np.isnan(sizes)])
    far = max(_FAR_FROM_BASELINE * falling[len(falling) // 10], floor)
    top = falling[: int(_MOST_SUSPECTS * len(falling)) + 1]
    gaps = np.flatnonzero((top[:-1] > far) & (top[:-1] > _GAP * top[1:]))
    return sizes >= (top[gaps[-1]] if len(gaps) else np.inf)


def _suspects(study: Study, name: str, known: Flags) -> Flags:
    """A wrong value drags the baseline, so that is fitted again without the suspects."""
    suspects, floor = np.zeros(len(known), bool), _ROUNDING * np.nanmax(np.abs(study.training.values[name]))
    for _ in range(_REFITS):
        found = _apart(_residuals(study, name, known & ~suspects), floor)
        if np.array_equal(found, suspects):
            break
        suspects = found
    return suspects


def _errors(sample: Sample, targets: Floats) -> Floats:
    choice = tune(sample.problem(targets[:, None]), wish_of(sample.study.recipe))[0]
    return cross_validated(sample.inverse(choice), sample.folds(), targets[sample.rows])


def _misses(sound: Sample, whole: Sample, suspects: Integers, targets: Floats) -> tuple[Floats, Flags]:
    """The errors on the suspects of the model of the sound rows, and which are far beyond what it expects."""
    choice = tune(sound.problem(targets[:, None]), wish_of(sound.study.recipe))[0]
    inverse = sound.inverse(choice)
    sound_deviations = inverse.diagonal() ** -0.5
    unit = 1.4826 * np.median(np.abs(inverse @ targets[sound.rows]) * sound_deviations)
    inverse, places = whole.inverse(choice), np.searchsorted(whole.rows, suspects)
    errors = errors_without(inverse, places, targets[whole.rows])
    deviations = np.sqrt(np.linalg.inv(inverse[np.ix_(places, places)]).diagonal())
    limits = np.where(deviations > np.quantile(sound_deviations, _USUAL_ROWS), _FAR_FOR_AN_ODD_ROW, _FAR_FROM_KERNEL)
    return errors, np.abs(errors) > limits * unit * deviations


def find_outliers(study: Study, descriptions: Descriptions, name: str) -> list[Outlier]:
    values = study.training.values[name]
    known = ~np.isnan(values)
    if known.sum() < _FEWEST_ROWS or not (suspects := _suspects(study, name, known)).any():
        return []
    residuals = _residuals(study, name, known & ~suspects)
    if np.std(residuals[known & ~suspects]) <= _ROUNDING * np.nanmax(np.abs(values)):
        return []  # the rest are a constant, and these the only signal
    targets, places = study.merge(residuals), np.unique(study.kernel_rows[suspects])[:_SAMPLE]
    sound = Sample.draw(study, descriptions, np.setdiff1d(np.flatnonzero(~np.isnan(targets)), places), _SAMPLE)
    if len(sound.rows) < _FEWEST_ROWS // 2:
        return []
    errors, is_far = _misses(sound, Sample(study, descriptions, np.union1d(sound.rows, places)), places, targets)
    far = suspects & np.isin(study.kernel_rows, places[is_far])
    if not far.any():
        return []

    spoilt = Sample(study, descriptions, np.union1d(sound.rows, study.kernel_rows[far]))
    with_them = _errors(spoilt, study.merge(_residuals(study, name, known)))[np.isin(spoilt.rows, sound.rows)]
    if np.abs(with_them).mean() <= _HARM * np.abs(_errors(sound, targets)).mean():
        return []
    expected = study.merge(values)
    expected[places] -= errors
    return [
        Outlier(name, int(row), float(values[row]), float(expected[study.kernel_rows[row]]))
        for row in np.flatnonzero(far)
    ]
