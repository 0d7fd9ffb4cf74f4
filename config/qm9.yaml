# The same 13 properties with onekernel's defaults: the histogram descriptor, and a kernel that tunes itself.
data:
  source: qm9
  heavy_atoms: 9
split:
  train: 10000
learning_curve: [500, 1000, 2000, 5000, 10000]
output: ../runs/qm9
