"""A pool's tasks as threads, so that its algorithms can be tried thousands of times without a process."""

import itertools
import queue
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from farhand.ops import layouts, sharding
from farhand.ops.base import REGISTRY, meta
from farhand.ops.strides import strides_of
from farhand.protos import forms
from farhand.worker.fusion.backlog import Backlog
from farhand.worker.monitoring.counters import Counters
from farhand.worker.pool import algorithms, jobs  # noqa: F401
from farhand.worker.pool.part import Part, cut
from farhand.worker.pool.team import Team
from farhand.worker.storage.memory import Memory
from farhand.worker.storage.task import Task
from farhand.worker.storage.variables import TaskContext

_PATIENCE = 30
_ENDED, _FAILED = "ended", "failed"


class PeerFailedError(Exception):
    pass


class Post:
    """It hands over read-only copies, and fails unless both sides list each other in the same exchange."""

    def __init__(self, rank, boxes):
        self.rank, self.boxes, self.turn, self.sent = rank, boxes, 0, 0

    def spans_hosts(self):
        return False

    def exchange(self, letters, into=None):
        self.turn += 1
        for other, arrays in letters.items():
            assert other != self.rank and all(type(array) is np.ndarray for array in arrays)
            copies = [array.copy() for array in arrays]
            for copy in copies:
                copy.flags.writeable = False
                self.sent += copy.nbytes
            self.boxes[self.rank][other].put((self.turn, copies))
        return {other: self._take(other) for other in letters}

    def _take(self, other):
        turn, arrays = self.boxes[other][self.rank].get(timeout=_PATIENCE)
        if turn == _FAILED:
            raise PeerFailedError
        assert turn == self.turn, f"task {self.rank} in exchange {self.turn} heard from task {other} in {turn}"
        return arrays

    def close(self, how):
        for box in self.boxes[self.rank]:
            box.put((how, None))


class Crew:
    """Threads that play any number of tasks, up to their own."""

    def __init__(self, most=5):
        self._threads = ThreadPoolExecutor(most)
        self.owners = [TaskContext(Task(f"task {rank}", Memory())) for rank in range(most)]
        self.sent = 0  # Bytes, in the last run.

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._threads.shutdown()

    def run(self, size, options, work, *, alike=True):
        """Each task's `work(team)`, or the first task's error."""
        boxes = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]
        posts = [Post(rank, boxes) for rank in range(size)]

        def play(post):
            how = _FAILED
            try:
                with np.errstate(all="ignore"):
                    owner = self.owners[post.rank]
                    found = work(Team(post.rank, size, options, alike, post, owner, Backlog(owner.store, Counters())))
                how = _ENDED
                return found
            finally:
                post.close(how)

        futures = [self._threads.submit(play, post) for post in posts]
        for error in [future.exception() for future in futures]:
            if error is not None and not isinstance(error, PeerFailedError):
                raise error
        assert all(box.qsize() == 1 for row in boxes for box in row), "a letter was never taken"
        self.sent = sum(post.sent for post in posts)
        return [future.result() for future in futures]


class Split(NamedTuple):
    """An array with its layout."""

    array: np.ndarray
    axis: int | None = None
    cuts: tuple | None = None

    def share(self, team, random=None):
        """What a task holds of it. With `random`, that is in several pieces, of which some are copies."""
        if self.axis is None:
            return self.array
        cuts = self.cuts or team.default_cuts(self.array.shape[self.axis])
        start, stop = team.span(cuts)
        ends = [start, *sorted(random.randint(start, stop) for _ in range(random.randrange(3) if random else 0)), stop]
        pieces = [(a, cut(self.array, self.axis, a, b)) for a, b in itertools.pairwise(ends)]
        if random:
            pieces = [(a, random.choice([np.asarray, forms.copied, np.ndarray.copy])(array)) for a, array in pieces]
        return Part(self.array.shape, self.array.dtype, self.axis, cuts, pieces)


def put_together(shares, axis):
    """The `Split` of which each task has one of these shares, which must fit each other and that axis."""
    first = shares[0]
    if axis is None:
        assert all(type(x) is np.ndarray and same_bits(x, first) for x in shares), "the tasks' whole results differ"
        return Split(first)
    assert {(type(x), x.shape, x.dtype, x.axis, x.cuts) for x in shares} == {
        (Part, first.shape, first.dtype, axis, first.cuts)
    }
    assert first.cuts[0] == 0 and first.cuts[-1] == first.shape[axis] and list(first.cuts) == sorted(first.cuts)
    array = np.empty(first.shape, first.dtype)
    for x, (at, stop) in zip(shares, layouts.spans(first.cuts, len(shares)), strict=True):
        for start, piece in x.pieces:
            target = cut(array, axis, at, at := at + piece.shape[axis])
            assert (start + piece.shape[axis], piece.shape, piece.dtype) == (at, target.shape, target.dtype)
            target[...] = piece
        assert at == stop, "a task's pieces are not its rows"
    return Split(array, axis, first.cuts)


def same_bits(x, y):
    """A NaN's sign and payload aside, which NumPy's own loops do not agree on."""
    if (x.shape, x.dtype) != (y.shape, y.dtype):
        return False
    if x.dtype.kind == "c":
        return same_bits(x.real, y.real) and same_bits(x.imag, y.imag)
    if x.dtype.kind == "f":
        x, y = (np.where(np.isnan(each), np.nan, each) for each in (x, y))
    return x.tobytes() == y.tobytes()


def _known(operands):
    arrays = [x.array if type(x) is Split else None for x in operands]
    return [None if x is None else meta(x.shape, x.dtype, strides_of(x)) for x in arrays]


def perform(crew, size, options, name, operands, attrs, random=None, *, alike=True):
    """The plan and the results of an op on `Split`s and scalars."""
    op, known = REGISTRY[name], _known(operands)
    seeds = [random and type(random)(random.random()) for _ in range(size)]

    def work(team):
        given = [x.share(team, seeds[team.rank]) if type(x) is Split else x for x in operands]
        call = jobs.describe(team, op, given, attrs, known)
        plan = sharding.plan(call)
        return plan, jobs.perform(jobs.Job(team, call, plan, given))

    plans, results = zip(*crew.run(size, options, work, alike=alike), strict=True)
    assert len(set(plans)) == 1
    each = zip(zip(*results, strict=True), plans[0].results, strict=True)
    return plans[0], [put_together(shares, axis) for shares, axis in each]
