"""The ops that the tables and the random programs issue, replayed on split operands."""

import collections
import contextlib
import functools
import warnings
from typing import NamedTuple
from unittest import mock

import numpy as np
import op_rows_nn
from autodiff import gradient_rows, gradient_rows_linalg, gradient_rows_pointwise
from pools.thread_team import Split, perform, same_bits

import farhand as fh
from farhand.client.values import client_place
from farhand.ops.base import REGISTRY
from farhand.ops.layouts import Options, default_cuts
from farhand.protos import forms

import op_rows
import op_rows_linalg
import rows_pointwise
from programs.run import check, on_devices
from support import CLIENT

TABLE = op_rows.TABLE | op_rows_linalg.TABLE | op_rows_nn.TABLE | rows_pointwise.TABLE
ROWS = gradient_rows.ROWS | gradient_rows_linalg.ROWS | gradient_rows.EAGER_ROWS | gradient_rows_pointwise.ROWS
ROUNDED = {"sum", "prod", "mean", "var", "std", "cumulative_sum", "cumulative_prod", "matmul", "einsum"}
ROUNDED |= {"matmul_in_place", "pow_in_place", "nn.softmax", "nn.log_softmax", "nn.sparse_softmax_cross_entropy"}
ROUNDED |= {"ufunc.reduce", "ufunc.accumulate", "ufunc.reduceat", "ufunc.at"}
ROUNDED |= {"nansum", "nanprod", "nanmean", "nanvar", "nanstd", "nancumsum", "nancumprod"}
ROUNDED |= {"sliding_dot", "moving", "rolling"}


class Case(NamedTuple):
    name: str
    operands: list
    attrs: dict


def _copied(operands):
    return [forms.copied(x) if isinstance(x, np.ndarray) else x for x in operands]


@contextlib.contextmanager
def recording():
    """The distinct calls that the client's own device runs, by op."""
    cases, bind = collections.defaultdict(dict), client_place.bind

    def noting(op, attrs, *rest):
        def kernel(*operands):
            if not op.stateful and all(getattr(x, "size", 1) < 5000 for x in operands):
                key = repr([attrs, *[(x.shape, x.dtype.char) if isinstance(x, np.ndarray) else x for x in operands]])
                if key not in cases[op.name]:
                    cases[op.name][key] = Case(op.name, _copied(operands), attrs)
            return bind(op, attrs, *rest)(*operands)

        return kernel

    with mock.patch.object(client_place, "bind", noting), warnings.catch_warnings(action="ignore"), fh.device(CLIENT):
        yield cases


def _tensors(value):
    if isinstance(value, dict):
        return {key: _tensors(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map(_tensors, value))
    return fh.asarray(np.asarray(value)) if isinstance(value, np.ndarray) else value


def call_row(name, call):
    args, options = _tensors(call)
    with contextlib.suppress(Exception):  # Many rows are mistakes.
        if name in ("index", "element", "gather", "assign"):
            args[0].__setitem__(*args[1:]) if name == "assign" else args[0][args[1]]
        else:
            functools.reduce(getattr, name.split("."), fh)(*args, **options)


def record(random, *, calls_per_row, programs):
    with recording() as cases:
        for name, calls in TABLE.items():
            for call in random.sample(calls, min(calls_per_row, len(calls))):
                call_row(name, call)
        for rows in ROWS.values():
            for f, args in random.sample(rows, min(calls_per_row // 4, len(rows))):
                args = _tensors(args)
                sources = [x for x in args if isinstance(x, fh.Tensor) and x.dtype.kind == "f"]
                with fh.GradientTape() as tape:
                    tape.watch(sources)
                    results = f(*args)
                with contextlib.suppress(Exception):
                    tape.gradient(results, sources)
        for dtype in ("int64", "uint16", "complex128"):
            fh.asarray(np.arange(60.0).reshape(3, 5, 4)).view(dtype)
        for seed in range(programs):
            check(seed, on_devices(CLIENT))
    return {name: list(each.values()) for name, each in cases.items()}


def split_somehow(random, x, blocks):
    if not isinstance(x, np.ndarray):
        return x
    if not x.ndim or random.random() < 0.2:
        return Split(x)
    length = x.shape[axis := random.randrange(x.ndim)]
    uneven = (0, *sorted(random.randint(0, length) for _ in range(blocks - 1)), length)
    return Split(x, axis, random.choice([uneven, default_cuts(length, blocks)]))


def plainly(case):
    """The kernel's own results, or its error."""
    try:
        with warnings.catch_warnings(action="ignore"):
            found = REGISTRY[case.name].compute(np, *_copied(case.operands), **case.attrs)
    except Exception as error:
        return error
    return list(map(np.asarray, found if isinstance(found, tuple | list) else [found]))


def _close(found, wanted, inputs, roundings=30):
    arrays = [x for x in (wanted, *inputs) if isinstance(x, np.ndarray) and x.dtype.kind in "fc"]
    scale = max(float(np.max(abs(x[np.isfinite(x)]), initial=1)) for x in arrays)
    tolerance = roundings * max(float(np.finfo(x.dtype).eps) for x in arrays)
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance * scale)


def _compare_factors(case, found, wanted):
    """Their signs are free."""
    left, *middle, right = found
    if middle:
        _close(middle[0], wanted[1], [])
        count = middle[0].shape[-1]
        product = left[..., :count] * middle[0][..., None, :] @ right[..., :count, :]
        _close(right @ right.mT.conj(), wanted[2] @ wanted[2].mT.conj(), [])
    else:
        product = left @ right
        assert np.array_equal(right, np.triu(right), equal_nan=True)
    # The error of a factorisation grows with its longer side: NumPy's own QR of 500 is off by 80 roundings.
    _close(product, case.operands[0].astype(product.dtype), [], max(30, max(product.shape[-2:]) // 2))
    _close(left.mT.conj() @ left, wanted[0].mT.conj() @ wanted[0], [])


def compare(case, found, wanted):
    name = case.name
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
    if name in ("linalg.qr", "linalg.svd"):
        return _compare_factors(case, found, wanted)
    for ours, theirs in zip(found, wanted, strict=True) if not name.startswith("random.") else ():
        if theirs.dtype.kind in "fc" and (name in ROUNDED or name.startswith(("fft.", "linalg."))):
            _close(ours, theirs, case.operands)
        elif name in ("min", "max", "unique") or not case.attrs.get("stable", True):  # Either zero will do.
            if name != "argsort":
                np.testing.assert_array_equal(ours, theirs)
        else:
            assert same_bits(ours, theirs), f"{ours!r} is not {theirs!r}"


def replay(crew, case, random):
    """Runs it in one random layout on two numbers of tasks. Returns the plan, unless the op fails as it should."""
    options = Options(random.choice([1, 4, 4, 7, 7, 64]), random.choice([0, 0, 1 << 20]), 1 << 28)
    given = _copied(case.operands)
    operands = [split_somehow(random, x, options.blocks) for x in given]
    wanted, plan, outcomes = plainly(case), None, []
    for size in random.sample([1, 2, 3, 5], 2):
        try:
            try:
                plan, results = perform(
                    crew, size, options, case.name, operands, case.attrs, random, alike=random.random() < 0.8
                )
            except Exception as error:
                if not isinstance(wanted, Exception) or not isinstance(wanted, type(error)):
                    raise
                continue
            assert not isinstance(wanted, Exception), f"NumPy raises {wanted!r}"
            compare(case, [x.array for x in results], wanted)
            for x, before in zip(given, case.operands, strict=True):
                assert not isinstance(x, np.ndarray) or same_bits(x, before), "an operand has changed"
            for x, y in zip(results, outcomes or results, strict=True):
                assert same_bits(x.array, y.array), "the bits depend on the tasks or the pieces"
                assert x.cuts == y.cuts, "the cuts depend on the tasks"
            outcomes = results
        except BaseException as error:
            error.add_note(f"in {case.name} {case.attrs} on {size} tasks with {options}, {plan}, of {operands}")
            raise
    return plan
