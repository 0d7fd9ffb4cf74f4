"""Fits a table: rank 1 first, then several products where they are asked for and the data bear them out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onekernel.data.dataset import Floats, Integers, Labels
from onekernel.errors import InputError, some
from onekernel.methods.hip.groups import Group
from onekernel.methods.hip.model import HipModel, Side
from onekernel.methods.hip.products import fit_products

MAX_RANK = 64
_AUTO_RANK = 16  # a ceiling: the priors shrink the products that a table does not need
_SPREADS = (0.3, 0.1, 1.0)  # one chain for each
_ROWS_FOR_ONE_CHAIN = 50_000  # from here the data outweigh the prior, and chains agree
_EXACT = 1e-8  # a variance of the noise, in units of the table's own
_FOLDS = 5
_VALIDATION_ROWS = 200  # folds are tried until this many rows have been held out
# Measured: the fit of rank 1 for a row, and one chain for a column and for each of its rows.
_SECONDS_A_ROW, _CHAIN_SECONDS, _CHAIN_SECONDS_A_ROW = 1e-5, 0.08, 2.8e-5


def fit_seconds(rows: int, columns: int, rank: int | Literal["auto"]) -> float:
    chains = (rank != 1) * (1 if rows >= _ROWS_FOR_ONE_CHAIN else len(_SPREADS))
    if rank == "auto":
        chains += min(_FOLDS, -(-_FOLDS * _VALIDATION_ROWS // rows))
    return _SECONDS_A_ROW * rows + chains * columns * (_CHAIN_SECONDS + _CHAIN_SECONDS_A_ROW * rows)


def fit_hip(
    labels: Mapping[str, Labels],
    values: Floats,
    rho: Sequence[str],
    sigma: Sequence[str],
    rank: int | Literal["auto"] = 1,
) -> HipModel:
    """Fits one property, whose values have no gaps. The order of the rows does not matter."""
    columns = [*rho, *sigma]
    if not rho or not sigma:
        raise InputError("HIP needs at least one label column for rho and one for sigma.")
    if repeated := sorted({name for name in columns if columns.count(name) > 1}):
        raise InputError(f"HIP takes each label column once, but {some(repeated)} is named twice.")
    if rank != "auto" and not 1 <= rank <= MAX_RANK:
        raise InputError(f"The rank of HIP must be auto or from 1 to {MAX_RANK}, not {rank}.")
    if not len(values) or not np.isfinite(values).all():
        raise InputError("HIP needs at least one value, and every value must be finite.")

    fit = _fit_rank_one(labels, values, rho, sigma)
    if rank == 1:
        return fit.model
    if rank != "auto":
        return fit.with_products(rank, _SPREADS)
    if fit.noise < _EXACT or len(values) < _FOLDS:
        return fit.model
    share = _validated_share({name: labels[name].take(fit.order) for name in columns}, values[fit.order], fit)
    return replace(fit.with_products(_AUTO_RANK, _SPREADS), share=share) if share else fit.model


@dataclass(frozen=True)
class _Fit:
    """A rank-1 model and its training rows, in an order that depends on their contents alone."""

    model: HipModel
    order: Integers
    i: Integers
    j: Integers
    values: Floats  # standardised
    weights: Floats
    noise: float

    def with_products(self, rank: int, spreads: Sequence[float]) -> HipModel:
        groups = self.model.rho.group, self.model.sigma.group
        codes = [*groups[0].codes[:, self.i], *groups[1].codes[:, self.j]]
        sizes = [size for group in groups for size in group.sizes()]
        chains = spreads[:1] if len(self.values) >= _ROWS_FOR_ONE_CHAIN else spreads
        products = fit_products(codes, sizes, self.values, self.weights, rank, chains)
        return replace(self.model, products=products, share=1.0)


def _fit_rank_one(labels: Mapping[str, Labels], values: Floats, rho: Sequence[str], sigma: Sequence[str]) -> _Fit:
    # SciPy is slow to import, and predicting does without it.
    from onekernel.methods.hip.rank_one import connected_parts, fit_rank_one, robust_spread

    (rho_group, i), (sigma_group, j) = Group.of(labels, rho), Group.of(labels, sigma)
    order = np.lexsort((values, i * len(sigma_group) + j))
    i, j, values = i[order], j[order], values[order]
    centre = float(np.median(values))
    scale = robust_spread(values - centre)
    values = (values - centre) / (scale or 1.0)

    parts_by_side = connected_parts(i, j)
    lines, sigmas, weights, noise = fit_rank_one(rho_group, sigma_group, i, j, values, parts_by_side[0])
    if not np.isfinite(noise):
        raise InputError("HIP cannot fit values that span so many decades. Fit their logarithms.")
    rho_side, sigma_side = (
        Side(fit.group, fit.mean, fit.effects[0], fit.column_effects(), np.bincount(label), parts)
        for fit, label, parts in zip((lines, sigmas), (i, j), parts_by_side, strict=True)
    )
    return _Fit(HipModel(centre, scale, rho_side, sigma_side), order, i, j, values, weights, noise)


def _validated_share(labels: Mapping[str, Labels], values: Floats, whole: _Fit) -> float:
    """The share of several products, against rank 1, with the least absolute error on held-out cells."""
    cell = np.cumsum(np.diff(whole.i, prepend=0) | np.diff(whole.j, prepend=0) != 0)
    fold = np.random.default_rng(0).permutation(cell[-1] + 1)[cell] % _FOLDS
    shares = np.linspace(0, 1, 11)
    errors, held_out = np.zeros(len(shares)), 0
    for number in np.unique(fold):
        train, test = np.flatnonzero(fold != number), np.flatnonzero(fold == number)
        if held_out >= _VALIDATION_ROWS or not len(train):
            break
        known, asked = ({name: column.take(rows) for name, column in labels.items()} for rows in (train, test))
        fit = _fit_rank_one(known, values[train], whole.model.rho.group.columns, whole.model.sigma.group.columns)
        one, several = fit.model.predict(asked), fit.with_products(_AUTO_RANK, _SPREADS[:1]).predict(asked)
        errors += [np.abs(one + share * (several - one) - values[test]).sum() for share in shares]
        held_out += len(test)
    return float(shares[errors.argmin()])
