"""Workers that hold several times their memory limit."""

import gc
import os
import resource
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import psutil
import pytest

import farhand as fh

from support import ROOT, TASK_0, TASK_1, TASK_2, free_ports, wait_until

MIB = 1 << 20
DATA = np.random.default_rng(0).normal(size=(2100, 1500)).round(2)  # 24 MiB, with ties and both zeros.
DATA[::97, 3] = np.nan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("spill") / "made by the workers"


@pytest.fixture(scope="module")
def spilling(folder):
    with fh.LocalCluster({"worker": 3}, memory_limit="4MiB", spill_dir=folder) as cluster:
        yield cluster


@pytest.fixture
def ctx(spilling):
    with fh.connect(spilling) as context:
        yield context


def spilled(ctx, task=TASK_0):
    return ctx.read_metric("farhand_spilled_bytes", task)


def program(x):
    anomaly = x - x[:, 4:].mean(0).mean()
    turned = fh.resplit(anomaly, 1)
    turned[5:-5] *= 2
    flat = x.reshape(-1)
    return [turned.T.copy(), fh.sort(turned, axis=1), fh.sort(flat), fh.argsort(flat), x[:, 4:].T @ x[:, 4:9], x[:, 7]]


def test_a_pool_gives_the_bits_that_it_gives_in_memory(shared_cluster, spilling):
    found = []
    for cluster in (shared_cluster, spilling):
        with fh.connect(cluster) as ctx:
            results = program(fh.asarray(DATA, device=(pool := ctx.pool())))
            found.append([x.tobytes() for x in fh.fetch(results)])
            assert (spilled(ctx) > 8 * MIB, pool.stats().protected) == (cluster is spilling, True)
    assert found[0] == found[1]
    assert found[1][2:4] == [np.sort(DATA, None, stable=True).tobytes(), DATA.argsort(None, stable=True).tobytes()]


@pytest.mark.parametrize("kind", ["equal", "sorted", "reversed", "complex", "one task's"])
def test_a_sort_in_runs_takes_any_values(ctx, kind):
    line = np.arange(1_500_000, dtype=np.int32)
    line = {"equal": line * 0, "reversed": -line, "complex": (line % 7 + 1j * (line % 5))[:400_000]}.get(kind, line)
    x = fh.asarray(line, device=ctx.pool())
    if kind == "one task's":
        x, line = x[:450_000] % 1000, line[:450_000] % 1000
    np.testing.assert_array_equal(fh.argsort(x).numpy(), line.argsort(stable=True))
    np.testing.assert_array_equal(fh.sort(x).numpy(), np.sort(line))


def test_a_named_task_keeps_tensors_and_variables_and_gives_the_disk_back(ctx, folder):
    parts = [fh.asarray(DATA[at::12], device=TASK_0) for at in range(12)]
    total = fh.Variable(np.zeros_like(DATA[::12]), device=TASK_0)
    for part in parts:
        total.assign_add(fh.sort(part))
    whole = fh.asarray(DATA, device=TASK_0) * 2
    whole[3] = 1
    assert spilled(ctx) > 40 * MIB
    np.testing.assert_array_equal(total.numpy(), sum(np.sort(DATA[at::12]) for at in range(12)))
    np.testing.assert_array_equal(whole.to_device(TASK_1).numpy()[2:5], [DATA[2] * 2, DATA[3] * 0 + 1, DATA[4] * 2])
    with pytest.raises(fh.errors.ResourceExhaustedError, match=r"sort .* in memory at once.*pool"):
        fh.sort(whole).numpy()
    assert not list(folder.iterdir())
    del parts, part, total, whole
    wait_until(lambda: spilled(ctx) == 0)


def test_spilled_data_outlives_a_kill_which_leaves_nothing(tmp_path):
    with (
        fh.LocalCluster({"worker": 3}, memory_limit="4MiB", spill_dir=tmp_path) as cluster,
        fh.connect(cluster) as ctx,
    ):
        x = fh.asarray(DATA, device=(pool := ctx.pool()))
        expected = fh.sort(x, axis=0).numpy()
        assert spilled(ctx, TASK_2) > 8 * MIB
        cluster.inject(TASK_2, "kill", op="sort")
        assert fh.sort(x, axis=0).numpy().tobytes() == expected.tobytes()
        pool.settle()
        assert (pool.stats().recoveries, pool.stats().protected, list(tmp_path.iterdir())) == (1, True, [])


@pytest.mark.parametrize("on_pool", [False, True])
def test_a_disk_that_refuses_fails_one_op(spilling, ctx, folder, on_pool):
    x = fh.asarray(DATA, device=ctx.pool(tolerate=0) if on_pool else TASK_0)
    ctx.sync()
    worker = psutil.Process(spilling.pid(TASK_0))
    before = worker.rlimit(resource.RLIMIT_FSIZE)
    worker.rlimit(resource.RLIMIT_FSIZE, (4096, before[1]))
    try:
        with pytest.raises(fh.errors.ResourceExhaustedError, match=f"(?s)multiply at .*cannot spill to {folder}"):
            (x * 2).numpy()
        assert x[:, 4:].max().item() == DATA[:, 4:].max()
    finally:
        worker.rlimit(resource.RLIMIT_FSIZE, before)
    np.testing.assert_array_equal((x * 2).numpy(), DATA * 2)


def test_a_bad_folder_or_no_limit_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(fh.errors.InvalidArgumentError, match=r"cannot spill to .*file"):
        fh.LocalCluster({"worker": 1}, memory_limit="1GiB", spill_dir=tmp_path / "file")
    with pytest.raises(fh.errors.InvalidArgumentError, match="Give a limit too"):
        fh.LocalCluster({"worker": 1}, spill_dir=tmp_path)


def server_in(folder):
    config = {"cluster": {"worker": [f"127.0.0.1:{free_ports(1)[0]}"]}, "task": {"type": "worker"}}
    return fh.Server(config, memory_limit="4MiB", spill_dir=folder)


def test_a_named_task_joins_more_than_its_limit_on_disk(tmp_path):
    """NumPy's own allocations show in `tracemalloc`, and mapped files do not."""
    with (
        server_in(tmp_path) as server,
        fh.connect({"worker": [server.address]}) as ctx,
    ):
        x = fh.asarray(DATA, device=ctx.pool(tolerate=0)) * 2
        ctx.sync()
        tracemalloc.start()
        try:
            whole = x.to_device(TASK_0)
            twice = fh.concat([whole, whole], axis=1)
            ctx.sync()
            assert tracemalloc.get_traced_memory()[1] < DATA.nbytes / 2
        finally:
            tracemalloc.stop()
        np.testing.assert_array_equal(twice.numpy(), np.tile(DATA * 2, 2))


def test_a_server_that_stops_gives_back_the_disk_of_its_shared_variables(tmp_path):
    def files():
        return [x.path for x in psutil.Process().memory_maps() if str(tmp_path) in x.path]

    gc.disable()
    try:
        with server_in(tmp_path) as server:
            with fh.connect({"worker": [server.address]}) as ctx:
                fh.Variable(DATA, device=TASK_0, shared_name="kept")
                ctx.sync()
            assert files()
        wait_until(lambda: not files(), timeout=5)
    finally:
        gc.enable()


def fill_a_real_disk(folder):
    """It has room for three arrays, or for two with second copies of one."""
    data = np.random.default_rng(0).random((2048, 2048))
    with fh.LocalCluster({"worker": 2}, memory_limit="8MiB", spill_dir=folder) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(data, device=(pool := ctx.pool()))
        pool.settle()
        held = []
        for _ in range(2):
            held.append(fh.sort(x, axis=1))
            assert held[-1].sum().item() == pytest.approx(data.sum())
        with pytest.raises(fh.errors.ResourceExhaustedError, match="No space left"):
            (x * 3).numpy()
        np.testing.assert_array_equal(held.pop().numpy(), np.sort(data))
        np.testing.assert_array_equal((x * 3).numpy(), data * 3)
        cluster.kill(TASK_0), cluster.kill(TASK_1)
        wait_until(lambda: shutil.disk_usage(folder).used == 0)


def test_workers_that_share_a_small_disk_fit_what_would_fit_unprotected(tmp_path):
    if os.geteuid() != 0:
        pytest.skip("mounting a small disk needs root")
    mount = 'mount -t tmpfs -o size=100m none "$0" && exec "$@" "$0"'
    code = "import sys, test_workers; test_workers.fill_a_real_disk(sys.argv[1])"
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-c", mount, tmp_path, sys.executable, "-P", "-c", code],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT / "tests/spilling"), str(ROOT / "tests")])},
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stderr
