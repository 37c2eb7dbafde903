"""One pass over a task's rows, which takes each tile through a whole group of nodes."""

from __future__ import annotations

import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from farhand.ops.layouts import Span
from farhand.protos import wire
from farhand.worker.fusion import tiling
from farhand.worker.fusion.buffers import Buffers, grown
from farhand.worker.fusion.node import Kind, Node, Piece, Source
from farhand.worker.fusion.tiling import cut
from farhand.worker.storage.store import Store

# A tile's few temporaries fit a core's second cache, and its inputs pass through. No bit depends on these.
_TEMPORARY_BYTES, _INPUT_BYTES = 128 * wire.KIB, 2 * wire.MIB
_BUFFER = 1024  # NumPy copies shorter rows than this through a buffer. Changing it changes how some sums round.
_THREADED = 4  # Threads take tiles so many times as large, or they would spend their time passing the GIL.
_TILE = 0  # The slot that has the `Tile`.


class _Step(NamedTuple):
    kernel: Callable[..., Any]
    pick: Callable[[list[Any]], Sequence[Any]]  # Its arguments, from the slots.
    slot: int
    takes_out: bool
    number: int


class Sweep:
    """The nodes are in program order and have the same cuts. Those in `stored` get their values."""

    def __init__(self, nodes: Sequence[Node], stored: Collection[Node], store: Store, buffers: Buffers) -> None:
        self._nodes, self._stored, self._store, self._buffers = nodes, stored, store, buffers
        self._cuts = nodes[0].cuts
        self._slots: list[Any] = [None]
        self._reads: list[tuple[int, Source]] = []
        self._steps: list[_Step] = []
        self._scratch: dict[int, int] = {}  # For each step that writes to a scratch buffer, its number.
        self._sinks: list[tuple[int, Node]] = []  # With the slot of its list.
        self._targets: dict[int, list[Piece]] = {}  # By step.
        self._lock = threading.Lock()  # Guards the three fields below, and the folds.
        self._todo: Iterator[tuple[int, Span]] = iter(())
        self._found: dict[int, list[list[Any]]] = {}  # By run, until all before it have ended.
        self._folded = 0
        self._compile()

    def run(self) -> None:
        nodes, workers = self._nodes, self._store.task.workers
        temporary = max([node.row_bytes for node in nodes])
        read = max([source.row_bytes for _, source in self._reads], default=0)
        runs = tiling.runs(self._cuts, max(1, tiling.RUN_BYTES // max(temporary, read, 1)))
        threads = max(1, min(workers.count, len(runs)))
        scale = _THREADED if threads > 1 else 1
        rows = min(tiling.rows_in(scale * _TEMPORARY_BYTES, temporary), tiling.rows_in(scale * _INPUT_BYTES, read))
        rows = max(rows, *[node.granule for node in nodes])
        self._allocate(runs)
        for _, sink in self._sinks:
            assert sink.fold is not None
            sink.fold.restart()
        self._todo = enumerate(runs)
        longest = min(rows, max([stop - start for start, stop in runs], default=0))
        sizes = [0] * (max(self._scratch.values(), default=-1) + 1)
        for index, number in self._scratch.items():
            sizes[number] = max(sizes[number], nodes[index].row_bytes * longest)
        scratch = self._buffers.scratch
        scratch += [[] for _ in range(threads - len(scratch))]
        with contextlib.ExitStack() as stack:
            for setting in {node.setting for node in nodes if node.setting is not None}:
                stack.enter_context(setting())
            workers.run([functools.partial(self._work, rows, grown(own, sizes)) for own in scratch[:threads]])
        for index, node in enumerate(nodes):
            node.has_run = True
            if index in self._targets:
                node.keep(self._targets[index])
            elif node in self._stored:
                node.keep([(start, node.kernel(array)) for start, array in node.inputs[0].pieces])

    def _compile(self) -> None:
        """Gives each value a slot, and each temporary a buffer, which later ones take over once it has been used."""
        nodes = self._nodes
        last = {x: index for index, node in enumerate(nodes) for x in node.inputs if type(x) is Node}
        for index in reversed(range(len(nodes))):
            node = nodes[index]
            end = last.setdefault(node, index)
            for x in node.inputs if node.kind in (Kind.VIEW, Kind.FUNCTION) else ():
                if type(x) is Node:
                    last[x] = max(last[x], end)
        own: dict[Node, int] = {}
        ending: list[list[int]] = [[] for _ in nodes]
        free_slots: list[int] = []
        free_buffers: list[int] = []
        count = 0

        def release(indices: list[int]) -> None:
            for index in indices:
                free_slots.append(self._steps[index].slot)
                if index in self._scratch:
                    free_buffers.append(self._scratch[index])
            indices.clear()

        for index, node in enumerate(nodes):
            picked = [own[x] if type(x) is Node and x in own else self._slot_of(x) for x in node.inputs]
            if node.kind is Kind.SINK:
                self._sinks.append((self._slot_of(None), node))
                picked.insert(0, self._sinks[-1][0])
            if node.kind in (Kind.SINK, Kind.TILED):
                picked.insert(0, _TILE)
            if node.kind is Kind.UFUNC and all(_is_like(nodes[ended], node) for ended in ending[index]):
                release(ending[index])
            takes_out = node.kind in (Kind.UFUNC, Kind.TILED)
            if takes_out and node not in self._stored:
                self._scratch[index] = free_buffers.pop() if free_buffers else (count := count + 1) - 1
            own[node] = free_slots.pop() if free_slots else self._slot_of(None)
            pick = operator.itemgetter(*picked if len(picked) > 1 else [slice(picked[0], picked[0] + 1)])
            self._steps.append(_Step(node.kernel, pick, own[node], takes_out, index))
            ending[last[node]].append(index)
            release(ending[index])

    def _slot_of(self, operand: Any) -> int:
        """For a source, a node that is done, or a constant."""
        if type(operand) is Node:
            operand.check()
            operand = operand.source
        if type(operand) is Source:
            for slot, source in self._reads:
                if source.rows == operand.rows:
                    return slot
            self._reads.append((len(self._slots), operand))
        self._slots.append(operand)
        return len(self._slots) - 1

    def _allocate(self, runs: list[Span]) -> None:
        stored = {i: x for i, x in enumerate(self._nodes) if x in self._stored and x.kind is not Kind.VIEW}
        if not stored:
            return
        for node in stored.values():
            node.room = None
        nbytes = sum([node.nbytes for node in stored.values()])
        self._buffers.restock(nbytes)
        self._store.reserve(nbytes)
        for index, node in stored.items():
            assert node.dtype is not None
            spans = [(self._cuts[0], self._cuts[-1])] if node.is_one_piece else runs
            take = functools.partial(self._buffers.take, dtype=node.dtype, order=node.order)
            self._targets[index] = [(a, take(_with_rows(node, b - a))) for a, b in spans]
        self._buffers.restock(0)

    def _work(self, rows: int, scratch: list[NDArray[Any]]) -> None:
        outs: dict[int, list[Any]] = {}  # By a tile's length.
        before = np.setbufsize(_BUFFER)
        try:
            while True:
                with self._lock:
                    number, run = next(self._todo, (-1, (0, 0)))
                if number < 0:
                    return
                found = self._run(number, run, rows, scratch, outs)
                with self._lock:
                    self._found[number] = found
                    while self._folded in self._found:
                        for (_, sink), each in zip(self._sinks, self._found.pop(self._folded), strict=True):
                            sink.fold.add(each)  # type: ignore[union-attr]
                        self._folded += 1
        except BaseException:
            self._todo = iter(())
            raise
        finally:
            np.setbufsize(before)

    def _run(
        self, number: int, run: Span, rows: int, scratch: list[NDArray[Any]], by_length: dict[int, list[Any]]
    ) -> list[list[Any]]:
        # The hot path: each line in the loops is paid for every tile.
        slots, steps, nodes = self._slots.copy(), self._steps, self._nodes
        reads = [(slot, source.rows) for slot, source in self._reads]
        targets = [
            (index, nodes[index].axis, *pieces[min(number, len(pieces) - 1)]) for index, pieces in self._targets.items()
        ]
        for slot, _ in self._sinks:
            slots[slot] = []
        for tile in tiling.tiles(self._cuts, run, rows):
            slots[_TILE], (start, stop, _) = tile, tile
            if (outs := by_length.get(stop - start)) is None:
                outs = by_length[stop - start] = self._temporaries(stop - start, scratch)
            for slot, read in reads:
                slots[slot] = read(start, stop)
            for index, axis, first, array in targets:
                outs[index] = cut(array, axis, start - first, stop - first)
            for kernel, pick, slot, takes_out, index in steps:
                if takes_out:
                    slots[slot] = kernel(*pick(slots), out=outs[index])
                else:
                    slots[slot] = kernel(*pick(slots))
                    if outs[index] is not None:
                        outs[index][...] = slots[slot]
        return [slots[slot] for slot, _ in self._sinks]

    def _temporaries(self, rows: int, scratch: list[NDArray[Any]]) -> list[Any]:
        outs: list[Any] = [None] * len(self._nodes)
        for index, number in self._scratch.items():
            node = self._nodes[index]
            shape = _with_rows(node, rows)
            array: NDArray[Any] = np.ndarray([shape[axis] for axis in node.order], node.dtype, scratch[number])
            outs[index] = array.transpose(tiling.inverse(node.order))
        return outs


def _with_rows(node: Node, rows: int) -> tuple[int, ...]:
    return *node.shape[: node.axis], rows, *node.shape[node.axis + 1 :]


def _is_like(given: Node, result: Node) -> bool:
    """Whether each element of the result would take the place of that input's same one."""
    is_same = (given.dtype, given.shape, given.order) == (result.dtype, result.shape, result.order)
    return is_same and given.kind in (Kind.UFUNC, Kind.TILED)
