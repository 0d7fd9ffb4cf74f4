# 100,000 QM9 molecules on Crux.
data: {source: qm9, heavy_atoms: 9}
split: {train: 100000}
output: ../runs/crux
job:
  site: crux
  nodes: 2
  walltime: 01:00:00
  account: my-project
