"""The PyTorch device on real workers."""

import runpy

import numpy as np
import pytest

import farhand as fh

from support import ROOT, TASK_0, TASK_1, cpu, run_python

PLUGIN = "farhand.plugins.torch"
TORCH_0, TORCH_1 = f"{TASK_0}/device:TORCH:0", f"{TASK_1}/device:TORCH:0"


@pytest.fixture(scope="module")
def shared_cluster():
    with fh.LocalCluster({"worker": 2}, plugins=[PLUGIN], threads=1) as cluster:
        yield cluster


@pytest.mark.parametrize("way", [lambda f: f, fh.function], ids=["eager", "traced"])
def test_a_tensor_and_its_gradient_go_from_numpy_on_one_task_to_torch_on_another_and_back(ctx, way):
    def tour(x):
        there = fh.tanh((2 * x).to_device(TORCH_1))
        assert there.device == TORCH_1
        return fh.sum(there.to_device(cpu(TASK_0)) * x)

    x = np.linspace(-1, 1, 5)
    value, gradient = way(fh.value_and_grad(tour))(fh.asarray(x, device=TASK_0))
    assert value.device == gradient.device == cpu(TASK_0)
    np.testing.assert_allclose(value.item(), np.tanh(2 * x) @ x)
    np.testing.assert_allclose(gradient.numpy(), np.tanh(2 * x) + 2 * x / np.cosh(2 * x) ** 2)


def test_the_digits_example_trains(ctx):
    train = runpy.run_path(str(ROOT / "examples" / "digits.py"))["train"]
    with fh.device(TORCH_1):  # The variables and the data are on the other device.
        accuracy, _ = train(TORCH_0)
    assert accuracy > 0.95
    assert accuracy == pytest.approx(train(cpu(TASK_0))[0], abs=0.006)  # Two images.


def test_the_pool_follows_the_threads_option(ctx):
    assert fh.call(lambda: __import__("torch").get_num_threads(), device=TASK_0).item() == 1


def test_the_client_needs_no_torch(shared_cluster):
    program = f"""
import sys, farhand as fh
with fh.connect({shared_cluster.spec.to_dict()}, token=input()):
    assert fh.sum(fh.ones(3, device={TORCH_0!r})).item() == 3
assert "torch" not in sys.modules
"""
    run = run_python("-c", program, input=shared_cluster.token)
    assert run.returncode == 0, run.stderr


def test_without_torch_the_error_names_the_extra():
    run = run_python("-c", f"import sys, farhand; sys.modules['torch'] = None; farhand.load_plugin({PLUGIN!r})")
    assert "NotFoundError" in run.stderr
    assert "pip install 'farhand[torch]'" in run.stderr


def test_running_out_of_memory_in_torch_is_an_exhausted_resource(ctx):
    def on_a_gpu():
        raise __import__("torch").OutOfMemoryError("CUDA out of memory")

    for function in (on_a_gpu, lambda: __import__("torch").empty(1 << 60)):
        with pytest.raises(fh.errors.ResourceExhaustedError):
            fh.call(function, device=TASK_0).numpy()
