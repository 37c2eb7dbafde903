"""Values, which never change."""

from __future__ import annotations

import enum
import itertools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

from farhand.ops.base import DType, Meta, Shape, Strides
from farhand.protos.errors import Error, Failure

if TYPE_CHECKING:
    from farhand.client.values.place import Place
    from farhand.client.values.tracer import Tracer

# Handles, pins and requests share one series in the process, so no number ever means two things.
next_id = itertools.count(1).__next__


class Role(enum.Enum):
    """How an operand counts in placement."""

    TENSOR = enum.auto()
    VARIABLE = enum.auto()
    HOST = enum.auto()  # A NumPy array or a list, which follows the tensors.


class Value:
    """One result. A remote one is freed when this object dies.

    Python looks a finalizer up through descriptors, so a slot gives each value its own. A remote one's is its queue's
    `put`, bound to its id. That is C code, so it cannot deadlock or swallow a Ctrl-C.
    """

    __slots__ = ("__del__", "__dict__", "__weakref__", "id", "meta", "op", "place", "site")

    # Few values need these, so they cost nothing until they are set.
    role = Role.TENSOR
    data: Any = None  # On the client: an array, a variable's handle, a Failure, or a Future of an array or Failure.
    copies: dict[Place, Remembered] | None = None
    original: weakref.ref[Value] | None = None  # The value that this is a remembered copy or an outline of.
    same: Value | None = None  # In an alias, the value that owns the content and the copies.
    is_code = False  # Every task of a pool needs all of such bytes.
    axis: int | None = None  # On a pool, the one along which it is split.
    windows: Any = None  # For sliding windows, how they come from the array underneath.
    dtype: DType | None = None  # While `meta` is unknown.
    order: Callable[[Shape], Strides] | None = None  # Likewise, on a pool: the strides that NumPy would give it.

    def __init__(self, place: Place, meta: Meta | None, id: int = 0, op: str = "", site: int = 0) -> None:
        self.place = place
        self.meta = meta  # None until the worker has told a shape that depends on the data.
        self.id = id
        self.op = op
        self.site = site
        self.__del__: Callable[[], object] = tuple

    def alias(self) -> Value:
        """The same content under another identity, which is what tapes go by. No task hears of it."""
        alias = Value(self.place, self.meta, self.id, self.op, self.site)
        alias.same, alias.data, alias.dtype = self.same or self, self.data, self.dtype
        if self.axis is not None:
            alias.axis = self.axis
        if self.order is not None:
            alias.order = self.order
        if self.windows is not None:
            alias.windows = self.windows
        return alias

    def outline(self) -> Value:
        """Its place, shape and dtype, without keeping it alive."""
        outline = Value(self.place, self.meta, 0, self.op, self.site)
        outline.original = weakref.ref(self)
        return outline


class Remembered:
    """A copy that its original keeps for further uses, until it gives way."""

    __slots__ = ("__weakref__", "copy", "doubt", "epoch")

    def __init__(self, copy: Value, epoch: int, doubt: int) -> None:
        self.copy: Value | None = copy
        self.epoch = epoch  # Its place's `copy_epoch` back then.
        self.doubt = doubt  # If it may be refused for memory, the stamp of the work that settles that.

    def give_way(self) -> bool:
        """Drops the copy, unless it is in use and that would free nothing. Returns whether it has gone."""
        if (copy := self.copy) is not None:
            reference = weakref.ref(copy)
            self.copy = copy = None
            self.copy = reference()
        return self.copy is None


class Traced:
    """Something that exists only while a function is traced."""

    trace: Tracer
    index: int

    def escaped(self) -> Error:
        problem = (
            f"a traced value of {self.trace.name} has no content: it cannot be read, branched on, or used outside the "
            "function. Choose with fh.where, or return it and read it outside"
        )
        return Failure("InvalidArgumentError", problem, builtin="TypeError").error()


class Symbol(Value, Traced):
    """A traced value. Whatever would send or read it asks for `id` or `data`, and so gets the error."""

    def __init__(
        self, trace: Tracer, index: int, place: Place, meta: Meta | None, dtype: DType | None, op: str, site: int
    ) -> None:
        self.trace, self.index = trace, index
        self.place, self.meta, self.dtype, self.op, self.site = place, meta, dtype, op, site
        self.__del__ = tuple

    def _refuse(self) -> Any:
        raise self.escaped()

    id = data = property(_refuse)

    def outline(self) -> Value:
        return self


class Number(Traced):
    """A scalar operand that is fed in at each call. `example` has its type."""

    def __init__(self, trace: Tracer, index: int, example: Any) -> None:
        self.trace, self.index, self.example = trace, index, example


def _references(box: list[Any], index: int) -> tuple[int, int]:
    return sys.getrefcount(box[index]), sys.getrefcount(box[index].same)


def held_only(box: list[Any], index: int, besides: int = 0) -> bool:
    """Whether nothing but this entry, and so many other references, can reach the content of the value there."""
    if type(box[index]) is not Value:
        return False
    own, aliased = _references(box, index)
    return own == _ALONE[0] + besides and (box[index].same is None or aliased == _ALONE[1])


_ALONE = _references([Value(cast("Place", None), None).alias()], 0)
