import bz2
import lzma
import os
import resource
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace

import pytest
from support import run_file

from onekernel.cluster.plan import JobSize, Machine, Plan
from onekernel.engine import resources
from onekernel.engine.world import World
from onekernel.errors import InputError

GIB = 2**30
JOB = JobSize(1_000_000, 0, 13, "laplacian", "inverse", 436, 170, 180, 600, 1e9)


def test_a_million_rows_on_ten_thousand_ranks_are_planned_without_allocating(tmp_path):
    job = {"site": "crux", "nodes": 80, "walltime": "2h", "account": "a", "queue": "workq-route"}
    command = [sys.executable, "-m", "onekernel", "plan", run_file(tmp_path, train=10**6, job=job), "--ranks", "10000"]
    cap = (8 * GIB, 8 * GIB)
    printed = subprocess.check_output(
        command, text=True, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, cap)
    )
    assert "100 x 100 ranks on 79 node(s)" in printed
    assert "1,000,000 (more than the data have)" in printed
    assert not (tmp_path / "run").exists()


def test_the_fewest_nodes_fit_and_one_fewer_does_not(tmp_path):
    machine = Machine(128, 128, 1, 256 * GIB)
    nodes = Plan(JOB, machine).fewest_nodes()
    assert 4e12 / machine.node_memory < nodes < 60

    def faults(count):
        return " ".join(Plan(JOB, replace(machine, ranks=128 * count)).faults(tmp_path, False))

    assert "memory" not in faults(nodes)
    assert f"Use {nodes} such nodes" in faults(nodes - 1)
    assert "of disk" in faults(nodes)


def test_scalapacks_32_bit_offsets_set_the_fewest_ranks(tmp_path):
    def faults(ranks):
        plan = Plan(replace(JOB, order=100_000, solver="cholesky"), Machine(ranks, ranks, 1, None))
        return " ".join(plan.faults(tmp_path, False))

    assert "at least 5 ranks" in faults(4)
    assert "2^31" not in faults(5) + faults(1)


@pytest.mark.parametrize(
    ("membership", "file"), [("0::/job/step", "job/memory.max"), ("4:memory:/job", "memory/job/memory.limit_in_bytes")]
)
def test_run_refuses_a_job_past_a_control_groups_limit(membership, file, cli, tmp_path, monkeypatch):
    (tmp_path / "membership").write_text(f"7:cpu:/other\n{membership}\n")
    (tmp_path / file).parent.mkdir(parents=True)
    (tmp_path / file).write_text("120000000\n")
    monkeypatch.setattr(resources, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "CGROUP_ROOT", tmp_path)
    assert "and there are 0.11 GiB" in cli("run", run_file(tmp_path), status=2)
    assert not (tmp_path / "run").exists()


def test_a_float64_factor_that_cannot_fit_says_what_it_needs():
    with pytest.raises(InputError, match=r"1,000,000 rows needs 3,7\d\d.\d\d GiB"):
        resources.require_matrix_memory(World(), 10**6, float, "A float64 factor")


TOUCH = """
import psutil
from onekernel.engine import cholesky
from onekernel.engine.backends import backend_for
from onekernel.engine.kernel_matrix import *
from onekernel.data.dataset import Dataset
from onekernel.methods.descriptors.tabular import Features
rows = Dataset(np.empty(5000, object), features=np.random.default_rng(0).random((5000, 30)))
descriptors = CompactRows.describe(Features.fit(rows), rows, 1)
matrix, _ = KernelMatrix(World(), Kernel("laplacian", 9), descriptors, np.arange(5000)).build()
for sweep in (cholesky.factor, cholesky.invert):
    list(sweep(backend_for(World()), matrix))
before = psutil.Process().memory_info().rss
del matrix
print(before - psutil.Process().memory_info().rss)
"""


def test_only_the_lower_triangle_is_resident():
    resident = int(subprocess.check_output([sys.executable, "-c", TOUCH]))
    assert 4 * 5000**2 < resident < 4 * 5000**2 + 5000 * (resource.getpagesize() + 2048)


def bomb(folder, kind):
    """A small file that would expand to gigabytes, or otherwise goes past a stated limit."""
    path, zeros = folder / f"m.{kind}", bytes(1 << 24)
    match kind:
        case "xyz.bz2" | "csv.bz2":
            path.write_bytes(bz2.compress(zeros) * 500)
        case "tar.xz":
            header = tarfile.TarInfo("m.xyz")
            header.size = 500 * len(zeros)
            path.write_bytes(lzma.compress(header.tobuf()) + lzma.compress(zeros, preset=0) * 500)
        case "zip":
            with zipfile.ZipFile(path, "w", zipfile.ZIP_BZIP2) as archive:
                archive.writestr("m.xyz", zeros * 6)
        case "xyz":
            path.write_text("2000000000\n\nH 0 0 0\n")
    return path


@pytest.mark.parametrize("kind", ["xyz.bz2", "csv.bz2", "tar.xz", "zip", "xyz"])
def test_input_past_a_limit_is_refused_under_a_memory_cap(kind, tmp_path):
    command = [sys.executable, "-m", "onekernel", "convert", bomb(tmp_path, kind), tmp_path / "out.h5"]
    done = subprocess.run(
        command,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 * GIB, 2 * GIB)),
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 2
    assert "limit" in done.stderr or "expands to over" in done.stderr
