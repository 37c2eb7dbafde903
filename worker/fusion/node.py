"""An op that has been accepted and may not have run yet."""

from __future__ import annotations

import contextlib
import enum
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.ops.layouts import Cuts
from farhand.protos.errors import FailedInputError, Failure
from farhand.worker.monitoring.counters import Tally

Piece = tuple[int, NDArray[Any]]


class Source(NamedTuple):
    """An operand that is in memory."""

    rows: Callable[[int, int], NDArray[Any]]
    row_bytes: int


class Origin(NamedTuple):
    op: str
    site: int
    tally: Tally
    report: Callable[[Failure], object] = id  # It is told if the op fails.


_NOWHERE = Origin("", 0, Tally())


class Kind(enum.IntEnum):
    """How a kernel is called, with the tiles of its inputs."""

    UFUNC = enum.auto()  # It takes `out=`, which may be an input.
    FUNCTION = enum.auto()  # It returns its result, which may be a view of an input.
    VIEW = enum.auto()  # It returns a view of its one input, and is never stored apart from that.
    TILED = enum.auto()  # It gets the `Tile` first, and writes to `out=`, which is no input.
    SINK = enum.auto()  # It gets the `Tile` and a list first, and adds what it finds to that list.


class Fold(Protocol):
    """Where a sink's lists go: one for each run of blocks, in order."""

    def restart(self) -> None: ...
    def add(self, found: list[Any]) -> None: ...


@dataclass(slots=True, eq=False)
class Node:
    """Its inputs are nodes, sources and constants. Those that have rows are cut as it is."""

    kind: Kind
    kernel: Callable[..., Any]
    inputs: Sequence[Any]
    cuts: Cuts  # Of this task's blocks.
    shape: Shape = ()
    dtype: DType | None = None
    axis: int = 0
    order: tuple[int, ...] = ()  # Of the axes in memory.
    granule: int = 1
    wrap: Callable[[list[Piece]], tuple[Any, Source]] | None = None  # Makes its value from its pieces.
    is_one_piece: bool = False
    is_dear: bool = False  # Whether it is better stored than computed twice.
    setting: Callable[[], contextlib.AbstractContextManager[Any]] | None = None  # The same for all that need one.
    row_bytes: int = -1
    fold: Fold | None = None  # A sink has this in place of a value.

    # Once it has been deferred:
    handle: int | None = None
    origin: Origin = _NOWHERE
    held: Sequence[int] = ()  # The handles of its large sources.
    room: Any = None  # Keeps its result's place under a memory limit.

    has_run: bool = False
    is_counted: bool = False
    value: Any = None
    source: Source | None = None
    pieces: Sequence[Piece] = ()  # Only a view needs its input's.
    error: BaseException | Failure | None = None

    def __post_init__(self) -> None:
        if self.row_bytes < 0:
            others = math.prod(self.shape[: self.axis]) * math.prod(self.shape[self.axis + 1 :])
            self.row_bytes = 0 if self.dtype is None else others * self.dtype.itemsize

    @property
    def is_done(self) -> bool:
        return self.source is not None or self.error is not None

    @property
    def traits(self) -> tuple[Any, ...]:
        """The fields after `inputs` that another op of the same call would have too."""
        return _traits(self)

    @property
    def nbytes(self) -> int:
        """What this task would store."""
        return 0 if self.kind is Kind.VIEW else self.row_bytes * (self.cuts[-1] - self.cuts[0])

    def keep(self, pieces: list[Piece]) -> None:
        assert self.wrap is not None
        self.value, self.source = self.wrap(pieces)
        self.pieces, self.inputs = pieces, ()

    def check(self) -> None:
        """Raises its error. An exception is given up, since its traceback would hold the node in a cycle."""
        if isinstance(self.error, Failure):
            raise FailedInputError(self.error)
        if self.error is not None:
            box, self.error = [self.error], Failure.of(self.error, None)
            raise box.pop()


_traits = operator.attrgetter(*Node.__match_args__[3 : Node.__match_args__.index("fold")])
