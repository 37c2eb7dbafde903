"""Keeps the pages of arrays on disk from piling up in the process."""

from __future__ import annotations

import contextlib
import mmap
import threading
import time
from collections.abc import Callable

from farhand.protos import wire
from farhand.worker.storage.neighbours import Listener
from farhand.worker.storage.pages import Disk

_LEAST_MAPPED = 16 * wire.MIB  # So much may always stay, or an op would fault on the same pages over and over.
# A thread maps 20 GB a second from the kernel's cache. So ops look between tiles, and a thread looks during kernels.
_BETWEEN_CHECKS, _BUSY_PERIOD, _IDLE_PERIOD, _BUSY_FOR = 0.0005, 0.002, 0.02, 1.0


def _sizes() -> tuple[int, int]:
    """The process's resident bytes, and those among them that belong to files."""
    with open("/proc/self/statm", "rb", buffering=0) as figures:
        _, resident, mapped, *_ = figures.read(256).split()
    return int(resident) * mmap.PAGESIZE, int(mapped) * mmap.PAGESIZE


class Residency:
    """Any thread may call any method. A race costs a needless look, or a late one."""

    def __init__(self, disk: Disk, limit: int, shed: Callable[[], object]) -> None:
        """Its thread also calls `shed` when a neighbour lacks room on the disk."""
        self._disk, self._shed = disk, shed
        resident, self._libraries = _sizes()
        self._ceiling = resident + limit
        self._checked_at = self._busy_at = 0.0
        self._is_watched = threading.Lock()  # Held for the thread's life.

    def check(self) -> None:
        """Unmaps the pages if the process has passed its limit."""
        if self._disk and (now := time.monotonic()) - self._checked_at > _BETWEEN_CHECKS:
            self._checked_at = self._busy_at = now
            self._look()

    def watch(self) -> None:
        """Also does so from a thread, for as long as anything is on disk."""
        self.check()
        if self._is_watched.acquire(blocking=False):
            listener = Listener(self._disk.folder, self._shed)
            try:
                threading.Thread(target=self._run, args=(listener,), name="farhand-residency", daemon=True).start()
            except RuntimeError:
                listener.close()
                self._is_watched.release()

    def _run(self, listener: Listener) -> None:
        try:
            while self._disk:
                time.sleep(_BUSY_PERIOD if time.monotonic() - self._busy_at < _BUSY_FOR else _IDLE_PERIOD)
                self._look()
                listener.answer()
        finally:
            listener.close()
            self._is_watched.release()
        if self._disk:
            self.watch()

    def _look(self) -> None:
        with contextlib.suppress(OSError, MemoryError):
            resident, mapped = _sizes()
            if resident > self._ceiling and mapped - self._libraries > _LEAST_MAPPED:
                self._disk.unmap_pages()
                # Another thread may have mapped some again, so this only creeps up, as libraries are imported.
                self._libraries = min(_sizes()[1], self._libraries + wire.MIB)
                self._busy_at = time.monotonic()
