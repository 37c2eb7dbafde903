"""An array in a file, of which any part can be read, and the errors that all formats share."""

from __future__ import annotations

import abc
import contextlib
import errno
import importlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from farhand.ops.base import DType, Shape
from farhand.protos import errors
from farhand.worker.formats import boxes
from farhand.worker.formats.boxes import Box
from farhand.worker.storage.task import Task

_MEANINGS: list[tuple[set[int], type[errors.Error], str]] = [
    ({errno.ENOENT, errno.ENOTDIR}, errors.NotFoundError, "Check the path, and that its folder exists on this task"),
    ({errno.EACCES, errno.EPERM, errno.EROFS}, errors.PermissionDeniedError, "Give this task's user access to it"),
    ({errno.ENOSPC, errno.EDQUOT, errno.EFBIG}, errors.ResourceExhaustedError, "Make room, or use another disk"),
    ({errno.EMFILE, errno.ENFILE, errno.ENOMEM}, errors.ResourceExhaustedError, "Drop some tensors, or raise ulimit"),
    ({errno.ENAMETOOLONG, errno.ELOOP}, errors.InvalidArgumentError, "Check the path"),
    ({errno.EHOSTUNREACH}, errors.FailedPreconditionError, "Check this task's endpoint and credentials for the store"),
]
_LISTED = 20


class Source(abc.ABC):
    """Several threads may read at once."""

    shape: Shape
    dtype: DType  # As it is stored, so perhaps big-endian or not a number.
    grain: Shape  # Its chunks, of which reading a part costs as much as reading all.
    groups: tuple[int, ...] = ()  # Where each chunk begins along the first axis, and the end, if they are uneven.
    columns: tuple[str, ...] = ()
    places: list[str]  # The files and folders on which its values depend, resolved.

    @abc.abstractmethod
    def read(self, box: Box, out: NDArray[Any]) -> None:
        """Fills `out`, which has the box's shape, and any dtype and layout."""

    def columns_in(self, box: Box) -> Sequence[str]:
        return self.columns[slice(*box[1])] if len(box) == 2 else self.columns

    def part(self, box: Box) -> str:
        """What an error calls one chunk."""
        return f"the part {boxes.text(box)}"


@contextlib.contextmanager
def attempt(verb: str, path: str) -> Iterator[None]:
    """Has the errors that come from the system name the path."""
    try:
        yield
    except MemoryError as error:
        if isinstance(error, errors.Error) and str(error).startswith(f"cannot {verb} "):
            raise
        raise errors.ResourceExhaustedError(f"cannot {verb} {path!r}: {error}") from None
    except OSError as error:
        meanings = ((kind, cure) for numbers, kind, cure in _MEANINGS if error.errno in numbers)
        kind, cure = next(meanings, (errors.FailedPreconditionError, "Check the disk"))
        raise kind(f"cannot {verb} {path!r}: {error.strerror or error}. {cure}") from None


def is_damage(error: Exception) -> bool:
    """The libraries raise all kinds of things for bad bytes. A damaged offset makes the system say EINVAL."""
    is_systems = isinstance(error, OSError) and error.errno not in (None, errno.EINVAL)
    return not (is_systems or isinstance(error, errors.Error | MemoryError))


@contextlib.contextmanager
def parsing(path: str, part: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_damage(error):
            raise
        raise errors.DataLossError(
            f"{path!r} is damaged in {part} ({type(error).__name__}: {error!s:.300}). Write or copy it again"
        ) from None


def library(module: str, extra: str, path: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise errors.FailedPreconditionError(
            f"{path!r} needs {module.partition('.')[0]}, which cannot be imported here ({error}). "
            f"Run pip install 'farhand[{extra}]'"
        ) from None


def each_tile(task: Task, work: Callable[..., None], tiles: Sequence[Sequence[Any]]) -> None:
    """On the task's threads. The array may be in a spill file, whose pages must not pile up."""

    def paced(*tile: Any) -> None:
        work(*tile)
        task.memory.pace()

    task.workers.map(paced, tiles)


def listed(names: Iterable[str]) -> str:
    shown = list(map(repr, names))
    more = f" and {len(shown) - _LISTED:,} more" if len(shown) > _LISTED else ""
    return ", ".join(shown[:_LISTED]) + more or "none"


def no_array(path: str, name: str | None, names: Iterable[str], *, is_group: bool) -> errors.Error:
    if not is_group:
        return errors.NotFoundError(f"{path!r} has no array {name!r}. Pass name= with one that it has: {listed(names)}")
    what = repr(path) if name is None else f"{name!r} in {path!r}"
    return errors.InvalidArgumentError(f"{what} is a group of arrays. Pass name= with one of them: {listed(names)}")


def type_error(problem: str) -> errors.Error:
    return errors.Failure("InvalidArgumentError", problem, builtin="TypeError").error()
