# 40,000 QM9 molecules on any SLURM cluster.
data: {source: qm9, heavy_atoms: 9}
split: {train: 40000}
output: ../runs/slurm
job:
  site: slurm
  nodes: 2
  ranks_per_node: 16
  memory: 32G
  walltime: 01:00:00
