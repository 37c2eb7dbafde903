"""`fh.load`, `fh.save` and `fh.glob`: files that the tasks read and write. Each waits, so errors come on its line."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

from farhand.client.arrays.apply import as_operand
from farhand.client.arrays.tensor import Tensor, wrap
from farhand.client.dispatch import placement, reading, scope
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.pool.place import PoolPlace
from farhand.client.values.place import Place, pools
from farhand.client.values.value import Role, Value
from farhand.cluster.specs.device import POOL, Device
from farhand.ops.base import Op
from farhand.protos.errors import DataLossError, FailedPreconditionError, InvalidArgumentError
from farhand.worker.execution import files
from farhand.worker.formats import opening, saving
from farhand.worker.formats.loading import Request
from farhand.worker.formats.source import type_error

PathLike = str | os.PathLike[str]
_TRIES = 5  # Of a pool's load, while the file keeps being replaced.


def load(
    path: PathLike | Sequence[PathLike],
    *,
    device: str | Device,
    mmap: bool = False,
    name: str | None = None,
    columns: str | Sequence[str] | None = None,
) -> Tensor:
    """The array in a `.npy`, Zarr, HDF5, NetCDF or Parquet file inside that device's data folders.

    A relative path starts at the first of them, and a list of paths is joined along the first axis. `name` picks an
    array of a group, with its values as they are stored. `columns` picks a table's, which make a matrix with NaN for
    nulls. With `mmap`, one `.npy` file's pages are read as ops touch them, and a write to the tensor copies it first.
    On a pool each task reads its own part.
    """
    is_list = isinstance(path, list | tuple)
    paths = [checked("load", each) for each in (path if isinstance(path, list | tuple) else [path])]
    if not paths:
        raise InvalidArgumentError("fh.load got an empty list of paths. If it came from fh.glob, check the pattern")
    if not isinstance(name, str | None) or "\0" in (name or ""):
        raise type_error(f"fh.load takes an array's name as name=, such as 'group/temperature', but got {name!r:.80}")
    return loaded(Request(paths, name and str(name), _names(columns), None, is_list), Device(device), mmap=bool(mmap))


def loaded(request: Request, where: Device | Place, *, mmap: bool = False) -> Tensor:
    attrs, site = {"request": request.packed()}, source_lines.here()
    if (where if isinstance(where, Device) else where.device).type != POOL:
        [value] = run_op(files.load, [], attrs | {"mmap": mmap}, site, where)
        reading.resolve(value)
        return wrap(value)
    surveys = [ask(files.survey, attrs, where)]
    while True:
        [value] = run_op(files.load_surveyed, [], attrs | {"survey": surveys[-1]}, site, where)
        try:
            reading.confirm([value])
            return wrap(value)
        except DataLossError:
            surveys.append(ask(files.survey, attrs, where))
            if surveys[-1] == surveys[-2] or len(surveys) > _TRIES:
                raise


def save(path: PathLike, x: Any) -> None:
    """Writes `x` as a Zarr array if the path ends in `.zarr`, and otherwise as a `.npy` file of exactly this name.

    The task where `x` lives writes it, and on a pool each writes its own part. What was there is replaced atomically.
    """
    if hasattr(x, "dims") and isinstance(getattr(x, "data", None), Tensor):  # Or xarray's wrapper would be fetched.
        x = x.data
    encoded, operand = checked("save", path), as_operand(x)
    if encoded.endswith(b"/") and not saving.is_zarr(os.fsdecode(encoded)):
        raise InvalidArgumentError(f"{os.fspath(path)!r} names a folder. Add the file's name")
    if (suggested := opening.named_as(os.fsdecode(encoded))) != opening.NPY:
        warnings.warn(
            f"{os.fspath(path)!r} is written as .npy, though its name suggests {suggested}. End it in .npy or .zarr",
            stacklevel=source_lines.levels_to_user(),
        )
    _secure_readers(encoded, operand)
    [done] = run_op(files.save, [operand], {"path": encoded, "ticket": os.urandom(8).hex()}, source_lines.here())
    reading.resolve(done)


def _secure_readers(path: bytes, operand: Any) -> None:
    """No pool may count on reading the target again. Only the task that writes it can say which file it is."""
    if readers := [pool for pool in list(pools.values()) if isinstance(pool, PoolPlace) and any(pool.rereads)]:
        is_placed = isinstance(operand, Value) and operand.role is not Role.HOST
        where = operand.place if is_placed else placement.choose([], None, placement.context_of([]))
        target = os.fsdecode(ask(files.locate, {"path": path}, where))
        for pool in readers:
            pool.secure(target)


def glob(pattern: PathLike, *, device: str | Device) -> list[str]:
    """The sorted paths that match on that device's disk, inside its worker's data folders. `**` spans folders."""
    names = ask(files.glob, {"pattern": checked("glob", pattern)}, Device(device))
    return [os.fsdecode(name) for name in names.split(b"\0") if name]


def ask(op: Op, attrs: dict[str, Any], where: Device | Place) -> bytes:
    [answer] = reading.arrays(run_op(op, [], attrs, source_lines.here(), where), None)
    return answer.tobytes()


def _names(columns: Any) -> str | tuple[str, ...] | None:
    if columns is None or isinstance(columns, str):
        return columns and str(columns)
    names = list(columns) if isinstance(columns, Iterable) else [None]
    if not all(isinstance(name, str) for name in names):
        raise type_error(f"fh.load takes a list of names as columns=, but got {columns!r:.80}")
    return tuple(map(str, names))


def checked(function: str, path: Any) -> bytes:
    if scope.mode.get().trace is not None:
        raise FailedPreconditionError(
            f"fh.{function} cannot be used inside a traced function, since it waits for the disk. "
            "Call it outside, and pass tensors in and out"
        )
    if not isinstance(path, str | bytes | os.PathLike):
        raise type_error(f"fh.{function} takes a path first, not a {type(path).__name__}")
    encoded = os.fsencode(path)
    if not encoded or b"\0" in encoded:
        raise InvalidArgumentError(f"fh.{function} needs a path that is not empty and has no NUL, but got {path!r}")
    return encoded
