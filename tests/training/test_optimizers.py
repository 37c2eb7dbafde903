"""fh.optim against the published algorithms in NumPy, wherever the variables lie and however the step is run."""

import collections
import copy
import dataclasses
import gc
import weakref

import numpy as np
import pytest

import farhand as fh
from farhand.optim._optimizer import state_of

from support import CLIENT, PS, TASK_0, TASK_1, TASK_2, cpu, run_python, task_of, wait_until

pytestmark = pytest.mark.filterwarnings("error")

RNG = np.random.default_rng(0)
START, GRADIENTS = RNG.normal(size=(9, 3)), RNG.normal(size=(6, 9, 3))
Pair = collections.namedtuple("Pair", "first second")


def descent(w, gradients, rates, momentum=0.0):
    velocity = 0
    for gradient, rate in zip(gradients, rates, strict=False):
        velocity = momentum * velocity + (gradient(w) if callable(gradient) else gradient)
        w = w - rate * velocity
    return w


def adam(w, gradients, rates, beta1=0.9, beta2=0.999, epsilon=1e-8):
    m = v = 0
    for t, (gradient, rate) in enumerate(zip(gradients, rates, strict=False), 1):
        g = gradient(w) if callable(gradient) else gradient
        m, v = beta1 * m + (1 - beta1) * g, beta2 * v + (1 - beta2) * g**2
        w = w - rate * (m / (1 - beta1**t)) / (np.sqrt(v / (1 - beta2**t)) + epsilon)
    return w


KINDS = {
    "sgd": (fh.optim.SGD, descent, {}),
    "momentum": (fh.optim.SGD, descent, {"momentum": 0.8}),
    "adam": (fh.optim.Adam, adam, {}),
    "tuned adam": (fh.optim.Adam, adam, {"beta1": 0.5, "beta2": 0.9, "epsilon": 0.1}),
}


class Kind:
    def __init__(self, name):
        self._class, self._reference, self._options = KINDS[name]

    def __call__(self, variables, rate=0.1):
        return self._class(variables, rate, **self._options)

    def check(self, variable, gradients, rates=(0.1,) * 100, start=START, tolerance=1e-12):
        expected = self._reference(start, gradients, rates, **self._options)
        np.testing.assert_allclose(variable.numpy(), expected, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=KINDS)
def kind(request):
    return Kind(request.param)


@pytest.fixture(params=["eager", "traced"])
def way(request):
    return fh.function if request.param == "traced" else lambda f: f


@pytest.fixture(params=["client", "task", "whole", "split"])
def home(request, shared_ctx):
    pools = {"whole": shared_ctx.pool(), "split": shared_ctx.pool(blocks=4, split_bytes=0)}
    return {"client": CLIENT, "task": PS, **pools}[request.param]


def saved(path):
    """The arrays of a checkpoint, in its order."""
    return [np.load(file) for file in sorted(path.glob("*.npy"))]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-5), ("float16", 5e-3)])
def test_steps_follow_the_published_algorithm(kind, way, home, dtype, tolerance):
    w, scalar = fh.Variable(START.astype(dtype), device=home), fh.Variable(np.ones((), dtype), device=home)
    step = way(lambda optimizer, g: optimizer.apply([g, g[0, 0]]))
    optimizer = kind([w, scalar])
    for gradient in GRADIENTS:
        step(optimizer, fh.asarray(gradient, dtype=dtype, device=home))
    assert w.dtype == dtype
    kind.check(w, GRADIENTS, tolerance=tolerance)
    kind.check(scalar, GRADIENTS[:, 0, 0], start=1, tolerance=tolerance)


def test_it_is_loaded_on_first_use_and_needs_no_context():
    program = """
import sys, farhand as fh
w = fh.Variable(1.0)
assert "farhand.optim" not in sys.modules
fh.optim.Adam(w, 0.25).apply(3.0)
print(round(w.item(), 6))"""
    done = run_python("-c", program)
    assert (done.stdout, done.stderr) == ("0.75\n", "")


def test_small_float16_gradients_do_not_underflow(shared_ctx):
    w = fh.Variable(np.zeros(2, np.float16), device=PS)
    fh.optim.Adam(w, 0.5).apply(np.array([1e-4, 0], np.float16))
    assert w.numpy().tolist() == [-0.5, 0]


@dataclasses.dataclass
class Model:
    layers: dict
    pair: Pair


def test_any_nest_takes_a_tapes_gradients_and_none_skips_a_variable(kind, way, shared_ctx):
    a, b, c, unused = (fh.Variable(START, device=task) for task in (PS, TASK_0, CLIENT, TASK_1))
    model = Model({"a": [a], 2: (b,)}, Pair(c, unused))
    optimizer = kind(model)

    @way
    def step(model, with_b):
        with fh.GradientTape() as tape:
            loss = fh.sum(a**2) + 3 * fh.sum(model.pair.first) + (fh.sum(b**2) if with_b else 0)
        optimizer.apply(tape.gradient(loss, model))

    for with_b in (False, True, False, False, True):
        step(model, with_b)
    kind.check(a, [lambda w: 2 * w] * 5)
    kind.check(b, [lambda w: 2 * w] * 2)
    kind.check(c, [3] * 5)
    kind.check(unused, [])


def test_gradients_go_by_key_and_a_list_may_stand_for_a_tuple(shared_ctx):
    a, b, c = (fh.Variable(0.0, device=PS) for _ in range(3))
    variables = {"a": a, "rest": Pair(b, c)}
    optimizer = fh.optim.SGD(variables, 1)
    variables.clear()
    optimizer.apply({"rest": [np.float32(2), fh.Variable(3.0)], "a": 1})
    assert [a.item(), b.item(), c.item()] == [-1, -2, -3]


@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_a_gradient_of_a_few_rows_counts_as_the_whole_one(kind, way, home, dtype):
    table = fh.Variable(START.astype(dtype), device=home)
    optimizer, batches = kind(table), np.array([[1, 1, 4], [0, 4, 8], [2, 2, 2]])

    @way
    def step(rows):
        with fh.GradientTape() as tape:
            loss = fh.sum(table[rows])
        optimizer.apply(tape.gradient(loss, table))

    for rows in batches:
        step(rows)
    gradients = [np.bincount(rows, minlength=9)[:, None] for rows in batches]
    kind.check(table, gradients, tolerance=1e-12 if dtype == "float64" else 5e-3)


@pytest.mark.parametrize("rate", [lambda: 0.1, lambda: fh.asarray(0.1), lambda: fh.Variable(0.1)])
def test_plain_descent_never_fills_in_a_gradient_of_a_few_rows(shared_ctx, rate):
    table = fh.Variable(np.zeros((1000, 3), np.float32), device=PS)
    optimizer = fh.optim.SGD(table, rate())

    @fh.function
    def step():
        with fh.GradientTape() as tape:
            loss = fh.sum(table[[1, 2]])
        optimizer.apply(tape.gradient(loss, table))

    ops = {node.op for node in step.trace().nodes}
    assert ("add_rows" in ops, "scatter" in ops) == (True, False)


RATES = {
    "float": float,
    "numpy": np.float32,
    "tensor": lambda rate: fh.asarray(rate, device=TASK_1),
    "float32 tensor": lambda rate: fh.asarray(rate, dtype="float32", device=CLIENT),
    "variable": lambda rate: fh.Variable(rate, device=TASK_2),
}


@pytest.mark.sampled(3)
@pytest.mark.parametrize("later", ["float", "numpy", "tensor", "float32 tensor"])
@pytest.mark.parametrize("first", RATES)
def test_the_rate_may_change_between_steps(way, home, first, later):
    w, rates = fh.Variable(START, device=home), [0.5, 0.25, 0.0, 0.125]
    optimizer, traces = fh.optim.Adam(w, RATES[first](rates[0])), []
    step = way(lambda gradient: traces.append(optimizer.apply(gradient)))
    for index, rate in enumerate(rates):
        if index:
            optimizer.learning_rate = RATES[later](rate)
        step(GRADIENTS[index])
    assert (float(optimizer.learning_rate), len(traces)) == (0.125, 1 if way is fh.function else 4)
    Kind("adam").check(w, GRADIENTS, rates)


@pytest.mark.parametrize("form", ["float", "tensor", "variable"])
def test_the_rate_may_be_scaled_in_place_and_read_in_a_step(way, shared_ctx, form):
    w = fh.Variable(START, device=PS)
    optimizer = fh.optim.SGD(w, RATES[form](1.0))

    @way
    def step(gradient):
        optimizer.apply(gradient)
        return optimizer.learning_rate * 1

    for gradient, rate in zip(GRADIENTS, [1, 0.5, 0.25], strict=False):
        assert float(step(gradient)) == rate
        optimizer.learning_rate *= 0.5
    Kind("sgd").check(w, GRADIENTS, [1, 0.5, 0.25])


def test_only_a_variable_rate_can_be_set_in_a_traced_function(shared_ctx):
    w = fh.Variable(START, device=PS)

    @fh.function
    def step(optimizer, rate, gradient):
        optimizer.learning_rate = rate
        optimizer.apply(gradient)

    with pytest.raises(fh.errors.InvalidArgumentError, match="between the calls"):
        step(fh.optim.SGD(w, 1.0), 0.5, GRADIENTS[0])
    optimizer = fh.optim.SGD(w, fh.Variable(1.0, device=PS))
    step(optimizer, 0.5, GRADIENTS[0])
    step(optimizer, 0.25, GRADIENTS[1])
    Kind("sgd").check(w, GRADIENTS, [0.5, 0.25])


def test_state_lies_where_and_as_its_variable_does(ctx):
    pool = ctx.pool(blocks=4, split_bytes=64, gather_bytes=1000)
    x = fh.ones((12, 8), device=pool)
    values = [x, fh.resplit(x, 1), fh.resplit(x, None), x[5:], fh.resplit(x[0, :3], 0), x.to_device(PS)]
    variables = [fh.Variable(value) for value in values]
    with fh.device(TASK_1):
        optimizer = fh.optim.Adam(variables, 0.1)
        optimizer.apply(values)
    for index, variable in enumerate(variables):
        state = state_of(optimizer)[f"variables[{index}]"]
        assert {each.device for each in state.values()} == {variable.device}
        for name in ("mean", "square"):
            assert state[name].read().debug_info().blocks == variable.read().debug_info().blocks
        Kind("adam").check(variable, [1], start=np.ones(variable.shape))


def test_data_parallel_steps_on_a_pool_gather_nothing(kind, ctx):
    pool = ctx.pool(blocks=4, split_bytes=200)
    x = fh.asarray(GRADIENTS.reshape(-1, 3), device=pool)
    whole, split = fh.Variable(START[0], device=pool), fh.Variable(np.zeros(54), device=pool)
    optimizer = kind([whole, split])
    for _ in range(3):
        optimizer.apply(fh.grad(lambda v: fh.mean((x @ v[0] + v[1]) ** 2))([whole, split]))
    assert np.isfinite(whole.numpy()).all()
    assert pool.stats().gathers == {}


def test_apply_does_not_wait_for_a_frozen_worker(kind, way, cluster, cluster_ctx):
    homes = [TASK_0, cluster_ctx.pool(split_bytes=0)]
    variables = [fh.Variable(START, device=home) for home in homes]
    gradients = [fh.asarray(GRADIENTS[0], device=home) for home in homes]
    cluster_ctx.sync()
    cluster.pause(TASK_0)
    try:
        for variable, gradient, home in zip(variables, gradients, homes, strict=True):
            step = way(kind([variable], fh.asarray(0.1, device=home)).apply)
            step([gradient])
            step([gradient])
    finally:
        cluster.resume(TASK_0)
    for variable in variables:
        kind.check(variable, [GRADIENTS[0]] * 2)


def test_a_lost_task_raises_before_any_variable_moves(cluster, cluster_ctx):
    kept, lost = fh.Variable(0.0, device=TASK_0), fh.Variable(0.0, device=TASK_1)
    optimizer = fh.optim.Adam([kept, lost], 0.1)
    cluster_ctx.sync()
    cluster.restart(TASK_1)
    with pytest.raises(fh.errors.StaleHandleError):
        optimizer.apply([1.0, 1.0])
    assert kept.item() == 0


def test_a_step_is_not_recorded_by_an_open_tape(shared_ctx):
    w = fh.Variable(3.0, device=PS)
    optimizer = fh.optim.Adam(w, 1.0)
    with fh.GradientTape(persistent=True) as tape:
        loss = w * w
        optimizer.apply(tape.gradient(loss, w))
    assert (tape.gradient(loss, w).item(), round(w.item(), 6)) == (6, 2)


def test_dropping_an_optimiser_frees_it_though_a_function_was_traced_with_it(cluster_ctx):
    strategy = fh.distribute.MirroredStrategy([TASK_0, TASK_1])
    with strategy.scope():
        w = fh.Variable(START)
    step = fh.function(lambda optimizer: optimizer.apply(w * 2))
    gc.disable()
    try:
        optimizer = fh.optim.Adam(w, 0.1)
        strategy.run(step, optimizer)
        alive = weakref.ref(optimizer)
        del optimizer
        assert alive() is None
    finally:
        gc.enable()
    gc.collect()
    wait_until(lambda: cluster_ctx.stats(TASK_1).live_bytes == START.nbytes)


# Steps whose updates are held back


def test_a_coordinators_steps_one_at_a_time_are_the_algorithm(kind, way, ctx):
    w = fh.Variable(START, device=PS)
    optimizer, coordinator, rates = kind(w), fh.distribute.Coordinator(ctx), [0.1, 0.2, 0.3, 0.4]

    @way
    def step(optimizer):
        optimizer.apply(fh.grad(lambda w: fh.sum(w**2))(w))

    for rate in rates:
        optimizer.learning_rate = rate
        coordinator.schedule(step, optimizer).result()
    kind.check(w, [lambda w: 2 * w] * 4, rates)


def test_overlapping_steps_lose_none_of_each_others_state(way, ctx, tmp_path):
    w = fh.Variable(0.0, device=PS)
    optimizer, coordinator = fh.optim.Adam(w, 0.1, beta1=0.95, beta2=0.99), fh.distribute.Coordinator(ctx)
    step = way(lambda: optimizer.apply(fh.full((), 2.0)))
    for _ in range(40):
        coordinator.schedule(step)
    coordinator.join()
    assert w.item() == pytest.approx(-4)
    fh.checkpoint.save(tmp_path, optimizer)
    first, second = 1 - 0.95**40, 1 - 0.99**40
    np.testing.assert_allclose(saved(tmp_path), [2 * first, 4 * second, first, second])


def test_a_coordinators_step_computes_on_its_worker_and_fails_whole(ctx, tmp_path):
    w = fh.Variable(0.0, device=PS)
    optimizer, coordinator = fh.optim.Adam(w, 0.1), fh.distribute.Coordinator(ctx)
    with fh.device(TASK_0):
        graph = fh.function(optimizer.apply).trace(fh.ones(()))
    assert {node.device for node in graph.nodes if node.op == "sqrt"} == {cpu(TASK_0)}
    coordinator.schedule(lambda: optimizer.apply(fh.nn.check_numerics(fh.full((), np.nan), "bad")))
    with pytest.raises(fh.errors.Error, match="bad"):
        coordinator.join()
    fh.checkpoint.save(tmp_path, [w, optimizer])
    assert saved(tmp_path) == [0] * 5


@pytest.mark.parametrize("traced", ["nothing", "step", "run"])
def test_a_mirrored_step_is_one_step_on_the_mean_gradient(kind, ctx, traced):
    strategy = fh.distribute.MirroredStrategy([TASK_0, TASK_1, TASK_2])
    with strategy.scope():
        w, table = fh.Variable(START), fh.Variable(START)
    optimizer, rates = kind([w, table]), [0.1, 0.2, 0.3]

    def step(x, rows):
        with fh.GradientTape() as tape:
            loss = fh.mean(fh.sum((w - x) ** 2, axis=(1, 2))) + fh.sum(table[rows])
        optimizer.apply(tape.gradient(loss, [w, table]))

    inner = fh.function(step) if traced == "step" else step
    run = (fh.function if traced == "run" else lambda f: f)(lambda parts: strategy.run(inner, *parts))
    rows = np.array([0, 0, 0, 3, 5, 3])
    for rate in rates:
        optimizer.learning_rate = rate
        run(strategy.split((GRADIENTS, rows)))
    optimizer.apply([GRADIENTS[0], None])
    kind.check(w, [lambda w: 2 * (w - GRADIENTS.mean(axis=0))] * 3 + [GRADIENTS[0]], [*rates, 0.3])
    kind.check(table, [np.bincount(rows, minlength=9)[:, None] / 3] * 3, rates)
    assert len({copy.tobytes() for copy in fh.fetch(list(strategy.run(w.read)))}) == 1


def test_a_mirrored_step_that_relies_on_its_own_update_is_told(way, ctx):
    strategy = fh.distribute.MirroredStrategy([TASK_0, TASK_1])
    with strategy.scope():
        w = fh.Variable(0.0)
        optimizer = fh.optim.Adam(w, 0.1)
    with pytest.raises(fh.errors.InvalidArgumentError, match="apply them once"):
        strategy.run(way(lambda: [optimizer.apply(1.0), optimizer.apply(1.0)]))
    assert w.item() == 0
    with pytest.warns(UserWarning, match="held back"):
        strategy.run(way(lambda: [optimizer.apply(1.0), w + 0]))


def test_a_deep_copy_of_a_model_has_its_own_state(ctx):
    strategy = fh.distribute.MirroredStrategy([TASK_0, TASK_1])
    with strategy.scope():
        w = fh.Variable(START)
    optimizer = fh.optim.Adam(w, 0.1)
    strategy.run(optimizer.apply, GRADIENTS[0])
    twin, its_optimizer = copy.deepcopy((w, optimizer))
    strategy.run(its_optimizer.apply, GRADIENTS[1])
    strategy.run(optimizer.apply, GRADIENTS[2])
    Kind("adam").check(twin, GRADIENTS[:2])
    Kind("adam").check(w, GRADIENTS[[0, 2]])


# Checkpoints


@pytest.mark.parametrize("form", ["float", "tensor", "variable"])
def test_a_restored_run_goes_on_with_the_same_bits_on_another_pool(kind, way, ctx, tmp_path, form):
    def build(names, pool, rate):
        w = {name: fh.Variable(START, device=pool) for name in names}
        optimizer = kind(w, rate)
        return {"w": w, "opt": optimizer}, way(lambda g: optimizer.apply({"a": g, "b": 1 - g}))

    state, step = build("ab", ctx.pool(blocks=4, split_bytes=0), RATES[form](0.5))
    step(GRADIENTS[0])
    state["opt"].learning_rate *= 0.5
    fh.checkpoint.save(tmp_path, state)
    step(GRADIENTS[1])

    pool = ctx.pool(TASK_1, blocks=3, split_bytes=0)
    other, step = build("ba", pool, fh.Variable(9.0) if form == "variable" else 9.0)
    step(GRADIENTS[5])
    assert fh.checkpoint.restore(tmp_path, other)["opt"] is other["opt"]
    step(GRADIENTS[1])
    kind.check(other["w"]["a"], GRADIENTS, [0.5, 0.25])
    for name in "ab":
        assert other["w"][name].numpy().tobytes() == state["w"][name].numpy().tobytes()


def test_a_restore_brings_the_state_back_on_a_restarted_task(cluster, cluster_ctx, tmp_path):
    w = fh.Variable(START, device=TASK_1)
    optimizer = fh.optim.Adam(w, 0.1)
    step = fh.function(optimizer.apply)
    step(GRADIENTS[0])
    fh.checkpoint.save(tmp_path, [w, optimizer])
    cluster.restart(TASK_1)
    fh.checkpoint.restore(tmp_path, [w, optimizer])
    step(GRADIENTS[1])
    assert task_of(w) == TASK_1
    Kind("adam").check(w, GRADIENTS[:2])


def test_a_checkpoint_that_does_not_fit_changes_nothing(shared_ctx, tmp_path):
    w = fh.Variable(START, device=PS)
    fh.checkpoint.save(tmp_path / "adam", [fh.optim.Adam(w, 0.5)])
    fh.checkpoint.save(tmp_path / "two", [fh.optim.SGD(w, 0.5), fh.optim.SGD(w, 0.25)])
    for name in ("adam", "two"):
        optimizer = fh.optim.SGD(w, 0.1)
        with pytest.raises(fh.errors.InvalidArgumentError, match="does not fit"):
            fh.checkpoint.restore(tmp_path / name, [optimizer])
        assert optimizer.learning_rate == 0.1


def test_an_optimiser_that_is_no_field_of_its_dataclass_is_reported(shared_ctx, tmp_path):
    model = Model({}, fh.Variable(0.0))
    model.optimizer = fh.optim.Adam(model.pair, 0.1)
    with pytest.warns(UserWarning, match="optimizer is not a field"):
        fh.checkpoint.save(tmp_path, model)


# Bad input


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda w: fh.optim.SGD([], 0.1), "holds none"),
        (lambda w: fh.optim.SGD({"w": w.read()}, 0.1), r"variables\['w'\] is a Tensor"),
        (lambda w: fh.optim.SGD(iter([w]), 0.1), "is a list_iterator"),
        (lambda w: fh.optim.SGD([w, [w]], 0.1), "List it once"),
        (lambda w: fh.optim.SGD(fh.Variable(1), 0.1), "int64"),
        *[(lambda w, x=x: fh.optim.SGD(w, x), "learning_rate") for x in (-1, np.nan, np.inf, "1", None, True, 1j, abs)],
        (lambda w: fh.optim.SGD(w, fh.ones(2)), "one real number"),
        (lambda w: setattr(fh.optim.SGD(w, 0.1), "learning_rate", -1), "at least 0"),
        (lambda w: setattr(fh.optim.SGD(w, fh.Variable(0.1)), "learning_rate", w), "Assign to that one"),
        (lambda w: fh.optim.SGD(w, 0.1, momentum=1), "momentum"),
        (lambda w: fh.optim.Adam(w, 0.1, beta1=-0.1), "beta1"),
        (lambda w: fh.optim.Adam(w, 0.1, beta2=1), "beta2"),
        (lambda w: fh.optim.Adam(w, 0.1, epsilon=-1), "epsilon"),
        (lambda w: fh.function(lambda: fh.optim.SGD(w, 0.1))(), "Create it outside"),
    ],
)
def test_bad_arguments_are_refused(shared_ctx, make, words):
    with pytest.raises(fh.errors.InvalidArgumentError, match=words):
        make(fh.Variable(0.0, device=PS))


def test_a_misspelt_rate_is_not_set_in_silence(shared_ctx):
    with pytest.raises(AttributeError):
        fh.optim.SGD(fh.Variable(0.0), 0.1).lr = 0.5


@pytest.mark.parametrize(
    ("gradients", "words"),
    [
        (None, "gradients is a NoneType"),
        ([1.0], r"items \[0\], but variables has the items \[0, 1\]"),
        ([1.0, {"b": np.ones(2), "c": 1}], r"gradients\[1\] has the items \['b', 'c'\]"),
        ([1.0, [np.ones(2)]], r"gradients\[1\] has the items \[0\]"),
        ([1.0, {"b": 1.0}], r"gradients\[1\]\['b'\] has shape \(\)"),
        ([1.0, {"b": np.ones(2, complex)}], "real numbers"),
        ([1.0, {"b": "up"}], "real numbers"),
    ],
)
def test_bad_gradients_are_refused_before_anything_changes(shared_ctx, gradients, words):
    a = fh.Variable(1.0, device=PS)
    optimizer = fh.optim.Adam([a, {"b": fh.Variable(np.zeros(2), device=PS)}], 0.1)
    with pytest.raises(fh.errors.InvalidArgumentError, match=words):
        optimizer.apply(gradients)
    optimizer.apply([-2.0, {"b": None}])
    Kind("adam").check(a, [-2], start=1)
