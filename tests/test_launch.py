"""How a process finds its world and its libraries, and how ranks fail together."""

import os
import pty
import subprocess
import sys

import pytest
from support import MPICH, OPEN_MPI, run_file

from onekernel.data.threads import usable_cores
from onekernel.engine.libraries import candidates

# What the first task of `srun -n 4` has, and so the shell of `srun -n 4 --pty bash`.
SRUN = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "4"}
PTY = SRUN | {"SLURM_PTY_PORT": "40001"}
SIZE = "from onekernel.engine.world import join_world; print('size', join_world().size)"


def in_a_terminal(command, environment):
    """What a command prints when a shell with a terminal starts it."""
    leader, follower = pty.openpty()
    shell = ["setsid", "--ctty", "--wait", "bash", "-c", '"$@"; exit', "-", *command]
    try:
        return subprocess.run(shell, stdin=follower, env=environment, capture_output=True, text=True, timeout=60).stdout
    finally:
        os.close(leader)
        os.close(follower)


def test_serial_commands_never_join_mpi(tmp_path):
    script = "import sys; from onekernel.cli import main; assert not main(sys.argv[1:]) and 'mpi4py' not in sys.modules"
    assert "only rank 0 runs it" in OPEN_MPI.python(1, "-c", script, "examples", tmp_path / "first", **SRUN)
    OPEN_MPI.python(1, "-c", script, "examples", tmp_path / "second", **SRUN | {"SLURM_PROCID": 1})
    assert [path.name for path in tmp_path.iterdir()] == ["first"]


def test_the_shell_of_an_interactive_step_is_no_launch():
    assert in_a_terminal([sys.executable, "-c", SIZE], OPEN_MPI.environment(**PTY)) == "size 1\n"


@pytest.mark.mpi
@pytest.mark.parametrize("stack", [OPEN_MPI, MPICH], ids=["openmpi", "mpich"])
def test_a_launcher_in_that_shell_is_one(stack):
    assert in_a_terminal(stack.command(2, "-c", SIZE), stack.environment(**PTY)).count("2") == 2


def test_one_task_of_srun_on_a_cray_needs_no_mpi():
    cray = {"PALS_RANKID": 0, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1, "MPI4PY_LIBMPI": "absent.so"}
    assert OPEN_MPI.python(1, "-c", SIZE, **cray) == "size 1\n"


@pytest.mark.mpi
def test_the_variable_that_the_error_names_overrides_the_detection(tmp_path):
    assert "set ONEKERNEL_MPI=no" in OPEN_MPI.run(1, "run", run_file(tmp_path), status=2, **SRUN)
    assert OPEN_MPI.python(1, "-c", SIZE, ONEKERNEL_MPI="no", **SRUN) == "size 1\n"
    assert "must be yes or no" in OPEN_MPI.run(1, "info", status=2, ONEKERNEL_MPI="0")
    unknown_launcher = f"import os; del os.environ['OMPI_COMM_WORLD_RANK']; {SIZE}"
    assert OPEN_MPI.python(2, "-c", unknown_launcher, ONEKERNEL_MPI="yes").count("2") == 2


FROM_PYTHON = """
import sys
import onekernel
from onekernel.engine.checkpoints import Checkpoints
from onekernel.engine.world import join_world
try:
    onekernel.run("absent.yaml")
except onekernel.InputError:
    print("caught", flush=True)
if join_world().rank == 1:
    Checkpoints.pause = lambda *_: 1 / 0
onekernel.run(sys.argv[1])
"""


@pytest.mark.mpi
def test_in_python_a_shared_failure_is_raised_and_one_ranks_failure_ends_the_job(tmp_path):
    printed = OPEN_MPI.python(2, "-c", FROM_PYTHON, run_file(tmp_path, train=50), status=1)
    assert printed.count("caught") == 2
    assert printed.count("onekernel: ") == printed.count("unexpected error on rank 1") == 1


THREADS = """
from onekernel.engine.libraries import blas_is_threaded, load_scalapack
print(*load_scalapack()[1], blas_is_threaded())
"""


@pytest.mark.mpi
@pytest.mark.skipif(len(usable_cores()) < 2 or "MKLROOT" not in MPICH.settings, reason="needs two cores and MKL")
def test_mkl_uses_the_threads_of_a_rank_and_a_blas_that_does_not_is_reported():
    *paths, threaded = MPICH.python(1, "-c", THREADS, OMP_NUM_THREADS=2).split()
    assert threaded == "True"
    sequential = ":".join(paths).replace("gnu_thread", "sequential")
    printed = MPICH.python(1, "-c", THREADS, OMP_NUM_THREADS=2, ONEKERNEL_SCALAPACK=sequential)
    assert "uses one thread" in printed and printed.endswith("False\n")


def test_the_search_prefers_threaded_libraries_and_knows_those_of_macos(tmp_path, monkeypatch):
    names = ["libsci_gnu_mpi_mp.so", "libsci_gnu_mpi.so", "libscalapack.2.2.dylib"]
    (tmp_path / "lib").mkdir()
    for name in names:
        (tmp_path / "lib" / name).touch()
    monkeypatch.setenv("CRAY_LIBSCI_PREFIX_DIR", str(tmp_path))
    found = list(candidates(open_mpi=False))
    assert found[:3] == [[str(tmp_path / "lib" / name)] for name in names]
    assert ["/opt/homebrew/lib/libscalapack.dylib"] not in found
    monkeypatch.setattr(sys, "platform", "darwin")
    assert ["/opt/homebrew/lib/libscalapack.dylib"] in candidates(open_mpi=True)
