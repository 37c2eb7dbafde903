"""Arrays in `.npy` files. A header is checked against the file's size before anything is allocated or mapped."""

from __future__ import annotations

import ctypes
import functools
import io
import math
import os
import weakref
from types import SimpleNamespace
from typing import Any, BinaryIO

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from farhand.protos import encoding
from farhand.protos.errors import DataLossError, InvalidArgumentError
from farhand.worker.storage.memory import Memory

MAX_HEADER_BYTES = 10_000  # NumPy's own bound, which it applies only after reading the whole header.
_PIECE_BYTES = 16 << 20
MAGIC = b"\x93NUMPY"
_LENGTH_BYTES = {b"\1\0": 2, b"\2\0": 4, b"\3\0": 4}  # By format version.


def describe(file: BinaryIO, path: str) -> tuple[tuple[int, ...], bool, np.dtype[Any], int]:
    """The shape, whether it is in Fortran order, the dtype as it is stored, and where the values begin."""
    shape, fortran, stored = _header(file, path)
    try:
        dtype = encoding.supported(stored)
    except TypeError as error:
        what = "pickled objects, which are never loaded" if stored.hasobject else f"{stored!s:.200} values"
        raise type(error)(f"{path!r} holds {what}. Save it as one of {', '.join(encoding.DTYPES)}") from None
    offset, nbytes = file.tell(), math.prod(shape) * dtype.itemsize
    if (present := file.seek(0, os.SEEK_END) - offset) < nbytes:
        raise _truncated(path, f"shape {shape} of {dtype} takes {nbytes:,} bytes, and it has {present:,}")
    file.seek(offset)
    return shape, fortran, stored, offset


def read(file: BinaryIO, path: str, memory: Memory, *, mapped: bool) -> NDArray[Any]:
    shape, fortran, stored, offset = describe(file, path)
    dtype, nbytes = encoding.supported(stored), math.prod(shape) * stored.itemsize
    layout = shape[::-1] if fortran else shape
    if mapped and nbytes and stored.isnative:
        array = np.asarray(_Mapping(file.fileno(), offset, nbytes)).view(dtype).reshape(layout)
    else:
        array = memory.allocate(layout, dtype, lasts=True)
        values, step = array.reshape(-1), _PIECE_BYTES // dtype.itemsize
        for piece in (values[start : start + step] for start in range(0, len(values), step)):
            if file.readinto(piece.view(np.uint8)) < piece.nbytes:  # type: ignore[attr-defined]
                raise _truncated(path, "it shrank while it was read")
            if not stored.isnative:
                piece.byteswap(inplace=True)
            memory.pace()
    return array.T if fortran else array


def write(file: Any, array: NDArray[Any]) -> None:
    # Given a real file, NumPy writes through C, which loses the reason for a failure, such as a full disk.
    npy.write_array(SimpleNamespace(write=file.write), array, allow_pickle=False)


def header(shape: tuple[int, ...], dtype: np.dtype[Any]) -> bytes:
    """How the file of such an array in C order begins."""
    npy.write_array_header_1_0(file := io.BytesIO(), {"descr": dtype.str, "fortran_order": False, "shape": shape})
    return file.getvalue()


def _header(file: BinaryIO, path: str) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    def take(count: int) -> bytes:
        if len(data := file.read(count)) < count:
            raise _truncated(path, "it ends inside its header")
        return data

    if not MAGIC.startswith(start := file.read(len(MAGIC))):
        guesses = {b"PK": "a zip archive, such as .npz", b"\x80": "a pickle, which is never loaded"}
        guess = next((f" but {what}" for mark, what in guesses.items() if start.startswith(mark)), "")
        raise InvalidArgumentError(
            f"{path!r} is not a .npy file{guess}. Write it as .npy, Zarr, HDF5, NetCDF or Parquet"
        )
    if (width := _LENGTH_BYTES.get(version := take(2))) is None:
        raise InvalidArgumentError(f"{path!r} has the unknown .npy version {version[0]}.{version[1]}. Write it again")
    length = int.from_bytes(take(width), "little")
    if length > MAX_HEADER_BYTES:
        raise InvalidArgumentError(
            f"{path!r} has a header of {length:,} bytes, and the limit is {MAX_HEADER_BYTES:,}. "
            "Write it again, as a plain numeric array"
        )
    text = take(length)
    try:
        # The versions differ only in the width of the length, and in the encoding of field names, which are refused.
        shape, fortran, dtype = npy.read_array_header_2_0(io.BytesIO(length.to_bytes(4, "little") + text))
        np.broadcast_to(np.False_, encoding.checked("bool", shape)[0])  # An empty array may still claim too much.
    except Exception:
        raise DataLossError(f"{path!r} has a damaged header. Write or copy it again") from None
    return shape, fortran, dtype


def _truncated(path: str, evidence: str) -> DataLossError:
    return DataLossError(f"{path!r} is truncated: {evidence}. Write or copy it again")


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
    libc.mmap.restype = ctypes.c_void_p
    libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
    return libc


class _Mapping:
    """A file's bytes, read-only, for as long as an array looks into them.

    Before Python 3.13, `mmap.mmap` holds a descriptor, so a thousand mapped shards would leave none for sockets.
    """

    def __init__(self, descriptor: int, offset: int, nbytes: int) -> None:
        import mmap

        address = _libc().mmap(None, offset + nbytes, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == ctypes.c_void_p(-1).value:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        # Not at exit, when another thread may still be reading.
        weakref.finalize(self, _libc().munmap, address, offset + nbytes).atexit = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address + offset, True),
        }
