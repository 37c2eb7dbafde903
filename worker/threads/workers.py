"""The threads on which a task works through several tiles at once."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

T = TypeVar("T")


class Workers:
    """All the sessions of a task share it. `count` includes the caller's own thread."""

    def __init__(self, count: int = 1) -> None:
        self.count = count
        self._lock = threading.Lock()  # Guards `_pool`.
        self._pool: Any = None

    def run(self, jobs: Sequence[Callable[[], None]]) -> None:
        """The jobs take their work from one queue. So the first runs here, and any that has not begun by its end is
        dropped. It returns or raises only once none is running.
        """
        futures = []
        try:
            for job in jobs[1:]:
                try:
                    futures.append(self._threads().submit(job))
                except RuntimeError:  # The system has no more threads, or the task is stopping.
                    break
            jobs[0]()
        finally:
            errors = [future.exception() for future in futures if not future.cancel()]
        try:
            if any(errors):
                raise next(filter(None, errors))
        finally:
            del errors, futures  # This frame would keep an error, and so the jobs' arrays, in a cycle.

    def map(self, function: Callable[..., T], arguments: Sequence[Sequence[Any]]) -> list[T]:
        """The function's result for each of these, in order."""
        found: dict[int, T] = {}
        todo = deque(enumerate(arguments))

        def job() -> None:
            try:
                while True:
                    try:
                        index, given = todo.popleft()
                    except IndexError:
                        return
                    found[index] = function(*given)
            finally:
                todo.clear()

        self.run([job] * max(1, min(self.count, len(arguments))))
        return [found[index] for index in range(len(arguments))]

    def close(self) -> None:
        with self._lock:
            if self._pool is not None:
                self._pool.shutdown(wait=False, cancel_futures=True)

    def _threads(self) -> Any:
        with self._lock:
            if self._pool is None:
                from concurrent.futures import ThreadPoolExecutor

                self._pool = ThreadPoolExecutor(self.count - 1, "farhand-tiles", lambda: np.seterr(all="ignore"))
            return self._pool
