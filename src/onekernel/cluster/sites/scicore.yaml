# sciCORE, University of Basel. Jobs share nodes, so they ask for cores and memory.
scheduler: slurm
ranks_per_node: 16
memory_per_core: 3G
setup:
  - module load foss/2024a
launcher: mpirun -n {ranks} --map-by ppr:{ranks_per_node}:node --bind-to none
queues:
  - {name: scicore}
  - {name: bigmem}
  - {name: scicore-fast, walltime: 6h}
qos:
  - {name: 30min, walltime: 30min}
  - {name: 6hours, walltime: 6h}
  - {name: 1day, walltime: 1d}
  - {name: 1week, walltime: 7d}
