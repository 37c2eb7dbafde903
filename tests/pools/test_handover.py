"""Tasks come and go while a pool works. With notice, nothing is lost and nothing runs twice."""

import logging
import os
import signal
import threading

import numpy as np
import pytest

import farhand as fh
from farhand.client.connection import membership
from farhand.client.pool.tasks import Tasks
from farhand.cluster.launch.control import poll
from farhand.cluster.launch.local import ended_tasks

from faults import MIB, Background, gated_cluster, is_waiting, ramp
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


def warnings_in(caplog):
    return [record.message for record in caplog.records if record.levelno >= logging.WARNING]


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
    assert warnings_in(caplog) == []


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


@pytest.mark.parametrize("leavers", [[TASK_1], [TASK_0, TASK_2]])
def test_tasks_that_are_over_half_full_share_the_blocks_of_those_that_leave(leavers, caplog):
    data = ramp(25 * MIB)
    with fh.LocalCluster({"worker": 5}, memory_limit="9MiB") as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(data, device=(pool := ctx.pool(tolerate=0)))
        ctx.sync()
        staying = {int(task[-1]): cluster.address(task) for task in pool.tasks if task not in leavers}
        ctx.update_cluster({"worker": staying})
        np.testing.assert_array_equal(x.numpy(), data)
        assert (len(pool.tasks), warnings_in(caplog)) == (len(staying), [])


def test_second_copies_give_way_to_a_handover():
    data = ramp(4 * MIB)
    with fh.LocalCluster({"worker": 2}, memory_limit="9MiB") as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(data, device=(pool := ctx.pool()))
        y = x * 2
        pool.settle()
        assert pool.stats().protected
        cluster.remove(TASK_0)
        assert (pool.stats().recoveries, pool.stats().ops_replayed) == (0, 0)
        np.testing.assert_array_equal(y.numpy() - x.numpy(), data)


def test_pools_and_contexts_that_share_tight_workers_all_hand_over():
    data = ramp(3 * MIB)
    with (
        fh.LocalCluster({"worker": 3}, memory_limit="7MiB") as cluster,
        fh.connect(cluster) as a,
        fh.connect(cluster) as b,
    ):
        pools = [ctx.pool(tolerate=0, blocks=blocks) for ctx in (a, b) for blocks in (6, 12)]
        tensors = [fh.asarray(data, device=pool) for pool in pools]
        a.sync(), b.sync()
        cluster.preempt(TASK_1, notice=60)
        for pool in pools:
            pool.settle()
        assert [pool.tasks for pool in pools] == [[TASK_0, TASK_2]] * 4
        cluster.kill(TASK_1)
        for tensor in tensors:
            np.testing.assert_array_equal(tensor.numpy(), data)


def test_ctrl_c_in_remove_ends_the_wait_and_not_the_handover(gate, usual_signals):
    with gated_cluster(2) as cluster, fh.connect(cluster) as ctx:
        x, pid = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0, tolerate=0))), cluster.pid(TASK_1)
        gate.hold(fh.ones((), device=pool))

        def interrupt():
            wait_until(lambda: TASK_1 not in str(ctx.devices()) and is_waiting(threading.main_thread()))
            os.kill(os.getpid(), signal.SIGINT)

        with pytest.raises(KeyboardInterrupt):
            Background(interrupt), cluster.remove(TASK_1)
        gate.open()
        wait_until(lambda: not os.path.exists(f"/proc/{pid}"))
        np.testing.assert_array_equal(x.numpy(), DATA)


def test_faults_can_be_given_while_a_removal_waits(gate):
    with gated_cluster(3) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0)))
        gate.hold(fh.ones((), device=pool))
        removal = Background(cluster.remove, TASK_1).blocked()
        Background(cluster.kill, TASK_2).result(10)
        gate.open()
        removal.result()
        assert pool.tasks == [TASK_0]
        np.testing.assert_array_equal(x.numpy(), DATA)


def test_closing_ends_a_handover_that_waits_for_an_op(gate):
    with gated_cluster(2) as cluster:
        with fh.connect(cluster) as ctx:
            gate.hold(fh.ones((), device=ctx.pool()))
            removal = Background(cluster.remove, TASK_1).blocked()
        removal.result()


def test_a_second_notice_does_not_cut_the_first_short(gate):
    with gated_cluster(2) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0, tolerate=0)))
        gate.hold(fh.ones((), device=pool))
        cluster.preempt(TASK_1, notice=60)
        cluster.preempt(TASK_1, notice=60)
        assert not poll(lambda: ended_tasks(cluster), 0.3)
        gate.open()
        pool.settle()
        cluster.preempt(TASK_1, notice=0)
        wait_until(lambda: ended_tasks(cluster))
        np.testing.assert_array_equal(x.numpy(), DATA)


def test_a_task_that_was_paused_when_notice_came_drains_as_it_wakes():
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0, tolerate=0)))
        for task in (TASK_0, TASK_1) * 2:
            pool.settle()
            cluster.pause(task)
            cluster.preempt(task, notice=60)
            cluster.resume(task)
            wait_until(lambda task=task: task not in pool.tasks)
            pool.settle()
            cluster.restart(task)
        np.testing.assert_array_equal(x.numpy(), DATA)
        assert pool.stats().recoveries == 0


def test_a_task_cannot_be_taken_while_the_others_have_no_room():
    data = ramp(8 * MIB)
    with fh.LocalCluster({"worker": 2}, memory_limit="5MiB") as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(data, device=(pool := ctx.pool(tolerate=0)))
        ctx.sync()
        with pytest.raises(fh.errors.ResourceExhaustedError, match=r"task:1 stays.*no room.*Add tasks"):
            cluster.remove(TASK_1)
        assert (pool.tasks, list(cluster.spec.to_dict()["worker"])) == ([TASK_0, TASK_1], [0, 1])
        np.testing.assert_array_equal(x.numpy(), data)


def test_a_refused_update_keeps_the_newcomer_that_the_pool_has_come_to_need(monkeypatch, caplog):
    def hand_over(*arguments):
        objection = real(*arguments)
        if not later:  # As another thread may, while the pool has both tasks.
            later.append(fh.asarray(data[: len(data) // 2], device=pool))
            ctx.sync()
        return objection

    data, later, real = ramp(6 * MIB), [], membership._hand_over
    tasks = [{"cluster": {"worker": {n: "127.0.0.1:0"}}, "task": {"type": "worker", "index": n}} for n in range(2)]
    with (
        fh.Server(tasks[0], memory_limit="7MiB") as old,
        fh.Server(tasks[1], memory_limit="5MiB") as new,
        fh.connect({"worker": [old.address]}) as ctx,
    ):
        x = fh.asarray(data, device=(pool := ctx.pool(tolerate=0)))
        ctx.sync()
        monkeypatch.setattr(membership, "_hand_over", hand_over)
        with pytest.raises(fh.errors.ResourceExhaustedError, match="task:0 stays"):
            ctx.update_cluster({"worker": {1: new.address}})
        np.testing.assert_array_equal(x.numpy(), data)
        assert pool.tasks == [TASK_0, TASK_1] and "task:1 stays" in warnings_in(caplog)[-1]
        later[0] = None
        ctx.sync()
        ctx.update_cluster({"worker": [old.address]})
        np.testing.assert_array_equal(x.numpy(), data)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_task_that_is_nearly_full_can_be_replaced(workers):
    data = ramp(4 * MIB * workers)
    with fh.LocalCluster({"worker": workers}, memory_limit="5MiB") as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(data, device=ctx.pool(tolerate=0))
        ctx.sync()
        cluster.replace(TASK_0)
        np.testing.assert_array_equal(x.numpy(), data)


def test_an_idle_pool_hands_over_once_another_context_has_made_room():
    data = ramp(4 * MIB)
    with fh.LocalCluster({"worker": 2}, memory_limit="6MiB") as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(data, device=(pool := ctx.pool(tolerate=0)))
        ctx.sync()
        with fh.connect(cluster):
            ballast = fh.asarray(ramp(3 * MIB), device=TASK_0)
            assert ballast[1].item() == 1
            cluster.preempt(TASK_1, notice=60)
            pool.settle()
            assert pool.tasks == [TASK_0, TASK_1]
        wait_until(lambda: ctx.stats(TASK_1).live_bytes == 0)
        pool.settle()
        cluster.kill(TASK_1)
        np.testing.assert_array_equal(x.numpy(), data)


@pytest.mark.parametrize("change", ["remove", "replace"])
def test_a_task_cannot_be_taken_from_a_pool_that_waits_for_a_silent_one(change):
    with fh.LocalCluster({"worker": 3}) as cluster, fh.connect(cluster, failure_timeout=2) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0, tolerate=0)))
        pool.settle()
        before = cluster.spec
        cluster.pause(TASK_2)
        with pytest.raises(fh.errors.UnavailableError, match=r"task:1 stays.*task:2 .*went silent"):
            getattr(cluster, change)(TASK_1)
        assert cluster.spec == before
        cluster.resume(TASK_2)
        pool.settle()
        assert pool.tasks == [TASK_0, TASK_1, TASK_2]
        getattr(cluster, change)(TASK_1)
        np.testing.assert_array_equal(x.numpy(), DATA)


def test_a_pool_that_is_made_during_a_drain_never_uses_that_task(monkeypatch):
    teams, form = [], Tasks.form
    monkeypatch.setattr(Tasks, "form", lambda self, members: (teams.append(len(members)), form(self, members)))
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as ctx:
        cluster.preempt(TASK_0, notice=60)
        ctx.pool().settle()
        assert (ctx.pool().tasks, teams) == ([TASK_1], [1])


@pytest.mark.parametrize("spills", [False, True])
def test_all_that_a_program_holds_outlives_two_drains_at_once(spills, tmp_path, caplog):
    options = {"memory_limit": "6MiB", "spill_dir": tmp_path} if spills else {}
    data = np.tile(DATA, (40, 1))
    np.save(path := tmp_path / "x.npy", data)
    with fh.LocalCluster({"worker": 3}, data_dirs=[tmp_path], **options) as cluster, fh.connect(cluster) as ctx:

        def program(pool, meanwhile):
            x, rng = fh.load(path, device=pool), fh.random.default_rng(1, device=pool)
            w, traced = fh.Variable(np.ones(40), device=pool), fh.function(lambda a: a - a.mean(axis=0))
            y, picked = traced(x) + rng.normal(size=x.shape), x[x[:, 0] > 1]
            view, dropped_base = y.T[::-1][3:], (x * 2)[::3]
            with fh.GradientTape() as tape:
                loss = (fh.map_blocks(lambda block: block + 1, y) * 0 + y @ w[:, None]).var()
            meanwhile()
            view += 1
            w.assign_sub(tape.gradient(loss, w))
            return [a.tobytes() for a in fh.fetch([x, traced(y), picked, dropped_base, w, rng.normal(size=(99, 2))])]

        def drain():
            for task in (TASK_0, TASK_2):
                cluster.preempt(task, notice=60)
            for pool in pools:
                pool.settle()
            cluster.kill(TASK_0), cluster.kill(TASK_2)

        pools = [ctx.pool(split_bytes=1000, tolerate=tolerate) for tolerate in (0, 1)]
        found = []
        found.append(program(pools[0], lambda: found.append(program(pools[1], drain))))
        fh.save(path, fh.load(path, device=pools[1]) + 0)
        assert found == [program(pools[0], lambda: None)] * 2
        assert ([pool.stats().recoveries for pool in pools], warnings_in(caplog)) == ([0, 0], [])
        ctx.sync()


def test_an_object_that_cannot_leave_with_the_blocks_says_so():
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as ctx:
        x = fh.asarray(DATA, device=(pool := ctx.pool(split_bytes=0, tolerate=0)))
        view, kept = x[1:], fh.call(list, device=pool, keep=True)
        ctx.sync()
        cluster.remove(TASK_0)
        with pytest.raises(fh.errors.StaleHandleError, match=r"cannot leave its task\): \S+task:0 .* has left\. "):
            fh.call(len, kept, device=pool)
        np.testing.assert_array_equal(view.numpy(), DATA[1:])
        assert pool.stats().ops_replayed == 0


@pytest.mark.parametrize("notice", [-1, "1", None, True, float("nan"), float("inf")])
def test_a_bad_notice_is_refused(shared_cluster, notice):
    with pytest.raises(fh.errors.InvalidArgumentError, match="notice must be"):
        shared_cluster.preempt(TASK_0, notice=notice)
