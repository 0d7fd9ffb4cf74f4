# 40,000 QM9 molecules on sciCORE.
data: {source: qm9, heavy_atoms: 9}
split: {train: 40000}
output: ../runs/scicore
job:
  site: scicore
  ranks_per_node: 32
  walltime: 02:00:00
