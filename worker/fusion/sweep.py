"""One pass over a task's rows, which takes each tile through a whole group of nodes."""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np

from farhand.ops.layouts import Span
from farhand.worker.fusion import tiling
from farhand.worker.fusion.buffers import Buffers, Scratch
from farhand.worker.fusion.node import Node, Piece, Source
from farhand.worker.fusion.schedule import TILE, schedule_of
from farhand.worker.fusion.tiling import cut
from farhand.worker.storage.store import Store

_BUFFER = 1024  # NumPy copies shorter rows than this through a buffer. Changing it changes how some sums round.


class Sweep:
    """The nodes have the same cuts, and inputs come before their ops. Those in `stored` get their values."""

    def __init__(self, nodes: Sequence[Node], stored: Collection[Node], store: Store, buffers: Buffers) -> None:
        self._nodes, self._stored, self._store, self._buffers = nodes, stored, store, buffers
        self._inputs: list[Any] = []
        self._reads: dict[Any, int] = {}  # For each source's `rows`, its slot.
        places: dict[Node, int] = {}
        forms = []
        for at, node in enumerate(nodes):
            given = tuple([places[x] if type(x) is Node and x in places else self._take(x) for x in node.inputs])
            traits = node.shape, node.dtype, node.axis, node.order, node.granule, node.row_bytes
            forms.append((node.kind, given, *traits, node in stored))
            places[node] = at
        widths = tuple([x.row_bytes if type(x) is Source else 0 for x in self._inputs])
        self._schedule = schedule_of(tuple(forms), widths, nodes[0].cuts, store.task.workers.count)
        self._folds = [node.fold for node in nodes if node.fold is not None]
        self._targets: dict[int, list[Piece]] = {}  # By step.
        self._lock = threading.Lock()  # Guards the three fields below, and the folds.
        self._todo: Iterator[tuple[int, Span]] = enumerate(self._schedule.runs)
        self._found: dict[int, list[list[Any]]] = {}  # By run, until all before it have ended.
        self._folded = 0

    def run(self) -> None:
        nodes, schedule, scratch = self._nodes, self._schedule, self._buffers.scratch
        if schedule.targets:
            self._allocate()
        for fold in self._folds:
            fold.restart()
        while len(scratch) < schedule.threads:
            scratch.append(Scratch())
        setting = next((node.setting for node in nodes if node.setting is not None), contextlib.nullcontext)
        with setting():
            if schedule.threads == 1:
                self._work(scratch[0])
            else:
                self._store.task.workers.run([functools.partial(self._work, x) for x in scratch[: schedule.threads]])
        for at, node in enumerate(nodes):
            node.has_run = True
            if at in self._targets:
                node.keep(self._targets[at])
            elif node in self._stored:
                node.keep([(start, node.kernel(array)) for start, array in node.inputs[0].pieces])

    def activity(self) -> tuple[float, int]:
        """For any thread: how many ops' worth of work is left, and the site of the last that has one."""
        left = len(self._nodes) * (1 - self._folded / max(len(self._schedule.runs), 1))
        return left, next((node.origin.site for node in reversed(self._nodes) if node.origin.site), 0)

    def _take(self, operand: Any) -> int:
        """For a source, a node that is done, or a constant."""
        if type(operand) is Node:
            operand.check()
            operand = operand.source
        if type(operand) is Source:
            if operand.rows in self._reads:
                return -self._reads[operand.rows]
            self._reads[operand.rows] = 1 + len(self._inputs)
        self._inputs.append(operand)
        return -len(self._inputs)

    def _allocate(self) -> None:
        schedule, stored = self._schedule, {at: self._nodes[at] for at in self._schedule.targets}
        for node in stored.values():
            node.room = None
        nbytes = sum([node.nbytes for node in stored.values()])
        self._buffers.restock(nbytes)
        self._store.reserve(nbytes)
        for at, node in stored.items():
            assert node.dtype is not None
            spans = [(node.cuts[0], node.cuts[-1])] if node.is_one_piece else schedule.pieces
            shapes = [(start, schedule.forms[at].with_rows(stop - start)) for start, stop in spans]
            self._targets[at] = [(start, self._buffers.take(shape, node.dtype, node.order)) for start, shape in shapes]
        self._buffers.restock(0)

    def _work(self, scratch: Scratch) -> None:
        before = np.setbufsize(_BUFFER)
        try:
            while True:
                with self._lock:
                    number, run = next(self._todo, (-1, (0, 0)))
                if number < 0:
                    return
                found = self._run(run, scratch)
                with self._lock:
                    self._found[number] = found
                    while self._folded in self._found:
                        for fold, each in zip(self._folds, self._found.pop(self._folded), strict=True):
                            fold.add(each)
                        self._folded += 1
        except BaseException:
            self._todo = iter(())
            raise
        finally:
            np.setbufsize(before)

    def _run(self, run: Span, scratch: Scratch) -> list[list[Any]]:
        # The hot path: each line in the loops is paid for every tile.
        schedule, nodes, reads = self._schedule, self._nodes, self._reads.items()
        slots: list[Any] = [None, *self._inputs, *[None] * (schedule.slots - 1 - len(self._inputs))]
        steps, kernels = schedule.steps, [node.kernel for node in nodes]
        targets = [(at, nodes[at].axis, *_piece_at(pieces, run[0])) for at, pieces in self._targets.items()]
        for slot in schedule.lists:
            slots[slot] = []
        length, outs, memory = 0, list[Any](), self._store.memory
        for tile in tiling.tiles(nodes[0].cuts, run, schedule.rows):
            slots[TILE], (start, stop, _) = tile, tile
            if memory.spills:
                memory.pace()
            if stop - start != length:
                outs = scratch.temporaries(schedule, length := stop - start)
            for read, slot in reads:
                slots[slot] = read(start, stop)
            for at, axis, first, array in targets:
                outs[at] = cut(array, axis, start - first, stop - first)
            for pick, slot, takes_out, at in steps:
                if takes_out:
                    slots[slot] = kernels[at](*pick(slots), out=outs[at])
                else:
                    slots[slot] = kernels[at](*pick(slots))
                    if outs[at] is not None:
                        outs[at][...] = slots[slot]
        return [slots[slot] for slot in schedule.lists]


def _piece_at(pieces: list[Piece], row: int) -> Piece:
    return pieces[bisect.bisect_right(pieces, row, key=lambda piece: piece[0]) - 1]
