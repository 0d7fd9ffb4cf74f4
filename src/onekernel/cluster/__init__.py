"""Job scripts and submission for SLURM and PBS."""
