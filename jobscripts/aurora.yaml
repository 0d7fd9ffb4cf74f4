# 100,000 QM9 molecules on Aurora.
data: {source: qm9, heavy_atoms: 9}
split: {train: 100000}
output: ../runs/aurora
job:
  site: aurora
  nodes: 2
  ranks_per_node: 34
  walltime: 01:00:00
  account: my-project
