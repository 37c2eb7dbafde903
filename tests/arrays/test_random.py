"""`fh.random`: what is drawn, where, and that it can be drawn again."""

import copy
import inspect
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import farhand as fh

from support import CLIENT, TASK_0, TASK_1, task_of

DRAWS = {
    "random": lambda rng: rng.random((2, 3)),
    "random scalar": lambda rng: rng.random(),
    "random float32": lambda rng: rng.random(size=4, dtype=np.float32),
    "uniform": lambda rng: rng.uniform(-1, 1, [5]),
    "uniform arrays": lambda rng: rng.uniform(low=[[0], [1]], high=np.float32([2, 3, 4])),
    "normal": lambda rng: rng.normal(size=(0, 2)),
    "normal scalar": lambda rng: rng.normal(1, np.float32(2)),
    "normal arrays": lambda rng: rng.normal(loc=[1, 2], scale=2, size=(3, 2)),
    "integers": lambda rng: rng.integers(1000),
    "integers arrays": lambda rng: rng.integers([1, 5], [[9], [99]], dtype=np.int8),
    "integers widest": lambda rng: rng.integers(0, 2**64, 3, np.uint64),
    "integers bool": lambda rng: rng.integers(1, size=9, dtype=bool, endpoint=True),
    "permutation": lambda rng: rng.permutation(9),
    "permutation array": lambda rng: rng.permutation(np.eye(3, 5, dtype=np.int8), axis=-1),
    "binomial arrays": lambda rng: rng.binomial([5, 9], [[0.2], [0.7]]),
    "poisson scalar": lambda rng: rng.poisson(),
    "standard_gamma float32": lambda rng: rng.standard_gamma(np.float32(2), (2, 0), np.float32),
    "standard_exponential inverse": lambda rng: rng.standard_exponential(3, method="inv"),
    "multinomial batch": lambda rng: rng.multinomial([[3], [8]], [[0.5, 0.5, 0], [0.1, 0.2, 0.7]], (4, 2, 2)),
    "multivariate_normal": lambda rng: rng.multivariate_normal([0, 1], np.eye(2), (3, 1)),
    "choice scalar": lambda rng: rng.choice(1000),
    "choice weighted": lambda rng: rng.choice(np.eye(2, 3), (4, 1), p=[0.2, 0.3, 0.5], axis=1),
    "choice distinct": lambda rng: rng.choice(10**12, (2, 2), replace=False),
    "choice distinct weighted": lambda rng: rng.choice([0.5, 1.5, 2.5], None, False, [0.2, 0.3, 0.5]),
    "choice of none": lambda rng: rng.choice([], 0),
    "choice of none distinct": lambda rng: rng.choice(0, 0, replace=False),
    "permuted": lambda rng: rng.permuted(np.eye(3, 5), axis=1),
}
PARAMETERS = {
    **dict.fromkeys(["standard_cauchy", "standard_exponential", "standard_normal"], ()),
    **dict.fromkeys(["chisquare", "exponential", "pareto", "poisson", "power", "rayleigh"], (2.5,)),
    **dict.fromkeys(["standard_gamma", "standard_t", "weibull", "zipf"], (2.5,)),
    **dict.fromkeys(["beta", "f", "gamma", "gumbel", "laplace", "logistic", "lognormal"], (1.5, 4)),
    **dict.fromkeys(["noncentral_chisquare", "vonmises", "wald"], (1.5, 4)),
    **dict.fromkeys(["geometric", "logseries"], (0.4,)),
    **dict.fromkeys(["binomial", "negative_binomial"], (9, 0.3)),
    **dict.fromkeys(["hypergeometric", "noncentral_f", "triangular"], (5, 7, 8)),
    "dirichlet": ([0.5, 2, 3],),
    "multinomial": (9, [0.2, 0.3, 0.5]),
    "multivariate_hypergeometric": ([4, 9, 2], 6),
    "multivariate_normal": ([1, -2], [[2, 1], [1, 4]]),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_draw_has_numpys_shape_and_dtype_and_is_the_same_on_every_device(ctx, name):
    model, first = np.asarray(DRAWS[name](np.random.default_rng(0))), DRAWS[name](fh.random.default_rng(7)).numpy()
    for task in (CLIENT, TASK_0, TASK_1):
        draw = DRAWS[name](fh.random.default_rng(7, device=task))
        assert (draw.shape, draw.dtype, task_of(draw)) == (model.shape, model.dtype, task)
        np.testing.assert_array_equal(draw.numpy(), first, strict=True)


def test_draws_follow_their_distributions(device):
    rng, n = fh.random.default_rng(1, device), 20_000
    assert stats.kstest(rng.random(n).numpy(), "uniform").pvalue > 1e-6
    assert stats.kstest(rng.uniform(-2, 3, n).numpy(), "uniform", (-2, 5)).pvalue > 1e-6
    assert stats.kstest(rng.normal(4, 0.5, n).numpy(), "norm", (4, 0.5)).pvalue > 1e-6
    assert set(rng.integers(2, 5, n).tolist()) == {2, 3, 4}
    assert set(rng.integers(2, 5, n, endpoint=True).tolist()) == {2, 3, 4, 5}
    order = rng.permutation(50).tolist()
    assert order != sorted(order) == list(range(50))


@pytest.mark.parametrize("name", PARAMETERS)
def test_a_distribution_is_numpys_with_host_or_tensor_parameters(device, name):
    ours, theirs = (getattr(kind, name) for kind in (fh.random.Generator, np.random.Generator))
    if parameters := inspect.signature(theirs).parameters if np.lib.NumpyVersion(np.__version__) >= "2.4.0" else None:
        assert list(inspect.signature(ours).parameters) == list(parameters)
    wanted = theirs(np.random.default_rng(0), *PARAMETERS[name], size=4000)
    for given in (PARAMETERS[name], [fh.asarray(x, device=device) for x in PARAMETERS[name]]):
        found = ours(fh.random.default_rng(1, device), *given, size=4000).numpy()
        assert (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
        assert stats.ks_2samp(found, wanted, method="asymp").pvalue.min() > 1e-6


def test_each_draw_has_its_own_parameters(device):
    rng, rates = fh.random.default_rng(0), fh.arange(40_000, device=device).reshape(2, -1) % 2 * 1000
    assert np.array_equal(rng.poisson(rates, (2, 2, 20_000)).numpy() > 0, [rates.numpy() > 0] * 2)
    counts, certain = fh.arange(20_000, device=device), fh.eye(3, device=device)[:, None]
    assert np.array_equal(rng.multinomial(counts, certain).numpy(), (counts[:, None] * certain).numpy())


def test_a_multivariate_normal_has_its_covariance(device):
    cov = np.array([[2, -1, 0], [-1, 1, 0], [0, 0, 0.0]])
    for given, method in ((cov, "svd"), (fh.asarray(cov, device=device), "eigh"), (cov + np.eye(3), "cholesky")):
        found = fh.random.default_rng(0, device).multivariate_normal([0, 5, 9], given, 20_000, method=method).numpy()
        np.testing.assert_allclose(np.cov(found.T), np.asarray(given), atol=0.15)
    with pytest.warns(RuntimeWarning, match="semidefinite"):
        fh.random.default_rng(0, device).multivariate_normal([0, 0, 0], -cov)


def test_choice_follows_its_probabilities(device):
    rng, p = fh.random.default_rng(0, device), np.array([0, 0.1, 0, 0.6, 0.3, 0])
    counts = np.bincount(rng.choice(6, 20_000, p=fh.asarray(p, device=device)).numpy(), minlength=6)
    assert not counts[p == 0].any() and stats.chisquare(counts[p > 0], 20_000 * p[p > 0]).pvalue > 1e-6
    assert sorted(rng.choice(6, 3, replace=False, p=p).tolist()) == [1, 3, 4]
    # Few are taken, so the odds hardly change on the way.
    heavy = rng.choice(100_000, 1000, replace=False, p=np.tile([0.1, 0.9], 50_000) / 50_000).numpy()
    assert len(set(heavy)) == 1000 and 850 < np.sum(heavy % 2) < 950


@pytest.mark.parametrize("length", [2000, 3000, 8000, 10**15])
def test_choice_without_replacement_is_even_and_in_random_order(device, length):
    found = fh.random.default_rng(0, device).choice(length, 2000, replace=False).numpy()
    assert len(set(found)) == 2000 and 0 <= found.min() < found.max() < length
    assert min(stats.kstest(half / length, "uniform").pvalue for half in np.split(found, 2)) > 1e-6


def test_shuffle_moves_whole_slices_in_place_and_permuted_each_line_alone(device):
    rng, grid = fh.random.default_rng(0), np.arange(200).reshape(10, 20)
    x, variable = fh.asarray(grid, device=device), fh.Variable(grid, device=device)
    assert rng.shuffle(x[1:].T) is rng.shuffle(variable, axis=1) is None
    assert x[0].tolist() == list(range(20))
    for found in (x.numpy()[1:], variable.numpy()[1:]):
        assert (
            len(np.unique(found % 20, axis=0)) == 1 and (np.sort(found) == grid[1:]).all() != (found == grid[1:]).all()
        )
    assert rng.permuted(grid, axis=1, out=x) is x
    assert len(np.unique(x.numpy() % 20, axis=0)) == 10 and (np.sort(x.numpy()) == grid).all()
    mixed = rng.permuted(x).numpy()
    assert (np.sort(mixed, None) == grid.ravel()).all() and (np.sort(mixed) != grid).any()


def test_out_gets_the_draw(device):
    x = fh.zeros((2, 3), device=device)
    assert fh.random.default_rng(0).standard_normal(out=x) is x
    assert x.tolist() == fh.random.default_rng(0, device).standard_normal((2, 3)).tolist()


def test_a_pools_draws_ignore_its_options_and_its_tasks(shared_ctx):
    def draws(pool):
        rng, shapes = fh.random.default_rng(3, pool), fh.arange(1, 301, device=pool)[:, None] * np.ones(150)
        found = [
            *(rng.gamma(shapes), rng.poisson(3, (3, 20_000)), rng.dirichlet(shapes[:70, 0], 999)),
            *(rng.multinomial(shapes.astype(int).T, [0.5, 0.5]), rng.multinomial(99, shapes[:, 0] / 45150)),
            rng.choice(300, 999, p=shapes[:, 0] / 45150),
            *(
                rng.choice(shapes, 9, False, shapes[:, 0] / 45150),
                rng.choice(10**9, 999, False),
                rng.permuted(shapes, axis=0),
            ),
        ]
        assert pool.stats().gathers == {}
        return [x.tobytes() for x in fh.fetch(found)]

    first = draws(shared_ctx.pool(TASK_0, split_bytes=1 << 40))
    assert first == draws(shared_ctx.pool(blocks=7, split_bytes=0)) == draws(shared_ctx.pool(split_bytes=5000))


def test_the_width_of_narrow_integer_bounds_does_not_wrap(device):
    low = fh.full(1000, -100, dtype=fh.int8, device=device)
    draw = fh.random.default_rng(0).uniform(low, -low).numpy()
    assert -100 <= draw.min() < -90 < 90 < draw.max() < 100


def test_no_two_seeds_or_draws_share_a_stream():
    generators = [fh.random.default_rng(seed) for seed in (0, 1, 2, 2**32, 2**64 - 1, 2**64, [1, 2], None, None)]
    assert len({rng.random().item() for rng in generators for _ in range(4)}) == 4 * len(generators)


@pytest.mark.parametrize("name", DRAWS)
def test_the_generators_device_outranks_the_scope(ctx, name):
    with fh.device(TASK_1):
        assert task_of(DRAWS[name](fh.random.default_rng(0))) == TASK_1
        assert task_of(DRAWS[name](fh.random.default_rng(0, TASK_0))) == TASK_0


def test_a_draw_goes_to_its_remote_parameter_or_else_the_default_device(shared_cluster):
    with fh.connect(shared_cluster, default_device=TASK_0, placement="explicit"):
        rng, x = fh.random.default_rng(0), fh.ones(3, device=TASK_1)
        assert task_of(rng.normal(size=2)) == TASK_0
        draws = rng.normal(x), rng.uniform([0, 0, 0], x), rng.integers(fh.astype(x, fh.int64)), rng.permutation(x)
        assert [(task_of(draw), draw.numpy().shape) for draw in draws] == [(TASK_1, (3,))] * 4


def test_a_generator_outlives_its_worker(cluster):
    rng, twin = fh.random.default_rng(3, TASK_0), fh.random.default_rng(3)
    assert rng.random(2).tolist() == twin.random(2).tolist()
    cluster.restart(TASK_0)
    assert rng.random(2).tolist() == twin.random(2).tolist()


def test_the_state_is_two_plain_integers_that_replay_the_draws():
    rng, other = fh.random.default_rng(5), fh.random.default_rng(6)
    rng.normal(size=3)
    state, twin = rng._get_state(), copy.deepcopy(rng)
    assert [(type(part), part) for part in state] == [(int, 5), (int, 1)]
    other._set_state(state)
    assert rng.random(3).tolist() == other.random(3).tolist() == twin.random(3).tolist()


def test_threads_that_share_a_generator_make_each_draw_once(ctx):
    rng, twin = fh.random.default_rng(0, TASK_0), fh.random.default_rng(0)
    with ThreadPoolExecutor(4) as pool:
        draws = fh.fetch(list(pool.map(lambda _: rng.random(), range(400))))
    assert sorted(draws) == sorted(twin.random().item() for _ in range(400))


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda rng: rng.random(-1), ValueError),
        (lambda rng: rng.random(2.5), TypeError),
        (lambda rng: rng.random(2, np.int64), TypeError),
        (lambda rng: rng.normal(0, -1), ValueError),
        (lambda rng: rng.normal(1j), TypeError),
        (lambda rng: rng.normal([1, 2, 3], size=2), ValueError),
        (lambda rng: rng.uniform(1, 0), ValueError),
        (lambda rng: rng.integers(3, 3), ValueError),
        (lambda rng: rng.integers(257, dtype=np.uint8), ValueError),
        (lambda rng: rng.integers(3, dtype=float), TypeError),
        (lambda rng: rng.permutation([1, 2], axis=1), np.exceptions.AxisError),
        (lambda rng: rng.gamma([1, -1]), ValueError),
        (lambda rng: rng.beta([1, 2], [1, 2, 3]), ValueError),
        (lambda rng: rng.poisson([1, 2], 3), ValueError),
        (lambda rng: rng.binomial(np.ones(2), 0.5), TypeError),
        (lambda rng: rng.standard_normal(2, int), TypeError),
        (lambda rng: rng.standard_normal(out=np.zeros(2, np.float32)), TypeError),
        (lambda rng: rng.multinomial(3, [0.9, 0.9, 0]), ValueError),
        (lambda rng: rng.dirichlet(np.ones((2, 2))), ValueError),
        (lambda rng: rng.multivariate_normal([0, 0], np.eye(3)), ValueError),
        (lambda rng: rng.multivariate_normal([0, 0], -np.eye(2), check_valid="raise"), ValueError),
        (lambda rng: rng.choice(0), ValueError),
        (lambda rng: rng.choice(2.5), ValueError),
        (lambda rng: rng.choice(3, 4, replace=False), ValueError),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), ValueError),
        (lambda rng: rng.choice(3, p=[0.5, 0.5]), ValueError),
        (lambda rng: rng.choice(2, 2, False, [1, 0]), ValueError),
    ],
)
def test_a_mistake_raises_at_once_as_in_numpy(device, mistake, kind):
    for rng in (np.random.default_rng(0), fh.random.default_rng(0, device)):
        with pytest.raises(kind):
            mistake(rng)


def test_a_bad_value_in_a_tensor_raises_where_the_draw_is_read(device):
    rng, x = fh.random.default_rng(0), fh.asarray([1, -1], device=device)
    weighted = rng.choice(2, p=x + x * x / 2), rng.choice(2, 2, False, (x + 1) / 2), rng.multinomial(3, x)
    spread = rng.multivariate_normal(x, x * np.eye(2))
    for draw in (rng.normal(0, x), rng.uniform(0, x), rng.integers(x), rng.poisson(x), *weighted, spread):
        with pytest.raises(fh.errors.InvalidArgumentError):
            draw.numpy()


@pytest.mark.parametrize(("seed", "kind"), [(-1, ValueError), (1.5, TypeError)])
def test_a_bad_seed_is_refused(seed, kind):
    with pytest.raises(kind):
        fh.random.default_rng(seed)


def test_the_plain_functions_share_a_seed_and_follow_the_scope(device):
    def draws():
        fh.random.seed(5)
        with fh.device(device):
            return [fh.random.rand(2, 3), fh.random.randn(), fh.random.randint(4, size=99), fh.random.poisson(3, 2)]

    found, rng = draws(), fh.random.default_rng(5, device)
    wanted = [rng.random((2, 3)), rng.standard_normal(), rng.integers(4, size=99), rng.poisson(3, 2)]
    assert {x.device for x in found} == {device}
    assert [x.tolist() for x in found] == [x.tolist() for x in wanted] == [x.tolist() for x in draws()]
    assert set(fh.random.RandomState(0).random_integers(3, size=99).tolist()) == {1, 2, 3}


def test_spawned_generators_differ_and_can_be_spawned_again(device):
    def draws():
        rng = fh.random.default_rng(0, device)
        family = [rng, *rng.spawn(2), *rng.spawn(1)[0].spawn(1)]
        assert {each.random().device for each in family} == {device}
        return [each.random().item() for each in family]

    assert draws() == draws()
    assert len(set(draws())) == 4


def test_seeding_in_a_traced_function_is_refused(device):
    with pytest.raises(fh.errors.InvalidArgumentError, match="outside the function"):
        fh.function(lambda x: fh.random.seed(0) or x)(fh.ones(2, device=device))


def test_a_seed_may_be_a_generator_or_one_of_numpys_sequences():
    rng, children = fh.random.default_rng(0), np.random.SeedSequence(0).spawn(2)
    assert fh.random.default_rng(rng) is rng
    first, second, again = (fh.random.default_rng(seed).random().item() for seed in (*children, children[0]))
    assert first == again != second
    with pytest.raises(TypeError, match="not both"):
        fh.random.default_rng(rng, TASK_0)
