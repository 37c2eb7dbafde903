"""What tensors and variables share: their description, and reading them."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from farhand.client.arrays import apply, display, html
from farhand.client.arrays.methods import Methods
from farhand.client.arrays.pointer import value_of
from farhand.client.dispatch import copies, reading, scope
from farhand.client.threads.waiting import deadline_in
from farhand.client.values.client_place import CLIENT
from farhand.client.values.value import Value
from farhand.cluster.specs.device import POOL, Device
from farhand.ops.base import DType, Shape
from farhand.protos.errors import Failure

if TYPE_CHECKING:
    from farhand.client.arrays.tensor import Tensor

being_sent = ContextVar("farhand_being_sent", default=False)  # While `fh.call` pickles for a worker.
DLPACK_CPU = (1, 0)
_TAPED = (
    "a tape is recording this tensor, and NumPy would lose its gradient. Use farhand's own functions, "
    "or call .numpy() or fh.stop_gradient to take it as a constant"
)


@dataclass(frozen=True)
class DebugInfo:
    """What `debug_info` gives: an array's shape, size in bytes and device, and where else it has copies."""

    dims: Shape
    nbytes: int
    device: Device
    copies: tuple[Device, ...]
    """The other devices that hold a remembered copy. They keep it until the original is dropped."""
    axis: int | None = None
    """On a pool, the axis along which it is split, or None if every task has all of it."""
    blocks: Sequence[tuple[str, int, int]] = field(default=(), hash=False)
    """On a pool, a list with each block's task, and where along `axis` the block starts and stops."""


class _DuckMark:
    """`__array_function__`. NumPy looks for it on the class, and xarray on each array that it is given."""

    def __get__(self, array: Methods | None, kind: type | None = None) -> Any:
        if array is None:
            return Methods.__array_function__
        if "xarray" in sys.modules:
            array.__array_namespace__()._xarray  # noqa: B018 - This loads it.
        return MethodType(Methods.__array_function__, array)


class Array(Methods):
    if not TYPE_CHECKING:
        __array_function__ = _DuckMark()

    @property
    def shape(self) -> Shape:
        """Known without asking, unless it depends on the data."""
        return self._meta().shape

    @property
    def dtype(self) -> DType:
        """The type of the elements, as a NumPy dtype."""
        anchor = self._anchor()
        return anchor.dtype if anchor.meta is None and anchor.dtype is not None else self._meta().dtype

    @property
    def ndim(self) -> int:
        """The number of axes. It may wait, as `shape` does."""
        return self._meta().ndim

    @property
    def size(self) -> int:
        """The number of elements. It may wait, as `shape` does."""
        return self._meta().size

    @property
    def device(self) -> Device:
        """The device that holds it."""
        return self._anchor().place.device

    def numpy(self, timeout: float | None = None) -> NDArray[Any]:
        """Waits for the value, and returns a copy that is the caller's own."""
        deadline = deadline_in(timeout)
        return reading.arrays([value_of(self, deadline)], deadline)[0]

    def item(self) -> Any:
        """The only element, as a Python number."""
        if self.size != 1:
            raise ValueError(f"item() needs a tensor of one element, but this one has shape {self.shape}")
        return self.numpy().item()

    def tolist(self) -> Any:
        """Waits for the value, and returns it as nested lists of Python numbers, or as one number if it is 0-d."""
        return self.numpy().tolist()

    def to_device(self, device: str | Device, /, *, stream: None = None) -> Tensor:
        """A copy on `device`. Between workers it goes directly, and nothing waits for it."""
        if stream is not None:
            raise ValueError("farhand has no streams to choose from, so stream must be None")
        return apply.copy_of(self, Device(device))

    def debug_info(self) -> DebugInfo:
        """Its shape, size in bytes and device, the other devices that hold a remembered copy, and its blocks."""
        anchor, known = self._anchor().same or self._anchor(), self._meta()
        places = [place for place in anchor.copies or () if copies.remembered(anchor, place) is not None]
        info = DebugInfo(known.shape, known.nbytes, self.device, tuple(place.device for place in places))
        if self.device.type != POOL or self._is_traced():
            return info
        value = self._operand()
        return replace(info, axis=value.axis, blocks=value.place.blocks(value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        """Fetches a copy for `np.asarray`. It refuses a tensor that a tape is recording."""
        if copy is False:
            raise ValueError("copy=False cannot be met: a NumPy array never shares memory with a tensor")
        value = self._operand()
        if any(value in record.tracked for record in scope.mode.get().records):
            raise Failure("InvalidArgumentError", _TAPED, builtin="TypeError").error()
        array = _gathered(value, "np.asarray")
        return array if dtype is None else array.astype(dtype, copy=False)

    def __dlpack__(
        self,
        /,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Fetches the value and exports that copy, since DLPack can only point into this process's memory."""
        if stream is not None:
            raise ValueError("farhand has no streams to choose from, so stream must be None")
        if copy is False:
            raise BufferError("copy=False cannot be met: another library's array never shares memory with a tensor")
        if dl_device is not None and tuple(dl_device) != DLPACK_CPU:
            raise BufferError(f"a tensor is exported only to the CPU, {DLPACK_CPU}, and not to device {dl_device}")
        return self.__array__().__dlpack__(max_version=max_version, copy=copy)

    def __dlpack_device__(self, /) -> tuple[int, int]:
        """Where `__dlpack__` puts its copy."""
        return DLPACK_CPU

    def __format__(self, spec: str) -> str:
        """With a format spec, fetches the only element and formats that. Without one it is `repr`."""
        return format(self.item(), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return display.describe(self)

    def _repr_html_(self) -> str:
        return html.of_array(self)

    def _repr_inline_(self, max_width: int) -> str:
        """What xarray shows in a list of variables, beside the shape and dtype. It asks no worker."""
        return f"farhand.{display.kind_of(self)}<{self.device}>"[:max_width]

    def __reduce__(self) -> Any:
        """Pickling fetches the value, which loads as a tensor on the client."""
        if being_sent.get():
            raise TypeError("an object in it pickles a tensor by itself, which would fetch the tensor and hide it")
        return unpickled, (_gathered(self._operand(), "pickle"),)


def _gathered(value: Value, what: str) -> NDArray[Any]:
    """A fetch that the user has not asked for in so many words."""
    if value.axis is not None:
        value.place.allow_gather([value], what)
    return reading.arrays([value], None)[0]


def unpickled(array: NDArray[Any]) -> Tensor:
    """Stored pickles name this function."""
    context = scope.current()
    return apply.adopt(array, device=(CLIENT if context is None else context.client).device)
