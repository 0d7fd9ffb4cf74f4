# Delta-ML: HIP over substituents and ring scaffolds, and a kernel on the geometries for what it leaves.
data:
  source: substituents/molecules.xyz
  values: substituents/table.csv
  properties: [homo, lumo]
  units: {homo: kcal/mol, lumo: kcal/mol}
split:
  train: 1000
baseline:
  hip: {rho: substituent, sigma: scaffold}
learning_curve: [250, 500, 1000]
output: runs/substituents
