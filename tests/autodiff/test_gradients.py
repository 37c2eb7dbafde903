"""Every op's gradient against central differences, to second order, eagerly and under both engines."""

import gradient_rows
import gradient_rows_arranging
import gradient_rows_linalg
import gradient_rows_missing
import gradient_rows_pointwise
import gradient_rows_statistics
import numpy as np
import pytest

import farhand as fh
from farhand.client.arrays import tree
from farhand.ops.base import NOT_DIFFERENTIABLE, REGISTRY

ROWS = gradient_rows.ROWS | gradient_rows_linalg.ROWS | gradient_rows_pointwise.ROWS
ROWS |= gradient_rows_statistics.ROWS
ROWS |= gradient_rows_missing.ROWS
ROWS |= gradient_rows_arranging.ROWS
EAGER_ROWS = gradient_rows.EAGER_ROWS


def floats(nested):
    return [leaf for leaf in tree.leaves(nested) if isinstance(leaf, fh.Tensor) and leaf.dtype.kind == "f"]


def gradient_of(f):
    """The gradients of a curved, unevenly weighted sum of the results, so that a rule's `g` is no constant."""

    def gradient(*args):
        with fh.GradientTape() as tape:
            tape.watch(floats(args))
            terms = [np.cos(np.arange(y.size), dtype=y.dtype).reshape(y.shape) * y * (y + 3) for y in floats(f(*args))]
        found = tape.gradient(terms, floats(args))
        return [fh.zeros_like(x) if g is None else g for g, x in zip(found, floats(args), strict=True)]

    return gradient


def check(f, args, engines):
    args = [fh.asarray(arg) if isinstance(arg, np.ndarray | np.generic) else arg for arg in args]
    first = gradient_of(f)
    fh.testing.check_gradients(f, args)
    fh.testing.check_gradients(first, args, atol=1e-5)

    def both_orders(*args):
        return [*first(*args), *gradient_of(first)(*args)]

    expected = fh.fetch(both_orders(*args))
    for engine in engines:
        for found, wanted in zip(fh.fetch(fh.function(both_orders, engine=engine)(*args)), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-9, atol=1e-9, equal_nan=False, err_msg=engine)


def check_rows(name, which=slice(None)):
    for table, engines in ((ROWS, ["graph", "optimized"]), (EAGER_ROWS, [])):
        for number, (f, args) in list(enumerate(table.get(name, [])))[which]:
            try:
                check(f, args, engines)
            except BaseException as error:
                error.add_note(f"in row {number} of {name}, at {args}")
                raise


@pytest.mark.parametrize("name", ROWS | EAGER_ROWS)
def test_gradient_agrees_with_central_differences(name):
    check_rows(name)


def test_every_op_declares_a_gradient_and_every_gradient_has_a_row():
    ops = [op for op in REGISTRY.values() if not (op.stateful or op.plugin) and op.name != "corners"]
    assert [op.name for op in ops if op.gradient is None] == []
    differentiable = {op.name for op in ops if op.gradient is not NOT_DIFFERENTIABLE}
    assert differentiable - ROWS.keys() - EAGER_ROWS.keys() - gradient_rows_linalg.REFUSED == set()


@pytest.mark.parametrize("name", [name for name in gradient_rows.ROWS if not name.startswith("random.")])
def test_a_row_issues_its_op_and_float32_stays_narrow_throughout(name):
    f, args = ROWS[name][0]
    narrow = [fh.asarray(arg, dtype=np.float32 if arg.dtype.kind == "f" else None) for arg in args]
    nodes = fh.function(gradient_of(f), engine="graph").trace(*narrow).nodes
    assert name in {node.op for node in nodes}
    assert [node.op for node in nodes if any(slot.dtype == np.float64 for slot in node.outputs)] == []
