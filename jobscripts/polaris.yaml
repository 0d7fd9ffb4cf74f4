# 100,000 QM9 molecules on Polaris.
data: {source: qm9, heavy_atoms: 9}
split: {train: 100000}
output: ../runs/polaris
job:
  site: polaris
  nodes: 2
  walltime: 01:00:00
  account: my-project
