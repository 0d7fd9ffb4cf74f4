# 40,000 QM9 molecules on any PBS Pro cluster.
data: {source: qm9, heavy_atoms: 9}
split: {train: 40000}
output: ../runs/pbs
job:
  site: pbs
  nodes: 2
  ranks_per_node: 16
  memory: 32G
  walltime: 01:00:00
