"""Arrays in sealed anonymous memory, which processes on one host can map without a copy.

A segment has no name and no path. It is reached only through a descriptor, and it ends with its last descriptor or
mapping, even after SIGKILL. Its seals keep anyone from changing or shrinking it. Every failure here is an OSError, on
which the caller goes through gRPC instead.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import io
import itertools
import math
import mmap
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos import encoding, wire

MIN_BYTES = 1 * wire.MIB  # Below this, chunks are as fast.
# Linux writes to one such file from one thread at a time, so a large array is several, mapped side by side.
MAX_STRIPES = 4
_MIN_STRIPE = 16 * wire.MIB
_HUGE = 2 * wire.MIB  # Pages of this size are filled faster, and cost next to nothing to map and free.
_MAP_FIXED, _POPULATE_READ, _COLLAPSE = 0x10, 22, 25
_MAX_MAPPINGS = 8192  # With their stripes and margins, at most three quarters of what Linux allows by default.
_mappings: set[int] = set()
_descriptors: set[int] = set()

Location = tuple[Sequence[int], int]


def enabled() -> bool:
    return sys.platform == "linux" and hasattr(os, "memfd_create") and os.environ.get("FARHAND_SHARED_MEMORY") != "0"


@functools.cache
def _libc() -> Any:
    """Python's own mmap keeps a descriptor for each mapping, and a program may hold thousands of fetched arrays."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _seals() -> int:
    import fcntl

    return fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


def _map(address: int | None, size: int, protection: int, flags: int, descriptor: int) -> int:
    mapped: int = _libc().mmap(address, size, protection, flags | mmap.MAP_PRIVATE, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), "the memory cannot be mapped")
    return mapped


class _Range:
    """Addresses to map files at, from a huge page's boundary. What is mapped there goes when this does."""

    _address = 0

    def __init__(self, size: int) -> None:
        if len(_mappings) >= _MAX_MAPPINGS:
            raise OSError(errno.ENOMEM, "too many mappings")
        self._size, self._unmap = size + _HUGE, _libc().munmap
        self._address = _map(None, self._size, 0, mmap.MAP_ANONYMOUS, -1)
        _mappings.add(self._address)
        self.start = -(-self._address // _HUGE) * _HUGE

    def __del__(self, mappings: set[int] = _mappings) -> None:  # The default outlasts the module's names, at exit.
        if self._address:
            mappings.discard(self._address)
            self._unmap(self._address, self._size)


class Segment:
    """A mapping, as the base of arrays. A writable one is private: writing to it copies the page, for this process.

    A read-only one keeps its descriptors, if there are plenty left, so that it can be passed on.
    """

    descriptors: Sequence[int] = ()

    def __init__(self, stripes: Sequence[int], *, writable: bool) -> None:
        """The caller goes on owning the descriptors in `stripes`."""
        import fcntl

        if any(fcntl.fcntl(stripe, fcntl.F_GET_SEALS) & _seals() != _seals() for stripe in stripes):
            raise OSError(errno.EPERM, "the memory is not sealed")
        sizes = [os.fstat(stripe).st_size for stripe in stripes]
        self.nbytes, self._range = sum(sizes), _Range(sum(sizes))
        self.address = address = self._range.start
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        for stripe, start, size in zip(stripes, itertools.accumulate(sizes, initial=address), sizes, strict=False):
            _map(start, size, protection, _MAP_FIXED, stripe)
        if writable:  # What is fetched gets read, and mapping its pages in bulk beats one fault at a time.
            _libc().madvise(address, self.nbytes, _POPULATE_READ)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.nbytes,),
            "data": (address, not writable),
        }
        if not writable and _has_spare_descriptors():
            self.descriptors = kept = []
            for stripe in stripes:
                kept.append(os.dup(stripe))
                _descriptors.add(kept[-1])

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
        end = offset + math.prod(shape) * dtype.itemsize
        if not 0 <= offset <= end <= self.nbytes:
            raise OSError(errno.EINVAL, "the memory is smaller than the array")
        return np.asarray(self)[offset:end].view(dtype).reshape(shape)

    # The defaults outlast the module's own names, at exit.
    def __del__(self, close: Any = os.close, descriptors: set[int] = _descriptors) -> None:
        for descriptor in self.descriptors:
            descriptors.discard(descriptor)
            close(descriptor)


def _has_spare_descriptors() -> bool:
    import resource

    return len(_descriptors) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def segment_of(array: Any) -> Segment | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if type(array) is Segment else None


def location(array: Any) -> Location | None:
    """The descriptors and offset by which another process can map this array as it is. They last as long as it does."""
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous or (segment := segment_of(array)) is None:
        return None
    # A small slice would keep all the rest alive in the receiver.
    if not segment.descriptors or array.nbytes < segment.nbytes // 2:
        return None
    return segment.descriptors, array.__array_interface__["data"][0] - segment.address


def share(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy that has a `location`."""
    if not _has_spare_descriptors():
        raise OSError(errno.EMFILE, "too many shared arrays")
    parts = [array]
    if (
        array.flags.c_contiguous
        and (count := min(MAX_STRIPES, len(os.sched_getaffinity(0)), array.nbytes // _MIN_STRIPE)) > 1
    ):
        step = -(-array.nbytes // count // _HUGE) * _HUGE // array.itemsize
        parts = [array.reshape(-1)[start : start + step] for start in range(0, array.size, step)]
    # Files, so that each closes itself when the last thread lets go of it, even after Ctrl-C.
    files = [io.FileIO(os.memfd_create("farhand", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING), "w") for _ in parts]
    stop = threading.Event()
    helpers = [
        threading.Thread(target=_fill, args=(*job, stop), name="farhand-share", daemon=True)
        for job in zip(files[1:], parts[1:], strict=True)
    ]
    try:
        for helper in helpers:
            helper.start()
        _fill(files[0], parts[0], stop)
        for helper in helpers:
            helper.join()
        return Segment([file.fileno() for file in files], writable=False).array(
            array.shape, encoding.supported(array.dtype)
        )
    except RuntimeError as error:
        raise OSError(errno.EAGAIN, "no thread can be started") from error
    finally:
        stop.set()
        for file, busy in zip(files, [False, *(helper.is_alive() for helper in helpers)], strict=True):
            if not busy:
                file.close()


def _huge_pages(descriptor: int, size: int) -> Iterator[int]:
    """Backs an empty file with one huge page at each step, for as long as Linux will, and gives how far they reach.

    Few systems give shared memory huge pages unasked. From 6.1 on, Linux merges a range that has a page in it.
    """
    if size >= _HUGE:
        os.ftruncate(descriptor, size)
        window = _Range(size)
        _map(window.start, size, mmap.PROT_READ, _MAP_FIXED, descriptor)
        for offset in range(0, size - _HUGE + 1, _HUGE):
            os.pwrite(descriptor, b"\0", offset)
            if _libc().madvise(window.start + offset, _HUGE, _COLLAPSE):
                return
            yield offset + _HUGE


def _fill(file: io.FileIO, array: NDArray[Any], stop: threading.Event) -> None:
    """Seals the file only if all went well, so that mapping it is the check."""
    import fcntl

    with contextlib.suppress(OSError, ValueError):
        ready, prepared, written = _huge_pages(file.fileno(), array.nbytes), 0, 0
        for piece in encoding.pieces(array):
            remaining = encoding.raw(piece)
            written += len(remaining)
            while prepared < written:
                prepared = next(ready, array.nbytes)
            while remaining:
                if stop.is_set():
                    return
                remaining = remaining[file.write(remaining) :]
        fcntl.fcntl(file, fcntl.F_ADD_SEALS, _seals() | fcntl.F_SEAL_SEAL)
