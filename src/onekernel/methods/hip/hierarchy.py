"""Shrinkage learnt from the data: a label's parameters are its sub-labels' effects plus a rest of its own."""

import numpy as np
from scipy import sparse
from scipy.sparse.linalg import LinearOperator, cg

from onekernel.data.dataset import Floats
from onekernel.methods.hip.groups import Group

_FLAT = 1e4  # the prior variance of the common mean
_WORST_CONDITION = 1e13


def inverse(matrices: Floats) -> Floats:
    """Inverts a stack of 1 x 1 or 2 x 2 matrices, many times faster than LAPACK does one by one."""
    if matrices.shape[1] == 1:
        return 1 / matrices
    (a, b), (c, d) = matrices.transpose(1, 2, 0)
    return (np.array([[d, -b], [-c, a]]) / (a * d - b * c)).transpose(2, 0, 1)


def times(matrices: Floats, vectors: Floats) -> Floats:
    return np.einsum("...ab,...b->...a", matrices, vectors)


def outer(vectors: Floats) -> Floats:
    return vectors[:, :, None] * vectors[:, None, :]


def _covariance(moments: Floats) -> Floats:
    """The mean of second moments, kept from being singular, as it is where offset is a multiple of rho."""
    mean = moments.mean(axis=0)
    return (mean + mean.T) / 2 + np.diag(1e-3 * mean.diagonal() + 1e-9)


class Hierarchy:
    """The Gaussian posterior of one or two parameters for each label of a group.

    The prior mean of a label is a sum of effects, drawn from tables: the common mean, one table for each
    column, and one for each vocabulary that columns share. Each table has its own learnt covariance.
    """

    def __init__(self, group: Group, start: Floats, spread: Floats) -> None:
        self.group = group
        count, width = start.shape
        families = np.array(group.families)
        shared = [np.flatnonzero(families == f) for f in np.flatnonzero(np.bincount(families) > 1)]
        self.tables = [[c] for c in range(len(families))] + shared if len(families) > 1 else []
        sizes = [group.sizes()[columns[0]] for columns in self.tables]
        self.bounds = np.cumsum([1, *sizes])
        slots = [np.zeros(count, int)]
        slots += [self.bounds[t] + group.codes[c] for t, columns in enumerate(self.tables) for c in columns]
        self.design = sparse.csr_array(
            (np.ones(count * len(slots)), (np.tile(np.arange(count), len(slots)), np.concatenate(slots))),
            shape=(count, self.bounds[-1]),
        )
        self.gather = self.design.T.tocsr()
        self.gather_squares = self.gather.power(2)
        self.effects = np.zeros((self.bounds[-1], width))
        self.effects[0] = start.mean(axis=0)
        self.rest_covariance = np.diag(spread) / len(slots)
        self.effect_covariance = np.tile(self.rest_covariance, (self.bounds[-1], 1, 1))
        self.effect_covariance[0] = _FLAT * np.eye(width)
        self.mean = start
        self.covariance = np.zeros((count, width, width))

    def update(self, precision: Floats, pull: Floats) -> None:
        """One step of variational EM, given each label's log-likelihood `pull x - x precision x / 2`."""
        count, width = pull.shape
        if width == 2:  # one exact measurement fixes a single direction, and rounding would swamp the other
            (a, b), (c, d) = np.einsum("gab,bc->acg", precision, self.rest_covariance)
            determinant = np.maximum(a * d - b * c - 1e-15 * (a + d) ** 2, 0)  # less its rounding
            excess = np.maximum(1, (a + d) ** 2 / (1 + a + d + determinant) / _WORST_CONDITION)
            precision, pull = precision / excess[:, None, None], pull / excess[:, None]
        # With each label's own rest integrated out, the effects are a ridge regression.
        damping = inverse(np.eye(width) + np.einsum("gab,bc->gac", precision, self.rest_covariance))
        weight = np.einsum("gab,gbc->gac", damping, precision)

        def misfit() -> Floats:
            return times(damping, pull - times(precision, self.design @ self.effects))

        ridge = inverse(self.effect_covariance)
        diagonal = (self.gather_squares @ weight.reshape(count, -1)).reshape(ridge.shape)
        uncertainty = inverse(diagonal + ridge)
        gradient = self.gather @ misfit() - times(ridge, self.effects)
        self.effects += self._solve(weight, ridge, uncertainty, gradient)

        rest = misfit() @ self.rest_covariance
        self.mean = self.design @ self.effects + rest
        self.covariance = np.einsum("ab,gbc->gac", self.rest_covariance, damping)
        self.rest_covariance = _covariance(outer(rest) + self.covariance)
        moments = outer(self.effects) + uncertainty
        for table in map(slice, self.bounds, self.bounds[1:]):
            self.effect_covariance[table] = _covariance(moments[table])

    def _solve(self, weight: Floats, ridge: Floats, uncertainty: Floats, gradient: Floats) -> Floats:
        """A few steps of conjugate gradients, whose cost is linear in the number of sub-labels."""
        if not self.tables:
            return times(uncertainty, gradient)

        def normal(flat: Floats) -> Floats:
            x = flat.reshape(gradient.shape)
            return self.gather @ times(weight, self.design @ x) + times(ridge, x)

        shape = (gradient.size, gradient.size)
        system = LinearOperator(shape, normal, dtype=float)
        scaling = LinearOperator(shape, lambda x: times(uncertainty, x.reshape(gradient.shape)), dtype=float)
        return cg(system, gradient.ravel(), rtol=1e-2, maxiter=10, M=scaling)[0].reshape(gradient.shape)

    def column_effects(self) -> list[Floats]:
        """What each sub-label of each column adds to the common mean. A last row of zeros serves new ones."""
        effects = [np.zeros((size + 1, self.effects.shape[1])) for size in self.group.sizes()]
        for table, columns in enumerate(self.tables):
            for column in columns:
                effects[column][:-1] += self.effects[self.bounds[table] : self.bounds[table + 1]]
        return effects
