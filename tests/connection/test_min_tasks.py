"""A context that opens before all of its tasks have answered."""

import pytest

import farhand as fh

from support import TASK_0, TASK_1, TASK_2, refusing_address, wait_until


def test_late_tasks_are_taken_in_as_they_answer():
    with fh.LocalCluster({"worker": 3}) as cluster:
        cluster.kill(TASK_1)
        cluster.kill(TASK_2)
        with fh.connect(cluster.spec, token=cluster.token, min_tasks=1) as ctx:
            x = fh.arange(1000, device=(pool := ctx.pool(split_bytes=0)))
            assert (pool.tasks, x.sum().item(), ctx.is_alive(TASK_1)) == ([TASK_0], 499500, False)
            with pytest.raises(fh.errors.UnavailableError, match=r"task:1 has not answered yet"):
                fh.ones(1, device=TASK_1)
            ctx.reset()
            ctx.update_cluster(cluster.spec)
            cluster.restart(TASK_1)
            wait_until(lambda: pool.tasks == [TASK_0, TASK_1])
            assert (x.sum().item(), fh.ones(1, device=TASK_1).item(), pool.stats().recoveries) == (499500, 1, 0)


def test_a_local_clusters_changes_reach_tasks_that_never_answered():
    with fh.LocalCluster({"worker": 3}) as cluster:
        cluster.kill(TASK_1)
        cluster.kill(TASK_2)
        with fh.connect(cluster, min_tasks=1) as ctx:
            x = fh.arange(1000, device=(pool := ctx.pool(split_bytes=0)))
            cluster.remove(TASK_2)
            cluster.restart(TASK_1)
            assert fh.ones(1, device=TASK_1).item() == 1
            pool.settle()
            assert (pool.tasks, x.sum().item()) == ([TASK_0, TASK_1], 499500)


def test_too_few_tasks_are_counted_and_named(shared_cluster):
    with refusing_address() as absent:
        jobs = {"worker": [shared_cluster.address(TASK_0), absent]}
        with pytest.raises(fh.errors.UnavailableError, match=rf"task:1 \({absent}\)"):
            fh.connect(jobs, token=shared_cluster.token, min_tasks=2, timeout=0.3)
        with pytest.raises(fh.errors.UnauthenticatedError):
            fh.connect({"worker": jobs["worker"][:1]}, token="wrong", min_tasks=1)


def test_a_task_that_refuses_does_not_matter_while_there_are_enough(shared_cluster):
    jobs = {"worker": [shared_cluster.address(TASK_0), shared_cluster.address(TASK_2)]}
    with fh.connect(jobs, token=shared_cluster.token, min_tasks=1) as ctx:
        assert ctx.pool().tasks == [TASK_0]


@pytest.mark.parametrize("count", [-1, 1.5, True, "2", 5])
def test_a_bad_count_is_refused(shared_cluster, count):
    with pytest.raises(fh.errors.InvalidArgumentError, match="min_tasks"):
        fh.connect(shared_cluster, min_tasks=count)
