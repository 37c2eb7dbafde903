"""`fh.testing.check_recovery` passes a program that recovers, and says where one does not."""

import itertools
import random
import threading

import numpy as np
import pytest

import farhand as fh
from farhand.errors import InvalidArgumentError, TaskLostError
from farhand.testing import _recovery, _results, check_recovery

from support import TASK_0, TASK_1

PAIR = {"worker": 2}


def work(task):
    return fh.sqrt(fh.arange(-1.0, 3.0, device=task)).numpy()


def otherwise(fallback):
    def program(ctx):
        try:
            return {"roots": work(TASK_0), "count": 4}
        except TaskLostError:
            return {"roots": fallback(), "count": 4}

    return program


def test_a_program_that_recovers_is_killed_at_every_op_and_passes():
    fallbacks = []
    check_recovery(otherwise(lambda: fallbacks.append(1) or work(TASK_1)), PAIR, points=None)
    assert len(fallbacks) == 2


def test_a_changed_bit_is_reported_with_the_call_that_repeats_it():
    def nearly():
        return work(TASK_1) * [1, -1, 1, 1]

    with pytest.raises(AssertionError, match=r"result\['roots'\] differs in 1 of 4 .* -0.0 instead of 0.0") as caught:
        check_recovery(otherwise(nearly), PAIR)
    with fh.LocalCluster(PAIR) as cluster, fh.connect(cluster) as ctx:
        injection = eval(str(caught.value).splitlines()[-1].strip(), {"cluster": cluster})
        assert np.signbit(otherwise(nearly)(ctx)["roots"][1]) and injection.fired


def test_an_error_is_reported_even_if_it_shows_only_as_the_result_is_read():
    with pytest.raises(AssertionError, match=r"(?s)raised UnavailableError.*after_ops=0\)") as caught:
        check_recovery(lambda ctx: [fh.ones(2, device=TASK_0)], {"worker": 1})
    assert isinstance(caught.value.__cause__, TaskLostError)


def test_a_hang_is_reported(monkeypatch):
    monkeypatch.setattr(_recovery, "_ALLOWANCE", 2)
    release = threading.Event()
    with pytest.raises(AssertionError, match=r"(?s)hangs.*cluster\.inject"):
        check_recovery(otherwise(release.wait), {"worker": 1})
    release.set()


def test_a_kill_that_never_lands_does_not_count():
    def shrinking(*sizes):
        runs = itertools.chain(sizes, itertools.repeat(sizes[-1]))

        def program(ctx):
            for _ in range(next(runs)):
                fh.ones(1, device=TASK_0)

        return program

    with pytest.warns(RuntimeWarning, match="1 of 2 kills never landed"):
        check_recovery(shrinking(2, 1), {"worker": 1})
    with pytest.raises(AssertionError, match="2 of 2 kills never landed"):
        check_recovery(shrinking(2, 0), {"worker": 1})
    with pytest.raises(AssertionError, match="no op on any task"):
        check_recovery(shrinking(0), {"worker": 1})


def test_no_run_sees_the_shared_variables_of_another():
    def program(ctx):
        count = fh.Variable(0, device=TASK_1, shared_name="runs")
        try:
            count.assign_add(1)
            total = count.item()
        except TaskLostError:
            total = 1
        return total, otherwise(lambda: work(TASK_1))(ctx)

    check_recovery(program, PAIR, points=2)


def test_the_points_cover_the_run_and_the_tasks_and_follow_the_seed():
    def spread(seed):
        return _recovery._spread({"a": 1000, "b": 1000, "idle": 0, "few": 50}, 9, random.Random(seed))

    assert spread(0) == spread(0) != spread(1)
    assert sorted(point.task for point in spread(0)) == sorted(["a", "b", "few"] * 3)
    places = [point.after_ops / (50 if point.task == "few" else 1000) for point in spread(0)]
    assert all(abs(place - (index + 0.5) / 9) < 0.07 for index, place in enumerate(places))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (0.0, -0.0),
        (np.nan, -np.nan),
        (1, 1.0),
        (2**70, 2**70 + 1),
        ([1], [1, 2]),
        ({"a": 1}, {"b": 1}),
        (np.zeros(2, np.int64), np.zeros(2, np.float64)),
        (np.zeros((0, 2)), np.zeros((2, 0))),
        ((fh.ones(2), None), (fh.zeros(2), None)),
    ],
)
def test_results_are_compared_bit_for_bit(old, new):
    assert _results.difference(_results.captured(old), _results.captured(old)) is None
    assert _results.difference(_results.captured(old), _results.captured(new))


@pytest.mark.parametrize("arguments", [{"program": None}, {"points": 0}, {"points": 2.5}, {"seed": None}, {"jobs": 2}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(InvalidArgumentError):
        check_recovery(**{"program": print, "jobs": PAIR, **arguments})


@pytest.mark.filterwarnings("error")
def test_a_pool_passes_unless_it_tolerates_no_loss():
    def program(ctx, tolerate=1):
        x = fh.asarray(np.arange(12.0), device=ctx.pool(blocks=4, split_bytes=0, tolerate=tolerate))
        return x - x.mean()

    check_recovery(program, PAIR, points=None)
    with pytest.raises(AssertionError, match="the program raised"):
        check_recovery(lambda ctx: program(ctx, tolerate=0), PAIR, points=1)
