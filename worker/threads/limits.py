"""A worker's threads: their names, and the limits that a server sets on a process that is already running."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from farhand.cluster.launch import cores
from farhand.protos.errors import InvalidArgumentError


def show_name(thread: threading.Thread) -> None:
    """Gives a started thread's name to Linux, for top and perf. It keeps 15 characters."""
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread.native_id}/comm", "wb") as comm:
        comm.write(thread.name.encode()[:15])


class Limits:
    """A BLAS pool's size and a set of CPUs. Both belong to the process, so the newest that is in force wins."""

    def __init__(self, threads: Any, cpus: Any) -> None:
        if threads is not None and (isinstance(threads, bool) or not hasattr(threads, "__index__") or threads < 1):
            raise InvalidArgumentError(f"threads: expected a whole number from 1 up, but got {threads!r}")
        try:
            self._cpus = None if cpus is None else cores.parse_cpus(cpus)
        except ValueError as error:
            raise InvalidArgumentError(f"cpus: {error}") from None
        self._threads = int(threads) if threads else self._cpus and cores.fair_share(1, self._cpus)

    @property
    def threads(self) -> int:
        return self._threads or cores.own_threads()

    def impose(self) -> None:
        if self._threads or self._cpus:
            with _lock:
                _in_force.append(self)
                self._apply()

    def lift(self) -> None:
        with _lock:
            if self in _in_force:
                _in_force.remove(self)
                _undo.close()
                for limits in _in_force:
                    limits._apply()

    def _apply(self) -> None:
        if self._threads:
            import threadpoolctl

            _undo.enter_context(threadpoolctl.threadpool_limits(self._threads))
        if self._cpus:
            _undo.callback(cores.pin, cores.pin(self._cpus))


_lock = threading.Lock()  # Guards the two below.
_in_force: list[Limits] = []
_undo = contextlib.ExitStack()
