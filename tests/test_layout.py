import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onekernel.engine.layout import BLOCK, Axis, Grid, block_count
from onekernel.engine.tile_file import tile_number


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 5000), st.integers(1, 9))
def test_each_index_belongs_to_the_part_that_its_block_cycles_to(length, parts):
    for part in range(parts):
        axis, owned = Axis(part, parts), [i for i in range(length) if i // BLOCK % parts == part]
        assert axis.indices(length).tolist() == owned
        assert axis.count(length) == len(owned)
        for block in axis.blocks(length):
            assert owned[axis.local(block)] == list(range(length))[block * BLOCK : (block + 1) * BLOCK]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 4000), st.integers(1, 24))
def test_the_ranks_share_out_the_lower_triangle(order, ranks):
    grids = [Grid.of(ranks, rank) for rank in range(ranks)]
    sizes = np.bincount(np.arange(order) // BLOCK)
    for grid in grids:
        assert grid.lower_elements(order) == sum(sizes[i] * sizes[j] for i, j in grid.lower_blocks(order))
    numbers = sorted(tile_number(order, *block) for grid in grids for block in grid.lower_blocks(order))
    assert numbers == list(range(block_count(order) * (block_count(order) + 1) // 2))


@pytest.mark.parametrize(
    ("ranks", "shape"), [(2, "1 x 2"), (4, "2 x 2"), (6, "2 x 3"), (7, "1 x 7"), (10000, "100 x 100")]
)
def test_the_grid_is_the_squarest(ranks, shape):
    assert str(Grid.of(ranks)) == shape
