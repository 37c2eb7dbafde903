"""The modes of `pad` that compute their borders."""

import numpy as np
import pytest

import farhand as fh

from op_calls import array
from support import TASK_0

MODES = [
    *[(mode, {"stat_length": n}) for mode in ("mean", "median") for n in (None, (2, 3))],
    *[("linear_ramp", {"end_values": ends}) for ends in (0, (5, -1.5))],
    *[(mode, {"reflect_type": "odd"}) for mode in ("reflect", "symmetric")],
]


@pytest.fixture(params=["task", "pool"])
def device(request, shared_ctx):
    return TASK_0 if request.param == "task" else shared_ctx.pool(blocks=4, split_bytes=0)


@pytest.mark.parametrize(("mode", "options"), MODES)
def test_a_computed_border_is_numpys(device, mode, options):
    holed = array(4, 5)
    holed[1, 2] = np.nan
    for x, widths in (
        (holed, ((1, 2), (13, 0))),
        (array(3, 1, 4, dtype="int16"), (7, 2)),
        (array(0, 2), ((0, 0), (1, 1))),
    ):
        result = np.pad(fh.asarray(x, device=device), widths, mode, **options).numpy()
        np.testing.assert_allclose(result, np.pad(x, widths, mode, **options), atol=1e-12, strict=True)


def test_an_empty_border_holds_zeros_and_widths_may_go_by_axis(device):
    x = fh.ones((1, 2), device=device)
    assert fh.pad(x, {-1: (1, 0)}, "empty").tolist() == [[0, 1, 1]]


def test_the_constant_may_be_a_tensor(device):
    x = fh.asarray([1.0, 3.0], device=device)
    assert fh.pad(x, 1, constant_values=x.mean()).tolist() == [2, 1, 3, 2]


def test_integers_cannot_be_padded_with_nan(device):
    with pytest.raises(ValueError, match="NaN"):
        fh.pad(fh.arange(3, device=device), 1, constant_values=np.nan)
