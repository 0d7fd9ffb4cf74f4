"""Each property's baseline, and the targets that it leaves for the kernel."""

from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial

import numpy as np

from onekernel.data.dataset import Dataset, Floats, Integers
from onekernel.errors import InputError, some
from onekernel.frontend.duplicates import check_agreement
from onekernel.frontend.folds import Folds, Validation, best_blend
from onekernel.frontend.sample import LARGEST_SAMPLE, complete_rows, draw
from onekernel.frontend.study import Study
from onekernel.methods.baselines import Baseline, Compositions
from onekernel.methods.descriptors.catalogue import GEOMETRIC
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel

_LARGEST_VALUE = 1e100  # whose squares and sums stay finite


@dataclass(frozen=True)
class Fit:
    """One property on the first `size` training rows.

    The prediction blends three models that share one kernel: the baseline alone, the kernel alone (on
    `plain`), and the kernel on the baseline's residuals. Only under HIP do folds choose the weights.
    """

    name: str
    size: int
    baseline: Baseline
    plain: Baseline | None
    compositions: Compositions | None
    validation: Validation | None

    @property
    def blend(self) -> list[float]:
        return [0.0, 0.0, 1.0] if self.validation is None else self.validation.blend

    def targets(self, study: Study) -> list[Floats]:
        """What the kernel learns: for this model, and under Delta-ML for the kernel alone as well."""
        if study.kernel is None:
            return []
        rows = study.training.take(slice(self.size))
        delta = study.merge(rows.values[self.name] - self.baseline.predict(rows))
        if self.plain is None:
            return [delta]
        plain = study.merge(rows.values[self.name] - self.plain.predict(rows))
        return [self.blend[1] * plain + self.blend[2] * delta, plain]

    def predict(self, rows: Dataset, learnt: list[Floats]) -> dict[str, Floats]:
        """The predictions of the `model`, and of its parts, given the kernel's for each of `targets`."""
        baseline = self.baseline.predict(rows)
        if self.plain is None:
            found = {"model": baseline + sum(learnt)}
        else:
            plain = self.plain.predict(rows)
            found = {"model": baseline + self.blend[1] * (plain - baseline) + learnt[0], "baseline": baseline}
            if len(learnt) > 1:
                found["kernel"] = plain + learnt[1]
        if self.compositions is not None:
            strange = self.compositions.stranger(rows.geometries) > 0
            found = {part: np.where(strange, np.nan, values) for part, values in found.items()}
        return found


class Fitter:
    """Fits the properties of a study. Tuning and the fits share the costly folds."""

    def __init__(self, study: Study, descriptors: CompactRows | None) -> None:
        self.study, self._descriptors = study, descriptors
        self._folds = cache(lambda name, size: Folds(study, name, size))
        self._rows = lru_cache(1)(lambda rows: study.training.take(np.frombuffer(rows, np.intp)))
        self._inverse = lru_cache(1)(self._invert)

    def _kernel(self) -> Kernel:
        assert self.study.kernel is not None
        return self.study.kernel

    def _described(self) -> CompactRows:
        assert self._descriptors is not None
        return self._descriptors

    def _invert(self, sample: bytes) -> Floats:
        from onekernel.frontend.tuning import cholesky, inverse_from

        kernel = self._kernel()
        distances = Kernel(kernel.name).matrix(self._described()[np.frombuffer(sample, np.intp)])
        try:
            return inverse_from(cholesky(kernel if kernel.sigma else kernel.spanning(distances.max()), distances))
        except np.linalg.LinAlgError:
            raise InputError(f"The kernel is singular with lambda = {kernel.ridge:g}. Try `lambda: auto`.") from None

    def check(self, names: list[str], average: bool = False) -> None:
        """Refuses properties without training values, and duplicate molecules that disagree."""
        study, settings = self.study, self.study.configuration
        if empty := [name for name in names if np.isnan(study.training.values[name]).all()]:
            raise InputError(f"No training row has a value of {some(empty)}.")
        for name in names:
            if len(huge := study.training.ids[np.abs(study.training.values[name]) > _LARGEST_VALUE]):
                raise InputError(
                    f"'{name}' is beyond {_LARGEST_VALUE:g} for {some(huge)}. Leave a missing value empty."
                )
        # Rows with the same labels are repeated measurements, or different molecules, and are always averaged.
        of_molecules = study.training.molecules is not None and settings["descriptor"] != "onehot"
        if of_molecules and settings["data"]["duplicates"] == "error" and not average:
            check_agreement(study.training, study.kernel_rows, names)

    def tune(self, names: list[str], *, sigma: bool, ridge: bool) -> None:
        from onekernel.frontend import tuning

        study, size = self.study, len(self.study.training)
        values = study.training.values
        left = values if study.validates_by_folds else {name: self.fit(name).targets(study)[0] for name in names}
        # The baseline leaves only rounding of a constant or a count of atoms.
        names = [name for name in names if np.nanstd(left[name]) > 1e-12 * np.nanmax(np.abs(values[name]))] or names
        rows, complete = complete_rows(~np.isnan(study.merged_values(names)))
        names = [name for name, is_complete in zip(names, complete, strict=True) if is_complete]

        def fold_errors(sample: Integers, lower: Floats) -> Floats:
            inverse = tuning.inverse_from(lower)
            parts = [self._folds(name, size).errors_of_parts(sample, inverse) for name in names]
            # The kernel alone counts too: it is a fair rival only at a sigma and lambda that suit it.
            both = np.array([(best_blend(errors) @ errors, errors[1]) for errors in parts])
            return np.nansum(np.abs(both), axis=2)

        def errors_on(sample: Integers) -> tuning.Errors:
            if study.validates_by_folds:
                return partial(fold_errors, sample)
            return tuning.leave_one_out(np.column_stack([left[name][sample] for name in names]), study.order())

        kernel = tuning.tune(self._kernel(), self._described(), rows, errors_on, sigma=sigma, ridge=ridge)
        self.study = replace(study, kernel=kernel)

    def _validate(self, name: str, size: int) -> Validation:
        folds = self._folds(name, size)
        if self.study.kernel is None:
            return folds.of_baseline()
        sample = draw(np.flatnonzero(~np.isnan(folds.values)), LARGEST_SAMPLE)
        return folds.of_delta(sample, self._inverse(sample.tobytes()))

    def fit(self, name: str, size: int | None = None) -> Fit:
        study = self.study
        size = size or len(study.training)
        known = np.flatnonzero(~np.isnan(study.training.values[name][:size]))
        if not len(known):
            raise InputError(f"None of the first {size:,} training rows has a value of '{name}'.")
        rows, values = self._rows(known.tobytes()), study.training.values[name][known]
        plain = study.plain_baseline
        needs_elements = study.configuration["descriptor"] in GEOMETRIC or any(
            choice is not None and choice.name == "elements" for choice in (study.baseline, plain)
        )
        # Without a kernel there is no blend to choose, and only the final model's errors are reported.
        validated = study.validates_by_folds and (study.kernel is not None or size == len(study.training))
        return Fit(
            name,
            size,
            study.baseline.fit(rows, values),
            None if plain is None else plain.fit(rows, values),
            Compositions.of(rows.geometries) if needs_elements else None,
            self._validate(name, size) if validated else None,
        )
