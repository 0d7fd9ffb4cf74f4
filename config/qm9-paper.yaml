# The recipe of Ramakrishnan and von Lilienfeld, Chimia 69, 182 (2015): 13 properties from one inverse.
# The paper goes up to split.train=40000, which takes 7 GB of memory and as much disk.
data:
  source: qm9
  heavy_atoms: 9
split:
  train: 1000
  seed: 0
descriptor: cm
kernel:
  name: laplacian
  sigma: 1000
  lambda: 0
baseline: none
output: ../runs/qm9-paper
