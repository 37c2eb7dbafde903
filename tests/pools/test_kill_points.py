"""Programs give the same bits wherever a kill lands. With `--thorough` that is tried at every op."""

import numpy as np
import pytest

import farhand as fh
from farhand.client.pool.crew import Crew

from pool_chaos.run import run
from support import TASK_0, TASK_1, TASK_2

DATA = np.random.default_rng(0).random((60, 4))


def adam(ctx, tolerate=1):
    pool = ctx.pool(split_bytes=256, tolerate=tolerate)
    x, w = fh.asarray(DATA, device=pool), fh.Variable(np.ones(4), device=pool)
    optimizer = fh.optim.Adam([w], 0.1)
    for _ in range(2):
        with fh.GradientTape() as tape:
            loss = fh.mean(fh.square(x @ w))
        optimizer.apply(tape.gradient(loss, [w]))
    return w, loss


def stencil(ctx, tolerate=1):
    grid = fh.asarray(DATA, device=ctx.pool(split_bytes=0, tolerate=tolerate))
    for _ in range(3):
        grid[1:-1] = 0.5 * (grid[:-2] + grid[2:])
    return grid


def masks_and_views(ctx, tolerate=1):
    pool = ctx.pool(split_bytes=0, tolerate=tolerate)
    x = fh.random.default_rng(0, device=pool).normal(size=(30, 4))
    column = x.T[1]
    for _ in range(2):
        kept = fh.sort(x[x > x.mean()])
        column[::-2] += kept[:15]
        x[x < -1] = 0
    return x, kept


PROGRAMS = [adam, stencil, masks_and_views]


@pytest.fixture
def points(request):
    return None if request.config.getoption("--thorough") else 3


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_kill_changes_no_bit(program, points):
    fh.testing.check_recovery(program, {"worker": 3}, points=points)


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("program", PROGRAMS)
def test_nor_does_a_second_kill_during_the_replay(program, points):
    with fh.LocalCluster({"worker": 3}) as cluster:
        with fh.connect(cluster) as ctx:
            expected, count = fh.fetch(program(ctx, 2)), ctx.stats(TASK_0).ops_run
        for before in range(count) if points is None else [count // 2]:
            first, second = [TASK_0, TASK_1, TASK_2, TASK_0][before % 3 :][:2]
            with fh.connect(cluster) as ctx:
                kills = cluster.inject(first, "kill", after_ops=before), cluster.inject(second, "kill", during="replay")
                np.testing.assert_equal(fh.fetch(program(ctx, 2)), expected)
                assert all(kill.fired for kill in kills)
            cluster.restart(first)
            cluster.restart(second)


def test_workers_may_be_killed_one_after_another_until_one_is_left():
    def train(ctx, victims):
        pool = ctx.pool(split_bytes=256)
        x, w = fh.asarray(DATA, device=pool), fh.Variable(np.ones(4), device=pool)
        noise, optimizer = fh.random.default_rng(0, device=pool), fh.optim.Adam([w], 0.1)
        for step in range(40):
            with fh.GradientTape() as tape:
                loss = fh.mean(fh.square(x @ w - noise.normal(size=60)))
            optimizer.apply(tape.gradient(loss, [w]))
            if step % 5 == 4 and victims:
                assert loss.item() > 0  # So the pool has gone on from the last kill.
                cluster.kill(victims.pop())
        return w.numpy().tobytes(), len(pool.tasks), pool.stats().recoveries

    with fh.LocalCluster({"worker": 8}) as cluster, fh.connect(cluster) as ctx:
        weights, *counts = train(ctx, [])
        assert counts == [8, 0]
        assert train(ctx, [f"/job:worker/task:{index}" for index in (5, 1, 7, 2, 6, 0, 3)]) == (weights, 1, 7)


@pytest.mark.timeout(600)
def test_random_programs_outlive_random_faults():
    assert run(seed=1, faults=6)["comparisons"] > 0


@pytest.mark.timeout(600)
def test_the_random_programs_catch_a_replay_that_repeats_updates(monkeypatch):
    sent, send = set(), Crew.run

    def run_twice(crew, step):
        if step.name == "assign_add" and step in sent:
            send(crew, step)
        sent.add(step)
        send(crew, step)

    monkeypatch.setattr(Crew, "run", run_twice)
    with pytest.raises(AssertionError, match="total differs"):
        run(seed=2, faults=100)
