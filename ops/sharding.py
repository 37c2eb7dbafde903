"""How an op runs on split inputs. Its row names a pattern, and the pattern's rule makes a plan.

A rule is a pure function of shapes, split axes and the pool's options. The client uses it to know how each result is
split and whether the op gathers, and every task uses it to pick the same algorithm. Cuts are the tasks' business, since
they may depend on the data.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from farhand.ops import einsum, indexing, random, windows
from farhand.ops.base import Meta, Op, Shape
from farhand.ops.layouts import Options
from farhand.ops.rules import many_axes, shape_of
from farhand.protos import wire

Axis = int | None
Labels = Sequence[Hashable]
SIGNATURE = re.compile(r"(?:\((?:\w+(?:,\w+)*)?\),?)+->(?:\((?:\w+(?:,\w+)*)?\),?)+")
_SMALL = wire.MIB  # So much may always come to one task.
# With whole inputs, these patterns give every task the same bits on any hardware, and the next on like hardware.
_EXACT = frozenset({"view", "reshape", "broadcast", "join", "repeat", "select", "triangle", "corners", "resplit"})
_SAME_IF_ALIKE = frozenset({"elementwise", "reduce", "scan", "create"})


class Call(NamedTuple):
    """An op with what is known of its operands and results."""

    op: Op
    operands: Sequence[Any]  # Metas and scalars.
    axes: Sequence[Axis]  # Each operand's split axis.
    attrs: dict[str, Any]
    results: Sequence[Meta | None]
    options: Options

    @property
    def is_whole(self) -> bool:
        return all(axis is None for axis in self.axes)

    def split_by_size(self) -> list[int]:
        """The indices of the split operands, largest first."""
        split = [index for index, axis in enumerate(self.axes) if axis is not None]
        return sorted(split, key=lambda index: -self.operands[index].nbytes)

    def fresh(self) -> tuple[Axis, ...]:
        return tuple(map(self.options.fresh, self.results))


class Plan(NamedTuple):
    algorithm: str
    results: tuple[Axis, ...]  # The split axes. Whatever an algorithm gives is brought into this layout.
    along: tuple[Axis, ...] = ()  # For each operand, the axis on which it is cut in step with the others.
    natural: tuple[Axis, ...] = ()  # For each result, the axis that those cuts become.

    @property
    def gathers(self) -> bool:
        return self.algorithm == "gather"


class Pattern(NamedTuple):
    rule: Callable[[Call], Plan]
    description: str


PATTERNS: dict[str, Pattern] = {}


def runs_alone(op: Op, plan: Plan, alike: bool) -> bool:
    """Whether each task can run the op as if it were the only one. `alike` says that they all round alike."""
    agrees = op.pattern in _EXACT or (alike and op.pattern in _SAME_IF_ALIKE and not op.plugin)
    return plan.algorithm == "alone" or (plan.algorithm == "whole" and agrees and set(plan.results) <= {None})


def plan(call: Call) -> Plan:
    return pattern_of(call.op).rule(call)


def pattern_of(op: Op) -> Pattern:
    return PATTERNS["batch" if "->" in op.pattern else op.pattern]


def _pattern(name: str, description: str) -> Callable[[Callable[[Call], Plan]], Callable[[Call], Plan]]:
    def register(rule: Callable[[Call], Plan]) -> Callable[[Call], Plan]:
        PATTERNS[name] = Pattern(rule, description)
        return rule

    return register


def _moving(algorithm: str, axis_of: Callable[[Call], Axis]) -> Callable[[Call], Plan]:
    """The rule of an algorithm that takes any layout. `axis_of` is asked only if an operand is split."""

    def rule(call: Call) -> Plan:
        if call.is_whole:
            fresh = call.fresh()
            return Plan("whole" if all(axis is None for axis in fresh) else algorithm, fresh)
        return Plan(algorithm, (axis_of(call),) * len(call.results))

    return rule


@_pattern("gather", "Brings its split inputs to every task, within `gather_bytes`")
def _gathering(call: Call) -> Plan:
    return Plan("whole" if call.is_whole else "gather", call.fresh())


# Ops that work on each slice of some axis alone


def _lengths(call: Call, inputs: Sequence[Labels]) -> dict[Hashable, int]:
    lengths: dict[Hashable, int] = {}
    for labels, x in zip(inputs, call.operands, strict=True):
        lengths |= {label: n for label, n in zip(labels, shape_of(x), strict=True) if n != 1 or label not in lengths}
    return lengths


def _label_of_largest(call: Call, inputs: Sequence[Labels], allowed: Labels) -> Hashable:
    """The label on which the largest operand is split already, among those that are not stretched along it."""
    lengths = _lengths(call, inputs)
    for index in call.split_by_size():
        axis: Any = call.axes[index]
        label: Hashable = inputs[index][axis]
        if label in allowed and call.operands[index].shape[axis] == lengths[label]:
            return label
    return None


def _default_label(call: Call, inputs: Sequence[Labels], allowed: Labels) -> Hashable:
    lengths = _lengths(call, inputs)
    return allowed[call.options.axis_of(tuple([lengths[label] for label in allowed]))] if allowed else None


def _along(call: Call, algorithm: str, inputs: Sequence[Labels], outputs: Sequence[Labels], label: Hashable) -> Plan:
    length = _lengths(call, inputs)[label]
    along = [
        next((axis for axis, own in enumerate(labels) if own == label and shape_of(x)[axis] == length), None)
        for labels, x in zip(inputs, call.operands, strict=True)
    ]
    natural = tuple([list(labels).index(label) if label in labels else None for labels in outputs])
    return Plan(algorithm, natural if label in outputs[0] else call.fresh(), tuple(along), natural)


def _blockwise(call: Call, inputs: Sequence[Labels], outputs: Sequence[Labels], free: Labels) -> Plan:
    """`free` has the labels along which the op treats each slice alone."""
    if (label := _label_of_largest(call, inputs, free)) is None:
        if not free or None in call.results or (call.is_whole and all(axis is None for axis in call.fresh())):
            return _gathering(call)
        label = _default_label(call, inputs, free)
    found, length = _along(call, "blockwise", inputs, outputs, label), _lengths(call, inputs)[label]
    for index in call.split_by_size():
        if inputs[index][call.axes[index]] not in free and found.along[index] != call.axes[index]:  # type: ignore[index]
            # Each task gets whole slices of an operand that was cut across them.
            whole = found.along[index] is None or length < 2
            nbytes = call.operands[index].nbytes // (1 if whole else length)
            if length == 1 or nbytes > max(call.options.gather_bytes, _SMALL):
                return _gathering(call)
    return found


def _from_the_end(ndim: int) -> list[int]:
    return list(range(-ndim, 0))


@_pattern("elementwise", "Each task works on its own blocks. Only rows on which the inputs' cuts differ are moved")
def _elementwise(call: Call) -> Plan:
    inputs = [_from_the_end(len(shape_of(x))) for x in call.operands]
    labels = max(inputs, key=len, default=[])
    return _blockwise(call, inputs, [labels] * len(call.results), labels)


@_pattern("batch", "Each task works on its own matrices or rows. With no batch axis, it gathers")
def _batch(call: Call) -> Plan:
    return _by_signature(call, call.op.pattern)


def _by_signature(call: Call, signature: str) -> Plan:
    ins, outs = (
        [re.findall(r"\w+", core) for core in re.findall(r"\([\w,]*\)", side)] for side in signature.split("->")
    )

    def labelled(cores: list[list[str]], things: Sequence[Any]) -> list[Labels]:
        found: list[Labels] = []
        for core, x in zip(cores, things, strict=True):
            ndim = len(shape_of(x))
            names = core[:ndim]
            found.append([*_from_the_end(ndim - len(names)), *(("core", len(found), at) for at in range(len(names)))])
        return found

    if None in call.results or (len(ins), len(outs)) != (len(call.operands), len(call.results)):
        return _gathering(call)
    # A vector may stand for a matrix, and the results then lack the axis that it lacks.
    lacking = {name for core, x in zip(ins, call.operands, strict=True) for name in core[len(shape_of(x)) :]}
    outs = [[name for name in core if name not in lacking] for core in outs]
    inputs, outputs = labelled(ins, call.operands), labelled(outs, call.results)
    free = [label for label in _lengths(call, inputs) if isinstance(label, int)]
    return _blockwise(call, inputs, outputs, sorted(label for label in free if all(label in each for each in outputs)))


def _on_lines(call: Call, axes: Sequence[int], algorithm: str | None) -> Plan:
    """For an op along `axes` of its one operand. `algorithm` can work across blocks, where there is no other way."""
    x, split, result = call.operands[0], call.axes[0], call.results[0]
    labels = list(range(len(shape_of(x))))
    free = [axis for axis in labels if axis not in axes]
    output = labels if result is None or result.ndim == len(labels) else free
    if algorithm is not None and split in axes:
        return Plan(algorithm, (split,))
    return _blockwise(call, [labels], [output], free) if labels else _gathering(call)


def _axis(call: Call) -> list[int]:
    ndim = len(shape_of(call.operands[0]))
    return list(many_axes(call.attrs["axis"], ndim)) if ndim else []


@_pattern("reduce", "Per block. Along the split axis, the blocks' results are combined in a fixed tree")
def _reduce(call: Call) -> Plan:
    axes = _axis(call)
    return Plan("reduce", call.fresh()) if call.axes[0] in axes else _on_lines(call, axes, None)


@_pattern("scan", "Per block. Along the split axis, one row is carried from task to task")
def _scan(call: Call) -> Plan:
    return _on_lines(call, _axis(call), "scan")


def _across(algorithm: str) -> Callable[[Call], Plan]:
    def rule(call: Call) -> Plan:
        shape, axes = shape_of(call.operands[0]), _axis(call)
        longest = max((n for axis, n in enumerate(shape) if axis not in axes), default=0)
        has_other_axis = bool(axes) and longest > 1 and longest >= min(call.options.blocks, shape[axes[0]])
        found = _on_lines(call, axes, None if has_other_axis else algorithm)
        return _on_lines(call, axes, algorithm) if found.gathers else found

    return rule


_pattern("sort", "Per line, after an all-to-all if the lines are cut. A few long lines take a sample sort")(
    _across("sort")
)
_pattern("fft", "Per line, after an all-to-all if the lines are cut. A few long lines take the four-step FFT")(
    _across("fft")
)
_pattern("softmax", "Per line, after an all-to-all if the lines are cut. A few long lines take two reductions")(
    _across("softmax")
)


def terms(op: Op, shapes: Sequence[Shape], attrs: dict[str, Any]) -> tuple[Sequence[Labels], Labels]:
    """The labels of a product's operands, and of its result."""
    if "subscripts" in attrs:
        inputs, output = einsum.spell_out(attrs["subscripts"], list(map(len, shapes)))
        return list(map(list, inputs)), list(output)
    left, right = (max(len(shape) - 2, 0) for shape in shapes)
    rows, columns = ["row"] * (len(shapes[0]) > 1), ["column"] * (len(shapes[1]) > 1)
    labelled: list[Labels] = [[*_from_the_end(left), *rows, "inner"], [*_from_the_end(right), "inner", *columns]]
    return labelled, [*_from_the_end(max(left, right)), *rows, *columns]


@_pattern(
    "product",
    "Per block of the largest input, with the blocks' products summed in a fixed tree where that axis is contracted. "
    "Another large input passes by in slices",
)
def _product(call: Call) -> Plan:
    inputs, output = terms(call.op, list(map(shape_of, call.operands)), call.attrs)
    label, result = _label_of_largest(call, inputs, list(_lengths(call, inputs))), call.results[0]
    assert result is not None
    if label is None and call.is_whole and call.fresh() == (None,):
        return _gathering(call)
    # Along a contracted axis, a task holds several terms that are each as large as the whole result.
    block = max(getattr(x, "nbytes", 0) for x in call.operands) // call.options.blocks
    if label is None or (label not in output and result.nbytes > max(block, 8 * _SMALL)):
        label = _default_label(call, inputs, output or list(_lengths(call, inputs)))
    return _along(call, "product", inputs, [output], label)


@_pattern(
    "factor",
    "A tall matrix, or for the SVD a wide one, takes a tall-skinny QR. Batches go per matrix. The rest gathers",
)
def _factor(call: Call) -> Plan:
    x, attrs = call.operands[0], call.attrs
    if x.ndim > 2 or call.is_whole:
        cores = ["(a,b)" if result and result.ndim == x.ndim else "(a)" for result in call.results]
        return _by_signature(call, "(m,n)->" + ",".join(cores))
    (short, long), is_wide = sorted(x.shape), x.shape[0] < x.shape[1]
    thin = not attrs.get("full_matrices") and attrs.get("mode") != "complete" and not (is_wide and "mode" in attrs)
    if not (
        thin and long > short > 0 and (long >= 4 * short or short**2 * x.dtype.itemsize <= call.options.gather_bytes)
    ):
        return _gathering(call)
    axes = list(call.fresh())
    if len(axes) > 1:
        axes[-1 if is_wide else 0] = int(is_wide)
    return Plan("tall_qr", tuple(axes))


# Ops that move elements


def _kept_axis(call: Call) -> Axis:
    return call.axes[call.split_by_size()[0]]


def _viewed_axis(call: Call) -> Axis:
    shape, result = call.operands[0].shape, call.results[0]
    assert result is not None
    if 0 in result.shape:
        return call.options.fresh(result)
    attrs = call.attrs
    if "key" in attrs:
        attrs = {"key": indexing.at_zero(attrs["key"])}
    step = windows.Step("index" if "key" in attrs else call.op.name, attrs)
    axes = windows.Window.whole(shape).folded(step, result.shape).axes
    return axes.index(call.axes[0]) if call.axes[0] in axes else call.options.fresh(result)


def _reshaped_axis(call: Call) -> Axis:
    """The axis that begins where the split one does, if it is long enough."""
    x, result, split = call.operands[0], call.results[0], call.axes[0]
    assert result is not None and split is not None
    before, size = windows.c_strides((1, *x.shape[:split]))[0], 1
    for axis, length in enumerate(result.shape):
        if size == before and length >= min(x.shape[split], call.options.blocks) and x.size:
            return axis
        size *= length
    return call.options.axis_of(result.shape) if result.ndim else None


def _broadcast_axis(call: Call) -> Axis:
    x, result, split = call.operands[0], call.results[0], call.axes[0]
    assert result is not None and split is not None
    axis: int = split + result.ndim - x.ndim
    return axis if result.shape[axis] == x.shape[split] else call.options.fresh(result)


def _joined_axis(call: Call) -> Axis:
    axis, result = _kept_axis(call), call.results[0]
    assert axis is not None and result is not None
    if call.op.name == "stack":
        return axis + int(call.attrs["axis"] % result.ndim <= axis)
    return 0 if call.attrs["axis"] is None else axis


def _repeated_axis(call: Call) -> Axis:
    return call.attrs["axis"] if call.axes[0] is None else call.axes[0]


def _selected_axis(call: Call) -> Axis:
    x, *arrays = call.operands
    found, result = indexing.Selection.of(call.attrs["key"], len(shape_of(x)), arrays), call.results[0]
    has_one_list = len(arrays) == found.ndim == 1 and int not in map(type, call.attrs["key"])
    if has_one_list and result and result.size >= 2 * math.prod(shape_of(x)) and call.fresh()[0] == found.at:
        return found.at  # Rows that are repeated move once each, to lie as the arrays do that they will meet.
    if call.axes[0] in found.kept:
        return found.kept[call.axes[0]]
    for array, axis in zip(arrays, call.axes[1:], strict=True):
        if axis is not None and (array.dtype.kind == "b" or array.shape[axis] > 1):
            return found.at + found.ndim - (1 if array.dtype.kind == "b" else array.ndim - axis)
    return found.at if result is None else call.options.fresh(result)


def _fresh_axis(call: Call) -> Axis:
    return call.fresh()[0]


for _name, _axis_of, _description in (
    (
        "view",
        _viewed_axis,
        "Blocks stay where they are. Reversing the split axis, or picking one row of it, moves those rows",
    ),
    (
        "reshape",
        _reshaped_axis,
        "Blocks stay if the split axis does. Otherwise the elements that change task are moved",
    ),
    ("broadcast", _broadcast_axis, "Each task stretches its own blocks"),
    ("join", _joined_axis, "Per block. Along the split axis, rows move to even out the blocks"),
    ("repeat", _repeated_axis, "Each task repeats its own blocks"),
    ("select", _selected_axis, "A mask keeps blocks where they are. Indices go to the tasks that hold their elements"),
    ("scatter", _fresh_axis, "Values go to the tasks that hold their places"),
    ("create", _fresh_axis, "Each task makes its own blocks"),
    ("corners", lambda call: None, "Only the elements that are shown are moved"),
):
    _pattern(_name, _description)(_moving(_name, _axis_of))


@_pattern("random", "Each task draws its own blocks, from a stream for each run of the flat index")
def _random(call: Call) -> Plan:
    # A task needs all of a vector, such as of probabilities, to draw from it.
    for x, axis, core in zip(call.operands[2:], call.axes[2:], random.core_axes(call.attrs.get("name")), strict=False):
        if core and axis is not None and x.shape[-1] * x.dtype.itemsize > max(call.options.gather_bytes, _SMALL):
            return _gathering(call)
    return Plan("random", call.fresh())


@_pattern("triangle", "Each task works on its own blocks")
def _triangle(call: Call) -> Plan:
    return _moving("triangle", lambda call: call.axes[0] if call.operands[0].ndim > 1 else 1)(call)


@_pattern("write", "Values go to the tasks that hold their places, which write in place")
def _write(call: Call) -> Plan:
    return Plan("whole" if call.is_whole else "write", (call.axes[0],))


@_pattern("nonzero", "Each task searches its own blocks")
def _nonzero(call: Call) -> Plan:
    return _moving("nonzero", lambda call: 0)(call)


@_pattern("unique", "A sample sort, and then a comparison of neighbours")
def _unique(call: Call) -> Plan:
    if call.is_whole:
        return _gathering(call)
    return Plan("unique", tuple([0 if result is None else call.axes[0] for result in call.results]))


@_pattern("look up", "Each element goes to the task that holds its part of the sorted table")
def _look_up(call: Call) -> Plan:
    queries = int(call.op.name == "searchsorted")
    if all(axis is None for index, axis in enumerate(call.axes) if index != queries):
        labels = list(range(len(shape_of(call.operands[queries]))))
        inputs: list[Labels] = [
            [(index, axis) for axis in range(len(shape_of(x)))] for index, x in enumerate(call.operands)
        ]
        inputs[queries] = labels
        return _blockwise(call, inputs, [labels], labels)
    return Plan("look up", call.fresh() if call.axes[queries] is None else (call.axes[queries],))


@_pattern("resplit", "An all-to-all, in bounded rounds")
def _resplit(call: Call) -> Plan:
    return Plan("resplit", (call.attrs["axis"],))


@_pattern("map", "The user's function on each block, after an exchange of edge rows")
def _map(call: Call) -> Plan:
    return Plan("map", (None if all(axis is None for axis in call.axes[-call.attrs["count"] :]) else 0,))


for _name, _description in (
    ("once", "On the first task, which gets split inputs whole, within `gather_bytes`. Every task keeps the result"),
    ("save", "Each task writes its own rows. A chunk that several have rows of goes to one of them"),
):
    _pattern(_name, _description)(functools.partial(lambda name, call: Plan(name, (None,)), _name))


@_pattern("load", "Each task reads its own rows. A chunk that several need is read by one of them")
def _load(call: Call) -> Plan:
    return Plan("load", call.fresh())


@_pattern("alone", "Each task on its own")
def _alone(call: Call) -> Plan:
    return _variable(call)._replace(algorithm="alone")


@_pattern("variable", "Each task keeps its own blocks. The tasks agree on an update before any of them applies it")
def _variable(call: Call) -> Plan:
    def axis(result: Meta | None) -> Axis:
        return call.axes[0] if result is not None and result.ndim else None

    return Plan("variable", tuple(map(axis, call.results)))
