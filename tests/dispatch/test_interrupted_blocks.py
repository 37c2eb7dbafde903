"""Ctrl-C, wherever Python can raise it, leaves no block open, no mirrored copies unequal and no step stranded."""

import contextlib
import itertools

import pytest

import farhand as fh
from farhand.client.dispatch import scope
from farhand.client.events import timeline

from support import CLIENT, TASK_0, TASK_1, interruptions

# Finalizers swallow an interrupt that lands in them.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


BLOCKS = {
    "device": lambda ctx: fh.device(TASK_0),
    "tape": lambda ctx: fh.GradientTape(),
    "as_current": lambda ctx: ctx.as_current(),
    "strategy": lambda ctx: fh.distribute.MirroredStrategy([TASK_0]).scope(),
}


@pytest.mark.parametrize("raises", [False, True])
@pytest.mark.parametrize("name", BLOCKS)
def test_no_block_stays_open(shared_ctx, name, raises):
    def action():
        with contextlib.suppress(ZeroDivisionError), BLOCKS[name](shared_ctx):
            1 / (not raises)

    with fh.device(TASK_1):
        outer = scope.mode.get()
        for point in interruptions(action):
            assert scope.mode.get() is outer, point


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_works_in_an_exit_stack_and_hides_no_error(shared_ctx, name):
    with pytest.raises(ZeroDivisionError), contextlib.ExitStack() as stack:
        stack.enter_context(BLOCKS[name](shared_ctx))
        assert scope.mode.get() is not scope.DEFAULT
        raise ZeroDivisionError
    assert scope.mode.get() is scope.DEFAULT


def test_no_trace_or_replica_stays_open(shared_ctx):
    strategy = fh.distribute.MirroredStrategy([TASK_0, TASK_1])
    for point in interruptions(lambda: strategy.run(fh.function(lambda: None))):
        assert scope.mode.get() is scope.DEFAULT, point


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_no_profile_stays_open(workers, tmp_path):
    with fh.connect({"worker": [workers.address(TASK_0)]}, token=workers.token) as ctx:

        def action():
            with ctx.profile(tmp_path / "profile.json"):
                pass

        for point in itertools.islice(interruptions(action), 150):
            assert not timeline.recording, point
        action()


@pytest.mark.parametrize("how", ["update", "run", "traced", "replayed", "on the client"])
def test_mirrored_variables_stay_equal(shared_ctx, how):
    strategy = fh.distribute.MirroredStrategy([CLIENT if how == "on the client" else TASK_0, TASK_1])
    with strategy.scope():
        a, b = fh.Variable(0), fh.Variable(0)

    def run():
        strategy.run(lambda: (a.assign_add(1), b.assign_add(1)))

    def replayed():
        with fh.GradientTape():
            traced()

    traced = fh.function(run)
    action = {"update": lambda: a.assign_add(1), "traced": traced, "replayed": replayed}.get(how, run)
    count = 1
    for point in interruptions(action, stride=1 if how in ("update", "traced") else 5):
        found = {
            int(x)
            for pair in fh.fetch(strategy.run(lambda: (a.read(), (a if how == "update" else b).read())))
            for x in pair
        }
        assert found in ({count}, {count + 1}), point
        count = found.pop()


def test_the_coordinator_goes_on(shared_ctx):
    coordinator = fh.distribute.Coordinator(shared_ctx)
    coordinator.schedule(int).result()
    for _ in interruptions(lambda: coordinator.schedule(int)):
        assert coordinator.schedule(int).result(20) == 0
        coordinator.join(20)
