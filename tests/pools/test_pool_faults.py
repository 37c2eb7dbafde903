"""What goes wrong on one task of a pool is an error, and never a wrong value or an endless wait."""

import itertools
import sys

import numpy as np
import pytest

import farhand as fh
from farhand.client.connection.state import ISSUED
from farhand.client.context import state_of
from farhand.errors import CancelledError, DeadlineExceededError, StaleHandleError, UnavailableError

from faults import FAILURE_TIMEOUT, MIB, Background, connect
from support import TASK_0, TASK_1, TASK_2, wait_until

A = np.arange(35.0).reshape(7, 5)


def test_a_failure_on_one_task_poisons_what_follows_and_nothing_else(ctx):
    pool = ctx.pool(blocks=3, split_bytes=0)
    x = fh.arange(6, device=pool)
    bad = x ** fh.asarray([1, 1, 1, 1, 1, -1], device=pool)
    following = [
        bad,
        bad + 1,
        bad.sum(),
        fh.sort(bad),
        bad[::-1] * x,
        bad.to_device(TASK_0),
        bad.to_device("/job:client"),
    ]
    for _ in range(1500):
        bad = bad + bad.max()
    for each in (*following, bad):
        with pytest.raises(ValueError, match=rf"pow at .*test_pool_faults.py.* failed on {TASK_2}: .*negative"):
            each.numpy()
    assert fh.flip(x).cumsum().tolist() == [5, 9, 12, 14, 15, 15]


def test_a_task_that_runs_out_of_memory_fails_the_value_alone():
    with fh.LocalCluster({"worker": 2}, memory_limit=20 * MIB) as cluster, fh.connect(cluster) as ctx:
        x = fh.ones((3000, 1000), device=ctx.pool())
        x += 1
        x[1:-1] *= 2
        ballast = fh.ones(7 * MIB, dtype=fh.uint8, device=TASK_1)
        with pytest.raises(fh.errors.ResourceExhaustedError, match=f"failed on {TASK_1}.*memory limit"):
            (x[1400:2400] + 1).sum().item()
        del ballast
        assert x.sum().item() == 4 * 3e6 - 4000


def test_a_cancel_ends_queued_work_and_the_pool_goes_on(workers, gate):
    with connect(workers) as ctx:
        x = fh.asarray(A, device=ctx.pool(split_bytes=0))
        ctx.sync()
        gate.hold(fh.ones(1, device=TASK_1))
        total = x.sum()
        with pytest.raises(DeadlineExceededError, match=f"held up by {TASK_1}") as caught:
            total.numpy(timeout=0.5)
        assert caught.value.task == TASK_1
        ctx.cancel()
        ctx.is_alive(TASK_1)
        gate.open()
        with pytest.raises(CancelledError):
            total.item()
        assert x.sum().item() == A.sum()


@pytest.mark.parametrize("array", [A, np.ones((600, 600))], ids=["small", "large"])
def test_a_slow_task_is_waited_for(workers, gate, array):
    with connect(workers) as ctx:
        x = fh.asarray(array, device=ctx.pool(split_bytes=0))
        gate.hold(fh.ones(1, device=TASK_1))
        turned = fh.resplit(x, 1)
        with pytest.raises(DeadlineExceededError):
            turned.numpy(timeout=FAILURE_TIMEOUT / 2)  # By now the other task has turned to a pull.
        gate.open()
        np.testing.assert_array_equal(turned.numpy(), array)


def test_letters_survive_broken_connections_and_a_cut_off_peer_is_an_error(workers):
    with fh.testing.FaultProxy(workers.address(TASK_1)) as proxy, connect(workers) as ctx:
        detours = {workers.address(TASK_1): proxy.address}
        state_of(ctx).detours[workers.address(TASK_0)] = lambda address: detours.get(address, address)
        state_of(ctx).detours[workers.address(TASK_1)] = lambda address: address  # So that it shares no memory.
        state_of(ctx).publish()
        array = np.random.default_rng(0).random((800, 800))  # Its letters are too large to push.
        x = fh.asarray(array, device=ctx.pool(tolerate=0))
        for _ in range(10):
            x = fh.resplit(x.T, 0) + 0 * x.max()
            proxy.cut()
            x[0, 0].item()
        np.testing.assert_array_equal(x.numpy(), array)
        proxy.blackhole()
        turned = [fh.resplit(x, 1) for _ in range(50)]
        with pytest.raises(UnavailableError, match=TASK_1):
            Background(turned[-1].numpy).result(timeout=10 * FAILURE_TIMEOUT)
        proxy.heal()
        np.testing.assert_array_equal(x.numpy(), array)


def test_without_tolerance_a_lost_task_makes_split_tensors_stale(cluster, cluster_ctx, tmp_path):
    pool = cluster_ctx.pool(split_bytes=0, tolerate=0)
    x, v = fh.asarray(A, device=pool), fh.Variable(A, device=pool)
    fh.checkpoint.save(tmp_path / "state", [v])
    cluster.pause(TASK_2)
    v.assign_add(1.0)
    waiting = Background(x.sum().item).blocked()
    cluster.kill(TASK_2)
    with pytest.raises(StaleHandleError, match=TASK_2):
        waiting.result()
    assert fh.asarray(A, device=pool).sum().item() == A.sum() and pool.tasks == [TASK_0, TASK_1]
    cluster.restart(TASK_2)
    for use in (x.numpy, lambda: x + 1, v.numpy):
        with pytest.raises(StaleHandleError, match=f"{TASK_2}.* has died"):
            use()
    assert "<stale>" in repr(x)
    fh.checkpoint.restore(tmp_path / "state", [v])
    np.testing.assert_array_equal(v.numpy(), A)
    cluster_ctx.sync()


def test_a_timeout_holds_while_a_shape_is_unknown(workers, gate):
    with connect(workers) as ctx:
        x = fh.asarray(A, device=ctx.pool(split_bytes=0))
        gate.hold(fh.ones(1, device=TASK_1))
        some, none = x[x > 30], x[x < 0]
        with pytest.raises(DeadlineExceededError):
            some.numpy(timeout=0.1)
        gate.open()
        assert (some.numpy().tolist(), none.numpy().shape) == ([31, 32, 33, 34], (0,))


def test_a_copy_to_a_task_that_had_no_room_is_made_again():
    with fh.LocalCluster({"worker": 2}, memory_limit=20 * MIB) as cluster, fh.connect(cluster) as ctx:
        x, ballast = fh.ones(MIB, device=ctx.pool()), fh.ones(MIB, device=TASK_0)
        with pytest.raises(fh.errors.ResourceExhaustedError):
            x.to_device(TASK_0).sum().item()
        del ballast
        assert x.to_device(TASK_0).sum().item() == MIB


def test_an_update_that_only_some_tasks_heard_the_end_of_destroys_the_variable(workers, tmp_path):
    with connect(workers) as ctx:
        v = fh.Variable(np.zeros(2), device=ctx.pool(tolerate=0))
        fh.checkpoint.save(tmp_path / "state", [v])
        workers.pause(TASK_0)
        try:
            v.assign_add(1.0)
            state_of(ctx).await_pools(ISSUED, None)
            assert fh.ones(1, device=TASK_1).item() == 1  # So that task has given up on the other's vote.
        finally:
            workers.resume(TASK_0)
        wait_until(lambda: ctx.is_alive(TASK_0))
        with pytest.raises(UnavailableError, match="may have applied the update, so the variable has been destroyed"):
            v.numpy()
        with pytest.raises(fh.errors.FailedPreconditionError, match="half updated"):
            (v + 0).numpy()
        fh.checkpoint.restore(tmp_path / "state", [v])
        assert v.tolist() == [0, 0]


def test_ctrl_c_never_leaves_an_op_on_some_tasks_only(ctx):
    def interrupt(frame, event, argument):
        if not next(countdown):
            raise KeyboardInterrupt
        return interrupt

    x = fh.asarray(A, device=ctx.pool(split_bytes=0))
    v, interrupted = fh.Variable(x * 0), 0
    for line in range(0, 1500, 3):
        countdown, tracer = itertools.count(line, -1), sys.gettrace()
        sys.settrace(interrupt)
        try:
            v.assign_add(x.max() * 0 + 1)
        except KeyboardInterrupt:
            interrupted += 1
        finally:
            sys.settrace(tracer)
    assert 100 < interrupted < 500
    assert np.unique(v.numpy(timeout=60)).size == 1 and x.sum().item() == A.sum()
