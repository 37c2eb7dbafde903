"""Tiles are made of whole granules, whatever else is in the chain."""

import itertools

from hypothesis import given
from hypothesis import strategies as st

from farhand.worker.fusion import tiling


@given(st.lists(st.integers(0, 40), min_size=1, max_size=9), st.integers(0, 4), st.integers(0, 3), st.integers(1, 90))
def test_any_tiles_give_the_same_granules(lengths, power, more, run_rows):
    cuts, rows = tuple(itertools.accumulate(lengths, initial=7)), 1 << power
    wanted = [(at, min(at + rows, end)) for first, end in itertools.pairwise(cuts) for at in range(first, end, rows)]
    tiles = [tile for run in tiling.runs(cuts, run_rows) for tile in tiling.tiles(cuts, run, rows << more)]
    assert [(x.start + a, x.start + b) for x in tiles for a, b in tiling.granules(x.lengths, rows)] == wanted
    assert all(0 < x.stop - x.start == sum(x.lengths) <= rows << more for x in tiles)
    stacked = [(x.start, *stack) for x in tiles for stack in tiling.stacks(x.lengths, rows)]
    assert [at + a + k * (b - a) // count for at, a, b, count in stacked for k in range(count)] == [
        a for a, _ in wanted
    ]
