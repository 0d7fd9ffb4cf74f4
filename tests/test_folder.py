"""Nothing is lost: onekernel replaces only what it wrote, and goes from one whole set of results to the next."""

import errno
import os
import shutil
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import ase.io
import h5py
import numpy as np
import pandas as pd
import pytest
from support import SAMPLE, metrics, predictions, run_file, table

import onekernel
from onekernel.engine.checkpoints import Checkpoints
from onekernel.engine.signals import stop_requested
from onekernel.outputs.folder import Folder

STORED = Path(__file__).parent / "stored" / "format-1"
MOLECULES, TABLE = STORED / "molecules.xyz", STORED / "table.csv"
HIP = ("hip", TABLE, "--rho", "a", "--sigma", "b", "--value", "y")


def small_run(folder, train=40, **settings):
    return run_file(folder, train=train, data={"source": MOLECULES, "properties": ["mu"]}, **settings)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    return onekernel.run(small_run(tmp_path_factory.mktemp("finished"))).folder


@pytest.fixture
def output(finished, tmp_path):
    """A copy of a finished run, as the output of `small_run`."""
    return shutil.copytree(finished, tmp_path / "run")


@pytest.fixture
def without_plots(monkeypatch):
    monkeypatch.setattr("onekernel.outputs.report.figures.draw_all", lambda *_: {})


@pytest.fixture
def values(finished, tmp_path):
    ids = onekernel.load(finished).predict(ase.io.read(MOLECULES, ":")).id
    pd.DataFrame({"id": ids, "new": np.arange(len(ids))}).to_csv(tmp_path / "v.csv", index=False)
    return tmp_path / "v.csv"


@pytest.mark.parametrize("earlier", [None, "prepare"])
@pytest.mark.parametrize(
    "name",
    ["plots/parity.png", "plots", "predictions.csv", "training.xyz", "model.h5", "checkpoint/state.h5", "checkpoint"],
)
def test_a_foreign_file_in_the_way_is_refused_before_the_work(name, earlier, cli, tmp_path):
    if earlier:
        cli(earlier, small_run(tmp_path, train=30))
    put(tmp_path / "run" / name)
    before = contents(tmp_path / "run")
    assert f"In the way: {tmp_path / 'run' / name}." in cli("run", small_run(tmp_path), "--force", status=2)
    assert contents(tmp_path / "run") == before


def test_other_files_and_inputs_stay(output, cli, tmp_path):
    names = ("plots/learning-curves.png", "rho.csv", "checkpoint/notes.txt", ".draft.partial", ".claim.txt")
    mine = [put(output / name) for name in names]
    source = shutil.copy(MOLECULES, output / "checkpoint" / "m.xyz")
    cli("run", small_run(tmp_path, solver="cholesky"), "--set", f"data.source={source}", "--force")
    assert [path.read_text() for path in mine] == ["mine"] * len(mine)
    assert source.read_bytes() == MOLECULES.read_bytes()
    assert not (output / "inverse.h5").exists()


def test_a_file_that_the_user_has_changed_is_theirs(output, values, cli, tmp_path):
    with (output / "report.html").open("a") as file:
        file.write("My notes")
    before = contents(output)
    for command in (("run", small_run(tmp_path), "--force"), ("report", output), ("add-property", output, values)):
        assert "report.html" in cli(*command, status=2)
    assert "own input" in cli("add-property", output, output / "predictions.csv", status=2)
    assert contents(output) == before


def test_a_folder_without_a_ledger_is_recognised_file_by_file(cli, tmp_path):
    """As release 0.1 wrote it."""
    cli(*HIP, "-o", tmp_path / "old", "--table")
    output = (tmp_path / "old").rename(tmp_path / "moved")
    shutil.rmtree(output / ".onekernel")
    (output / ".table.csv.onekernel").unlink()
    put(output / "plots" / "parity.png")
    assert f"way: {output}/plots/parity.png." in cli(*HIP, "-o", output, "--table", "--force", status=2)
    (output / "plots" / "parity.png").unlink()
    cli(*HIP, "-o", output, "--table", "--rank", 2, "--force")
    assert metrics(output)["hip"]["y"]["rank"] == 2


def test_the_table_is_of_the_property_asked_for_and_replaces_no_foreign_one(cli, tmp_path, without_plots):
    output, rows = tmp_path / "hip", pd.read_csv(TABLE)
    mine = put(output / "table.csv", "b,0,1\n")
    assert "In the way" in cli(*HIP, "-o", output, "--table", "--force", status=2)
    assert contents(output) == {Path("table.csv"): b"b,0,1\n"}
    mine.unlink()
    cli(*HIP, "-o", output, "--table")
    expected = pd.read_csv(mine)
    for name, column in ("z", rows.y + 100), ("y", rows.y):  # which leaves y in second place
        pd.DataFrame({name: column}).to_csv(tmp_path / "v.csv", index=False)
        cli("add-property", output, tmp_path / "v.csv", "--id", "position", "--force")
    cli(*HIP, "-o", output, "--table")
    pd.testing.assert_frame_equal(pd.read_csv(mine), expected)


def test_predict_replaces_its_own_output_alone(output, cli, tmp_path):
    def predict(name, status=0):
        return cli("predict", output, MOLECULES, "-o", tmp_path / name, status=status)

    before = contents(output)
    predict("p.csv")
    predict("p.csv")
    shutil.copy(tmp_path / "p.csv", tmp_path / "copy.csv")
    predict("copy.csv")
    table(tmp_path / "p.csv").assign(measured=1.0).to_csv(tmp_path / "extended.csv")
    table(tmp_path / "p.csv").assign(mu_reference=1.0).to_csv(tmp_path / "p.csv")
    put(tmp_path / "mine.csv")
    for name in ("p.csv", "extended.csv", "mine.csv"):
        assert "In the way" in predict(name, 2)
    assert "file of the run" in predict("run/predictions.csv", 2)
    (tmp_path / "copy.csv").chmod(0o444)
    assert "read-only" in predict("copy.csv", 2)
    assert contents(output) == before


def test_predict_spares_the_table_that_the_model_was_trained_on(output, cli, tmp_path, without_plots):
    """Even where that is its own earlier output."""
    cli("predict", output, MOLECULES, "-o", tmp_path / "p.csv")
    data = {"source": MOLECULES, "values": "p.csv", "properties": ["mu_reference"]}
    cli("run", run_file(tmp_path, "second", train=40, data=data))
    assert "own input" in cli("predict", tmp_path / "second", MOLECULES, "-o", tmp_path / "p.csv", status=2)


def test_a_folder_that_cannot_be_written_is_refused(output, cli, tmp_path, monkeypatch):
    def refuse(*_):  # as permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "touch", refuse)
    assert "Read-only" in cli("predict", output, MOLECULES, "-o", tmp_path / "p.csv", status=2)
    assert "Read-only" in cli("convert", MOLECULES, tmp_path / "set.h5", status=2)


def intervals(output):
    return onekernel.load(output).predict(ase.io.read(MOLECULES, ":5"), uncertainty=True)


def test_the_old_results_serve_until_a_forced_run_has_finished(output, cli, tmp_path, monkeypatch, without_plots):
    def results():
        return {name: text for name, text in contents(output).items() if name in before and name.stem not in work}

    before, expected, work = contents(output), intervals(output), ("prepared", "ledger")
    old = results()
    singular = {"name": "gaussian", "sigma": 1e9, "lambda": 0}
    cli("run", small_run(tmp_path, kernel=singular), "--force", status=1)
    with monkeypatch.context() as patch:
        pause_with = Checkpoints.pause_with
        patch.setattr(Checkpoints, "pause_with", lambda *arguments: stop_requested.set() or pause_with(*arguments))
        cli("run", small_run(tmp_path, train=50), "--force", status=75)
    assert results() == old
    pd.testing.assert_frame_equal(intervals(output), expected)
    assert "already finished" in cli("run", small_run(tmp_path))
    assert "Resuming" in cli("run", small_run(tmp_path, train=50))  # as a job script does, without --force
    assert metrics(output)["train"] == 50
    assert not intervals(output).equals(expected)


def test_an_earlier_force_does_not_cover_a_property_added_since(output, values, cli, tmp_path):
    cli("prepare", small_run(tmp_path, train=50), "--force")
    cli("add-property", output, values)
    assert "--force" in cli("run", small_run(tmp_path, train=50), status=2)


@pytest.mark.parametrize("command", ["run", "add-property", "add-rows"])
def test_a_kill_at_any_step_leaves_one_state(command, output, values, cli, tmp_path, monkeypatch, without_plots):
    """A copy of the folder is what a kill would leave, so one is taken before every change of a name."""
    arguments = {
        "run": (small_run(tmp_path, train=50), "--force"),
        "add-property": (output, values),
        "add-rows": (output, MOLECULES),
    }
    copies = []

    def copying(change):
        def copy_and_change(path, *arguments, **options):
            if "stage" not in Path(arguments[0] if arguments else path).parts and "plots" not in Path(path).parts:
                copies.append(shutil.copytree(output, tmp_path / f"killed{len(copies)}"))
            return change(path, *arguments, **options)

        return copy_and_change

    with monkeypatch.context() as patch:
        for name in ("rename", "replace", "unlink"):
            patch.setattr(os, name, copying(getattr(os, name)))
        cli(command, *arguments[command])

    def state(folder):
        """As the files show it, whichever of them are there."""
        with h5py.File(folder / "model.h5") as file:
            model = file["index"][...].tobytes()
        names = [name for name in ("metrics.json", "predictions.csv", "inverse.h5") if (folder / name).exists()]
        return {"model": model} | {name: (folder / name).read_bytes() for name in names}

    old, new, outcomes = state(copies[0]), state(output), set()
    for copy in copies:
        assert state(copy).items() <= old.items() or state(copy).items() <= new.items()
        for claim in copy.glob(".claim.*"):  # of this process, which a kill would have ended
            claim.unlink()
        onekernel.load(copy)
        outcomes.add([old, new].index(state(copy)))
    assert outcomes == {0, 1}
    assert len(predictions(output)) == metrics(output)["test_rows"]


def test_a_file_that_appears_during_the_work_is_spared(tmp_path):
    folder = Folder(tmp_path)
    with folder.claimed(), pytest.raises(ValueError, match="In the way"), folder.updating() as stage:
        put(stage / "metrics.json", "new")
        put(tmp_path / "metrics.json")
    assert contents(tmp_path) == {Path("metrics.json"): b"mine"}


@pytest.mark.parametrize("damage", ["cut", "zeroed", "flipped"])
def test_force_recovers_from_a_damaged_prepared_file(damage, cli, tmp_path, without_plots):
    path, prepared = small_run(tmp_path), tmp_path / "run" / "prepared.h5"
    cli("prepare", path)
    content = np.fromfile(prepared, np.uint8)
    if damage == "flipped":
        content[len(content) // 2] ^= 4
    {"cut": content[:3000], "zeroed": 0 * content, "flipped": content}[damage].tofile(prepared)
    cli("run", path, "--force")
    assert metrics(tmp_path / "run")["train"] == 40


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_files_that_the_user_has_open_can_be_read(mode, output):
    expected = intervals(output)
    with h5py.File(output / "inverse.h5", mode), h5py.File(output / "model.h5", mode):
        pd.testing.assert_frame_equal(intervals(output), expected)
    script = f"import h5py; file = h5py.File('inverse.h5', '{mode}'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], cwd=output, stdin=-1, stdout=-1) as user:
        user.stdout.readline()
        pd.testing.assert_frame_equal(intervals(output), expected)
        user.communicate(b"\n")


def test_the_disk_must_hold_the_old_results_and_the_new(output, cli, tmp_path, monkeypatch):
    with (output / "inverse.h5").open("ab") as file:
        file.truncate(10**8)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    assert "stay until the new ones are whole" in cli("run", small_run(tmp_path), "--force", status=2)


@pytest.mark.parametrize("command", ["add-property", "add-rows"])
def test_a_model_is_amended_only_where_the_new_files_fit(command, output, cli, monkeypatch):
    before = (output / "model.h5").read_bytes()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(len(before)))
    assert "of disk in" in cli(command, output, SAMPLE, status=2)
    assert (output / "model.h5").read_bytes() == before


def test_what_nfs_keeps_of_an_open_file_is_no_result(output):
    with (folder := Folder(output)).claimed(), folder.updating() as stage:
        put(stage / ".nfs00000000004a1b2c")
        put(stage / "report.html", "new")
    assert (output / "report.html").read_text() == "new" and not list(output.rglob(".nfs*"))


def test_submit_spares_a_script_that_the_user_has_put_there(output, cli, tmp_path):
    path = small_run(tmp_path, job={"site": "slurm", "nodes": 1, "walltime": "30min"})
    script = put(output / "job.sh", cli("jobscript", path) + "module load mine\n")
    assert f"In the way: {script}" in cli("submit", path, "--force", status=2)
