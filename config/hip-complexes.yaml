# A study of Bragato, von Rudorff and von Lilienfeld, arXiv:2305.07010: HIP, the kernel and Delta-ML side by side.
# Gaps of metal complexes, on a set that stands in for the paper's.
# The table is not shipped (see README.md): put it in data/, or pass --set data.source=PATH.
data:
  source: data/tmc_gaps.csv
  properties: [gap_low_spin_eV]
  units: {gap_low_spin_eV: eV}
split:
  train: 1400
baseline:
  hip:
    rho: [metal, oxidation_state]
    sigma: [ligand_1, ligand_2, ligand_3, ligand_4, ligand_5, ligand_6]
    rank: 1  # the paper's model; auto is more accurate
learning_curve: [175, 350, 700, 1400]
output: ../runs/hip-complexes
