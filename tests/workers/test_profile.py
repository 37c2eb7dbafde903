"""`ctx.profile`, judged by the file that it writes."""

import json
import time

import numpy as np
import pytest

import farhand as fh
from farhand.client.connection import profile

from support import CLIENT, TASK_0, TASK_1, TASK_2


class Trace:
    def __init__(self, path):
        self.records = json.loads(path.read_text())["traceEvents"]
        self.tasks = {r["pid"]: r["args"]["name"] for r in self.records if r["name"] == "process_name"}

    def on(self, task, category):
        return [r for r in self.records if self.tasks[r["pid"]] == task and r.get("cat") == category]

    def names(self, task, category="op"):
        return [record["name"] for record in self.on(task, category)]

    def arrows(self):
        starts = {r["id"]: r for r in self.records if r["ph"] == "s"}
        pairs = [(starts[r["id"]], r) for r in self.records if r["ph"] == "f"]
        assert all(start["ts"] <= end["ts"] for start, end in pairs)
        return {(self.tasks[start["pid"]], self.tasks[end["pid"]]) for start, end in pairs}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "profile.json"


def test_each_op_in_the_block_is_an_event_on_its_task_with_its_line(ctx, path):
    x = fh.sin(fh.ones((4, 4), device=TASK_0))
    with ctx.profile(path):
        fh.tanh(fh.sin(x) @ x)
        fh.exp(fh.asarray([1.0]))
    fh.cos(x).numpy()
    trace = Trace(path)
    assert trace.names(TASK_0) == ["sin", "matmul", "tanh"]
    assert "exp" in trace.names(CLIENT)
    assert all(__file__ in event["args"]["line"] for event in trace.on(TASK_0, "op"))
    assert set(trace.tasks.values()) == {str(device).partition("/device")[0] for device in ctx.devices()}


@pytest.mark.parametrize("traced_before", [False, True])
def test_ops_inside_a_traced_function_have_their_own_events_in_each_profile(ctx, path, traced_before):
    function, x = fh.function(lambda x: fh.tanh(fh.sin(x))), fh.ones(3, device=TASK_0)
    if traced_before:
        function(x)
    for _ in range(2):
        with ctx.profile(path):
            np.testing.assert_allclose(function(x).numpy(), np.tanh(np.sin(np.ones(3))))
        trace = Trace(path)
        assert trace.names(TASK_0) == ["sin", "tanh"]
        whole = trace.on(TASK_0, "function")[-1]
        assert all(whole["ts"] <= op["ts"] <= whole["ts"] + whole["dur"] for op in trace.on(TASK_0, "op"))


@pytest.mark.parametrize("size", [4, 1 << 15, 1 << 19])  # Inline, in chunks, and as shared memory.
def test_copies_are_arrows_and_waits_are_events(ctx, path, size):
    with ctx.profile(path):
        x = fh.asarray(np.ones(size), device=TASK_0)
        fh.call(lambda x: time.sleep(0.3) or x, x, device=TASK_0).to_device(TASK_1).numpy()
    trace = Trace(path)
    assert trace.arrows() == {(CLIENT, TASK_0), (TASK_0, TASK_1), (TASK_1, CLIENT)}
    assert trace.names(TASK_1, "wait") == [f"wait for {TASK_0}"]
    assert f"wait for {TASK_1}" in trace.names(CLIENT, "wait")
    assert trace.on(TASK_1, "receive")[0]["args"]["bytes"] == 8 * size
    assert 8 * size in [event["args"]["bytes"] for event in trace.on(TASK_0, "receive")]


def test_a_clock_that_is_ahead_is_placed_between_the_tightest_readings():
    assert profile.align([(0, 5090, 100), (200, 5210, 300)]) == (5000, 10)
    assert profile.align([(0, 90, 100)]) == (0, 90)


def test_events_past_the_limit_are_counted_and_not_kept(ctx, path, monkeypatch, caplog):
    monkeypatch.setattr(profile, "MAX_EVENTS", 10)
    there, here = fh.ones(1, device=TASK_0), fh.ones(1)
    with ctx.profile(path):
        for _ in range(25):
            there, here = -there, -here
    trace = Trace(path)
    for task in (TASK_0, CLIENT):
        assert len(trace.names(task)) == 10
        assert trace.names(task, "gap")[0].startswith("15 later events")
    assert "incomplete" in caplog.text


def test_an_exception_in_the_block_still_gives_a_file(ctx, path):
    with pytest.raises(np.linalg.LinAlgError), ctx.profile(path):
        fh.linalg.inv(fh.zeros((2, 2), device=TASK_0)).numpy()
    assert any("inv" in name for name in Trace(path).names(TASK_0))


def test_a_lost_task_is_marked_and_a_restarted_one_is_recorded(cluster, cluster_ctx, path):
    with cluster_ctx.profile(path):
        fh.sin(fh.ones(2, device=TASK_0)).numpy()
        cluster.restart(TASK_0)
        fh.cos(fh.ones(2, device=TASK_0))
        cluster.kill(TASK_1)
    trace = Trace(path)
    assert trace.names(TASK_0)[-1] == "cos"
    assert "restarted" in trace.names(TASK_0, "gap")[0]
    assert trace.names(TASK_1, "gap")


def test_a_pools_recovery_is_marked_after_the_ops_that_it_replayed(cluster, cluster_ctx, path):
    x = fh.arange(9.0, device=(pool := cluster_ctx.pool(split_bytes=0)))
    cluster.remove(TASK_0)  # Before the block, and so not marked.
    x = fh.cos(x)
    cluster_ctx.sync()
    with cluster_ctx.profile(path):
        cluster.kill(TASK_2)
        pool.settle()
    trace = Trace(path)
    [mark] = trace.on(CLIENT, "pool")
    assert f"lost {TASK_2}" in mark["name"]
    assert trace.names(TASK_1)[-1] == "cos"
    assert trace.on(TASK_1, "op")[-1]["ts"] < mark["ts"]


def test_closing_the_context_in_the_block_still_gives_a_file(ctx, path):
    with ctx.profile(path):
        ctx.close()
    assert "closed" in Trace(path).names(TASK_0, "gap")[0]


def test_a_bad_path_or_a_second_profile_is_refused_at_the_start(ctx, path):
    with pytest.raises(FileNotFoundError), ctx.profile(path / "missing" / "profile.json"):
        pytest.fail("the block ran")
    with ctx.profile(path), pytest.raises(fh.errors.FailedPreconditionError, match="already"), ctx.profile(path):
        pytest.fail("the block ran")
