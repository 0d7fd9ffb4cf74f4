# Any PBS Pro cluster. Nothing is known of its nodes, so a job should give ranks_per_node and memory.
scheduler: pbs
launcher: mpiexec -n {ranks} -bind-to none
