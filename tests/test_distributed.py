"""Real MPI and real ScaLAPACK, on two stacks."""

import shutil

import numpy as np
import oracle
import pandas as pd
import pytest
from support import (
    EXAMPLES,
    MPICH,
    OPEN_MPI,
    SAMPLE,
    assert_same,
    metrics,
    predictions,
    run_file,
    stored_inverse,
    table,
)

import onekernel

pytestmark = pytest.mark.mpi
NAMES = ["U0", "mu"]
STACKS = {"openmpi": OPEN_MPI, "mpich": MPICH}


@pytest.fixture(scope="module")
def serial(tmp_path_factory):
    """1,301 rows: five whole blocks and a part."""
    return onekernel.run(run_file(tmp_path_factory.mktemp("serial"), train=1301, learning_curve=[300])).folder


@pytest.mark.parametrize(
    ("stack", "ranks"), [*(("openmpi", ranks) for ranks in (2, 3, 4, 6)), ("mpich", 2), ("mpich", 4)]
)
def test_every_grid_gives_the_same_predictions_and_inverse(stack, ranks, serial, tmp_path, molecules):
    STACKS[stack].run(ranks, "run", run_file(tmp_path, train=1301, learning_curve=[300]))
    output, scores = tmp_path / "run", metrics(tmp_path / "run")
    assert scores["ranks"] == ranks
    assert_same(predictions(output)[NAMES], predictions(serial)[NAMES], 1e-9)
    assert predictions(output).status.equals(predictions(serial).status)
    assert scores["loo"]["U0"]["rmse"] == pytest.approx(metrics(serial)["loo"]["U0"]["rmse"])
    assert scores["learning_curve"][0]["test"]["U0"] == pytest.approx(
        metrics(serial)["learning_curve"][0]["test"]["U0"]
    )
    np.testing.assert_allclose(stored_inverse(output), stored_inverse(serial), atol=1e-8)
    described = onekernel.describe(molecules[:1301], "cm")
    kernel = oracle.kernel(described, described, scores["sigma"])
    np.testing.assert_allclose(kernel @ stored_inverse(output), np.eye(1301), atol=1e-9)


@pytest.mark.parametrize(("stack", "ranks"), [("openmpi", 4), ("mpich", 2)])
def test_mixed_precision_equals_float64(stack, ranks, serial, tmp_path):
    STACKS[stack].run(ranks, "run", run_file(tmp_path, train=1301, solver="cholesky"))
    assert metrics(tmp_path / "run")["precision"] == "mixed"
    assert_same(predictions(tmp_path / "run")[NAMES], predictions(serial)[NAMES])


@pytest.mark.parametrize("stack", STACKS)
def test_small_and_large_values_reach_every_rank(stack):
    script = """
import numpy as np
from onekernel.engine.world import join_world
world = join_world()
for count in 0, 4000, 4100, 100_003:
    name, found = world.broadcast(("name", np.arange(count)) if world.is_root else None)
    assert name == "name" and np.array_equal(found, np.arange(count)) and found.flags.writeable
print("arrived", flush=True)
"""
    assert STACKS[stack].python(3, "-c", script).count("arrived") == 3


def test_ranks_that_own_nothing_and_have_nothing_to_predict(tmp_path):
    OPEN_MPI.run(6, "run", run_file(tmp_path, train=90))
    alone = onekernel.run(run_file(tmp_path, "alone", train=90)).folder
    assert_same(predictions(tmp_path / "run")[NAMES], predictions(alone)[NAMES], 1e-9)
    (tmp_path / "one.xyz").write_text("3\n\nO 0 0 0\nH 0.96 0 0\nH -0.24 0.93 0\n")
    OPEN_MPI.run(3, "predict", alone, tmp_path / "one.xyz", "-o", tmp_path / "one.csv", "--uncertainty")
    assert table(tmp_path / "one.csv").status["one"] == "outside domain"


def test_a_stored_inverse_serves_any_rank_count(serial, tmp_path, molecules, cli):
    y, rng = oracle.values_of(molecules, ["gap"])[:, 0], np.random.default_rng(0)
    gapped = {name: np.where(rng.random(2500) < share, np.nan, y) for name, share in (("few", 0.03), ("most", 0.7))}
    pd.DataFrame({"id": [atoms.info["id"] for atoms in molecules], **gapped}).to_csv(tmp_path / "v.csv", index=False)
    one, many = (shutil.copytree(serial, tmp_path / name) for name in ("one", "many"))
    cli("add-property", one, tmp_path / "v.csv")
    cli("predict", one, SAMPLE, "-o", tmp_path / "one.csv", "--uncertainty")
    OPEN_MPI.run(3, "add-property", many, tmp_path / "v.csv")
    MPICH.run(2, "predict", many, SAMPLE, "-o", tmp_path / "many.csv", "--uncertainty")
    columns = ["few", "most", "few_ci95", "U0_ci95"]
    assert_same(table(tmp_path / "many.csv")[columns][1301:], table(tmp_path / "one.csv")[columns][1301:], 1e-7)


def test_delta_ml_on_a_smooth_kernel(tmp_path):
    settings = ["split.train=400", "learning_curve=[]", "data.properties=[homo]", "kernel={sigma: 20, lambda: 1e-5}"]
    for ranks in (1, 2):
        overrides = [word for setting in (*settings, f"output={tmp_path}/{ranks}") for word in ("--set", setting)]
        OPEN_MPI.run(ranks, "run", EXAMPLES / "substituents.yaml", *overrides)
    assert_same(predictions(tmp_path / "2").homo, predictions(tmp_path / "1").homo)


def test_bad_input_gives_one_message(tmp_path):
    assert OPEN_MPI.run(3, "run", run_file(tmp_path, train=9999), status=2).count("onekernel: error") == 1


def test_a_failed_factorisation_gives_one_message(tmp_path):
    path = run_file(tmp_path, kernel={"name": "gaussian", "sigma": 1e7, "lambda": 0})
    assert OPEN_MPI.run(4, "run", path, status=1).count("too close to singular") == 1
    assert not (tmp_path / "run" / "model.h5").exists()


FAULT_OFF_THE_ROOT = """
import sys
from onekernel.cli import main
from onekernel.engine.kernel_matrix import KernelMatrix
from onekernel.engine.world import join_world
if join_world().rank > 0:
    KernelMatrix.build = lambda *_, **__: 1 / 0
sys.exit(main(sys.argv[1:]))
"""


@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("stack", STACKS)
def test_a_fault_on_some_ranks_ends_the_job_with_one_message(stack, ranks, tmp_path):
    printed = STACKS[stack].python(ranks, "-c", FAULT_OFF_THE_ROOT, "run", run_file(tmp_path), status=None)
    assert printed.count("onekernel: ") == printed.count("unexpected error on rank") == 1, printed
    assert "ZeroDivisionError" in printed


ON_UNLIKE_NODES = """
import sys
from onekernel.cli import main
from onekernel.data.threads import use_threads
from onekernel.engine.world import join_world
use_threads(1 + join_world().rank)
sys.exit(main(sys.argv[1:]))
"""


def test_ranks_with_unlike_thread_counts_share_costly_molecules(tmp_path):
    pd.read_csv(EXAMPLES / "qm9_smiles.csv")[:200].to_csv(tmp_path / "some.csv", index=False)
    path = run_file(tmp_path, train=150, data={"source": "some.csv", "properties": ["gap"]}, descriptor="graph")
    OPEN_MPI.python(2, "-c", ON_UNLIKE_NODES, "run", path)
    assert predictions(tmp_path / "run").gap.notna().sum() == 50


ON_LOCAL_DISKS = """
import os, sys
from onekernel.cli import main
from onekernel.engine.world import join_world
os.chdir(sys.argv[1 + join_world().rank])
sys.exit(main(sys.argv[3:]))
"""


@pytest.mark.parametrize("stale", [False, True])
def test_a_folder_that_the_ranks_do_not_share_is_refused(stale, serial, tmp_path):
    if stale:
        onekernel.run(run_file(tmp_path, split={"train": 1301, "seed": 1}))
    arguments = serial.parent, tmp_path, "predict", "run", SAMPLE, "-o", tmp_path / "new.csv"
    assert OPEN_MPI.python(2, "-c", ON_LOCAL_DISKS, *arguments, status=2).count("that all nodes share") == 1
    assert not (tmp_path / "new.csv").exists()


IMPORTS_OF_OTHER_RANKS = """
import sys
from onekernel.cli import main
from onekernel.engine.world import join_world
assert main(sys.argv[1:]) == 0
heavy = {"pandas", "pyarrow", "pydantic", "yaml", "matplotlib", "ase", "jinja2", "tqdm", "scipy"} & set(sys.modules)
assert bool(heavy) == join_world().is_root, heavy
"""


def test_other_ranks_import_only_numerical_libraries(tmp_path):
    OPEN_MPI.python(2, "-c", IMPORTS_OF_OTHER_RANKS, "run", run_file(tmp_path, train=50, descriptor="histogram"))


def test_a_launcher_from_another_mpi_is_refused(tmp_path):
    printed = OPEN_MPI.run(2, "run", run_file(tmp_path), status=2, **MPICH.settings)
    assert printed.count("different MPIs") == 1
    assert not (tmp_path / "run").exists()


def test_a_scalapack_from_another_mpi_is_refused():
    printed = MPICH.run(2, "info", status=2, ONEKERNEL_SCALAPACK="libscalapack-openmpi.so")
    assert printed.count("built for another MPI") == 1


@pytest.mark.parametrize("stack", STACKS)
def test_info_names_the_stack_and_checks_it(stack):
    printed = STACKS[stack].run(2, "info")
    assert {"openmpi": "Open MPI", "mpich": "MPICH"}[stack] in printed
    assert "scalapack" in printed and "passed" in printed
