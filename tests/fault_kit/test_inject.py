"""Faults that are armed inside a worker land where they were asked to."""

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError, UnavailableError

from faults import FAILURE_TIMEOUT, MIB, choose_transport, ramp
from support import TASK_0, TASK_1, wait_until

PATIENCE = 60


@pytest.fixture(scope="module")
def pair():
    with fh.LocalCluster({"worker": 2}) as cluster:
        yield cluster


@pytest.fixture
def ctx(pair):
    with fh.connect(pair) as context:
        yield context


def is_stopped(cluster, task):
    return psutil.Process(cluster.pid(task)).status() == psutil.STATUS_STOPPED


def failures(tensors):
    def fails(x):
        try:
            x.numpy()
        except ResourceExhaustedError as error:
            assert "planted" in str(error)
            return True
        return False

    return [index for index, x in enumerate(tensors) if fails(x)]


@pytest.mark.parametrize("size", [2, MIB], ids=["on the loop", "on the thread"])
def test_an_error_fails_the_one_op_that_it_was_counted_to(pair, ctx, size):
    x = fh.ones(size, device=TASK_0)
    for _ in range(50):
        x = x + 1  # Still queued, and not counted.
    injection = pair.inject(TASK_0, ResourceExhaustedError("planted"), after_ops=3)
    assert not injection.fired
    assert failures([x * n for n in range(6)]) == [3]
    assert injection.fired and injection.wait()


def test_only_ops_of_the_given_name_count_and_several_faults_may_wait(pair, ctx):
    x = fh.ones(2, device=TASK_0)
    pair.inject(TASK_0, ResourceExhaustedError("planted"), op="sin", after_ops=1)
    pair.inject(TASK_0, ResourceExhaustedError("planted"), op="cos")
    assert failures([op(x) for op in (fh.exp, fh.sin, fh.exp, fh.cos, fh.sin, fh.sin, fh.cos)]) == [3, 4]


def test_the_ops_of_a_traced_function_count_one_by_one(pair, ctx):
    x, traced = fh.ones(2, device=TASK_0), fh.function(lambda x: (fh.sin(x), fh.cos(x), fh.exp(x)))
    traced(x)
    pair.inject(TASK_0, ResourceExhaustedError("planted"), after_ops=4)
    assert failures([*traced(x), *traced(x)]) == [4]


def test_a_pools_op_counts_once(pair, ctx):
    x = fh.ones(640, device=ctx.pool(split_bytes=0))
    pair.inject(TASK_0, ResourceExhaustedError("planted"), after_ops=2)
    assert failures([x * n for n in range(4)]) == [2]


def test_a_failed_update_leaves_its_variable_as_it_was(pair, ctx):
    total = fh.Variable(1, device=TASK_0)
    pair.inject(TASK_0, fh.errors.DataLossError("planted"))
    total.assign_add(1)
    with pytest.raises(fh.errors.DataLossError, match="planted") as caught:
        ctx.sync()
    assert caught.value.task == TASK_0
    assert total.item() == 1


def test_a_kill_lands_before_its_op_and_the_task_can_be_restarted(cluster):
    x = fh.ones(2, device=TASK_0)
    injection, idle = cluster.inject(TASK_0, "kill", after_ops=1), cluster.inject(TASK_0, "pause", op="tan")
    assert (x + 1).tolist() == [2, 2]
    assert not injection.wait(0.01)
    lost = x + 2
    assert injection.wait(PATIENCE)
    assert not psutil.pid_exists(cluster.pid(TASK_0))
    assert "signal 9" in cluster._repr_html_()
    assert not idle.wait()
    with pytest.raises(UnavailableError):
        lost.numpy()
    with pytest.raises(FailedPreconditionError, match="Restart"):
        cluster.inject(TASK_0, "kill")
    cluster.restart(TASK_0)
    assert fh.tan(fh.zeros(1, device=TASK_0)).tolist() == [0]
    assert injection.fired and not idle.fired


@pytest.mark.parametrize("watched", [True, False])
def test_a_pause_holds_its_op_until_the_task_is_resumed(pair, ctx, watched):
    total = fh.Variable(0, device=TASK_0)
    injection = pair.inject(TASK_0, "pause", after_ops=2)
    for _ in range(5):
        total.assign_add(1)
    if watched:
        assert injection.wait(PATIENCE) and is_stopped(pair, TASK_0)
        assert "paused" in pair._repr_html_()
    else:
        wait_until(lambda: is_stopped(pair, TASK_0))
    pair.resume(TASK_0)
    assert total.item() == 5
    assert injection.fired and "paused" not in pair._repr_html_()


def test_a_paused_task_takes_a_fault_as_it_resumes(pair, ctx):
    x = fh.ones(2, device=TASK_0)
    ctx.sync()
    pair.pause(TASK_0)
    pair.inject(TASK_0, ResourceExhaustedError("planted"))
    pair.resume(TASK_0)
    assert failures([x + 1, x + 2]) == [0]


@pytest.fixture(scope="module", params=["shared memory", "data port", "grpc"])
def routed(request):
    with pytest.MonkeyPatch.context() as patch:
        choose_transport(patch, request.param)
        with fh.LocalCluster({"worker": 2}) as cluster:
            yield cluster


# Each makes its data with no transfer, moves it once through TASK_0, and gives what waits for the result.
TRANSFERS = {
    "upload": lambda n: fh.sum(fh.asarray(ramp(n), device=TASK_0)).to_device(TASK_1),
    "fetch": lambda n: fh.arange(n // 8, device=TASK_0).to_device("/job:client"),
    "send": lambda n: fh.arange(n // 8, device=TASK_0).to_device(TASK_1),
    "receive": lambda n: fh.sum(fh.arange(n // 8, device=TASK_1).to_device(TASK_0)).to_device(TASK_1),
}


@pytest.mark.parametrize("nbytes", [64, 8 * MIB])
@pytest.mark.parametrize("way", TRANSFERS)
def test_a_pause_and_an_error_land_in_every_kind_of_transfer(routed, way, nbytes):
    with fh.connect(routed) as ctx:
        injection = routed.inject(TASK_0, "pause", during="transfer")
        fh.ones(3, device=TASK_0) + 1
        ctx.sync()
        assert not injection.fired
        result = TRANSFERS[way](nbytes)
        assert injection.wait(PATIENCE)
        routed.resume(TASK_0)
        assert result.numpy().sum() == ramp(nbytes).sum()

        routed.inject(TASK_0, ResourceExhaustedError("planted"), during="transfer")
        with pytest.raises(ResourceExhaustedError, match="planted"):
            TRANSFERS[way](nbytes).numpy()
        assert TRANSFERS[way](nbytes).numpy().sum() == ramp(nbytes).sum()


@pytest.mark.parametrize("transport", ["shared memory", "data port", "grpc"])
def test_a_value_whose_sender_is_killed_in_mid_transfer_never_arrives(monkeypatch, transport):
    choose_transport(monkeypatch, transport)
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster, failure_timeout=FAILURE_TIMEOUT):
        for way in ("fetch", "send"):
            injection = cluster.inject(TASK_0, "kill", during="transfer")
            with pytest.raises(UnavailableError):
                TRANSFERS[way](8 * MIB).numpy()
            assert injection.fired
            cluster.restart(TASK_0)


@pytest.mark.parametrize("rows", [8, 2048])
def test_a_pools_letters_are_transfers(routed, rows):
    with fh.connect(routed) as ctx:
        x = fh.ones((rows, rows), device=ctx.pool(blocks=2, split_bytes=0, tolerate=0))
        injection = routed.inject(TASK_0, "pause", during="transfer")
        y = fh.resplit(x, 1)
        assert injection.wait(PATIENCE)
        routed.resume(TASK_0)
        assert np.all(y.numpy() == 1)


@pytest.mark.parametrize("phase", ["snapshot", "replay"])
def test_a_pool_outlives_a_kill_in_a_snapshot_or_in_a_replay(cluster, cluster_ctx, phase):
    pool = cluster_ctx.pool(split_bytes=0, tolerate=2)
    x = fh.arange(MIB // 8, device=pool) * 2
    injection = cluster.inject(TASK_0, "kill", during=phase)
    if phase == "replay":
        cluster_ctx.sync()
        assert not injection.fired
        cluster.kill(TASK_1)
    y = x + fh.asarray(ramp(MIB), device=pool)  # A large upload gets its second copy at once.
    assert np.array_equal(y.numpy(), 3 * ramp(MIB))
    pool.settle()
    assert injection.fired


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "/job:worker/task:9"}, "task:9"),
        ({"task": "/job:client"}, "does not name one task"),
        ({"fault": "explode"}, '"kill", "pause"'),
        ({"fault": ResourceExhaustedError}, "an instance"),
        ({"fault": ValueError("x")}, "fh.errors"),
        ({"op": fh.sin}, "the name of an op"),
        ({"after_ops": -1}, "from 0 up"),
        ({"after_ops": 1.5}, "whole number"),
        ({"during": "lunch"}, "'transfer', 'snapshot', 'replay'"),
        ({"during": "replay", "op": "add"}, "either before an op or during"),
    ],
)
def test_bad_arguments_are_refused(pair, arguments, message):
    with pytest.raises(InvalidArgumentError, match=message):
        pair.inject(**{"task": TASK_0, "fault": "kill", **arguments})
