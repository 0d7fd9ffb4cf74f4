"""Job scripts for SLURM and PBS Pro, and their submission."""

from onekernel.cluster.script import job_script, submit
from onekernel.cluster.site import Allocation, allocation

__all__ = ["Allocation", "allocation", "job_script", "submit"]
