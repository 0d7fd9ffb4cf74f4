# The learning curves of Ramakrishnan and von Lilienfeld, Chimia 69, 182 (2015), up to its 40,000 molecules.
# For the bag of bonds: --set descriptor=bob --set output=runs/qm9-paper-bob
data:
  source: qm9
  heavy_atoms: 9
split:
  train: 40000
descriptor: cm
kernel: {name: laplacian, sigma: 1000, lambda: 0}
baseline: none
solver: cholesky
learning_curve: [1000, 2000, 5000, 10000, 20000, 40000]
output: ../runs/qm9-paper-curves
