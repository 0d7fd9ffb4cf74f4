# A study of Bragato, von Rudorff and von Lilienfeld, arXiv:2305.07010: HIP, the kernel and Delta-ML side by side.
# Solvation free energies, on the paper's own data.
# The table is not shipped (see README.md): put it in data/, or pass --set data.source=PATH.
data:
  source: data/solvatum.csv
  properties: [dG_solv_kcal_mol]
  units: {dG_solv_kcal_mol: kcal/mol}
split:
  train: 2200
baseline:
  hip:
    rho: [solvent]
    sigma: [solute]
    rank: 1  # the paper's model; auto is more accurate
learning_curve: [275, 550, 1100, 2200]
output: ../runs/hip-solvation
