"""The tasks of a pool, as one of them sees them, and the ways in which they talk."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from farhand.ops import layouts
from farhand.ops.base import DType, Shape
from farhand.ops.layouts import Cuts, Options, Span
from farhand.protos import wire
from farhand.protos.encoding import Allocator
from farhand.worker.fusion import tiling
from farhand.worker.fusion.backlog import Backlog
from farhand.worker.storage.variables import TaskContext

Arrays = Sequence[NDArray[Any]]
TILE_BYTES = 512 * wire.KIB  # What fits a core's cache. Changing it changes how sums and factors round.
ROUND_BYTES = 16 * wire.MIB  # About the most that a task takes in one round of an exchange.


def tiles(start: int, stop: int, row_bytes: int, least: int) -> list[Span]:
    """A block in even parts that fit the cache, unless they would have fewer than `least` rows."""
    count = (stop - start) // max(TILE_BYTES // row_bytes, least)
    if count < 2:
        return [(start, stop)]
    return list(itertools.pairwise([start + at for at in layouts.even_cuts(stop - start, count)]))


class Post(Protocol):
    def spans_hosts(self) -> bool:
        """Whether letters cross a network, as far as this task can tell."""

    def exchange(
        self, letters: Mapping[int, Arrays], into: Mapping[int, Allocator] | None = None
    ) -> dict[int, list[NDArray[Any]]]:
        """Gives each of these ranks its arrays, and waits for theirs.

        Every task calls it at the same point of an op. If one lists another, that one lists it too. Large
        letters are read into what `into` allocates for their ranks, if it is given.
        """


class Team:
    """It belongs to the thread that runs the session's batches."""

    def __init__(
        self, rank: int, size: int, options: Options, alike: bool, post: Post, owner: TaskContext, backlog: Backlog
    ) -> None:
        """`alike` says that all its tasks round alike."""
        self.rank, self.size, self.options, self.alike, self.post, self.owner = rank, size, options, alike, post, owner
        self.store, self.memory = owner.store, owner.task.memory
        self.backlog = backlog
        self.firsts = layouts.first_blocks(options.blocks, size)
        self.blocks = range(self.firsts[rank], self.firsts[rank + 1])

    def default_cuts(self, length: int) -> Cuts:
        return layouts.default_cuts(length, self.options.blocks)

    def span(self, cuts: Cuts) -> Span:
        """This task's rows."""
        return cuts[self.blocks.start], cuts[self.blocks.stop]

    def spans(self, cuts: Cuts) -> list[Span]:
        return layouts.spans(cuts, self.size)

    def own_cuts(self, cuts: Cuts) -> Cuts:
        return cuts[self.blocks.start : self.blocks.stop + 1]

    def runs(self, cuts: Cuts, nbytes: int) -> list[Span]:
        """This task's rows of an array of so many bytes, in whole blocks, as they are best stored."""
        return tiling.runs(self.own_cuts(cuts), max(1, tiling.RUN_BYTES * cuts[-1] // max(nbytes, 1)))

    def own_blocks(self, cuts: Cuts) -> list[Span]:
        """This task's blocks that have rows."""
        return [(start, stop) for start, stop in itertools.pairwise(self.own_cuts(cuts)) if start < stop]

    def rounds(self, cuts: Cuts, nbytes: int) -> list[list[Span]]:
        """Every task's rows of an array of so many bytes, a bounded amount at a time."""
        spans, rows = self.spans(cuts), max(1, ROUND_BYTES * cuts[-1] // max(nbytes, 1))
        count = -(-max(stop - start for start, stop in spans) // rows)
        return [[(min(a + k * rows, b), min(a + (k + 1) * rows, b)) for a, b in spans] for k in range(count)]

    def each(self, work: Callable[..., Any], spans: Sequence[Sequence[Any]], *, alone: bool = False) -> Iterator[Any]:
        """`work(*span)` for each, in order, a few at a time on the task's threads. It must not talk, or read a
        deferred part. Only the session's thread can wait for room, so under a memory limit that does it all.
        """
        workers = self.store.task.workers
        if alone or workers.count == 1 or len(spans) < 2 or self.memory.limit is not None:
            return itertools.starmap(work, spans)
        step = 2 * workers.count
        return (x for at in range(0, len(spans), step) for x in workers.map(work, spans[at : at + step]))

    def empty(self, shape: Shape, dtype: DType) -> NDArray[Any]:
        return self.memory.allocate(shape, np.dtype(dtype), lasts=True)

    def keep(self, array: Any) -> NDArray[Any]:
        """Counts a new array against the task's memory."""
        kept: NDArray[Any] = self.memory.track(np.asarray(array))
        return kept

    def swap(
        self, letters: Mapping[int, Arrays], into: Mapping[int, Allocator] | None = None
    ) -> dict[int, list[NDArray[Any]]]:
        """`Post.exchange`, in which a task may list itself."""
        self.backlog.settle()
        self.memory.pace()
        received = self.post.exchange({rank: arrays for rank, arrays in letters.items() if rank != self.rank}, into)
        return received | {self.rank: list(letters[self.rank])} if self.rank in letters else received

    def all_to_all(self, letters: Iterable[Arrays]) -> list[list[NDArray[Any]]]:
        received = self.swap(dict(enumerate(letters)))
        return [received[rank] for rank in range(self.size)]

    def all_gather(self, arrays: Arrays) -> list[list[NDArray[Any]]]:
        return self.all_to_all([arrays] * self.size)

    def fence(self) -> None:
        """Returns only if the others are still at this op. A task that wakes late must change nothing outside."""
        for _ in range(2):  # Their first letters may have come before it froze.
            self.all_gather(())

    def agreed(self, compute: Callable[[], Any]) -> list[NDArray[Any]]:
        """Arrays that every task can compute, and that must have the same bits on all."""
        found = compute() if self.alike or self.rank == 0 else ()
        arrays = list(map(np.asarray, found if isinstance(found, tuple | list) else [found]))
        return arrays if self.alike else self.from_first(arrays)

    def from_first(self, arrays: Arrays) -> list[NDArray[Any]]:
        """The first task's arrays, on every task."""
        return self.swap(dict.fromkeys(range(self.size), arrays) if self.rank == 0 else {0: []})[0]

    def counted(self, counts: Sequence[int | np.integer[Any]]) -> Cuts:
        """The cuts of an array of which this task's blocks have so many rows each."""
        everyones = np.concatenate([arrays[0] for arrays in self.all_gather([np.array(counts, np.int64)])])
        return 0, *itertools.accumulate(everyones.tolist())

    def deal(self, ranks: NDArray[Any], arrays: Arrays) -> tuple[list[list[NDArray[Any]]], NDArray[Any]]:
        """Sends each row of the arrays to its rank. Gives what came from each, and the order in which the rows left."""
        order = np.argsort(ranks.astype(np.uint16), kind="stable")
        ends = np.cumsum(np.bincount(ranks, minlength=self.size))[:-1]
        return self.all_to_all(zip(*[np.split(array[order], ends) for array in arrays], strict=True)), order

    def ask(self, ranks: NDArray[Any], questions: Arrays, answer: Callable[..., NDArray[Any]]) -> NDArray[Any]:
        """Has each row of the questions answered by its rank."""
        asked, order = self.deal(ranks, questions)
        replies = np.concatenate([reply for [reply] in self.all_to_all([[answer(*each)] for each in asked])])
        result = np.empty_like(replies)
        result[order] = replies
        return result
