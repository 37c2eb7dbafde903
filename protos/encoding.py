"""Arrays, scalars and attributes as bytes. Decoding builds plain data and numeric arrays, and never runs code."""

from __future__ import annotations

import functools
import math
import operator
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

from farhand.protos import forms, wire
from farhand.protos.errors import Failure, InvalidArgumentError, UnimplementedError

if sys.byteorder != "little":
    raise UnimplementedError("farhand needs a little-endian machine")

DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(name)
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ARRAY, _SCALAR, _DTYPE, _SLICE, _ELLIPSIS, _COMPLEX, _BIG_INT, _FAILURE, _ARRANGED = range(9)

_FEW = 64
_NUMPYS = (np.ndarray, np.generic)

Item = NDArray[Any] | Failure
Allocator = Callable[[tuple[int, ...], np.dtype[Any]], NDArray[Any]]


def supported(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The native form of a dtype that tensors can have. Any other is refused."""
    name = _NAMES.get(dtype) or _NAMES.get(dtype.newbyteorder("=") if dtype.kind in "biufc" else dtype)
    if name is None:
        what = {"O": "object", "U": "string", "S": "string", "T": "string"}.get(dtype.kind, str(dtype))
        refusal = f"{what} arrays are not supported: convert the data to one of {', '.join(DTYPES)}"
        raise Failure("InvalidArgumentError", refusal, builtin="TypeError").error()
    return DTYPES[name]


def checked(name: object, shape: Any) -> tuple[tuple[int, ...], np.dtype[Any]]:
    """A shape and a dtype's name from the wire."""
    if not isinstance(name, str) or name not in DTYPES:
        raise InvalidArgumentError(f"{name!r:.80} is not a dtype that tensors can have")
    short = isinstance(shape, tuple | list) and len(shape) <= wire.MAX_RANK
    if not short or not all(type(size) is int and size >= 0 for size in shape):
        raise InvalidArgumentError(f"{shape!r:.400} is not a shape of at most {wire.MAX_RANK} dimensions")
    return tuple(shape), DTYPES[name]


def dtype_name(dtype: np.dtype[Any]) -> str:
    return _NAMES.get(dtype) or _NAMES[supported(dtype)]


def _native(array: Any) -> Any:
    """A dtype's name says nothing of byte order, so the wire has only one."""
    return array if array.dtype.isnative else array.astype(supported(array.dtype))


@functools.lru_cache(maxsize=1024)
def _head(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """How `[dtype, shape, content]` begins in msgpack."""
    size = struct.pack(">I", math.prod(shape) * dtype.itemsize)
    return b"".join((b"\x93", msgpack.packb(dtype_name(dtype)), msgpack.packb(shape), b"\xc6", size))


@functools.lru_cache(maxsize=1024, typed=True)
def _layout(name: Any, *shape: Any) -> tuple[tuple[int, ...], np.dtype[Any], int]:
    shape, dtype = checked(name, shape)
    return shape, dtype, math.prod(shape) * dtype.itemsize


def _extend(value: Any) -> Any:
    if isinstance(value, _NUMPYS):
        if type(value) is np.ndarray and not value.flags.c_contiguous and (parts := forms.split(value))[1] is not None:
            return msgpack.ExtType(_ARRANGED, pack(parts))
        if type(value) is not np.ndarray and hasattr(value, "filled"):
            raise TypeError("a masked array cannot be sent to a worker, since the mask would be lost")
        code, head = _ARRAY if isinstance(value, np.ndarray) else _SCALAR, _head(value.dtype, value.shape)
        return tuple.__new__(msgpack.ExtType, (code, head + _native(value).tobytes()))  # Its own checks are slow.
    if isinstance(value, Failure):
        # A worker forgives a failure by equality, so it must come back exactly as it left.
        return msgpack.ExtType(_FAILURE, msgpack.packb(tuple(value), unicode_errors="surrogatepass"))
    if isinstance(value, tuple):
        return list(value)
    if isinstance(value, np.dtype):
        return msgpack.ExtType(_DTYPE, dtype_name(value).encode())
    if isinstance(value, slice):
        # No array is this long, so clamping changes no result.
        ends = (
            None if n is None else max(-(2**62), min(operator.index(n), 2**62))
            for n in (value.start, value.stop, value.step)
        )
        return msgpack.ExtType(_SLICE, msgpack.packb(list(ends)))
    if value is ...:
        return msgpack.ExtType(_ELLIPSIS, b"")
    if isinstance(value, complex):
        return msgpack.ExtType(_COMPLEX, struct.pack("<dd", value.real, value.imag))
    if type(value) is int:
        return msgpack.ExtType(_BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True))
    raise TypeError(f"a {type(value).__name__} cannot be sent to a worker")


def _restore(code: int, data: bytes) -> Any:
    if code in (_ARRAY, _SCALAR):
        name, shape, content = msgpack.unpackb(data)
        shape, dtype, size = _layout(name if isinstance(name, str) else repr(name), *shape)
        if len(content) != size:
            raise InvalidArgumentError(f"{len(content)} bytes do not make a {name} array of shape {shape}")
        array = np.ndarray(shape, dtype, content).copy()
        return array if code == _ARRAY else array[()]
    if code == _ARRANGED:
        core, form = msgpack.unpackb(data, ext_hook=_plain_array, use_list=False)
        if type(core) is not np.ndarray:
            raise InvalidArgumentError("only an array can be arranged")
        return forms.arranged(core, form)
    if code == _FAILURE:
        return Failure(*msgpack.unpackb(data, unicode_errors="surrogatepass"))
    if code == _DTYPE:
        return checked(data.decode(), ())[1]
    if code == _SLICE:
        return slice(*msgpack.unpackb(data))
    if code == _ELLIPSIS:
        return ...
    if code == _COMPLEX:
        return complex(*struct.unpack("<dd", data))
    if code == _BIG_INT:
        return int.from_bytes(data, "little", signed=True)
    raise InvalidArgumentError(f"{code} is not the code of a type")


def _plain_array(code: int, data: bytes) -> Any:
    return _restore(code, data) if code == _ARRAY else None


def sealed(value: Failure | np.generic) -> Any:
    """Marks a value that `pack` would take for the tuple or float that it inherits from."""
    return _extend(value)


def pack(value: Any, *, exact: bool = True) -> bytes:
    """Encodes nested sequences and dicts. Without `exact` it is faster, but a Failure or float64 must be `sealed`."""
    packed: bytes = msgpack.packb(value, default=_extend, strict_types=exact, unicode_errors="surrogatepass")
    return packed


def unpack(data: bytes | memoryview) -> Any:
    """Decodes what `pack` made, with tuples for sequences. Whatever is malformed is an InvalidArgumentError."""
    try:
        return msgpack.unpackb(
            data, ext_hook=_restore, use_list=False, strict_map_key=False, unicode_errors="surrogatepass"
        )
    except InvalidArgumentError:
        raise
    except (ValueError, TypeError, OverflowError, RecursionError, LookupError, struct.error) as error:
        raise InvalidArgumentError(f"the bytes cannot be decoded: {type(error).__name__}: {error!s:.200}") from None


def nbytes(items: Sequence[Item]) -> int:
    """What they take on their way."""
    total = 0
    for item in items:  # Every copy passes here, and a generator costs twice as much.
        if not isinstance(item, Failure):
            total += item.nbytes if item.flags.forc else forms.stored_bytes(item)
    return total


@functools.cache
def _keep_chunk_buffers() -> None:
    """glibc keeps free memory up to twice the largest block that it has seen freed.

    With none larger than a chunk, it gives each chunk's buffers back, and the next chunk faults them in again.
    """
    np.empty(4 * wire.CHUNK_BYTES, np.uint8)


def pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """Views of at most a chunk each that cover the array's core, in order."""
    return _pieces(forms.split(array)[0])


def _pieces(array: NDArray[Any]) -> Iterator[NDArray[Any]]:
    if array.nbytes <= wire.CHUNK_BYTES:
        if array.size:
            yield array
        return
    _keep_chunk_buffers()
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    rows = wire.CHUNK_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from (array[start : start + rows],) if rows else _pieces(array[start])


def raw(piece: NDArray[Any]) -> memoryview:
    return np.ascontiguousarray(_native(piece)).reshape(-1).view(np.uint8).data


def described(array: NDArray[Any]) -> tuple[str, tuple[int, ...], forms.Form]:
    """Its dtype, the shape of its core, and its form."""
    core, form = forms.split(array)
    return dtype_name(array.dtype), core.shape, form


def listed(items: Sequence[Item]) -> list[Any]:
    """What a receiver needs before the first chunk."""
    return [item if isinstance(item, Failure) else described(item) for item in items]


def manifest(items: Sequence[Item]) -> bytes:
    return pack(listed(items))


def pack_bundle(items: Sequence[Item]) -> bytes:
    """Small values in one piece: the manifest's length, the manifest, and the arrays' bytes."""
    contents: list[Any] = [item for item in items if type(item) is np.ndarray and item.flags.c_contiguous]
    if len(contents) == len(items) <= _FEW:
        head = _array_manifest(*[(x.dtype, x.shape) for x in contents])
    else:
        head, contents = manifest(items), [forms.split(x)[0].tobytes() for x in items if type(x) is np.ndarray]
    return b"".join([len(head).to_bytes(4, "little"), head, *contents])


def unpack_bundle(data: bytes | memoryview) -> list[Item]:
    offset = 4 + int.from_bytes(data[:4], "little")
    head = bytes(data[4:offset])
    layouts, size = _cached_layouts(head) if len(head) < 1024 else _layouts(head)
    if len(data) != offset + size:
        raise InvalidArgumentError(f"a bundle has {len(data) - offset} bytes for arrays of {size}")
    return [
        x if type(x) is Failure else forms.arranged(np.ndarray(x[0], x[1], data, offset + x[2]).copy(), x[3])
        for x in layouts
    ]


@functools.lru_cache(maxsize=1024)
def _array_manifest(*plain: tuple[np.dtype[Any], tuple[int, ...]]) -> bytes:
    return pack([(dtype_name(dtype), shape, None) for dtype, shape in plain])


def _layouts(head: bytes) -> tuple[list[Any], int]:
    """Each item's failure, or shape, dtype, offset and form; and the bytes of them all."""
    layouts, offset = [], 0
    for item in unpack(head):
        if type(item) is not Failure:
            shape, dtype, size = _layout(item[0], *item[1])
            item, offset = (shape, dtype, offset, item[2]), offset + size
        layouts.append(item)
    return layouts, offset


_cached_layouts = functools.lru_cache(maxsize=1024)(_layouts)


class Assembly:
    """Arrays that are being filled, in order, from chunks."""

    def __init__(self, described: Sequence[Any], allocate: Allocator = np.empty) -> None:
        _keep_chunk_buffers()
        self.items: list[Item] = []
        self.received = 0
        self._unfilled: list[NDArray[Any]] = []
        for item in described:
            if not isinstance(item, Failure):
                core = allocate(*checked(*item[:2]))
                self._unfilled += [core.reshape(-1).view(np.uint8)] * bool(core.size)
                item = forms.arranged(core, *item[2:])
            self.items.append(item)
        self._unfilled.reverse()

    @property
    def complete(self) -> bool:
        return not self._unfilled

    def room(self, size: int | None = None) -> NDArray[Any]:
        """Where the next bytes go: so many, or else up to a chunk. They count once `advance` is called."""
        if not self._unfilled or (size or 0) > len(self._unfilled[-1]):
            raise InvalidArgumentError("more bytes arrived than the array's shape holds")
        return self._unfilled[-1][: wire.CHUNK_BYTES if size is None else size]

    def advance(self, size: int) -> None:
        self.received += size
        if size < len(target := self._unfilled.pop()):
            self._unfilled.append(target[size:])

    def add(self, chunk: memoryview) -> None:
        self.room(len(chunk))[:] = np.frombuffer(chunk, np.uint8)  # NumPy copies without the GIL.
        self.advance(len(chunk))
