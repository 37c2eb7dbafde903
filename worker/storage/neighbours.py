"""Workers that share a spill folder share its room, so one's second copies must give way to another's ops.

They signal by read locks on two bytes of the folder itself. Those never block, leave no file, and end with the process.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import struct
import time
from collections.abc import Callable

_MAY_HOLD_COPIES, _LACKS_ROOM = 0, 1
_GET, _SET = 36, 37  # Linux's F_OFD_GETLK and F_OFD_SETLK, whose locks belong to a descriptor and not to a process.
_LOCK = struct.Struct("hhqqi4x")
_PATIENCE, _PAUSE = 2.0, 0.002  # A neighbour may be frozen.


class _Flags:
    """One thread's side of the signals. Where the folder cannot be locked, it sees none and gives none."""

    def __init__(self, folder: str) -> None:
        self._descriptor: int | None = None
        with contextlib.suppress(OSError):
            self._descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)

    def set(self, flag: int, is_raised: bool) -> None:
        self._call(_SET, fcntl.F_RDLCK if is_raised else fcntl.F_UNLCK, flag)

    def is_raised_elsewhere(self, flag: int) -> bool:
        return self._call(_GET, fcntl.F_WRLCK, flag) != fcntl.F_UNLCK

    def close(self) -> None:
        for flag in (_MAY_HOLD_COPIES, _LACKS_ROOM):  # A forked child would keep them past the close.
            self.set(flag, False)
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _call(self, command: int, kind: int, flag: int) -> int:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                answer = fcntl.fcntl(self._descriptor, command, _LOCK.pack(kind, os.SEEK_SET, flag, 1, 0))
                return int(_LOCK.unpack(answer)[0])
        return fcntl.F_UNLCK


def ask_for_room(folder: str) -> None:
    """Returns once every worker that spills to this folder has dropped its second copies."""
    with contextlib.closing(_Flags(folder)) as flags:
        flags.set(_LACKS_ROOM, True)
        deadline = time.monotonic() + _PATIENCE
        while flags.is_raised_elsewhere(_MAY_HOLD_COPIES) and time.monotonic() < deadline:
            time.sleep(_PAUSE)


class Listener(_Flags):
    """The other side of `ask_for_room`, which waits for each open one's `answer`."""

    def __init__(self, folder: str, shed: Callable[[], object]) -> None:
        super().__init__(folder)
        self._shed = shed
        self.set(_MAY_HOLD_COPIES, True)

    def answer(self) -> None:
        if is_asked := self.is_raised_elsewhere(_LACKS_ROOM):
            self._shed()
        self.set(_MAY_HOLD_COPIES, not is_asked)
