"""Arrays in sealed anonymous memory, which processes on one host can map without a copy.

A segment has no name and no path. It is reached only through a descriptor, and it ends with its last descriptor or
mapping, even after SIGKILL. Its seals keep anyone from changing or shrinking it. Every failure here is an OSError, on
which the caller goes through gRPC instead.
"""

from __future__ import annotations

import ctypes
import errno
import functools
import math
import mmap
import os
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos import encoding, wire

MIN_BYTES = 1 * wire.MIB  # Below this, chunks are as fast.
_MAX_MAPPINGS = 16_384  # A quarter of Linux's default.
_mappings: set[int] = set()
_descriptors: set[int] = set()


def enabled() -> bool:
    return sys.platform == "linux" and hasattr(os, "memfd_create") and os.environ.get("FARHAND_SHARED_MEMORY") != "0"


@functools.cache
def _libc() -> Any:
    """Python's own mmap keeps a descriptor for each mapping, and a program may hold thousands of fetched arrays."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype = ctypes.c_ssize_t
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


def _seals() -> int:
    import fcntl

    return fcntl.F_SEAL_WRITE | fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW


class Segment:
    """A mapping, as the base of arrays. A writable one is private: writing to it copies the page, for this process.

    A read-only one keeps its descriptor, if there are plenty left, so that it can be passed on.
    """

    descriptor: int | None = None
    address = 0

    def __init__(self, descriptor: int, *, writable: bool) -> None:
        """The caller goes on owning `descriptor`."""
        import fcntl

        if fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & _seals() != _seals():
            raise OSError(errno.EPERM, "the memory is not sealed")
        if len(_mappings) >= _MAX_MAPPINGS:
            raise OSError(errno.ENOMEM, "too many mappings")
        self.nbytes = os.fstat(descriptor).st_size
        protection = mmap.PROT_READ | (mmap.PROT_WRITE if writable else 0)
        address = _libc().mmap(None, self.nbytes, protection, mmap.MAP_PRIVATE, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), "the memory cannot be mapped")
        self.address, self._unmap = address, _libc().munmap
        _mappings.add(address)
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (self.nbytes,),
            "data": (address, not writable),
        }
        if not writable and _has_spare_descriptors():
            self.descriptor = os.dup(descriptor)
            _descriptors.add(self.descriptor)

    def array(self, shape: tuple[int, ...], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
        end = offset + math.prod(shape) * dtype.itemsize
        if not 0 <= offset <= end <= self.nbytes:
            raise OSError(errno.EINVAL, "the memory is smaller than the array")
        return np.asarray(self)[offset:end].view(dtype).reshape(shape)

    # The defaults outlast the module's own names, at exit.
    def __del__(
        self, close: Any = os.close, mappings: set[int] = _mappings, descriptors: set[int] = _descriptors
    ) -> None:
        if self.descriptor is not None:
            descriptors.discard(self.descriptor)
            close(self.descriptor)
        if self.address:
            mappings.discard(self.address)
            self._unmap(self.address, self.nbytes)


def _has_spare_descriptors() -> bool:
    import resource

    return len(_descriptors) < resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4


def segment_of(array: Any) -> Segment | None:
    while isinstance(array, np.ndarray):
        array = array.base
    return array if type(array) is Segment else None


def location(array: Any) -> tuple[int, int] | None:
    """The descriptor and offset by which another process can map this array as it is. They last as long as it does."""
    if not isinstance(array, np.ndarray) or not array.flags.c_contiguous or (segment := segment_of(array)) is None:
        return None
    # A small slice would keep all the rest alive in the receiver.
    if segment.descriptor is None or array.nbytes < segment.nbytes // 2:
        return None
    return segment.descriptor, array.__array_interface__["data"][0] - segment.address


def share(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy that has a `location`."""
    import fcntl

    if not _has_spare_descriptors():
        raise OSError(errno.EMFILE, "too many shared arrays")
    descriptor = os.memfd_create("farhand", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        for piece in encoding.pieces(array):
            remaining = encoding.raw(piece)
            while remaining:
                remaining = remaining[os.write(descriptor, remaining) :]
        fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, _seals() | fcntl.F_SEAL_SEAL)
        return Segment(descriptor, writable=False).array(array.shape, encoding.supported(array.dtype))
    finally:
        os.close(descriptor)
