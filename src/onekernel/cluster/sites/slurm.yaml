# Any SLURM cluster. Nothing is known of its nodes, so a job should give ranks_per_node and memory.
scheduler: slurm
# Every rank of a stopped run exits with status 75, which srun reports only if it kills none of them.
launcher: srun --cpus-per-task={threads} --cpu-bind=cores --kill-on-bad-exit=0 --wait=60
