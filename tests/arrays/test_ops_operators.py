"""Python's operators and conversions on remote tensors."""

import operator

import numpy as np
import pytest

import farhand as fh

from support import TASK_0, task_of

pytestmark = pytest.mark.usefixtures("shared_ctx")

A = np.array([[5, 2], [3, 7]])
B = np.array([[1, 2], [4, 3]])
ARITHMETIC = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
    "matmul",
]
COMPARISONS = ["lt", "le", "gt", "ge", "eq", "ne"]


def remote(value):
    return fh.asarray(value, device=TASK_0)


def assert_remote(tensor, expected):
    assert task_of(tensor) == TASK_0
    np.testing.assert_array_equal(tensor.numpy(), expected, strict=True)


@pytest.mark.parametrize("name", ARITHMETIC + COMPARISONS)
def test_any_operand_on_either_side_follows_the_tensor(name):
    function = getattr(operator, f"__{name}__")
    assert_remote(function(remote(A), remote(B)), function(A, B))
    for other in [B, B.tolist()] + ([] if name == "matmul" else [2, np.int8(2)]):
        assert_remote(function(remote(A), other), function(A, other))
        assert_remote(function(other, remote(A)), function(other, A))


@pytest.mark.parametrize("function", [abs, operator.neg, operator.pos, operator.invert, lambda x: x.T, lambda x: x.mT])
def test_unary_operators(function):
    values = np.arange(-6, 6).reshape(2, 2, 3)
    assert_remote(function(remote(values)), function(values))


def test_divmod():
    for left, right in ((remote(A), B), (A, remote(B)), (A.tolist(), remote(B))):
        for result, expected in zip(divmod(left, right), divmod(A, B), strict=True):
            assert_remote(result, expected)


@pytest.mark.parametrize("name", ARITHMETIC)
def test_in_place_operators_change_the_tensor_itself(name):
    function = getattr(operator, f"__i{name}__")
    start = A.astype("float32" if name == "truediv" else "int16")
    x = remote(start)
    assert function(x, B) is x
    assert_remote(x, function(start, B))


def test_in_place_operators_keep_shape_and_kind():
    x = remote([1, 2])
    with pytest.raises(TypeError):
        x += 0.5
    with pytest.raises(ValueError):
        x += B
    assert x.tolist() == [1, 2]


def test_other_types_get_their_turn():
    class Other:
        def __radd__(self, left):
            return "mine"

    x = remote(A)
    assert x + Other() == "mine"
    assert operator.eq(x, None) is False
    for mistake in (lambda: x + "a", lambda: None * x, lambda: operator.iadd(x, {}), lambda: hash(x)):
        with pytest.raises(TypeError):
            mistake()


def test_a_ufunc_runs_as_the_op_or_is_refused_by_name():
    x = remote(A)
    assert_remote(np.exp(x), np.exp(A))
    assert_remote(np.maximum(B, x), np.maximum(B, A))
    with pytest.raises(TypeError, match="ufunc isnat does not run"):
        np.isnat(x)


@pytest.mark.parametrize("convert", [bool, int, float, complex, operator.index, len, lambda x: len(list(x))])
@pytest.mark.parametrize("value", [0, 3, 2.5, True, 1j, [[1, 2], [3, 4]], [0, 1]], ids=repr)
def test_conversions_agree_with_numpy(convert, value):
    try:
        expected = convert(np.asarray(value))
    except (TypeError, ValueError) as error:
        with pytest.raises(type(error)):
            convert(remote(value))
    else:
        result = convert(remote(value))
        assert (type(result), result) == (type(expected), expected)


def test_iteration_and_membership():
    x = remote(A)
    assert [row.tolist() for row in x] == A.tolist()
    assert 7 in x
    assert 8 not in x


def test_the_namespace_is_farhand():
    assert remote(A).__array_namespace__() is fh
    with pytest.raises(ValueError, match="1999"):
        remote(A).__array_namespace__(api_version="1999.12")
