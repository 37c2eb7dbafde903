"""How a chain of a given form is run: its tiles, and where each value lies. A loop works this out once."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from farhand.ops.base import DType, Shape
from farhand.ops.layouts import Cuts
from farhand.protos import wire
from farhand.worker.fusion import tiling
from farhand.worker.fusion.node import Kind

# A tile's few temporaries fit a core's second cache, and its inputs pass through. No bit depends on these.
_TEMPORARY_BYTES, _INPUT_BYTES = 512 * wire.KIB, 2 * wire.MIB
_MOST_TEMPORARIES = 4  # With smaller tiles than their share, Python's calls would cost more than the cache saves.
_PIECE_BYTES = 32 * wire.MIB  # Results are stored in pieces of about this size. A tile that spans two is copied.
_THREADED = 4  # Threads take tiles so many times as large, or they would spend their time passing the GIL.
TILE = 0  # The slot that has the `Tile`. The chain's own inputs follow it.


class Form(NamedTuple):
    """A node without its data."""

    kind: Kind
    inputs: tuple[int, ...]  # Earlier nodes by their place, and the chain's inputs by the complement of theirs.
    shape: Shape
    dtype: DType | None
    axis: int
    order: tuple[int, ...]
    granule: int
    row_bytes: int
    is_stored: bool

    def with_rows(self, rows: int) -> Shape:
        return *self.shape[: self.axis], rows, *self.shape[self.axis + 1 :]


class Step(NamedTuple):
    pick: Callable[[list[Any]], Sequence[Any]]  # Its arguments, from the slots.
    slot: int
    takes_out: bool
    number: int


class Schedule:
    """`inputs` has the bytes of a row of each, which are none for a constant. It never changes."""

    def __init__(self, forms: Sequence[Sequence[Any]], inputs: Sequence[int], cuts: Cuts, threads: int) -> None:
        self.forms = [Form(*form) for form in forms]
        self.steps: list[Step] = []
        self.slots = 1 + len(inputs)
        self.lists: list[int] = []  # The slot of each sink's.
        self.scratch: dict[int, int] = {}  # For each step that writes to a scratch buffer, that buffer's number.
        self.targets = [at for at, form in enumerate(self.forms) if form.is_stored and form.kind is not Kind.VIEW]
        self._assign()
        temporary, read = max([form.row_bytes for form in self.forms]), max(inputs, default=0)
        self.runs = tiling.runs(cuts, max(1, tiling.RUN_BYTES // max(temporary, read, 1)))
        ends = (cuts[0], *[stop for _, stop in self.runs])
        self.pieces = tiling.runs(ends, max(1, _PIECE_BYTES // max(temporary, 1)))
        self.threads = max(1, min(threads, len(self.runs)))
        scale = _THREADED if self.threads > 1 else 1
        count = len(set(self.scratch.values())) + sum([form.kind is Kind.FUNCTION for form in self.forms])
        share = scale * _TEMPORARY_BYTES // min(max(count, 1), _MOST_TEMPORARIES)
        rows = min(tiling.rows_in(share, temporary), tiling.rows_in(scale * _INPUT_BYTES, read))
        self.rows = max(rows, *[form.granule for form in self.forms])
        longest = min(self.rows, max([stop - start for start, stop in self.runs], default=0))
        self.sizes = [0] * (max(self.scratch.values(), default=-1) + 1)  # Of the scratch buffers.
        for at, number in self.scratch.items():
            self.sizes[number] = max(self.sizes[number], self.forms[at].row_bytes * longest)

    def _endings(self) -> list[list[int]]:
        """For each step, those whose values nothing reads after it, not even through a view."""
        last = list(range(len(self.forms)))
        for at, form in reversed(list(enumerate(self.forms))):
            for given in form.inputs:
                if given >= 0:
                    last[given] = max(last[given], last[at] if form.kind in (Kind.VIEW, Kind.FUNCTION) else at)
        endings: list[list[int]] = [[] for _ in last]
        for at, end in enumerate(last):
            endings[end].append(at)
        return endings

    def _assign(self) -> None:
        """Gives each value a slot, and each temporary a buffer, which later ones take over once it has been used."""
        free_slots: list[int] = []
        free_buffers: list[int] = []

        def release(ended: list[int]) -> None:
            free_slots.extend(self.steps[at].slot for at in ended)
            free_buffers.extend(self.scratch[at] for at in ended if at in self.scratch)

        def new_slot() -> int:
            self.slots += 1
            return self.slots - 1

        for at, (form, ended) in enumerate(zip(self.forms, self._endings(), strict=True)):
            picked = [self.steps[given].slot if given >= 0 else 1 + ~given for given in form.inputs]
            if form.kind is Kind.SINK:
                self.lists.append(new_slot())
                picked.insert(0, self.lists[-1])
            if form.kind in (Kind.SINK, Kind.TILED):
                picked.insert(0, TILE)
            if form.kind is Kind.UFUNC and at not in ended and all(_is_like(self.forms[x], form) for x in ended):
                release(ended)
                ended.clear()
            takes_out = form.kind in (Kind.UFUNC, Kind.TILED)
            if takes_out and not form.is_stored:
                self.scratch[at] = free_buffers.pop() if free_buffers else max(self.scratch.values(), default=-1) + 1
            pick = operator.itemgetter(*picked if len(picked) > 1 else [slice(picked[0], picked[0] + 1)])
            self.steps.append(Step(pick, free_slots.pop() if free_slots else new_slot(), takes_out, at))
            release(ended)


schedule_of = functools.lru_cache(maxsize=128)(Schedule)


def _is_like(given: Form, result: Form) -> bool:
    """Whether each element of the result would take the place of that input's same one."""
    is_same = (given.dtype, given.shape, given.order) == (result.dtype, result.shape, result.order)
    return is_same and given.kind in (Kind.UFUNC, Kind.TILED)
