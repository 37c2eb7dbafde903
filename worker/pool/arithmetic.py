"""What the bits of a result depend on, besides its inputs: the processor, the libraries, and BLAS's thread count."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import threading
import zlib
from typing import Any

import numpy as np

_SETTINGS = ("NPY_DISABLE_CPU_FEATURES", "NPY_ENABLE_CPU_FEATURES", "OPENBLAS_CORETYPE", "MKL_CBWR")
_lock = threading.Lock()  # Guards the two below.
_users = 0
_undo: list[Any] = []


def fingerprint() -> int:
    """Tasks that have the same one round alike."""
    facts: list[Any] = [np.__version__, np.show_config("dicts"), platform.libc_ver(), *map(os.environ.get, _SETTINGS)]
    with contextlib.suppress(OSError), open("/proc/cpuinfo", "rb") as processors:
        facts.append([line for line in processors.read(1024).splitlines() if line.startswith((b"model", b"CPU part"))])
    return zlib.crc32(repr(facts).encode())


@functools.cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")


class OneBlasThread:
    """A block. The count belongs to the process, so it is put back when the last such block of any session ends."""

    def __enter__(self) -> None:
        global _users
        with _lock:
            for library in _blas().lib_controllers:
                if library.get_num_threads() != 1:
                    _undo.append(_blas().limit(limits=1))
            _users += 1

    def __exit__(self, *exception: object) -> None:
        global _users
        with _lock:
            _users -= 1
            while _undo and not _users:
                _undo.pop().restore_original_limits()
