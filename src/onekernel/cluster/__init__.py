"""Plans of a job's needs, and job scripts for SLURM and PBS Pro."""
