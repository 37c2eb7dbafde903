"""Tasks come and go while a pool works. With notice, nothing is lost and nothing runs twice."""

import logging
import threading

import numpy as np
import pytest

import farhand as fh
from farhand.cluster.launch.local import ended_tasks

from faults import gated_cluster
from support import TASK_0, TASK_1, TASK_2, wait_until

DATA = np.random.default_rng(0).normal(size=(300, 40))


def job(pool, goes_on):
    x = fh.asarray(DATA, device=pool)
    inner, rng = x[1:-1], fh.random.default_rng(1, device=pool)
    total, steps = fh.Variable(np.zeros_like(DATA), device=pool), 0
    while goes_on(steps):
        inner[...] = (x[:-2] + x[2:]) / 2 + rng.normal(size=inner.shape)
        total.assign_add(x - x.mean(axis=0))
        if (steps := steps + 1) % 5 == 0:
            total.sum().item()
    return steps, [array.tobytes() for array in fh.fetch([x, total])]


def by_removal(cluster, pool, task):
    cluster.add("worker")
    cluster.remove(task)


def by_preemption(cluster, pool, task):
    cluster.add("worker")
    cluster.preempt(task, notice=60)
    wait_until(lambda: task not in pool.tasks)
    pool.settle()
    cluster.kill(task)


@pytest.mark.parametrize(
    ("replace", "tolerate"),
    [(by_removal, 1), (by_preemption, 0), (lambda cluster, pool, task: cluster.replace(task), 0)],
)
def test_a_job_outlives_all_of_its_first_workers(replace, tolerate, caplog):
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(split_bytes=0, tolerate=tolerate)
        first = {cluster.pid(task) for task in pool.tasks}
        thread = threading.Thread(target=lambda: [replace(cluster, pool, task) for task in (TASK_0, TASK_1)])
        steps, found = job(pool, lambda step: thread.start() or True if step == 5 else step < 5 or thread.is_alive())
        pool.settle()
        assert len(pool.tasks) == 2
        assert first.isdisjoint(map(cluster.pid, pool.tasks))
        stats = pool.stats()
        assert (stats.recoveries, stats.ops_replayed, stats.protected) == (0, 0, True)
        assert job(ctx.pool(split_bytes=0, gather_bytes=1), lambda step: step < steps)[1] == found
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_an_update_may_swap_every_task_at_once(shared_cluster):
    addresses = [shared_cluster.address(task) for task in (TASK_0, TASK_1, TASK_2)]
    with fh.connect({"worker": addresses[:2]}, token=shared_cluster.token) as ctx:
        pool = ctx.pool(split_bytes=0, tolerate=0)
        x, named = fh.asarray(DATA, device=pool), fh.ones(2, device=TASK_0)
        view, picked, whole = x[::2], x[x[:, 0] > 0], fh.resplit(x, None)
        failed = fh.linalg.inv(fh.zeros((4, 2, 2), device=pool))
        ctx.update_cluster({"worker": {2: addresses[2]}})
        view += 1
        assert (pool.tasks, pool.stats().recoveries) == ([TASK_2], 0)
        np.testing.assert_array_equal(x.numpy(), DATA + (np.arange(300) % 2 == 0)[:, None])
        np.testing.assert_array_equal(picked.numpy(), DATA[DATA[:, 0] > 0])
        np.testing.assert_array_equal(whole.numpy(), DATA)
        with pytest.raises(np.linalg.LinAlgError):
            failed.numpy()
        with pytest.raises(fh.errors.StaleHandleError, match="removed"):
            named.numpy()


def test_the_last_task_drains_once_another_has_come():
    with fh.LocalCluster({"worker": 1}) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0)))
        cluster.preempt(TASK_0, notice=60)
        np.testing.assert_array_equal((x + 1).numpy(), DATA + 1)
        cluster.add("worker")
        pool.settle()
        assert pool.tasks == [TASK_1]
        cluster.kill(TASK_0)
        np.testing.assert_array_equal(x.numpy(), DATA)


def test_a_notice_that_is_too_short_is_one_loss(gate):
    with gated_cluster(2) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0)))
        held = gate.hold(fh.ones((), device=pool))
        cluster.pause(TASK_1)
        cluster.preempt(TASK_1, notice=0.2)
        assert wait_until(lambda: ended_tasks(cluster).get(TASK_1)) == "was ended by signal 9"
        gate.open()
        np.testing.assert_array_equal((x * held).numpy(), DATA)
        assert pool.stats().recoveries == 1


def test_a_kill_in_the_middle_of_a_handover_loses_nothing():
    with fh.LocalCluster({"worker": 3}) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(np.tile(DATA, (10, 1)), device=ctx.pool(split_bytes=0)) * 2
        ctx.pool(split_bytes=0).settle()
        injection = cluster.inject(TASK_1, "kill", during="snapshot")
        cluster.remove(TASK_0)
        assert (injection.fired, x.device.tasks) == (True, [TASK_2])
        np.testing.assert_array_equal(x.numpy(), np.tile(DATA, (10, 1)) * 2)


def test_a_task_stays_in_use_while_the_others_have_no_room(caplog):
    with fh.LocalCluster({"worker": 2}, memory_limit="6MiB") as cluster, fh.connect(cluster) as ctx:
        pool = ctx.pool(tolerate=0)
        x, y = (fh.asarray(np.arange(1 << 19) + k, device=pool) for k in (0, 1))
        ctx.sync()
        cluster.preempt(TASK_1, notice=60)
        pool.settle()
        assert (pool.tasks, y[-1].item()) == ([TASK_0, TASK_1], 1 << 19)
        assert sum("no room" in record.message for record in caplog.records) == 1
        del y
        pool.settle()
        assert pool.tasks == [TASK_0]
        np.testing.assert_array_equal(x.numpy(), np.arange(1 << 19))


@pytest.mark.parametrize("notice", [-1, "1", None, True, float("nan"), float("inf")])
def test_a_bad_notice_is_refused(shared_cluster, notice):
    with pytest.raises(fh.errors.InvalidArgumentError, match="notice must be"):
        shared_cluster.preempt(TASK_0, notice=notice)
