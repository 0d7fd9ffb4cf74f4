#!/bin/bash -l
#PBS -N onekernel
#PBS -A my-project
#PBS -q debug
#PBS -l select=2:system=polaris
#PBS -l place=scatter
#PBS -l walltime=01:00:00
#PBS -l filesystems=home:eagle
#PBS -j oe
#PBS -r y
#PBS -k doe

# The run writes a checkpoint and exits with status 75 ahead of this time.
export ONEKERNEL_DEADLINE=$(($(date +%s) + 3600))
restarts=${ONEKERNEL_RESTARTS:-0}
script=$(realpath "$0")

continue_later() {
    if ((restarts >= 5)); then
        echo "The run is unfinished after $restarts restarts. Submit it again to continue." >&2
        return
    fi
    echo "Continuing in a new allocation: restart $((restarts + 1)) of at most 5."
    (cd "$PBS_O_WORKDIR" &&
        qsub -W "depend=afterany:$PBS_JOBID" -v "ONEKERNEL_RESTARTS=$((restarts + 1))" "$script")
}

cd "$PBS_O_WORKDIR" || exit
module load PrgEnv-gnu cray-libsci
export MPICH_GPU_SUPPORT_ENABLED=0
export OMP_NUM_THREADS=1

mpiexec -n 64 --ppn 32 --depth 1 --cpu-bind depth --env OMP_NUM_THREADS=1 \
    onekernel run jobscripts/polaris.yaml &
launcher=$!

# TERM at the deadline is the time limit, and KILL follows too soon to wait for the run.
# Any earlier, it cancels the job, which must then stay cancelled.
terminated=0
trap 'waiting=1; if ((!terminated++ && $(date +%s) >= ONEKERNEL_DEADLINE - 60)); then continue_later; fi' TERM
trap 'waiting=1; kill -USR1 "$launcher"' USR1
waiting=1
while ((waiting)); do
    waiting=0
    wait "$launcher"
    status=$?
done
trap '' TERM USR1

if ((status == 75 && !terminated)); then continue_later; fi
exit "$status"
