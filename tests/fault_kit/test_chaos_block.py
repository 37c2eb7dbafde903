"""`fh.testing.chaos` lands seeded faults, undoes them, and says what it did."""

import pytest

import farhand as fh
from farhand.errors import InvalidArgumentError, TaskLostError
from farhand.testing import _chaos

from faults import FAILURE_TIMEOUT
from support import TASK_0, TASK_1, wait_until

KINDS = ("pause ", "from /job:worker", "from /job:client", "next transfer", "next snapshot")
pytestmark = pytest.mark.farhand(failure_timeout=FAILURE_TIMEOUT)


def round_trip():
    return fh.arange(3, device=TASK_0).to_device(TASK_1).to_device(TASK_0).tolist()


def test_every_kind_lands_and_is_undone(farhand_cluster, farhand_context):
    losses = 0
    with fh.testing.chaos(farhand_cluster, seed=1, every=0.3) as faults:
        while len(faults.log) < 6:
            try:
                assert round_trip() == [0, 1, 2]
            except TaskLostError:
                losses += 1
    assert losses
    assert all(any(kind in line for line in faults.log) for kind in KINDS)
    assert ["snapshot" in faults.log[index] for index in faults.missed if index < 6].count(True) == 1
    assert round_trip() == [0, 1, 2]


def test_the_seed_decides_the_faults_and_a_failure_shows_both(farhand_cluster, farhand_context):
    def run(seed):
        with pytest.raises(KeyError) as caught, fh.testing.chaos(farhand_cluster, seed=seed, every=0.02) as faults:
            wait_until(lambda: len(faults.log) >= 2)
            raise KeyError
        [note] = caught.value.__notes__
        assert f"seed={seed}" in note and all(line in note for line in faults.log)
        assert round_trip() == [0, 1, 2]
        return faults.log[:2]

    assert run(5) == run(5) != run(6)


def test_a_kill_that_is_still_armed_at_the_end_never_lands(farhand_cluster, farhand_context, monkeypatch):
    armed, arm = [], _chaos.arm
    monkeypatch.setattr(_chaos, "_KINDS", ("transfer",))
    monkeypatch.setattr(_chaos, "arm", lambda *arguments: armed.append(arm(*arguments)) or armed[-1])
    with fh.testing.chaos(farhand_cluster, seed=0, every=2) as faults:
        wait_until(lambda: armed)
    assert round_trip() == [0, 1, 2]
    assert faults.log == [] and not armed[0].fired


def test_it_raises_if_it_cannot_go_on(farhand_cluster):
    farhand_cluster.close()
    with (
        pytest.raises(fh.errors.FailedPreconditionError, match="closed"),
        fh.testing.chaos(farhand_cluster, seed=0, every=0.01) as faults,
    ):
        wait_until(lambda: not faults._thread.is_alive())


@pytest.mark.parametrize("arguments", [{"cluster": None}, {"seed": "x"}, {"every": 0}, {"every": float("inf")}])
def test_bad_arguments_are_refused(shared_cluster, arguments):
    with pytest.raises(InvalidArgumentError):
        fh.testing.chaos(**{"cluster": shared_cluster, "seed": 0, **arguments})


@pytest.mark.farhand({"worker": 3})
def test_a_pool_goes_on_through_every_kind_and_is_whole_again_at_the_end(farhand_cluster, farhand_context):
    pool = farhand_context.pool(split_bytes=0)
    x, steps = fh.zeros(100, device=pool), 0
    with fh.testing.chaos(farhand_cluster, seed=2, every=0.3) as faults:
        while len(faults.log) < 6:
            x, steps = x + 1, steps + 1
            assert x.sum().item() == 100 * steps
    assert len(pool.tasks) == 3 and pool.stats().protected and pool.stats().recoveries
