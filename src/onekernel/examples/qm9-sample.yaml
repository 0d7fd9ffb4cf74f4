# Thirteen properties from one kernel, with default settings, on a sample of QM9.
data:
  source: qm9_sample.xyz
  units: {U0: kcal/mol, U: kcal/mol, H: kcal/mol, G: kcal/mol, homo: kcal/mol, lumo: kcal/mol, gap: kcal/mol,
          zpve: 1/cm, omega1: 1/cm, mu: D, alpha: bohr^3, Cv: cal/(mol K), r2: bohr^2}
split:
  train: 2000
learning_curve: [250, 500, 1000, 2000]
output: runs/qm9-sample
