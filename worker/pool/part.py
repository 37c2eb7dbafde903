"""What one task holds of a split array."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.ops.layouts import Cuts
from farhand.worker.fusion.backlog import Demand
from farhand.worker.fusion.node import Kind, Node, Piece, Source
from farhand.worker.fusion.tiling import cut

__all__ = ["Part", "Piece", "cut", "laid_end_to_end", "resized"]


class Part:
    """The whole array's description, and this task's rows of it.

    The rows are in *pieces*, which are in order, never empty, and need not end where blocks do: a slice, or an edge
    from a neighbour, then costs no copy. So nothing that rounds may go by pieces.

    A *deferred* part has a `demand` in place of pieces, which it computes on first use. No store has one.
    """

    __slots__ = ("arrays", "axis", "cuts", "demand", "dtype", "shape", "starts")

    def __init__(self, shape: Shape, dtype: DType, axis: int, cuts: Cuts, pieces: Iterable[Piece]) -> None:
        self.shape, self.dtype, self.axis, self.cuts = tuple(shape), dtype, axis, cuts
        self.demand: Demand | None = None
        self.starts: list[int] = []
        self.arrays: list[NDArray[Any]] = []
        for start, array in pieces:
            if array.shape[axis]:
                self.starts.append(start)
                self.arrays.append(array)

    @staticmethod
    def deferred(demand: Demand, cuts: Cuts) -> Part:
        node, part = demand.node, object.__new__(Part)
        assert node.dtype is not None
        part.shape, part.dtype, part.axis, part.cuts, part.demand = node.shape, node.dtype, node.axis, cuts, demand
        return part

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in ("arrays", "starts"):
                raise AttributeError(name)
            self.compute()
            return getattr(self, name)

    def compute(self) -> None:
        if (demand := self.demand) is not None:
            demand()
            demand.node.check()
            self.starts, self.arrays, self.demand = demand.node.value.starts, demand.node.value.arrays, None

    @property
    def operand(self) -> Node | Source:
        """As an input of a node."""
        if self.demand is not None:
            return self.demand.node
        return Source(self.rows, self.nbytes // max(self.shape[self.axis], 1))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def pieces(self) -> Iterator[Piece]:
        return zip(self.starts, self.arrays, strict=True)

    def within(self, start: int, stop: int) -> list[Piece]:
        """Views that cover these rows, which this task must hold."""
        found = []
        for index in range(max(0, bisect.bisect_right(self.starts, start) - 1), len(self.starts)):
            first, array = self.starts[index], self.arrays[index]
            if first >= stop or start >= stop:
                break
            found.append((max(first, start), cut(array, self.axis, max(start - first, 0), stop - first)))
        return found

    def rows(self, start: int, stop: int) -> NDArray[Any]:
        """Those rows as one array, which is no copy if one piece has them all."""
        if start >= stop:
            return np.empty(resized(self.shape, self.axis, 0), self.dtype)
        index = bisect.bisect_right(self.starts, start) - 1
        first, array = self.starts[index], self.arrays[index]
        if (start, stop) == (first, first + array.shape[self.axis]):
            return array
        if stop - first <= array.shape[self.axis]:
            return cut(array, self.axis, start - first, stop - first)
        return np.concatenate([array for _, array in self.within(start, stop)], self.axis)

    def mapped(self, change: Callable[[NDArray[Any]], NDArray[Any]], shape: Shape, axis: int) -> Part:
        """Each piece changed in a way that keeps its rows, which then lie along `axis`."""
        return Part(shape, self.dtype, axis, self.cuts, [(start, change(array)) for start, array in self.pieces])

    def viewed(self, view: Callable[[NDArray[Any]], NDArray[Any]], shape: Shape, axis: int) -> Part:
        """`mapped`, for a change that gives a view. It leaves a deferred part so."""
        if self.demand is None or self.demand.node.is_done:
            return self.mapped(view, shape, axis)
        backlog, base = self.demand.backlog, self.demand.node
        wrap = Wrap(shape, self.dtype, axis, self.cuts)
        node = Node(Kind.VIEW, view, [base], base.cuts, shape, self.dtype, axis, wrap=wrap)
        return Part.deferred(Demand(backlog, node), self.cuts)


@dataclass(slots=True)
class Wrap:
    """Makes a node's value from its pieces."""

    shape: Shape
    dtype: DType
    axis: int
    cuts: Cuts

    def __call__(self, pieces: list[Piece]) -> tuple[Part, Any]:
        part = Part(self.shape, self.dtype, self.axis, self.cuts, pieces)
        return part, part.operand


def resized(shape: Shape, axis: int, length: int) -> Shape:
    return *shape[:axis], length, *shape[axis + 1 :]


def laid_end_to_end(start: int, arrays: Iterable[NDArray[Any]], axis: int) -> Iterator[Piece]:
    for array in arrays:
        yield start, array
        start += array.shape[axis]
