"""Models of every released format keep their predictions. Never write an existing format's folder again.

After raising FORMAT_VERSION, add its folder with: python tests/test_stored_formats.py
"""

import shutil
import tempfile
from pathlib import Path

import ase.io
import h5py
import numpy as np
import pandas as pd
import pytest
from support import SAMPLE, stored_inverse, table

import onekernel
from onekernel.cli import main
from onekernel.data.storage import FORMAT_VERSION

STORED = Path(__file__).parent / "stored"
MOLECULES = {"source": "molecules.xyz", "properties": ["U0", "mu"]}
TABLE = {"source": "table.csv", "properties": ["y"]}
# Between them, these hold every kind of record.
RUNS = {
    "histogram": {"data": MOLECULES},
    "cm": {"data": MOLECULES, "descriptor": "cm", "baseline": "none", "solver": "cholesky"},
    "bob": {"data": MOLECULES, "descriptor": "bob", "baseline": {"column": "H"}, "solver": "cholesky"},
    "hip": {"data": TABLE, "baseline": {"hip": {"rho": "a", "sigma": "b", "rank": 2}}, "solver": "cholesky"},
    "features": {"data": TABLE | {"features": ["a", "b"]}, "kernel": {"name": "matern"}, "solver": "cholesky"},
}
MODELS = sorted(path.parent for path in STORED.glob("*/*/model.h5"))


def predict(model, output):
    intervals = ["--uncertainty"] if model.name in ("histogram", "hip") else []
    source = model.parent / RUNS[model.name]["data"]["source"]
    assert main(["predict", str(model), str(source), "-o", str(output), *intervals]) == 0
    return table(output)


def test_the_current_format_is_kept():
    assert {model.name for model in MODELS if model.parent.name == f"format-{FORMAT_VERSION}"} == set(RUNS)


@pytest.mark.parametrize("model", MODELS, ids=lambda model: f"{model.parent.name}-{model.name}")
def test_a_stored_model_predicts_as_it_did(model, cli, tmp_path):
    pd.testing.assert_frame_equal(predict(model, tmp_path / "p.csv"), table(model / "expected.csv"), rtol=1e-6)


@pytest.mark.parametrize("model", [model for model in MODELS if (model / "inverse.h5").exists()])
def test_a_stored_inverse_learns_a_new_property(model, tmp_path):
    trained, expected = onekernel.load(shutil.copytree(model, tmp_path / "copy")), table(model / "expected.csv")
    trained.add_property(pd.DataFrame({"id": expected.index, "again": expected.mu_reference.to_numpy()}))
    found = trained.predict(ase.io.read(model.parent / "molecules.xyz", ":"))
    np.testing.assert_allclose(found.again, expected.mu, rtol=1e-6)
    assert stored_inverse(model).shape == (50, 50)


def test_a_newer_format_is_refused(cli, tmp_path):
    copy = shutil.copytree(MODELS[0], tmp_path / "copy")
    with h5py.File(copy / "model.h5", "r+") as file:
        file.attrs["format_version"] = FORMAT_VERSION + 1
    assert "needs a newer onekernel" in cli("predict", copy, SAMPLE, "-o", tmp_path / "p.csv", status=2)


def store_current_format():
    folder = STORED / f"format-{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    ase.io.write(folder / "molecules.xyz", ase.io.read(SAMPLE, ":64"))
    a, b = np.divmod(np.random.default_rng(0).permutation(64), 8)
    pd.DataFrame({"a": a, "b": b, "y": (1 + a) * np.sin(b) + np.cos(a * b)}).to_csv(folder / "table.csv", index=False)
    with tempfile.TemporaryDirectory() as scratch:
        inputs = shutil.copytree(folder, Path(scratch) / "inputs")  # a model names the paths that it came from
        for name, settings in RUNS.items():
            data = settings["data"] | {"source": inputs / settings["data"]["source"]}
            output = onekernel.run(settings | {"data": data, "split": {"train": 50}, "output": inputs / name}).folder
            (folder / name).mkdir()
            for file in {"model.h5", "inverse.h5"} & {path.name for path in output.iterdir()}:
                shutil.copy(output / file, folder / name)
            predict(folder / name, folder / name / "expected.csv")


if __name__ == "__main__":
    store_current_format()
