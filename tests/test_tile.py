import os
import subprocess
import sys

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from support import ROOT

from onekernel.methods import tile
from onekernel.methods.kernels import HALF_DISTANCE, Kernel


@st.composite
def pairs_of_blocks(draw):
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    width, scale = draw(st.integers(1, 300)), draw(st.sampled_from([1e-150, 1e-3, 1, 1e8, 1e150]))
    offset, density = draw(st.sampled_from([0, -0.5, 1e9])), draw(st.sampled_from([0, 0.05, 0.5, 1]))

    def block():
        shape = (draw(st.integers(1, 53)), width)
        return scale * (rng.random(shape) + offset) * (rng.random(shape) < density)

    a, b = block(), block()
    b[0] = a[-1]
    return a, b


def check_against_cdist(a, b):
    extremes = np.array([[np.inf], [0.0]]).repeat(len(a), axis=1)
    actual = Kernel("laplacian").tile(tile.ManhattanBlock(a), tile.ManhattanBlock(b), extremes=extremes)
    expected = cdist(a, b, "cityblock")
    np.testing.assert_allclose(actual, expected, rtol=1e-11, atol=0)
    np.testing.assert_allclose(extremes, [expected.min(axis=1), expected.max(axis=1)], rtol=1e-11, atol=0)


@pytest.mark.parametrize("instruction_set", tile.variants())
@settings(derandomize=True, max_examples=150, deadline=None)
@given(pairs_of_blocks())
def test_distances_equal_cdist(instruction_set, blocks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ONEKERNEL_ISA", instruction_set)
        check_against_cdist(*blocks)


@pytest.mark.parametrize("instruction_set", tile.variants())
@pytest.mark.parametrize("name", HALF_DISTANCE)
@pytest.mark.parametrize("sigma", [0.003, 2.0, 1e4])
def test_kernels_equal_their_formulas(instruction_set, name, sigma, monkeypatch):
    monkeypatch.setenv("ONEKERNEL_ISA", instruction_set)
    rng = np.random.default_rng(0)
    a, b = (1e6 + rng.normal(size=(rows, 9)) for rows in (1031, 37))
    kernel = Kernel(name, sigma)
    np.testing.assert_allclose(kernel.matrix(a, b), oracle.kernel(a, b, sigma, name), rtol=1e-8, atol=1e-299)
    np.testing.assert_allclose(kernel.matrix(a), oracle.kernel(a, a, sigma, name), rtol=1e-8, atol=1e-299)


@pytest.mark.parametrize("instruction_set", tile.variants())
@pytest.mark.parametrize("rows", [1, 37, 1024])
def test_l2_distances_over_common_and_rare_entries_equal_cdist(instruction_set, rows, monkeypatch):
    monkeypatch.setenv("ONEKERNEL_ISA", instruction_set)
    rng, densities = np.random.default_rng(0), np.geomspace(1e-4, 1, 300)
    a, b = (rng.normal(size=(n, 300)) * (rng.random((n, 300)) < rng.permutation(densities)) for n in (rows, 501))
    actual = Kernel("gaussian").tile(tile.EuclideanBlock(a), tile.EuclideanBlock(b))
    np.testing.assert_allclose(actual, cdist(a, b), rtol=1e-12)


def test_the_exponential_is_good_to_the_last_digits():
    distances = np.linspace(0, 699, 1000 * 300).reshape(1000, 300, order="F")
    values = distances.copy(order="F")
    tile.reshape_distances(values, "laplacian", 1.0)
    np.testing.assert_allclose(values, np.exp(-distances), rtol=5e-16)


@pytest.mark.parametrize("name", HALF_DISTANCE)
def test_a_spanning_kernel_falls_to_one_half(name):
    assert Kernel(name).spanning(7.0).matrix(np.array([[0.0], [7.0]]))[0, 1] == pytest.approx(0.5, abs=1e-9)


UNDER_SANITIZER = """
import ctypes, itertools, os, sys
import numpy as np
from onekernel.methods import tile
tile.load_core = lambda: ctypes.CDLL(sys.argv[1])
from test_tile import Kernel, check_against_cdist
rng = np.random.default_rng(0)
for os.environ["ONEKERNEL_ISA"] in tile.variants():
    for rows, columns, width in [(1, 1, 1), (15, 17, 3), (33, 7, 130), (1024, 19, 5), (1023, 40, 64)]:
        for offset, density in itertools.product((0, -0.5), (0.1, 1)):
            a, b = ((rng.random((n, width)) + offset) * (rng.random((n, width)) < density) for n in (rows, columns))
            check_against_cdist(a, b)
            Kernel("matern", 1.0).matrix(a, b)
print("checked")
"""


def test_the_core_is_clean_under_address_sanitizer(tmp_path):
    flags = "-DCMAKE_C_FLAGS=-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    subprocess.run(["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_C_COMPILER=gcc", flags], check=True)
    subprocess.run(["cmake", "--build", tmp_path], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    environment = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-c", UNDER_SANITIZER, tmp_path / "_tile.so"]
    assert subprocess.check_output(command, env=environment, cwd=ROOT / "tests", text=True) == "checked\n"
