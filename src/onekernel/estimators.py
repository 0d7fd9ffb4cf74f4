"""The kernel and HIP as scikit-learn estimators. They keep everything in memory, in one process."""

from collections.abc import Sequence
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from onekernel.data.dataset import Dataset, Floats, Labels
from onekernel.engine.predict import Predictor
from onekernel.engine.train import IllConditioned, Targets, Trainer, explained
from onekernel.engine.world import World
from onekernel.errors import InputError, suggestion
from onekernel.frontend import tuning
from onekernel.frontend.duplicates import group_duplicates
from onekernel.inputs.sources import from_frame
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.descriptors.tabular import Features
from onekernel.methods.hip import fit_hip
from onekernel.methods.kernels import checked_kernel


def _rows(features: Floats) -> Dataset:
    return Dataset(np.empty(len(features), object), features=features)


class KernelRegressor(MultiOutputMixin, RegressorMixin, BaseEstimator):
    """Kernel ridge regression of the deviations from the mean, as `descriptor: features` does it.

    After `fit`, `sigma_` and `lambda_` hold the values in use.
    """

    def __init__(
        self,
        kernel: str = "laplacian",
        sigma: float | Literal["auto"] = "auto",
        ridge: float | Literal["auto"] = "auto",
    ) -> None:
        self.kernel, self.sigma, self.ridge = kernel, sigma, ridge

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        features, values = validate_data(self, X, y, dtype=np.float64, multi_output=True, y_numeric=True)
        sigma, ridge = (None if value == "auto" else value for value in (self.sigma, self.ridge))
        kernel = checked_kernel(self.kernel, sigma, ridge or 0.0)
        descriptor = Features.fit(_rows(features))
        descriptors = CompactRows.describe(descriptor, _rows(features), kernel.norm)
        groups, _ = group_duplicates(descriptors, kernel.norm)
        leaders = np.unique(groups, return_index=True)[1]
        descriptors = descriptors.subset(leaders)
        self.intercept_ = values.mean(axis=0)
        targets = pd.DataFrame(values - self.intercept_).groupby(groups).mean().to_numpy(float)

        if sigma is None or ridge is None:
            kernel = tuning.tune(
                kernel,
                descriptors,
                np.arange(len(targets)),
                lambda sample: tuning.leave_one_out(targets[sample], len(targets)),
                sigma=sigma is None,
                ridge=ridge is None,
            )
        try:
            solution = Trainer(World(), kernel, descriptors).train(
                Targets(targets, np.full(targets.shape[1], len(targets)))
            )
        except IllConditioned as failure:
            raise explained(failure, kernel, [f"row {row}" for row in leaders]) from None
        self.sigma_, self.lambda_ = kernel.sigma, kernel.ridge
        self.predictor_ = Predictor(kernel, descriptor, descriptors, solution.coefficients)
        return self

    def predict(self, X: ArrayLike) -> Floats:
        check_is_fitted(self)
        features = validate_data(self, X, dtype=np.float64, reset=False)
        learnt = self.predictor_.predict(World(), _rows(features)).values
        return learnt.reshape(len(features), *np.shape(self.intercept_)) + self.intercept_


class HipRegressor(RegressorMixin, BaseEstimator):
    """The Hammett-inspired product. `rho` and `sigma` name columns of a DataFrame, or number those of an array."""

    def __init__(
        self,
        rho: str | int | Sequence[str | int] = 0,
        sigma: str | int | Sequence[str | int] = 1,
        rank: int | Literal["auto"] = 1,
    ) -> None:
        self.rho, self.sigma, self.rank = rho, sigma, rank

    def _labels(self, table: Any) -> tuple[dict[str, Labels], list[str], list[str]]:
        frame = pd.DataFrame(table).rename(columns=str)

        def names(group: Any) -> list[str]:
            return [frame.columns[c] if isinstance(c, int) else c for c in np.atleast_1d(np.array(group, object))]

        rho, sigma = names(self.rho), names(self.sigma)
        for name in set(rho + sigma) - set(frame):
            raise InputError(f"X has no column '{name}'. {suggestion(name, frame)}")
        return from_frame(frame.filter(rho + sigma), rho + sigma).labels, rho, sigma

    def fit(self, X: Any, y: ArrayLike) -> Self:
        labels, rho, sigma = self._labels(X)
        values = column_or_1d(y, dtype=np.float64)
        if len(values) != len(labels[rho[0]]) or not np.isfinite(values).all():
            raise InputError("y must have a finite number for each row of X.")
        self.model_ = fit_hip(labels, values, rho, sigma, self.rank)
        return self

    def predict(self, X: Any) -> Floats:
        check_is_fitted(self)
        return self.model_.predict(self._labels(X)[0])
