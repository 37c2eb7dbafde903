"""How much of NumPy runs on tensors, and that docs/arrays.md says so truly."""

import inspect
import pickle
import re

import numpy as np
import pytest
from numpy.testing import overrides
from test_scipy import cases

import farhand as fh
from farhand._numpy import TRANSLATIONS, arranging, missing, pointwise, standard, statistics
from farhand.client.arrays import tree

from support import ROOT

X = np.array([[4.25, -1.5, 3.0], [0.0, 7.75, 3.0], [2.5, 1.0, -6.125], [9.0, 0.5, 2.0]])
PAGE = (ROOT / "docs" / "arrays.md").read_text(encoding="utf-8")
NUMPYS_PARAMETERS = """
xp.sum(x, 0); xp.std(x, 1, None, None, 1); xp.argmax(x, 0); xp.count_nonzero(x, 1); xp.sort(x, 0, 'stable')
xp.argsort(x, kind='stable'); xp.squeeze(x[None]); xp.flip(x, 0); xp.roll(x, 1, 0); xp.repeat(x, 2, 0); xp.tril(x, -1)
xp.take(x, [1, 9], 0, mode='wrap'); xp.take_along_axis(x, x[0].argsort(), axis=None); xp.tile(x, reps=2)
xp.stack([x, x], 1); xp.concat([x, x], 1); xp.permute_dims(x); xp.reshape(x, (3, 4), 'F'); xp.tensordot(x, x.T, 1)
xp.clip(x, a_min=0, a_max=3); xp.isin(x, [3], False, True); xp.meshgrid(x[0], x[1], sparse=True); xp.asarray(x, int)
xp.zeros((2, 3), int); xp.ones(2, 'float32'); xp.eye(2, 3, 1); xp.arange(1, 5, 2, float); xp.linspace(0, 1)
xp.linspace(x[0], 9, 3); xp.linspace(0, 1, 3, retstep=True); xp.full((2, 3), x[0]); xp.full((2, 2), [1, 2], 'int8')
xp.full_like(x, [1, 2, 3]); xp.zeros_like(x, int); xp.ones_like(x, order='F'); xp.broadcast_to(x, (2, 4, 3), True)
xp.cumulative_sum(x, axis=0, out=xp.zeros_like(x)); xp.emath.sqrt(x); xp.emath.power(x, 0.5); xp.emath.arccos(x / 9)
xp.fft.fft(x, 8, 0); xp.fft.rfftn(x, (4, 2), (0, 1)); xp.fft.fftshift(x, 0); xp.fft.fftfreq(4, 0.1)
xp.linalg.svd(c, False, False); xp.linalg.eigvalsh(c, 'U'); xp.linalg.pinv(c, 0.5); xp.linalg.matrix_rank(c, 9)
x.ravel('F'); x.flatten('F'); x.reshape(3, 4, order='F'); x.copy('F'); x.copy('K'); x.astype('complex128', 'C', 'safe')
"""


@pytest.fixture(scope="module")
def pool(shared_ctx):
    return shared_ctx.pool(blocks=3, split_bytes=0, gather_bytes=0)


def table(heading):
    """For each row of the table that has this first heading, the row's title and the code in each cell."""
    [rows] = re.findall(rf"^\| {re.escape(heading)} \|.*\n\|-.*\n((?:\|.*\n)+)", PAGE, re.MULTILINE)
    return [(row, *[re.findall("`(.+?)`", cell) for cell in row.split("|")[1:-1]]) for row in rows.splitlines()]


def listed(title):
    return {name for row, _, names in table("Kind | Names") if row.startswith(f"| {title}") for name in names}


def evaluated(expression, x, xp=np):
    return eval(expression, {"np": np, "fh": fh, "xp": xp, "x": x, "c": xp.stack([x[:3], x[1:], 2 * x[:3]])})


def lacking(theirs, ours):
    return {name for name in dir(theirs) if not name.startswith("_") and not hasattr(ours, name)}


def offered():
    """NumPy's functions that ask a tensor, by their names, less those for strings and records."""
    named = {f"{f.__module__}.{f.__name__}" for f in overrides.get_overridable_numpy_array_functions()}
    return {name.removeprefix("numpy.") for name in named if not re.search(r"strings|char|recfunctions|\._", name)}


def test_the_functions_that_the_page_lists_are_just_those_refused():
    ufuncs = {name for name in lacking(np, fh) if isinstance(getattr(np, name), np.ufunc)}
    refused = (offered() - TRANSLATIONS.keys() - {"in1d"}) | ufuncs  # NumPy 2.4 has dropped `in1d`.
    assert refused == listed("Functions") - {"print(x)", "fh.save"}


def test_no_function_is_written_twice():
    chapters = (arranging, missing, pointwise, standard, statistics)
    assert sum(len({*each.TRANSLATIONS, *getattr(each, "__all__", ())}) for each in chapters) == len(TRANSLATIONS)


def test_the_attributes_that_the_page_lists_are_just_those_missing():
    assert lacking(np.ndarray, fh.Tensor) - {"itemset", "newbyteorder", "ptp"} == listed("Attributes")
    assert lacking(np.random.Generator, fh.random.Generator) == listed("Methods")


def test_each_function_that_runs_as_numpys_is_farhands_too():
    about_types = {"common_type", "einsum_path", "may_share_memory", "shares_memory"}
    assert {name for name in TRANSLATIONS if "." not in name and not hasattr(fh, name)} == about_types
    assert lacking(np.linalg, fh.linalg) | lacking(np.fft, fh.fft) == {"LinAlgError", "test"}


@pytest.mark.parametrize("expression", [call for _, [call], _ in table("Call")])
def test_a_call_that_the_page_lists_is_refused(pool, expression):
    with pytest.raises((TypeError, ValueError, fh.errors.UnimplementedError)):
        evaluated(expression, fh.asarray(X, device=pool))


@pytest.mark.parametrize(("fetches", "stays"), [(*one, *other) for _, one, other in table("Call that fetches")])
def test_a_call_that_fetches_has_an_equal_that_does_not(device, fetches, stays):
    fetched, stayed = (evaluated(each, fh.asarray(X, device=device)) for each in (fetches, stays))
    assert isinstance(fetched, np.ndarray)
    assert stayed.device == fh.asarray(X, device=device).device
    np.testing.assert_allclose(stayed.numpy(), fetched)


@pytest.mark.parametrize("expression", cases(NUMPYS_PARAMETERS))
def test_a_function_of_the_standard_takes_numpys_parameters(pool, expression):
    with fh.device(pool):
        results = tree.leaves(evaluated(expression, fh.asarray(X), fh))
    assert {x.device for x in results} == {pool}
    for found, wanted in zip(fh.fetch(results), tree.leaves(evaluated(expression, X)), strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-12, strict=True)
    assert pool.stats().gathers == {}


def test_such_a_function_keeps_its_signature_its_errors_and_its_pickle(pool):
    x = fh.asarray(X, device=pool)
    assert list(inspect.signature(fh.sort).parameters) == ["x", "axis", "descending", "stable"]
    assert pickle.loads(pickle.dumps(fh.sort)) is fh.sort
    with pytest.raises(TypeError, match="unexpected keyword argument 'sideways'"):
        fh.sort(x, sideways=True)
    with pytest.raises(TypeError, match="casting='safe'"):
        x.astype(int, casting="safe")


def test_questions_about_dtypes_have_numpys_answers(pool):
    x = fh.asarray(X, dtype="float32", device=pool)
    assert np.common_type(x, np.ones(1, "complex64")) is np.complex64
    assert (np.can_cast(x, "float16"), fh.can_cast(x, "float16", "same_kind")) == (False, True)
    assert np.emath.sqrt(x).dtype == np.complex64
