"""The kernel's variance at a query, 1 + lambda - k^T K^-1 k, over the training rows that each property has."""

import numpy as np

from onekernel.data.dataset import Flags, Floats, Integers
from onekernel.data.threads import spans, thread_each
from onekernel.engine.gaps import inverse_root, patterns
from onekernel.engine.inverse import StoredInverse
from onekernel.engine.layout import evenly_spaced
from onekernel.engine.refine import column_dots
from onekernel.engine.world import World
from onekernel.methods.descriptors.compact import CompactRows
from onekernel.methods.kernels import Kernel

LANDMARKS = 256
_ROOT_ELEMENTS = 1 << 26  # of the small matrices of all the patterns of gaps
_ROOT_ORDERS = (1024, 4096)


class Variances:
    """Works on one rank alone. `landmarks` are some training rows, and `theirs` their columns of K.

    A property with gaps goes by the Schur complement of its gaps, or by the kernel of the rows that have it,
    whichever is smaller. Where both are too large, a sample of those rows gives an upper bound.
    """

    def __init__(
        self,
        kernel: Kernel,
        training: CompactRows,
        inverse: StoredInverse,
        known: Flags,
        landmarks: Integers,
        theirs: Floats,
    ) -> None:
        self._ridge, self._inverse, self._properties = kernel.ridge, inverse, known.shape[1]
        self._landmarks, self._theirs = landmarks, theirs
        gapped = [p for p in patterns(known, np.full(self._properties, len(known))) if len(p.missing)]
        most = int(np.clip(np.sqrt(_ROOT_ELEMENTS / max(1, len(gapped))), *_ROOT_ORDERS))
        few = [p for p in gapped if len(p.missing) <= min(most, len(p.present))]
        roots = map(inverse_root, inverse.submatrices([p.missing for p in few]))
        self._by_gaps = [(p.columns, p.missing, root) for p, root in zip(few, roots, strict=True) if root is not None]
        self._by_rows = []
        settled = {columns[0] for columns, _, _ in self._by_gaps}
        for pattern in (p for p in gapped if p.columns[0] not in settled):
            rows = pattern.present[evenly_spaced(len(pattern.present), most)]
            root = inverse_root(kernel.with_ridge(training[rows]))
            assert root is not None, "a part of a kernel that was inverted"
            self._by_rows.append((pattern.columns, rows, root))

    def __call__(self, columns: Floats) -> Floats:
        """A row for each column k, which is overwritten, and a column for each property."""
        explained = np.zeros((columns.shape[1], self._properties))
        on_own_rows = [(own, ((root.T @ columns[rows]) ** 2).sum(axis=0)) for own, rows, root in self._by_rows]

        # On a smooth kernel, rounding in the inverse swamps the variance. So k is split into K_S c, which the
        # landmarks S explain, and a small rest d. Then k^T K^-1 k = c^T (k_S + d_S) + d^T K^-1 d.
        on_landmarks = columns[self._landmarks]
        weights: np.ndarray = np.linalg.solve(self._theirs[self._landmarks], on_landmarks)

        def subtract(rows: slice) -> None:
            columns[rows] -= self._theirs[rows] @ weights

        thread_each(subtract, spans(len(columns), 256))
        explained += column_dots(weights, on_landmarks + columns[self._landmarks])[:, None]
        if self._by_gaps:
            solved = self._inverse.solve(World(), columns)
            explained += column_dots(columns, solved)[:, None]
            solved[self._landmarks] += weights
            for own, rows, root in self._by_gaps:
                explained[:, own] -= ((root.T @ solved[rows]) ** 2).sum(axis=0)[:, None]
        else:
            explained += self._inverse.quadratic_form(columns)[:, None]
        for own, squares in on_own_rows:
            explained[:, own] = squares[:, None]
        return self._ridge + np.maximum(1 - explained, 0)
