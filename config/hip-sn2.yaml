# A study of Bragato, von Rudorff and von Lilienfeld, arXiv:2305.07010: HIP, the kernel and Delta-ML side by side.
# SN2 barriers, on another extract of the paper's source.
# The table is not shipped (see README.md): put it in data/, or pass --set data.source=PATH.
data:
  source: data/qmrxn20_sn2_lccsd.csv
  properties: [barrier_kcal_mol]
  units: {barrier_kcal_mol: kcal/mol}
split:
  train: 1800
baseline:
  hip:
    rho: [leaving_group, nucleophile]
    sigma: [r1, r2, r3, r4]
    rank: 1  # the paper's model; auto is more accurate
learning_curve: [225, 450, 900, 1800]
output: ../runs/hip-sn2
