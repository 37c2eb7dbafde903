"""Ops on sliding windows, done on the array underneath, so that they take its time and memory and not the windows'.

An elementwise op on windows gives the windows of that op's result. A reduction of each window is one `moving` op.
Neither is done while a tape or a trace looks on, since those have to see the ops that the program named.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand.client.dispatch import scope
from farhand.client.dispatch.run import run_op
from farhand.client.values.value import Value
from farhand.cluster.specs.device import POOL
from farhand.ops import dtypes
from farhand.ops.base import REGISTRY, Op, Shape
from farhand.ops.extended.missing_windows import moving, sliding_window_view
from farhand.ops.rules import many_axes
from farhand.ops.windows import FOLDED, Step, Window

# These copy or move what they are given, except the last, which could fail for an element that no window shows.
_AS_THEY_ARE = frozenset({"copy", "identity", "move", "stop_gradient", "nn.check_numerics"})
_EXACT = frozenset({"min", "max", "nanmin", "nanmax", "all", "any"})
_ROUNDING = frozenset({"sum", "mean", "var", "std", "nansum", "nanmean", "nanvar", "nanstd"})


class Windows(NamedTuple):
    """How a value comes from the array underneath."""

    base: Value
    window: Shape
    axes: Shape
    seen: Window  # The views that have been taken of the windows since.

    @property
    def form(self) -> tuple[Any, ...]:
        return self[1:]

    def over(self, base: Value, site: int) -> Value:
        """The same windows of another array of that shape."""
        [value] = run_op(sliding_window_view, [base], {"window": self.window, "axes": self.axes}, site)
        value = _viewed(value, self.seen, site)
        value.windows = self._replace(base=base)
        return value


def _viewed(value: Value, seen: Window, site: int) -> Value:
    for name, attrs, _ in seen.steps():
        [value] = run_op(REGISTRY[name], [value], attrs, site)
    return value


def note(view: Value, parent: Value, op: Op, attrs: dict[str, Any]) -> None:
    """For a view of windows, or for the windows themselves. It passes over those that show few elements twice."""
    if view.meta is None or parent.meta is None or scope.mode.get().watched:
        return
    if op is sliding_window_view:
        found = Windows(parent, attrs["window"], attrs["axes"], Window.whole(view.meta.shape))
    elif op.name in FOLDED and view.meta.size:
        found = parent.windows._replace(seen=parent.windows.seen.folded(Step(op.name, attrs), view.meta.shape))
    else:
        return
    if found.base.meta is not None and view.meta.size > found.base.meta.size:
        view.windows = found


def windows_of(value: Value) -> Windows | None:
    found: Windows | None = None if scope.mode.get().watched else value.windows
    return found


def underneath(op: Op, operands: Sequence[Any], attrs: dict[str, Any], site: int) -> Value | None:
    """The result of an op with windows among its operands. None if it has to run on the windows themselves."""
    arrays = [x for x in operands if isinstance(x, Value) and (x.meta is None or x.meta.ndim)]
    found = windows_of(arrays[0])
    if found is None or op.plugin or any(x.windows is None or x.windows.form != found.form for x in arrays):
        return None
    is_elementwise = op.pattern == "elementwise" and op.name not in _AS_THEY_ARE
    metas: list[Any] = [x.meta if isinstance(x, Value) else x for x in operands]
    if op.infer is None or not (is_elementwise or op.name in _EXACT or op.name in _ROUNDING):
        return None
    result: Any = op.infer(*metas, **attrs)  # Not through the cache, which would put the call on the hot path.
    shape, dtype = result
    if is_elementwise:
        if op.name == "pow" and dtype.kind in "iu" and isinstance(operands[1], Value):  # So could this.
            return None
        bases = [x.windows.base if isinstance(x, Value) and x.windows else x for x in operands]
        return found.over(run_op(op, bases, attrs, site)[0], site)
    # A named task's sums have NumPy's bits. Products of complex numbers round by how their arrays are cut.
    may_round = found.base.place.device.type == POOL and metas[0].dtype.kind != "c"
    if shape and (op.name in _EXACT or dtype.kind in "iu" or may_round):
        return _reduced(found, op.name, dict(attrs), site)
    return None


def _reduced(found: Windows, name: str, attrs: dict[str, Any], site: int) -> Value | None:
    seen, ndim = found.seen, len(found.seen.base) - len(found.window)
    reduced, keepdims = many_axes(attrs.pop("axis"), len(seen.axes)), attrs.pop("keepdims")
    if {seen.axes[axis] for axis in reduced} != set(range(ndim, len(seen.base))):
        return None
    if seen.picks[ndim:] != tuple(map(range, found.window)):
        return None
    [value] = run_op(moving, [found.base], {"name": name, "window": found.window, "axes": found.axes, **attrs}, site)
    axes = [None if at in reduced else axis for at, axis in enumerate(seen.axes) if keepdims or at not in reduced]
    shown = _viewed(value, Window(seen.base[:ndim], seen.picks[:ndim], tuple(axes)), site)
    return value if shown is value else run_op(dtypes.copy, [shown], {"order": "K"}, site)[0]
