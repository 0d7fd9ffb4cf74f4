"""Times each stage and each command, beside the peers and this machine's GEMM rate. Prints Markdown tables.

    pip install '.[peers]'
    python benchmarks/speed.py                  all but `largest`, in about an hour on two cores
    python benchmarks/speed.py small medium     only these parts

It needs 9 GB of memory and 15 GB in TMPDIR; `largest` needs 21 GB of memory. MPIRUN names the launcher.
EARLIER may name the Python of another release, which `default` then times too.
"""

import argparse
import io
import itertools
import json
import os
import re
import shutil
import sys
import tarfile
import tempfile
import time
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
from measure import CONFIG, Measurement, heading, job, measure, overrides, row

from onekernel.cluster.sizing import gemm_rate
from onekernel.data.threads import thread_count
from onekernel.data.xyz_writer import write_xyz
from onekernel.engine.checkpoints import default_interval
from onekernel.engine.layout import Grid, block_count
from onekernel.engine.tile_file import file_bytes
from onekernel.inputs.sources import Source, read_dataset
from onekernel.methods.descriptors.catalogue import DESCRIPTORS

HERE, PAPER, CORES = Path(__file__).parent, "qm9-paper.yaml", thread_count()


@cache
def gemm(dtype: type) -> float:
    return gemm_rate(dtype, 6000)


def stages(seconds: dict[str, float]) -> str:
    return ", ".join(f"{name} {value:.1f}" for name, value in seconds.items() if value >= 0.05 and name != "total")


def kernels(scratch: Path) -> None:
    print(measure(HERE / "kernels.py").printed)


def beside_the_peer(scratch: Path, train: int, descriptor: str, runs: list[tuple[str, int]]) -> None:
    peer = measure(HERE / "peer.py", descriptor, train, scratch)
    seconds, errors = json.loads(peer.printed).values()
    (scratch / "peer-inverse.h5").unlink()
    row(train, descriptor, "peer", 1, peer.seconds, "", peer.gigabytes, errors["U0"], stages(seconds))
    for solver, ranks in runs:
        ours, metrics = job(PAPER, scratch / "run", ranks, split__train=train, descriptor=descriptor, solver=solver)
        ratio = (peer.seconds - (solver == "cholesky") * seconds["inverse"]) / ours.seconds
        error = metrics["test"]["U0"]["mae"]
        row(train, descriptor, solver, ranks, ours.seconds, ratio, ours.gigabytes, error, stages(metrics["seconds"]))


JOB_COLUMNS = ("N", "descriptor", "solver", "ranks", "seconds", "times the peer", "GB", "U0 MAE", "seconds by stage")


def small(scratch: Path) -> None:
    heading(*JOB_COLUMNS)
    for train in (1000, 10_000):
        beside_the_peer(scratch, train, "cm", [("inverse", 1), ("inverse", CORES)])


def medium(scratch: Path) -> None:
    heading(*JOB_COLUMNS)
    for descriptor in ("cm", "bob"):
        beside_the_peer(scratch, 20_000, descriptor, [("inverse", CORES), ("cholesky", 1), ("cholesky", CORES)])


def scaling(scratch: Path) -> None:
    heading("N = 20,000", "seconds", "speed-up", "factor and inverse, share of all cores' dgemm")
    alone = None
    for ranks in (1, CORES):
        measured, metrics = job(PAPER, scratch / "run", ranks, threads=1, split__train=20_000)
        alone = alone or measured.seconds
        share = 20_000**3 / (metrics["seconds"]["factor"] + metrics["seconds"]["inverse"]) / gemm(np.float64)
        row(f"{ranks} x 1 thread", measured.seconds, alone / measured.seconds, f"{share:.0%}")


def against_gemm(scratch: Path, train: int, runs: list[tuple[str, int]]) -> None:
    heading(
        "N", "solver", "ranks", "seconds", "times the flops at the GEMM rate", "GB", "allowed GB", "stages", "test MAE"
    )
    for solver, ranks in runs:
        measured, metrics = job(PAPER, scratch / "run", ranks, split__train=train, solver=solver)
        ideal = train**3 / (gemm(np.float64) if solver == "inverse" else 3 * gemm(np.float32))
        allowed = (4.4 if solver == "inverse" else 2.2) * train**2 / 1e9 + 1
        errors = ", ".join(f"{name} {scores['mae']:.3g}" for name, scores in metrics["test"].items())
        figures = measured.seconds, measured.seconds / ideal, measured.gigabytes, allowed
        row(train, f"{solver} ({metrics['precision']})", ranks, *figures, stages(metrics["seconds"]), errors)


def large(scratch: Path) -> None:
    against_gemm(scratch, 40_000, list(itertools.product(("cholesky", "inverse"), (CORES, 1))))


def largest(scratch: Path) -> None:
    against_gemm(scratch, 100_000, [("cholesky", 1)])


def balance(scratch: Path) -> None:
    """More ranks than cores: the launcher must allow that, and should let idle ranks yield."""
    heading(
        "ranks",
        "MB a rank, less rank 0",
        "above the same job at N = 300",
        "4 N^2 / P",
        "most elements / mean",
        "most flops / mean",
    )
    train = 14_000
    for ranks in (4, 16):
        idle, busy = (
            np.mean(job(PAPER, scratch / "run", ranks, split__train=n)[0].peaks[1:]) / 1e6 for n in (300, train)
        )
        grids = [Grid.of(ranks, rank) for rank in range(ranks)]
        elements = np.array([grid.lower_elements(train) for grid in grids])
        # Block (i, j) is updated j times by the factor, i - j times by L^-1, and n - i times by its square.
        updates = np.array([sum(block_count(train) / (1 + (i == j)) for i, j in g.lower_blocks(train)) for g in grids])
        row(
            ranks,
            busy,
            busy - idle,
            4 * train**2 / ranks / 1e6,
            *(float(x.max() / x.mean()) for x in (elements, updates)),
        )


def added(run: Path, source: Path, command: str = "add-property", python: str = sys.executable) -> Measurement:
    """Times a command that changes a model, on a copy of it."""
    copy = shutil.copytree(run, run.with_name("copy"), copy_function=os.link)
    os.sync()
    measured = measure(command, copy, source, python=python)
    shutil.rmtree(copy)
    return measured


def default(scratch: Path, sizes: tuple[int, ...] = (10_000, 20_000)) -> None:
    """The default model and the paper's recipe, beside the onekernel of the Python that EARLIER names, if any."""
    qm9 = read_dataset(Source("qm9", heavy_atoms=9))
    qm9, run = qm9.take(np.random.default_rng(0).permutation(len(qm9))), scratch / "run"
    pythons = {"this": sys.executable} | ({"earlier": os.environ["EARLIER"]} if "EARLIER" in os.environ else {})
    titles = ("seconds", "factor and inverse", "GB", "inverse.h5 / N^2", "add-property", "add-rows, 500", "stages")
    heading("N", "job", "onekernel", *titles)
    jobs = [("qm9.yaml", "inverse", size) for size in sizes] + [(PAPER, s, sizes[0]) for s in ("inverse", "cholesky")]
    for (config, solver, train), (version, python) in itertools.product(jobs, pythons.items()):
        measured, metrics = job(config, run, python=python, split__train=train, solver=solver, learning_curve=[])
        seconds, later = metrics["seconds"], ["", "", ""]
        if solver == "inverse":
            column = {"id": qm9.ids[:train], "new": qm9.values["gap"][:train]}
            pd.DataFrame(column).to_csv(scratch / "new.csv", index=False)
            write_xyz(scratch / "rows.xyz", qm9.take(slice(train, train + 500)))
            later = [
                (run / "inverse.h5").stat().st_size / train**2,
                added(run, scratch / "new.csv", python=python).seconds,
                added(run, scratch / "rows.xyz", "add-rows").seconds if version == "this" else "",
            ]
        figures = measured.seconds, seconds["factor"] + seconds.get("inverse", 0), measured.gigabytes, *later
        row(train, f"{config}, {solver} ({metrics['precision']})", version, *figures, stages(seconds))


def inputs(scratch: Path) -> None:
    qm9 = read_dataset(Source("qm9"))
    heading("all 130,831 molecules of QM9", "seconds")
    for name in ("cm", "bob", "histogram"):
        start = time.perf_counter()
        DESCRIPTORS[name].describe(qm9)
        row(f"`{name}`", time.perf_counter() - start)
    write_xyz(scratch / "all.xyz", qm9)
    with (scratch / "all.xyz").open("rb") as lines, tarfile.open(scratch / "all.tar.bz2", "w:bz2") as archive:
        for index, first in enumerate(lines):
            frame, member = first + b"".join(itertools.islice(lines, int(first) + 1)), tarfile.TarInfo(f"{index}.xyz")
            member.size = len(frame)
            archive.addfile(member, io.BytesIO(frame))
    for label, name in (("one XYZ file", "all.xyz"), ("a tar.bz2 with a file for each", "all.tar.bz2")):
        row(f"`convert`, from {label}", measure("convert", scratch / name, scratch / "all.h5").seconds)


PLANNED_JOBS = [
    ("cm", 2000, "inverse", CORES),
    ("cm", 14_000, "inverse", 1),
    ("cm", 25_000, "cholesky", CORES),
    ("bob", 3000, "cholesky", 1),
    ("bob", 6000, "inverse", 1),
    ("bob", 14_000, "inverse", CORES),
    ("histogram", 1500, "inverse", 1),
    ("histogram", 5000, "cholesky", 1),
    ("histogram", 5000, "inverse", CORES),
    ("histogram", 8000, "inverse", 1),
    ("histogram", 13_000, "inverse", 1),
    ("histogram", 13_000, "inverse", CORES),
]


def plan(scratch: Path) -> None:
    heading("N", "descriptor", "solver", "ranks", "GB", "planned / measured", "seconds", "planned / measured")
    for descriptor, train, solver, ranks in PLANNED_JOBS:
        settings = {"descriptor": descriptor, "split__train": train, "solver": solver, "learning_curve": []}
        printed = measure("plan", CONFIG / "qm9.yaml", "--ranks", ranks, *overrides(**settings)).printed
        planned = dict(re.findall(r"^(memory a node|time) +(.+?)(?: GiB|, at)", printed, re.MULTILINE))
        measured = job("qm9.yaml", scratch / "run", ranks, **settings)[0]
        memory = float(planned["memory a node"]) * 2**30 / sum(measured.peaks)
        seconds = pd.Timedelta(planned["time"]).total_seconds() / measured.seconds
        row(train, descriptor, solver, ranks, measured.gigabytes, memory, measured.seconds, seconds)


def checkpoints(scratch: Path) -> None:
    heading("checkpoints", "GB each", "seconds each", "share of the time at the default interval")
    train = 6000
    seconds = job(PAPER, scratch / "run", CORES, split__train=train, checkpoint__every=0)[1]["seconds"]["checkpoints"]
    each = seconds / (3 * block_count(train))  # one after every panel of each sweep
    row(3 * block_count(train), file_bytes(train, float) / 1e9, each, f"{each / default_interval(each):.2%}")


def hip(scratch: Path) -> None:
    """A made-up table of the shape of the paper's elpasolites: four sites, and 39 elements for each."""
    rng = np.random.default_rng(0)
    heading("`hip`, rows", "seconds", "GB", "seconds by stage")
    for count in (2_000, 200_000, 2_000_000):
        sites, effects = np.unravel_index(rng.permutation(39**4)[:count], [39] * 4), rng.normal(size=(5, 39))
        sigma = sum(effect[site] for effect, site in zip(effects, sites[:3], strict=False))
        value = effects[3, sites[3]] + (1 + 0.3 * effects[4, sites[3]]) * sigma + rng.normal(0, 0.1, count)
        labels = {name: np.char.add("E", site.astype(str)) for name, site in zip("ABCD", sites, strict=True)}
        pd.DataFrame(labels | {"value": value.round(4)}).to_csv(scratch / "table.csv", index=False)
        output = scratch / f"hip{count}"
        measured = measure(
            "hip", scratch / "table.csv", "--rho", "D", "--sigma", "A,B,C", "--value", "value", "-o", output
        )
        row(
            count,
            measured.seconds,
            measured.gigabytes,
            stages(json.loads((output / "metrics.json").read_text())["seconds"]),
        )


PARTS = {
    part.__name__: part
    for part in (
        kernels,
        default,
        small,
        medium,
        scaling,
        large,
        largest,
        balance,
        inputs,
        plan,
        checkpoints,
        hip,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=", ".join(PARTS))
    parts = parser.parse_args().parts or [name for name in PARTS if name != "largest"]
    if unknown := set(parts) - set(PARTS):
        sys.exit(f"No such part: {', '.join(unknown)}")
    print(f"{CORES} cores; dgemm {gemm(np.float64) / 1e9:.0f} and sgemm {gemm(np.float32) / 1e9:.0f} GFLOP/s")
    for name in parts:
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            print(f"\n## {name}", flush=True)
            PARTS[name](Path(folder))
            print(f"\n({time.perf_counter() - start:.0f} s)")
