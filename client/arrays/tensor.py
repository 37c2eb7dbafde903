"""Tensors: changeable pointers to values that never change.

A write makes a new value and repoints the tensor, so queued ops and copies keep the old one. A view is its root plus
the steps from there. A write goes to the root, and each view takes its steps again when it is next used.
"""

from __future__ import annotations

import contextlib
import opcode
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from farhand.client.arrays import apply, windowed
from farhand.client.arrays.array import Array
from farhand.client.arrays.indexing import lifted_within, mesh_lines
from farhand.client.arrays.lineage import Lineage, as_path, warn_of_copy
from farhand.client.arrays.operators import Mutation, Operand
from farhand.client.dispatch import copies, scope
from farhand.client.dispatch.record import records
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.values import signatures
from farhand.client.values.value import Symbol, Value, held_only
from farhand.ops import dtypes, in_place, indexing
from farhand.ops.base import REGISTRY, DType, Op, Shape
from farhand.ops.devices import CPU
from farhand.ops.in_place import IN_PLACE
from farhand.ops.indexing import ARRAY, Key
from farhand.ops.strides import packed, reshape_copies
from farhand.ops.windows import Step, Window
from farhand.protos.errors import InvalidArgumentError
from farhand.protos.instructions import MAX_MARKED

_STORE_SUBSCR = opcode.opmap["STORE_SUBSCR"]
_OVERLAPPING = {
    "broadcast_to": "it is a broadcast, whose elements share memory",
    "sliding_window_view": "it is made of sliding windows, whose elements share memory",
}
_ON_ROOT = signatures.freeze({"itself": False, "path": ()})  # The attributes of `x += y`.


class _ViewRef(weakref.ref["Tensor"]):
    """Tensors compare element by element, so a set of references to them must go by identity."""

    __slots__ = ()
    __hash__ = object.__hash__
    __eq__ = object.__eq__


class Tensor(Array, Mutation):
    """An array on some device. Make one with `fh.asarray` or any other function of `fh`."""

    # None in a view whose root has changed, and in a root during a write. The hot path in `apply` reads and sets it.
    __value__: Value | None
    _outline: Value  # Stands in for it then.
    _hidden: Value | None = None  # A root's value during a write.
    _root: Tensor | None = None
    _lineage: Lineage | None = None
    _views: set[_ViewRef] | None = None  # A root's, for those that have a value.
    _copies: set[_ViewRef] | None = None  # A root's, for those that NumPy would have made as copies.
    _read_only = ""  # Why it refuses writes.
    _numpy_scalar: bool | None = (
        None  # Whether NumPy would have a scalar here, if the op that made the value cannot say.
    )

    def __init__(self) -> None:
        raise TypeError("make a tensor with fh.asarray, fh.zeros or another function")

    def _anchor(self) -> Value:
        return self.__value__ or self._outline

    def _operand(self) -> Value:
        if (trace := scope.mode.get().trace) is not None and not self._is_traced():
            return trace.capture(self, self._anchor(), self._present)
        return self.__value__ or self._present()

    def _present(self) -> Value:
        if (value := self.__value__) is not None:
            return value
        if (root := self._root) is None:
            with self._lock():
                return self._unhide()
        assert self._lineage is not None
        with root._lock():
            value, site, active = root._operand(), source_lines.here(), scope.mode.get().records
            # A tape that has been left must still see this, since to the user the view was there all along.
            others = tuple(record for record in records if value in record.tracked and record not in active)
            with scope.overriding(records=active + others) if others else contextlib.nullcontext():
                for name, attrs, operands in self._lineage.steps():
                    value = run_op(REGISTRY[name], [value, *operands], attrs, site)[0]
            root._watch(self)
            self.__value__ = value
        return value

    def _unhide(self) -> Value:
        """A write that was refused or interrupted may have left the value hidden."""
        value = self.__value__ = self.__value__ or self._hidden
        self._hidden = None
        assert value is not None
        return value

    def _is_scalar(self) -> bool:
        anchor = self._anchor()
        if self._read_only or (anchor.meta is not None and anchor.meta.ndim):
            return False
        if self._numpy_scalar is not None:
            return self._numpy_scalar
        op = REGISTRY.get(anchor.op)
        if self._root is not None or op is None or not op.gives_scalars:
            return False
        return anchor.meta is not None or (type(anchor) is not Symbol and not self.shape)

    def _row_parts(self) -> list[tuple[Tensor, Tensor]] | None:
        return None

    def _lock(self) -> threading.RLock:
        """A root's. It keeps two threads' writes to different elements from undoing each other."""
        lock: threading.RLock = self.__dict__.get("_writing") or self.__dict__.setdefault("_writing", threading.RLock())
        return lock

    def _watch(self, view: Tensor) -> None:
        if (views := self._views) is None:
            views = self.__dict__.setdefault("_views", set())
        views.add(_ViewRef(view, views.discard))

    def _forget(self) -> None:
        if (value := self.__value__) is not None:
            self._outline = value.outline()
            self.__value__ = None

    def _forget_views(self) -> None:
        if views := self._views:
            for reference in tuple(views):
                if (view := reference()) is not None:
                    view._forget()
                views.discard(reference)

    def _repoint(self, value: Value) -> None:
        self._forget_views()
        self.__value__ = value
        self._forget_views()  # Those that another thread made from the old value just now.

    def _writable_root(self) -> Tensor:
        if self._read_only:
            raise InvalidArgumentError(
                f"this tensor is read-only: {self._read_only}. Write to fh.asarray(x, copy=True)"
            )
        root = self if self._root is None else self._root
        if (trace := scope.mode.get().trace) is not None and not root._is_traced():
            raise InvalidArgumentError(
                f"{trace.name} writes to a tensor from outside while it is traced. Use an fh.Variable, or return a copy"
            )
        return root

    def _index(self, key: Key, arrays: Sequence[Any]) -> Tensor:
        if len(arrays) > 1 and self._is_split() and (lines := mesh_lines(key, arrays, self.shape)) is not None:
            return self._by_lines(lines, np.broadcast_shapes(*[x.shape for x in arrays]))
        if not all(isinstance(x, Tensor) and x.dtype.kind != "b" and x._is_scalar() for x in arrays):
            result = super()._index(key, arrays)
        elif all(type(part) is int or part == ARRAY for part in key) and len(key) == self.ndim:
            return super()._index(key, arrays)
        else:  # To NumPy they are integers, so this is a view.
            return apply.apply_on(None, indexing.pick, self, *arrays, key=key)
        if ... in key:
            result._numpy_scalar = False
        return result

    def _is_split(self) -> bool:
        return not scope.mode.get().trace and not self._is_traced() and self._operand().axis is not None

    def _by_lines(self, lines: list[Any], shape: Shape) -> Tensor:
        """One axis at a time, since on a pool an index for each element would take many times the result's bytes."""
        result = self[tuple([line if isinstance(line, slice) else slice(None) for line in lines])]
        lists = {axis: line for axis, line in enumerate(lines) if not isinstance(line, slice)}
        for axis in sorted(lists, key=lambda axis: len(lists[axis]) / max(self.shape[axis], 1)):
            result = result[(*[slice(None)] * axis, lists[axis])]
        return wrap((result if lists else result.copy()).reshape(shape)._operand())

    def _assign(self, value: Any, key: Key, arrays: Sequence[Any]) -> None:
        self._check_write(None if arrays else key)
        if self._is_viewed_by(value, key, arrays):
            return  # Python ends `x[i] += y` with `x[i] = x[i]`.
        self._refuse_compiled_swap(value, key)
        self._write(indexing.assign, [apply.as_operand(value)], [apply.as_operand(x) for x in arrays], key=key)

    def _overwrite(self, op: Op, other: Any) -> Tensor:
        if self._root is None and not (self._read_only or self._copies) and self._overwrite_directly(op, other):
            return self
        if self._is_scalar():
            return apply.apply(op, self, other)
        self._check_write(None)
        root, site = self._writable_root(), source_lines.here()
        operands = [] if other is self else [apply.as_operand(other)]  # This may take other roots' locks.
        with root._lock():
            if root._anchor().place.kind == CPU and not root._is_watched([root._operand(), *operands]):
                self._meta()
                self._write(IN_PLACE[op], operands, [], itself=other is self)
                return self
            root._absorb_watched_views()
            place, own = self._anchor().place, self._meta()
            result = wrap(run_op(op, [self._operand(), *(operands or [self._operand()])], {}, site, place)[0])
            in_place.check_target(op.name, result.shape, result.dtype, own)
            if result.dtype != own.dtype:
                result = wrap(run_op(dtypes.astype, [result._operand()], {"dtype": own.dtype}, site, place)[0])
            if root is self:
                self._numpy_scalar = False
                self._repoint(result._operand())
            else:
                self._write(indexing.assign, [result._operand()], [], key=(...,))
        return self

    def _overwrite_directly(self, op: Op, other: Any) -> bool:
        """The hot path of `x += y`, for a root and a call seen before. Returns whether it has queued the op."""
        if scope.mode.get().watched or other is self:
            return False
        kind = type(other)
        with self._lock():
            # Values are named only in this list, since any other reference would count as a reader.
            arguments: list[Any] = [self.__value__, other.__value__ if kind is Tensor else other]
            if arguments[0] is None or (known := arguments[0].meta) is None or not known.ndim:
                return False
            place = arguments[0].place
            if kind is Tensor and arguments[1] is not None and arguments[1].place is place:
                key, given = arguments[1].meta, arguments[1].id
            elif kind is float or kind is int:
                key, given = signatures.key_of(other), other
            else:
                return False
            signature, session = signatures.cached.get((IN_PLACE[op], _ON_ROOT, known, key)), place.direct
            if signature is None or session is None or session.queue.qsize() >= session.room:
                return False
            site, last_use = source_lines.here(), self._last_uses(arguments)
            self._repoint(apply.queue_directly(place, session, signature, site, last_use, arguments[0].id, given))
            self._hidden = None
        return True

    def _write(self, op: Op, operands: list[Any], indices: list[Any], **attrs: Any) -> None:
        """Runs an in-place op on the root, with the way from there to here as `path`. It empties both lists."""
        root = self._writable_root()
        with root._lock():
            root._absorb_watched_views()
            attrs["path"], picks = as_path(self._lineage)
            arguments = [root._operand(), *operands, *picks, *indices]
            operands.clear()
            indices.clear()
            if root._numpy_scalar is None and arguments[0].meta is not None and not arguments[0].meta.ndim:
                root._numpy_scalar = root._is_scalar()
            last_use = 0
            if not root._is_watched(arguments):
                if arguments[0].place.direct is not None and not scope.mode.get().watched:
                    arguments += self._lift_integers(attrs)
                last_use = root._last_uses(arguments)
            root._repoint(run_op(op, arguments, attrs, source_lines.here(), last_use=last_use)[0])
            root._unhide()

    def _lift_integers(self, attrs: dict[str, Any]) -> list[int]:
        """Makes operands of the integers in a write's key, or in the one key that leads here, if they are in bounds."""
        path, known = attrs["path"], self._anchor().meta
        if "key" in attrs and not path and known is not None:
            attrs["key"], integers = lifted_within(known, attrs["key"])
            return integers
        if "key" not in attrs and len(path) == 1 and path[0][0] == "index":
            form, integers = indexing.lifted(dict(path[0][1])["key"])
            attrs["path"] = (("index", (("key", form),)),)
            return integers
        return []

    def _is_watched(self, arguments: list[Any]) -> bool:
        """Whether a trace or a tape has to see a write with these operands."""
        mode = scope.mode.get()
        if mode.trace is not None or mode.bindings is not None:
            return True
        seen = [*arguments, *(view.__value__ for view in self._live_views())] if mode.records else ()
        return any(tape.tracks(seen) for tape in mode.records)

    def _last_uses(self, arguments: list[Any]) -> int:
        """The marks for a write to this root, whose value comes first: those values that nothing else can reach."""
        # Hidden first, so that no other thread takes it between the count and the write.
        self._outline = Value(arguments[0].place, arguments[0].meta, 0, arguments[0].op, arguments[0].site)
        self._hidden = arguments[0]
        self.__value__ = None
        self._forget_views()
        copies.cede(arguments[0])
        marks = 0
        for index in range(1, min(len(arguments), MAX_MARKED)):
            marks |= held_only(arguments, index) << index
        if held_only(arguments, 0, besides=1):
            (arguments[0].same or arguments[0]).copies = None  # They would outlast the content that they are of.
            marks |= 1
        return marks

    def _absorb_watched_views(self) -> None:
        """Writes each view that a tape watches back into this root, so that after a write it still leads there."""
        if tapes := scope.mode.get().records:
            for view in self._live_views():
                if not view._read_only and any(view.__value__ in record.watched for record in tapes):
                    path, picks = as_path(view._lineage)
                    operands, attrs = [self._operand(), view.__value__, *picks], {"path": path, "key": (...,)}
                    self.__value__ = run_op(indexing.assign, operands, attrs, source_lines.here())[0]

    def _live_views(self) -> list[Tensor]:
        return _living(self._views)

    def _is_viewed_by(self, other: Any, key: Key, arrays: Sequence[Any]) -> bool:
        if type(other) is not Tensor or other._lineage is None or other._root is not self._writable_root():
            return False
        name, attrs, operands = other._lineage.step
        if other._lineage.before is not self._lineage or name not in ("index", "pick") or attrs["key"] != key:
            return False
        return all(getattr(x, "__value__", None) is seen for x, seen in zip(arrays, operands, strict=True))

    def _check_write(self, key: Key | None) -> None:
        """Warns if a write to `self[key]` reaches a living tensor that it would not reach in NumPy."""
        if self._read_only or not (reshaped := _living((self if self._root is None else self._root)._copies)):
            return
        own = self._lineage and self._lineage.copy
        others = [x._lineage for x in reshaped if x._lineage is not None and x._lineage.copy is not own]
        # Each view holds its root, so any further reference is the user's, or that of a view of the root itself.
        if own is not None and _references_to_root(self) > _ONE_VIEW + len(reshaped) - 1:
            return warn_of_copy(through=True)
        written = Window.whole(self.shape) if self._lineage is None else self._lineage.window()
        if written is not None and key is not None:
            shape = indexing.indexed_shape(self.shape, key)
            written = written.then(Step("index", {"key": key}), shape)
        if any(written is None or (seen := x.window()) is None or seen.may_overlap(written) for x in others):
            warn_of_copy(through=own is not None)

    def _refuse_compiled_swap(self, value: Any, key: Key) -> None:
        """NumPy's `shuffle` does `x[i], x[j] = x[j], x[i]` to what is not its own array, which loses a row of views."""
        if type(value) is not Tensor or value._lineage is None or len(key) != 1 or type(key[0]) is not int:
            return
        root, site, frame = self._writable_root(), source_lines.here(), sys._getframe(3)
        if value._root is not root or frame.f_code.co_code[frame.f_lasti] == _STORE_SUBSCR:
            return
        rows = [x._lineage for x in root._live_views() if x._anchor().site == site == value._anchor().site]
        if any(x is not None and x.before is self._lineage and x.step.attrs.get("key") == key for x in rows):
            raise TypeError(
                "compiled code, such as NumPy's shuffle, is swapping rows of this tensor through views, which would "
                "lose one of them. Use x[...] = x[rng.permutation(len(x))]"
            )

    def fill(self, value: Operand, /) -> None:
        """Writes `value` to every element, as `self[...] = value` does."""
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, *, stable: bool | None = None) -> None:
        """Sorts in place, as NumPy's method does. `fh.sort` gives a sorted copy."""
        self[...] = self._call("sort", axis=axis)

    def __copy__(self) -> Tensor:
        """A tensor that can be written to independently, on the same device."""
        return self.to_device(self.device)

    def __deepcopy__(self, memo: object) -> Tensor:
        """The same as `copy.copy` gives."""
        return self.__copy__()


FROM_VARIABLE = "it was read from a variable, which changes only through its own methods"


def wrap(value: Value) -> Tensor:
    """A tensor that points to `value`."""
    tensor = object.__new__(Tensor)
    tensor.__value__ = value
    return tensor


def read_only(tensor: Tensor, why: str) -> Tensor:
    """Makes it refuse writes."""
    tensor._read_only = why
    return tensor


def make_view(view: Tensor, parent: object, op: Op, attrs: dict[str, Any], operands: Sequence[Any]) -> None:
    """Ties a new tensor to its parent. `operands` begins with the parent's value that it was computed from."""
    seen, made = operands[0], view._anchor().meta
    if seen.windows is not None or op.name == "sliding_window_view":
        windowed.note(view._anchor(), seen, op, attrs)
    if not isinstance(parent, Tensor):
        view._read_only = FROM_VARIABLE
        return
    if op.name in _OVERLAPPING:
        view._read_only = _OVERLAPPING[op.name]
    elif parent._read_only:
        view._read_only = parent._read_only
    if (known := seen.meta) is not None and not known.ndim and parent._is_scalar():
        view._numpy_scalar = op.name not in ("index", "broadcast_to")
        return  # NumPy makes a new array of a scalar.
    root = view._root = parent if parent._root is None else parent._root
    lineage = view._lineage = Lineage(parent._lineage, Step(op.name, attrs, operands[1:]), known, made)
    if op.name == "reshape" and known is not None and made is not None:
        # Windows that take writes are a result which NumPy would have laid out in full.
        is_result = seen.windows is not None and not parent._read_only
        if reshape_copies(packed(known) if is_result else known, made.shape):
            lineage.copy = object()
    if lineage.copy is not None:
        _note_copy(view, root)
    root._watch(view)
    if parent.__value__ is not seen and type(seen) is not Symbol:  # Another thread wrote in between.
        view._forget()


def reinterpreted(parent: Any, op: Op, dtype: DType) -> Tensor:
    """The result of an op that reads the bytes as another dtype. As a view is, it is taken again after a write."""
    seen, attrs = apply.as_operand(parent), {"dtype": dtype}
    if {parent.dtype.kind, dtype.kind} <= {"f", "c"} and any(x.tracks([seen]) for x in scope.mode.get().records):
        raise TypeError("a view as another dtype has no gradient. Use .real, .imag or astype, or fh.stop_gradient")
    view = wrap(run_op(op, [seen], attrs, source_lines.here())[0])
    make_view(view, parent, op, attrs, [seen])
    return read_only(view, "it shows the bytes of another dtype")


def as_ravelled(view: Tensor) -> Tensor:
    """Notes that this reshape stands for NumPy's `ravel`, which copies all that is not in C order."""
    lineage, root = view._lineage, view._root
    if lineage is not None and root is not None and lineage.given is not None and lineage.given.strides is not None:
        if lineage.copy is None:
            _note_copy(view, root)
        lineage.copy = object()
    return view


def _note_copy(view: Tensor, root: Tensor) -> None:
    reshaped = vars(root).setdefault("_copies", set())
    reshaped.add(_ViewRef(view, reshaped.discard))


def _living(references: set[_ViewRef] | None) -> list[Tensor]:
    return [view for reference in tuple(references) if (view := reference()) is not None] if references else []


def _references_to_root(view: Any) -> int:
    return sys.getrefcount(view._root)


def is_scalar(x: object) -> bool:
    """Whether NumPy would have a scalar here, which `+=` replaces and an index takes as an integer."""
    return isinstance(x, Tensor) and x._is_scalar()


def as_scalar(tensor: Tensor, scalar: bool = True) -> Tensor:
    """Says what a new tensor is to NumPy, if it has no axes."""
    if (known := tensor._anchor().meta) is not None and not known.ndim:
        tensor._numpy_scalar = scalar
    return tensor


def covered_root(x: object) -> Value | None:
    """The root's value, if `x` is a view of all of its elements. A trace cannot know what it will be fed."""
    if not isinstance(x, Tensor) or x._root is None or type(root := x._root._anchor()) is Symbol:
        return None
    own = x._anchor().meta
    return root if own is not None and root.meta is not None and own.size == root.meta.size else None


def is_view(tensor: Tensor) -> bool:
    return tensor._root is not None


def write_at(tensor: Tensor, op: Op, value: Any, key: Key, arrays: Sequence[Any], **attrs: Any) -> None:
    """Changes the tensor by an op that takes the operands and attributes of `indexing.assign`."""
    tensor._check_write(None)
    tensor._write(op, [apply.as_operand(value)], [apply.as_operand(x) for x in arrays], key=key, **attrs)


def outdate_views(root: Tensor, keep: Callable[[Value | None], bool]) -> None:
    """Has its views take their steps again when they are next used, except those whose value is to `keep`."""
    for view in root._live_views():
        if not keep(view.__value__):
            view._forget()


def last_used(tensor: Tensor) -> Value:
    """The value that ops last saw in this tensor, if something still holds it."""
    if tensor.__value__ is None and tensor._root is not None and tensor._outline.original is not None:
        return tensor._outline.original() or tensor._outline
    return tensor._anchor() if tensor._is_traced() else tensor._operand()


def row_parts(tensor: Tensor) -> list[tuple[Tensor, Tensor]] | None:
    """(rows, values) pairs, if the tensor is known to be zero elsewhere."""
    return tensor._row_parts()


_ONE_VIEW = _references_to_root(SimpleNamespace(_root=object()))
