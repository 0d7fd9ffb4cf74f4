# A study of Bragato, von Rudorff and von Lilienfeld, arXiv:2305.07010: HIP, the kernel and Delta-ML side by side.
# Adsorption energies, on a set that stands in for the paper's.
# The table is not shipped (see README.md): put it in data/, or pass --set data.source=PATH.
data:
  source: data/mamun_adsorption.csv
  properties: [adsorption_energy_eV]
  units: {adsorption_energy_eV: eV}
split:
  train: 1200
baseline:
  hip:
    rho: [adsorbate]
    sigma: [metal_a, metal_b, structure]
    rank: 1  # the paper's model; auto is more accurate
learning_curve: [150, 300, 600, 1200]
output: ../runs/hip-adsorption
