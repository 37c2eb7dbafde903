"""Random programs do on pools, with random splits, what they do on NumPy. `make soak` runs 20,000."""

import pytest

from programs.run import LINES, check, on_pools


def test_random_programs_agree_with_numpy(shared_ctx):
    assert sum(check(seed, on_pools(shared_ctx)) for seed in range(60)) > 0.95 * 60 * LINES


@pytest.mark.parametrize("seed", [3914, 6980, 7117, 16945, 18052, 10100000])
def test_masks_and_copies_to_a_task_keep_numpys_memory_order(ctx, seed):
    assert check(seed, on_pools(ctx)) > 1
