"""What held-out training rows tell: errors, calibrated intervals, and values that look wrong."""

from typing import Any

import numpy as np

from onekernel.data.dataset import Floats
from onekernel.data.progress import log
from onekernel.engine.train import Solution
from onekernel.frontend.fits import Fit
from onekernel.frontend.study import Study
from onekernel.methods.baselines import Elements
from onekernel.outputs.model import Model, Property

COVERAGE = 0.95
_FEWEST_TO_CALIBRATE = 20
_SUSPECTS = 10


def _covering(errors: Floats) -> float:
    """The bound that a further error like these stays within, with the probability COVERAGE."""
    sizes = np.sort(np.abs(errors[~np.isnan(errors)]))
    return float(sizes[min(len(sizes), int(np.ceil(COVERAGE * (len(sizes) + 1)))) - 1]) if len(sizes) else np.nan


def conclude(study: Study, fits: list[Fit], solution: Solution | None, first: int = 0) -> list[Property]:
    """The finished models of the fits from `first` on. Each has as many columns of the solution, its model's first."""
    each = 0 if solution is None else solution.coefficients.shape[1] // len(fits)
    return [_conclude(study, fits[index], solution, index * each) for index in range(first, len(fits))]


def _conclude(study: Study, fit: Fit, solution: Solution | None, column: int) -> Property:
    coefficients = None if solution is None else solution.coefficients[:, column]
    values = study.merge(study.training.values[fit.name])
    if fit.validation is not None:
        errors, seen = fit.validation.errors, fit.validation.seen
        fallbacks = _covering(errors), np.fmax(_covering(errors), 2 * np.nanstd(values))
        interval = [
            _covering(part) if np.isfinite(part).sum() >= _FEWEST_TO_CALIBRATE else float(fallback)
            for part, fallback in zip((errors[seen], errors[~seen]), fallbacks, strict=True)
        ]
        return Property(fit, coefficients, errors, interval)
    if solution is None or solution.own_diagonals is None:
        return Property(fit, coefficients, None, None)
    # The baseline is held fixed, which flatters the errors unless the values far outnumber its parameters.
    count = np.count_nonzero(~np.isnan(values))
    parameters = len(fit.baseline.elements) + 1 if isinstance(fit.baseline, Elements) else study.baseline.name == "mean"
    if count <= 3 * parameters:
        log.info("'%s' has too few training values for leave-one-out errors or intervals.", fit.name)
        return Property(fit, coefficients, None, None)
    diagonal = np.where(np.isnan(values), np.nan, solution.own_diagonals[:, column])
    errors = solution.coefficients[:, column] / diagonal
    if count < max(_FEWEST_TO_CALIBRATE, 8 * parameters):
        return Property(fit, coefficients, errors, None)
    # The variance of a training row, while it is left out, is 1 / (K^-1)_ii.
    return Property(fit, coefficients, errors, [_covering(errors * np.sqrt(np.abs(diagonal)))])


def suspects(model: Model, learnt: Property, ids: list[str]) -> list[dict[str, Any]]:
    """The training values farthest from their held-out predictions, scored in robust standard deviations."""
    assert learnt.errors is not None
    scores = np.abs(learnt.errors)
    if learnt.fit.validation is None and model.inverse_diagonal is not None:
        scores *= np.sqrt(model.inverse_diagonal)
    rows = np.flatnonzero(scores > 0)
    if not len(rows):
        return []
    scores /= 1.4826 * np.median(scores[rows])
    worst = rows[np.argpartition(-scores[rows], min(_SUSPECTS, len(rows)) - 1)[:_SUSPECTS]]
    values = model.study.merge(model.study.training.values[learnt.fit.name])
    return [
        {
            "id": ids[row],
            "value": values[row],
            "expected": values[row] - learnt.errors[row],
            "score": scores[row],
        }
        for row in worst[np.argsort(-scores[worst])]
    ]
