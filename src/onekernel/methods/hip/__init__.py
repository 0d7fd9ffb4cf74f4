"""HIP, the Hammett-inspired product: a table of labels as `offset + rho * sigma`, or as several products."""

from onekernel.methods.hip.fit import fit_hip
from onekernel.methods.hip.groups import groupings
from onekernel.methods.hip.model import RECORD_TYPES, HipModel, Ranking

__all__ = ["RECORD_TYPES", "HipModel", "Ranking", "fit_hip", "groupings"]
