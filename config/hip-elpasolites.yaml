# A study of Bragato, von Rudorff and von Lilienfeld, arXiv:2305.07010: HIP, the kernel and Delta-ML side by side.
# Formation energies of crystals, on the 10,590 DFT values rather than the paper's two million.
# The table is not shipped (see README.md): put it in data/, or pass --set data.source=PATH.
data:
  source: data/elpasolites.csv
  properties: [formation_energy_eV_per_cell]
  units: {formation_energy_eV_per_cell: eV}
split:
  train: 4000
baseline:
  hip:
    rho: [D]
    sigma: [A, B, C]
    rank: 1  # the paper's model; auto is more accurate
learning_curve: [500, 1000, 2000, 4000]
output: ../runs/hip-elpasolites
