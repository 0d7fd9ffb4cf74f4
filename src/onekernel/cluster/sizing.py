"""A job's size and running time, from a sample of its rows measured on this machine."""

import time
from collections.abc import Callable

import numpy as np

from onekernel.cluster.plan import JobSize, Plan
from onekernel.data.dataset import Dataset
from onekernel.data.threads import single_threaded_blas
from onekernel.engine.gaps import COMPLEMENT_ELEMENTS
from onekernel.engine.resources import peak_resident_bytes
from onekernel.engine.tile_file import file_bytes
from onekernel.frontend.draft import Draft, follows_the_paper, tunes_kernel
from onekernel.frontend.sample import FINE_STEPS, SMALL_SAMPLE, WIDE_STEPS, sample_size
from onekernel.methods.descriptors.base import Descriptor
from onekernel.methods.kernels import Kernel

# Measured shares of the GEMM rate, and costs that hardly depend on the machine's arithmetic.
_SWEEP_EFFICIENCY = {"one process": 0.85, "several ranks": 0.8}
_MIXED_PASSES = 5
_FIXED_SECONDS = 2.0  # starting, and drawing the report
_SECONDS_A_NUMBER_WRITTEN = 3e-7
_SECONDS_A_BYTE_STORED = 1e-9


def _sample(draft: Draft, descriptor: Descriptor, kernel: Kernel) -> Dataset:
    return draft.training.take(slice(min(kernel.block_type.ROWS, 1 + (1 << 22) // descriptor.width)))


def job_size(draft: Draft, descriptor: Descriptor, order: int | None = None) -> JobSize:
    """`order` replaces the number of training rows."""
    settings, training = draft.configuration, draft.training
    kernel = Kernel(settings["kernel"]["name"])
    described = descriptor.transform(_sample(draft, descriptor, kernel), kernel.norm)
    entries = np.count_nonzero(described) / len(described)
    order = order or len(training)
    sizes = len({*settings["learning_curve"], order})
    row_bytes = 60 + 8 * len(training.values) + 4 * len(training.labels)
    row_bytes += 0 if training.features is None else training.features[0].nbytes
    row_bytes += 0 if training.molecules is None else 25 * int(training.molecules.sizes.mean() + 1)

    sample = sample_size(order) if tunes_kernel(settings) else 0
    preparing = 2.5e8 + 2 * order * (row_bytes + 8 * entries) + 8 * sample * (3 * sample + descriptor.width)
    return JobSize(
        order=order,
        queries=len(draft.test),
        columns=len(settings["data"]["properties"]) * sizes * (2 if draft.baseline.name in ("hip", "column") else 1),
        kernel=kernel.name,
        solver=settings["solver"],
        width=descriptor.width,
        entries=entries,
        packed_entries=kernel.block_type(described).nbytes / 8 / len(described),
        row_bytes=row_bytes,
        front_end_bytes=max(peak_resident_bytes(), preparing),
        gap_elements=min(COMPLEMENT_ELEMENTS, sum(int(np.isnan(v).sum()) ** 2 for v in training.values.values())),
    )


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def gemm_rate(dtype: type, order: int = 1024) -> float:
    """Floating-point operations a second, on the threads that BLAS has."""
    square: np.ndarray = np.ones((order, order), dtype)
    other, out = square.copy(), square.copy()
    return 2 * order**3 / _best_time(lambda: np.matmul(square, other, out=out))


def estimate_seconds(plan: Plan, draft: Draft, descriptor: Descriptor, reading: float) -> dict[str, float]:
    """By stage, for cores like this machine's and a network that keeps up with them."""
    job, machine = plan.job, plan.machine
    kernel = Kernel(job.kernel, 1.0)
    rows = _sample(draft, descriptor, kernel)
    with single_threaded_blas():
        double, own = gemm_rate(np.float64), gemm_rate(job.dtype)
        described = descriptor.transform(rows, kernel.norm)
        a_row = _best_time(lambda: kernel.block_type(descriptor.transform(rows, kernel.norm))) / len(rows)
        blocks = kernel.block_type(described), kernel.block_type(described + (described != 0))
        a_pair = _best_time(lambda: kernel.tile(*blocks)) / len(rows) ** 2

    cores, n, mixed = machine.ranks * machine.threads, job.order, job.dtype is np.float32
    efficiency = _SWEEP_EFFICIENCY["one process" if machine.ranks == 1 else "several ranks"]
    a_product = a_pair + 2 * job.columns / double
    sample = sample_size(n) if tunes_kernel(draft.configuration) else 0
    small = min(sample, SMALL_SAMPLE)
    tuning = sample**2 * a_pair + ((WIDE_STEPS + 3) * small**3 + (sample > small) * FINE_STEPS * sample**3) / double
    inverse = job.solver == "inverse"
    spans_data = draft.configuration["kernel"]["sigma"] == "auto" and follows_the_paper(draft.configuration)
    return {
        "front end": reading + (2 * n * a_row + tuning) / machine.threads,
        "kernel": n**2 / 2 * ((1 + spans_data) * a_pair + (1 + mixed * _MIXED_PASSES) * a_product) / cores,
        "factor": n**3 / 3 / (own * efficiency * cores),
        "inverse": inverse * 2 * n**3 / 3 / (double * efficiency * cores),
        "predictions": job.queries * (a_row + n * a_product) / cores,
        "outputs": _FIXED_SECONDS
        + _SECONDS_A_NUMBER_WRITTEN * job.queries * job.columns
        + _SECONDS_A_BYTE_STORED * inverse * file_bytes(n, np.float64) / min(machine.nodes, 20),
    }
