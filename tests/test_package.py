"""The package as users install it, and the shape of its source."""

import ast
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

LAYERS = [
    {"errors"},
    {"data"},
    {"inputs", "methods"},
    {"frontend", "engine"},
    {"outputs", "cluster"},
    {"commands"},
    {"cli", "api", "estimators"},
    {"__init__", "__main__"},
]
UV = Path(sys.executable).with_name("uv")  # scripts/setup installs it


def test_imports_run_one_way():
    level = {name: index for index, names in enumerate(LAYERS) for name in names}
    package = ROOT / "src" / "onekernel"
    for path in package.rglob("*.py"):
        own = Path(path.relative_to(package).parts[0]).stem
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("onekernel."):
                other = node.module.split(".")[1]
                assert other == own or level[other] < level[own], f"{path} imports {node.module}"


@pytest.fixture(scope="module")
def installables(tmp_path_factory):
    """A repository of the files in this tree, its sdist, and the wheel built from that."""
    folder = tmp_path_factory.mktemp("built")
    repository = folder / "repository"
    shutil.copytree(ROOT / "src", repository / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "CMakeLists.txt", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"]):
        subprocess.run([*git, *words], check=True)
    subprocess.run([UV, "build", "--quiet", "--python", sys.executable, "--out-dir", folder, repository], check=True)
    return {
        "wheel": next(folder.glob("*.whl")),
        "sdist": next(folder.glob("*.tar.gz")),
        "git": f"git+file://{repository}",
    }


@pytest.mark.parametrize("kind", ["wheel", "sdist", "git"])
def test_an_installation_works_outside_the_checkout_without_mpi(kind, installables, tmp_path):
    def run(*words):
        return subprocess.check_output(words, cwd=tmp_path, text=True)

    run(UV, "venv", "--quiet", "--python", sys.executable, "env")
    run(UV, "pip", "install", "--quiet", "--python", "env", installables[kind])
    onekernel = tmp_path / "env" / "bin" / "onekernel"
    assert "none; one process needs none" in run(onekernel, "info")
    run(onekernel, "examples", "tour")
    small = ["--set", "split.train=100", "--set", "learning_curve=[]", "--set", "data.properties=homo"]
    assert "Delta-ML" in run(onekernel, "run", "tour/substituents.yaml", *small)
    job = "job={site: polaris, nodes: 1, walltime: 30min, account: mine}"
    assert "#PBS" in run(onekernel, "jobscript", "tour/qm9-sample.yaml", "--set", job)
