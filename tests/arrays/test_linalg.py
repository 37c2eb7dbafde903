"""What the op table cannot see in `linalg`, `fft` and `einsum`: placement, aliasing and refusals."""

import numpy as np
import pytest

import farhand as fh

from support import TASK_0, TASK_1, M, task_of

COMPOSED = {
    "diagonal": fh.linalg.diagonal,
    "einsum": lambda x: fh.einsum("ij->ji", x),
    "fftshift": fh.fft.fftshift,
    "lstsq": lambda x: fh.linalg.lstsq(x, M)[0],
    "matrix_power 0": lambda x: fh.linalg.matrix_power(x, 0),
    "matrix_power 1": lambda x: fh.linalg.matrix_power(x, 1),
    "outer": lambda x: fh.linalg.outer([1, 2], x[0]),
    "pinv": lambda x: fh.linalg.pinv(x, rtol=np.array(0.1)),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_the_result_is_a_copy_beside_the_input(shared_cluster, name):
    with fh.connect(shared_cluster, default_device=TASK_0, placement="explicit"):
        x = fh.asarray(M, device=TASK_1)
        result = COMPOSED[name](x)
        result[...] = 0
        assert (task_of(result), x.tolist()) == (TASK_1, M.tolist())


def test_the_device_of_fftfreq_outranks_the_scope(ctx):
    with fh.device(TASK_0):
        frequencies = fh.fft.fftfreq(4, dtype=fh.float32, device=TASK_1)
    assert (task_of(frequencies), frequencies.dtype) == (TASK_1, fh.float32)
    assert frequencies.tolist() == [0, 0.25, -0.5, -0.25]


def test_irfft_of_an_empty_view_shows_nothing_of_its_parent(device):
    assert fh.fft.irfft(fh.full(4, 7 + 0j, device=device)[:0], n=3).tolist() == [0, 0, 0]


def test_einsum_refuses_an_axis_number_or_an_order_that_does_not_exist():
    with pytest.raises(ValueError, match="numbered from 0 to 51"):
        fh.einsum(M, [0, 52])
    with pytest.raises(ValueError, match="quickest"):
        fh.einsum("ij,jk,kl", M, M, M, optimize="quickest")
