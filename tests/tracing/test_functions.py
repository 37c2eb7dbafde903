"""Traced functions: when they trace, what they capture, how they span tasks, and the engines."""

import dataclasses
import gc
import weakref

import numpy as np
import pytest

import farhand as fh
from farhand.client.connection.task_place import TaskPlace

from support import CLIENT, PS, TASK_0, TASK_1, TASK_2, TASK_3, task_of, wait_until

each_engine = pytest.mark.parametrize("engine", ["graph", "optimized"])


def counted(f, **options):
    def body(*args, **kwargs):
        traced.traces += 1
        return f(*args, **kwargs)

    traced = fh.function(body, **options)
    traced.traces = 0
    return traced


def ops_of(graph):
    return [node.op for node in graph.nodes]


@each_engine
def test_a_function_spans_three_tasks(ctx, engine):
    v = fh.Variable(2.0, device=TASK_2)

    @fh.function(engine=engine)
    def doubled():
        with fh.device(TASK_1):
            twice = v * 2
        return twice.to_device(TASK_0)

    assert [(task_of(y), y.item()) for y in (doubled(), doubled())] == [(TASK_0, 4)] * 2


@each_engine
def test_a_failed_part_fails_only_what_depends_on_it(ctx, engine):
    total = fh.Variable(np.zeros((2, 2)), device=PS)

    @fh.function(engine=engine)
    def f(x):
        inverse = fh.linalg.inv(x)
        total.assign_add(inverse)
        return inverse.to_device(TASK_1) + 1, x + 1

    bad, good = f(fh.zeros((2, 2), device=TASK_0))
    with pytest.raises(np.linalg.LinAlgError, match=r"inv at .*test_functions.py:\d+ failed on .*task:0"):
        bad.numpy()
    with pytest.raises(np.linalg.LinAlgError, match="not updated"):
        ctx.sync()
    assert (good.tolist(), total.tolist()) == ([[1, 1], [1, 1]], [[0, 0], [0, 0]])


def test_a_function_follows_tasks_that_are_added_replaced_restarted_and_removed(cluster):
    f = counted(lambda x: x + fh.asarray([1.0, 2.0]))

    def on(task):
        with fh.device(task):
            return f(np.ones(2)).tolist()

    assert on(TASK_0) == [2, 3]
    for change in (cluster.restart, cluster.replace):
        change(TASK_0)
        assert (on(TASK_0), f.traces) == ([2, 3], 1)
    cluster.add("worker")
    assert on(TASK_3) == on("/job:worker") == [2, 3]
    cluster.remove(TASK_0)
    assert on("/job:worker") == [2, 3]


def test_a_call_on_a_lost_task_applies_none_of_its_updates(cluster, cluster_ctx):
    count = fh.Variable(0, device=TASK_0)

    @fh.function
    def f():
        count.assign_add(1)
        return fh.ones(2, device=TASK_1) + count

    assert f().tolist() == [2, 2]
    cluster.kill(TASK_1)
    with pytest.raises(fh.errors.UnavailableError):
        fh.ones(1, device=TASK_1).numpy()
    with pytest.raises(fh.errors.UnavailableError):
        f()
    assert count.item() == 1


def test_it_traces_once_per_signature(ctx):
    f = counted(lambda x, scale=1.0, flag=False: {"y": [x * scale if flag else x + scale]})
    x = fh.ones(2, dtype=fh.float32, device=TASK_0)
    for scale in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0):
        y = f(x + 1, scale)["y"][0]
        assert (y.tolist(), y.dtype, f.traces) == ([2 + scale] * 2, fh.float32, 1)
    for traces, arguments in enumerate([(x[:1], 1.0), (fh.astype(x, fh.int8), 1.0), (x, 1), (x, 1.0, True)], 2):
        for _ in range(3):
            f(*arguments)
        assert f.traces == traces


def test_it_warns_when_it_keeps_retracing(ctx):
    f = fh.function(lambda x, n: x + n)
    with pytest.warns(UserWarning, match="keeps retracing") as caught:
        assert [f(fh.zeros(()), n).item() for n in range(8)] == list(range(8))
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("device", [CLIENT, TASK_0])
def test_arithmetic_on_a_float_argument_stays_a_float(ctx, device):
    f = fh.function(lambda x, rate: (x * (1 - rate / 2) - -rate, rate**2, fh.full_like(x, rate)))
    for rate in (0.5, 1.0):
        y, square, full = f(fh.ones(1, dtype=fh.float32, device=device), rate)
        assert (y.dtype, y.item(), square, full.item()) == (fh.float32, 1 + rate / 2, rate**2, rate)


@each_engine
def test_captures_are_read_at_each_call(ctx, engine):
    x, v, rng = fh.zeros(2, device=TASK_0), fh.Variable(0.0, device=PS), fh.random.default_rng(5, device=TASK_0)
    head = x[:1]
    f = counted(lambda: (x[1] + head + v, rng.random(2), rng.random(2)), engine=engine)
    first = fh.fetch(f())
    x += 1
    v.assign(10)
    second = fh.fetch(f())
    assert (first[0].tolist(), second[0].tolist(), f.traces) == ([0], [12], 1)
    eager = fh.random.default_rng(5, device=TASK_0)
    np.testing.assert_array_equal([*first[1:], *second[1:]], fh.fetch([eager.random(2) for _ in range(4)]))


@each_engine
@pytest.mark.parametrize("device", [CLIENT, PS])
def test_variables_keep_program_order(ctx, engine, device):
    v = fh.Variable(1.0, device=device)

    @fh.function(engine=engine)
    def f(same):
        before = v.read()
        v.assign_add(before.to_device(TASK_0) * 10)
        middle = same.read()
        same *= 2
        return before, middle, v.read()

    assert fh.fetch([f(v), f(v)]) == [(1, 11, 22), (22, 242, 484)]


@each_engine
def test_nested_functions_methods_and_masks(ctx, engine):
    inner = fh.function(lambda x: x[x > 1] * 2, engine=engine)

    class Model:
        @fh.function(engine=engine)
        def total(self, x):
            return fh.sum(inner(x)) + 1, inner(x)

    total, picked = Model().total(fh.asarray([1, 2, 3], device=TASK_0))
    assert (total.item(), picked.shape, picked.tolist()) == (11, (2,), [4, 6])


def test_a_gradient_from_outside_does_not_retrace(ctx):
    v = fh.Variable(3.0, device=PS)
    f = counted(lambda x: x.to_device(TASK_1) * x * v)
    x = fh.asarray(2.0, device=TASK_0)
    assert f(x).item() == 12
    with fh.GradientTape() as tape:
        tape.watch(x)
        y = f(x)
    assert (fh.fetch(tape.gradient(y, [x, v])), f.traces) == ([12, 4], 1)


def test_results_are_the_callers_own(ctx):
    f = fh.function(lambda x: (x, fh.zeros(2), fh.zeros(2, device=TASK_0)))
    x = fh.zeros(2, device=TASK_0)
    for result in f(x):
        result[0] = 1
    assert [y.tolist() for y in f(x)] == [[0, 0]] * 3


def test_a_function_is_freed_on_its_workers(ctx):
    baseline = ctx.stats(TASK_0).live_bytes
    f = fh.function(lambda x: x + np.ones(100_000))
    assert f(fh.ones(1, device=TASK_0)).shape == (100_000,)
    program = weakref.ref(next(iter(f._traces.values())).plan.parts[-1]._registered)
    assert ctx.stats(TASK_0).live_bytes >= baseline + 800_000
    del f
    gc.collect()
    wait_until(lambda: ctx.stats(TASK_0).live_bytes == baseline and program() is None)


def test_the_optimized_engine_prunes_folds_and_merges(ctx):
    def f(x):
        fh.exp(x)
        return fh.sin(x) + fh.sin(x) * (fh.ones(2, device=TASK_0) + 1)

    x = fh.ones(2, device=TASK_0)
    plain, optimized = fh.function(f, engine="graph"), fh.function(f)
    assert ops_of(plain.trace(x)) == ["exp", "sin", "sin", "full", "add", "multiply", "add"]
    assert ops_of(optimized.trace(x)) == ["sin", "identity", "multiply", "add"]
    assert plain(x).tolist() == optimized(x).tolist() == f(x).tolist()
    assert "= sin(%0) on /job:worker" in str(optimized.trace(x))


def test_the_optimized_engine_reuses_buffers_but_never_one_in_use():
    def f(x):
        y = x + 1
        return (y * 2 + 1) * 3, y[:2], x

    with fh.LocalCluster({"worker": 1}, memory_limit=26_000_000) as cluster, fh.connect(cluster):
        x = fh.ones(1_000_000, device=TASK_0)
        with pytest.raises(fh.errors.ResourceExhaustedError):
            fh.function(f, engine="graph")(x)[0].numpy()
        assert [y[:2].tolist() for y in fh.function(f)(x)] == [[15, 15], [2, 2], [1, 1]]


def test_copies_between_two_tasks_travel_together(ctx, monkeypatch):
    xs = [fh.full(2, n, device=TASK_0) for n in range(4)]
    f, bundles = fh.function(lambda: [(x + 1).to_device(TASK_1) for x in xs]), []
    transfer = TaskPlace._transfer
    monkeypatch.setattr(TaskPlace, "_transfer", lambda *args: bundles.append(args) or transfer(*args))
    assert ([y[0].item() for y in f()], len(bundles)) == ([1, 2, 3, 4], 1)


def test_engines_are_named_and_graphs_cannot_change(ctx):
    def sines_for_cosines(graph):
        nodes = [dataclasses.replace(node, op="sin") if node.op == "cos" else node for node in graph.nodes]
        return dataclasses.replace(graph, nodes=nodes)

    fh.register_engine("a-swap", sines_for_cosines)
    f, x = fh.function(fh.cos, engine="a-swap"), fh.zeros((), device=TASK_0)
    assert f(x).item() == 0
    with pytest.raises(fh.errors.InvalidArgumentError, match="a-swap, graph, optimized"):
        fh.function(fh.cos, engine="fast")
    with pytest.raises(fh.errors.AlreadyExistsError):
        fh.register_engine("graph", sines_for_cosines)
    with pytest.raises(dataclasses.FrozenInstanceError):
        f.trace(x).nodes = ()
    with pytest.raises(TypeError):
        f.trace(x).nodes[0].attrs["out"] = 1


OUTSIDE = fh.zeros(2)


@pytest.mark.parametrize(
    ("body", "cure"),
    [
        (lambda x, rate: x if x[0] > 0 else -x, "fh.where"),
        (lambda x, rate: x if x[0] > rate else -x, "fh.where"),
        (lambda x, rate: np.asarray(x), "read it outside"),
        (lambda x, rate: OUTSIDE.numpy(), "read it outside"),
        (lambda x, rate: fh.Variable(x), "Create it outside"),
        (lambda x, rate: x[:1].__iadd__(1), "argument.*copy=True"),
        (lambda x, rate: OUTSIDE.__setitem__(0, 1), "fh.Variable"),
    ],
)
def test_misuse_names_the_cure(ctx, body, cure):
    with pytest.raises(fh.errors.InvalidArgumentError, match=cure):
        fh.function(body)(fh.ones(2, device=TASK_0), 1.0)


@pytest.mark.parametrize("device", [CLIENT, TASK_0])
def test_a_traced_value_that_escapes_is_refused(ctx, device):
    escaped = []
    fh.function(lambda x, rate: escaped.extend([x + 1, rate]))(fh.ones(2, device=device), 1.0)
    assert "<traced>" in repr(escaped[0])
    for value in escaped:
        with pytest.raises(fh.errors.InvalidArgumentError, match="outside the function"):
            fh.ones(2, device=device) + value


def test_an_argument_that_changes_in_place_is_traced_again(ctx):
    @dataclasses.dataclass
    class Settings:
        weight: fh.Tensor
        times: int

    f, settings = counted(lambda p: p.weight * p.times), Settings(fh.asarray(3.0, device=TASK_0), 1)
    assert (f(settings).item(), f(settings).item(), f.traces) == (3, 3, 1)
    settings.times = 2
    assert f(settings).item() == 6
    settings.weight = fh.asarray(10.0, device=TASK_0)
    assert f(settings).item() == 20
    with pytest.raises(fh.errors.InvalidArgumentError, match="bytearray"):
        f(bytearray(1))


def test_a_traced_method_does_not_keep_its_instance_alive(ctx):
    class Model:
        def __init__(self):
            self.weights = fh.Variable(np.ones(1000), device=PS)

        @fh.function
        def total(self):
            return fh.sum(self.weights)

    baseline = ctx.stats(PS).live_bytes
    assert Model().total().item() == 1000
    gc.collect()
    wait_until(lambda: ctx.stats(PS).live_bytes == baseline)


def test_floats_generators_and_handles_behave_as_they_do_eagerly(ctx):
    def f(x, rate):
        scaled = fh.call(lambda a, b: a * b, x * (abs(-rate) % 1) * (+rate // 1), rate, device=TASK_0)
        return scaled, fh.random.default_rng(0).random(2), fh.call(list, x, device=TASK_0, keep=True)

    traced, x = fh.function(f), fh.ones(2, dtype=fh.float32, device=TASK_0)
    for rate in (1.5, 2.25):
        *results, handle = traced(x, rate)
        for result, expected in zip(results, f(x, rate), strict=False):
            np.testing.assert_array_equal(result.numpy(), expected.numpy(), strict=True)
        assert fh.call(len, handle, device=TASK_0).item() == 2


def test_a_cancel_stops_a_function_in_mid_run(ctx, tmp_path):
    def held():
        (tmp_path / "started").touch()
        return wait_until((tmp_path / "released").exists)

    count = fh.Variable(0, device=TASK_0)
    fh.function(lambda: count.assign_add(fh.call(held, device=TASK_0)))()
    wait_until((tmp_path / "started").exists)
    ctx.cancel()
    assert ctx.is_alive(TASK_0)  # A new connection, which takes longer than the cancel does on the open one.
    (tmp_path / "released").touch()
    with pytest.raises(fh.errors.CancelledError):
        ctx.sync()
    assert count.item() == 0


def test_a_variable_that_is_reached_in_several_ways_has_one_gradient(shared_ctx):
    w, other = fh.Variable(3.0, device=TASK_0), fh.Variable(5.0, device=TASK_0)

    @fh.function
    def slope(a, b):
        with fh.GradientTape() as tape:
            product = a * b * w
        return tape.gradient(product, a)

    calls = [(other, fh.Variable(2.0, device=TASK_0)), (other, other), (w, other), (w, w)]
    assert [slope(*pair).item() for pair in calls * 2] == [6, 30, 30, 27] * 2
