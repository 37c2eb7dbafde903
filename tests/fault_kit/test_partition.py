"""A partition silences every route between two ends, and no other."""

import pytest

import farhand as fh
from farhand.errors import DeadlineExceededError, InvalidArgumentError, UnavailableError

from faults import FAILURE_TIMEOUT, MIB, choose_transport, ramp
from support import CLIENT, TASK_0, TASK_1, TASK_2, run_python


@pytest.fixture(scope="module", params=["shared memory", "data port", "grpc", "tls"])
def trio(request, tmp_path_factory):
    credentials = tmp_path_factory.mktemp("keys") / "cluster.pem" if request.param == "tls" else None
    if credentials:
        run_python("-m", "farhand", "keygen", credentials, check=True)
    with pytest.MonkeyPatch.context() as patch:
        choose_transport(patch, request.param)
        with fh.LocalCluster({"worker": 3}, credentials=credentials) as cluster:
            yield cluster


@pytest.fixture
def ctx(trio):
    with fh.connect(trio, failure_timeout=FAILURE_TIMEOUT) as context:
        yield context
        trio.heal()


def copied(source, target, nbytes=64):
    return fh.arange(nbytes // 8, device=source).to_device(target)


def assert_silent(wait):
    with pytest.raises(UnavailableError) as caught:
        wait()
    assert "refused" not in str(caught.value)


def test_two_tasks_lose_their_open_routes_both_ways_and_keep_all_others(trio, ctx):
    ways = [(*ends, nbytes) for ends in ((TASK_0, TASK_1), (TASK_1, TASK_0)) for nbytes in (64, 4 * MIB)]
    kept = [copied(*way) for way in ways]
    ctx.sync()
    trio.partition(TASK_0, TASK_1)
    for lost in [copied(*way) for way in ways]:
        assert_silent(lost.numpy)
    assert copied(TASK_0, TASK_2).to_device(TASK_1).tolist() == list(range(8))
    trio.heal()
    for x, way in zip(kept, ways, strict=True):
        assert (x.numpy() == ramp(way[2])).all() and (copied(*way).numpy() == ramp(way[2])).all()


def test_a_task_that_the_client_cannot_reach_keeps_its_data_and_its_queued_work(trio, ctx):
    total = fh.Variable(0, device=TASK_0)
    ctx.sync()
    trio.partition("/job:client", TASK_0)
    total.assign_add(1)
    assert_silent(total.numpy)
    assert not ctx.is_alive(TASK_0)
    assert copied(TASK_1, TASK_2).tolist() == list(range(8))
    trio.heal()
    assert total.item() == 1


@pytest.mark.parametrize("other", [CLIENT, TASK_1])
def test_a_short_partition_only_delays(trio, other):
    with fh.connect(trio, failure_timeout=600):
        copied(TASK_1, TASK_0).numpy()
        trio.partition(TASK_0, other)
        held = [copied(TASK_1, TASK_0, nbytes) for nbytes in (64, 4 * MIB)]
        with pytest.raises(DeadlineExceededError):
            held[0].numpy(timeout=0.3)
        trio.heal()
        assert [x.numpy(timeout=30)[-1] for x in held] == [7, MIB // 2 - 1]


def test_it_stops_a_transfer_that_is_under_way(trio, ctx):
    injection = trio.inject(TASK_0, "pause", during="transfer")
    moving = copied(TASK_0, TASK_1, 32 * MIB)
    assert injection.wait(60)
    trio.partition(TASK_0, TASK_1)
    trio.resume(TASK_0)
    assert_silent(moving.numpy)
    assert_silent(copied(TASK_0, TASK_1).numpy)


@pytest.mark.farhand({"worker": 3})
def test_it_holds_through_a_restart_and_for_a_later_context(farhand_cluster):
    trio = farhand_cluster
    trio.partition(TASK_0, TASK_1)
    trio.restart(TASK_0)
    with fh.connect(trio, failure_timeout=FAILURE_TIMEOUT):
        for lost in [copied(TASK_0, TASK_1), copied(TASK_1, TASK_0)]:
            assert_silent(lost.numpy)
    trio.partition(TASK_2, "/job:client")
    assert_silent(lambda: fh.connect(trio.spec, token=trio.token, timeout=0.5))
    trio.heal()
    with fh.connect(trio):
        assert copied(TASK_0, TASK_1).to_device(TASK_2).tolist() == list(range(8))


@pytest.mark.farhand(failure_timeout=FAILURE_TIMEOUT)
def test_a_proxy_is_no_way_around_it_and_a_replacement_is_free_of_it(farhand_cluster, farhand_context, fault_proxy):
    fault_proxy(TASK_0)
    copied(TASK_0, TASK_1).numpy()
    farhand_cluster.partition(TASK_0, TASK_1)
    for lost in [copied(TASK_0, TASK_1), copied(TASK_1, TASK_0)]:
        assert_silent(lost.numpy)
    farhand_cluster.partition(TASK_0, "/job:client")
    assert_silent(fh.ones(1, device=TASK_0).numpy)
    farhand_cluster.replace(TASK_0)
    assert copied(TASK_0, TASK_1).tolist() == list(range(8))


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (TASK_0, "/job:worker/task:0", "the same one"),
        (CLIENT, "/job:client", "the same one"),
        (TASK_0, "/job:worker", "does not name one task"),
        (TASK_0, "/job:worker/task:7", "task:7"),
        (TASK_0, 1, "not a device name"),
    ],
)
def test_bad_ends_are_refused(shared_cluster, a, b, message):
    with pytest.raises(InvalidArgumentError, match=message):
        shared_cluster.partition(a, b)
