"""Arrays whose pages belong to a file, so that the kernel reads them when they are touched and may take them back.

An array keeps its address when it moves to disk. So its views, and whoever is reading it, notice nothing. The files
have no names, and each ends with its mapping, even after SIGKILL. This is for Linux, and every failure is an OSError.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import math
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_MAP_FIXED, _MAP_NORESERVE, _HUGE_PAGES = 0x10, 0x4000, 14
_MAX_FILES = 16384  # Each may cut a mapping in three, and Linux allows 65,530 by default.


@functools.cache
def _libc() -> Any:
    """Its calls keep the GIL: they are short, and winning it back from a busy thread would take longer."""
    libc = ctypes.PyDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.sbrk.restype, libc.sbrk.argtypes = ctypes.c_size_t, [ctypes.c_ssize_t]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    return libc


def _map(address: int | None, size: int, descriptor: int = -1) -> int:
    kind = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS if descriptor < 0 else mmap.MAP_SHARED
    # Plain memory merges with a heap again only if it has its flags, and all but malloc's first have this one.
    if descriptor < 0 and address is not None and address > _libc().sbrk(0):
        kind |= _MAP_NORESERVE
    flags = kind | (0 if address is None else _MAP_FIXED)
    mapped: int = _libc().mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, 0)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped


class _Mapping:
    """The base of an array that was made on disk."""

    is_own_buffer = True

    def __init__(self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.__array_interface__ = {"version": 3, "typestr": dtype.str, "shape": shape, "data": (address, False)}


class Disk:
    """The arrays in one folder. Any thread may call any method, and none takes a lock."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self._arrays: dict[int, tuple[weakref.ref[NDArray[Any]], int, int]] = {}  # By id: address and size.

    def __contains__(self, buffer: NDArray[Any]) -> bool:
        return id(buffer) in self._arrays

    def __len__(self) -> int:
        return len(self._arrays)

    @property
    def used(self) -> int:
        return sum([size for _, _, size in self._arrays.copy().values()])

    @property
    def room(self) -> int:
        with contextlib.suppress(OSError):
            figures = os.statvfs(self.folder)
            return figures.f_bavail * figures.f_frsize
        return 0

    @property
    def capacity(self) -> int:
        with contextlib.suppress(OSError):
            return shutil.disk_usage(self.folder).total
        return 0

    def allocate(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Its room on the disk is taken at once, since a write that found none would kill the process."""
        size = math.prod(shape) * dtype.itemsize
        with self._new_file(size) as descriptor:
            os.posix_fallocate(descriptor, 0, size)
            address = _map(None, size, descriptor)
        _libc().madvise(address, size, _HUGE_PAGES)  # Where the file system has them, they fill twice as fast.
        array = np.asarray(_Mapping(address, tuple(map(int, shape)), dtype))
        self._hold(array, address, size, _libc().munmap)
        return array

    def take(self, buffer: NDArray[Any]) -> None:
        """Moves the whole pages of an array that owns its data. No other thread may be writing to it."""
        start = buffer.__array_interface__["data"][0]
        address = -(-start // mmap.PAGESIZE) * mmap.PAGESIZE
        size = (start + buffer.nbytes - address) // mmap.PAGESIZE * mmap.PAGESIZE
        rest = memoryview((ctypes.c_char * size).from_address(address))
        with self._new_file(size) as descriptor:
            while rest:
                rest = rest[os.write(descriptor, rest) :]
            _map(address, size, descriptor)
        self._hold(buffer, address, size, _map)  # The allocator gets plain memory back.

    def unmap_pages(self) -> None:
        """Leaves all their pages to the kernel's cache. No content is lost, whoever is reading or writing."""
        for reference, address, size in self._arrays.copy().values():
            if (array := reference()) is not None:  # While it is held, the addresses cannot go to anything else.
                _libc().madvise(address, size, mmap.MADV_DONTNEED)
                del array

    @contextlib.contextmanager
    def _new_file(self, size: int) -> Iterator[int]:
        if len(self._arrays) >= _MAX_FILES:
            raise OSError(errno.EMFILE, f"it has {_MAX_FILES:,} arrays, which is the most")
        with tempfile.TemporaryFile(dir=self.folder, buffering=0) as file:
            if size > self.room:  # Finding that out by trying would fill the disk for everybody.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            yield file.fileno()

    def _hold(self, array: NDArray[Any], address: int, size: int, give_back: Any) -> None:
        key, arrays = id(array), self._arrays

        def release() -> None:  # NumPy calls this before it frees the data.
            del arrays[key]
            give_back(address, size)

        arrays[key] = weakref.ref(array), address, size
        weakref.finalize(array, release).atexit = False
