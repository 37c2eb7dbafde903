"""The part of the disk that a task's clients may use.

A path's links are resolved, and the result is checked. That result is then opened one name at a time, following no
link, so a link that is swapped in after the check makes the open fail and cannot redirect it.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

from farhand.protos.errors import InvalidArgumentError, PermissionDeniedError
from farhand.worker.storage import buckets, drafts
from farhand.worker.storage.volume import URL, Volume, outside

_PASS_THROUGH = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW
_LISTING = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NOT_THERE = (FileNotFoundError, NotADirectoryError, PermissionError, PermissionDeniedError)
_TICK = 0.011  # In seconds: more than the step of the clock by which a kernel dates files.


class Folders(Volume):
    """Immutable. Relative paths start at the first folder, or with `anywhere` at the working folder."""

    is_disk = True

    def __init__(self, paths: Iterable[str | os.PathLike[str]] = (), *, anywhere: bool = False) -> None:
        names = [os.fspath(path) for path in paths]
        self._all = [buckets.root(name) if URL.match(name) else _root(name) for name in names]
        self._roots = [root for root in self._all if not URL.match(root)]
        self._anywhere = anywhere

    def holding(self, path: str) -> Volume:
        """The disk, which is this object, or the object store in which the path lies."""
        if URL.match(path) or (self._all and URL.match(self._all[0]) and not os.path.isabs(path)):
            return buckets.Buckets(self._all, anywhere=self._anywhere)
        return self

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        with self.open(path) as file:
            size = os.fstat(file.fileno()).st_size
            start, stop, _ = slice(start, stop).indices(size)
            file.seek(start)
            return file.read(max(stop - start, 0))

    def open(self, path: str) -> BinaryIO:
        with self._parent(path) as (folder, name):
            _require_plain(path, os.stat(name, dir_fd=folder, follow_symlinks=False))  # Opening a device can act on it.
            descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
        try:
            _require_plain(path, os.fstat(descriptor))
            return open(descriptor, "rb")
        except BaseException:
            os.close(descriptor)
            raise

    @contextlib.contextmanager
    def replacing(self, path: str) -> Iterator[BinaryIO]:
        with self._parent(path) as (parent, name), _opened(".", os.O_RDONLY, parent) as folder:
            mode = None
            with contextlib.suppress(FileNotFoundError):
                mode = _require_plain(path, os.stat(name, dir_fd=folder, follow_symlinks=False)).st_mode & 0o777
            if (unnamed := _unnamed_file(folder)) is None:
                with drafts.Draft(folder, os.urandom(8).hex(), False, mode) as named:
                    with open(os.open(named.path, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=folder), "wb") as file:
                        yield file
                        file.flush()
                        os.fsync(file.fileno())
                    named.commit(name)
                return
            drafts.clear(folder)
            draft = f".farhand-{os.urandom(8).hex()}"
            try:
                with open(unnamed, "wb") as file:
                    if mode is not None:
                        os.fchmod(file.fileno(), mode)
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                    os.link(f"/proc/self/fd/{unnamed}", draft, dst_dir_fd=folder)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(draft, dir_fd=folder)
                raise
            os.fsync(folder)

    @contextlib.contextmanager
    def drafting(self, path: str, ticket: str, check: Callable[[], str | None]) -> Iterator[str]:
        with self._parent(path) as (parent, name), _opened(".", os.O_RDONLY, parent) as folder:

            def inspect() -> tuple[bool, int | None]:
                is_folder = check() is not None
                with contextlib.suppress(FileNotFoundError):
                    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    return is_folder, stat.S_IMODE((status if is_folder else _require_plain(path, status)).st_mode)
                return is_folder, None

            with drafts.Draft(folder, ticket, *inspect()) as draft:
                yield draft.token
                inspect()
                draft.commit(name)

    def draft(self, path: str, token: str) -> str:
        return os.path.join(os.path.dirname(self.resolve(path)), token, drafts.NEW)

    def put(self, draft: str, key: str, data: bytes | memoryview) -> None:
        with self._parent(draft) as (parent, name):
            drafts.put(parent, f"{name}/{key}", data)

    @contextlib.contextmanager
    def updating(self, draft: str) -> Iterator[int]:
        """A descriptor through which to write into a file that is being drafted."""
        with self._parent(draft) as (parent, name), _opened(name, os.O_WRONLY | os.O_NOFOLLOW, parent) as descriptor:
            yield descriptor
            os.fsync(descriptor)

    def versions(self, path: str) -> list[tuple[Any, ...]]:
        """It waits for the clock to tick, so that a change that follows at once cannot leave the same times."""
        found, pending, seen = [], [("", path)], set()
        while pending:
            key, path = pending.pop()
            with contextlib.suppress(FileNotFoundError), self._parent(path) as (parent, name):
                status = os.stat(name, dir_fd=parent, follow_symlinks=False)
                if not stat.S_ISDIR(status.st_mode):
                    found.append(_version(key, status))
                elif (status.st_dev, status.st_ino) not in seen:
                    seen.add((status.st_dev, status.st_ino))
                    with _opened(name, _LISTING, parent) as folder, os.scandir(folder) as entries:
                        for entry in sorted(entries, key=lambda entry: entry.name):
                            if entry.is_file(follow_symlinks=False):
                                found.append(_version(f"{key}/{entry.name}", entry.stat(follow_symlinks=False)))
                            else:
                                pending.append((f"{key}/{entry.name}", os.path.join(path, entry.name)))
        newest = max((version[-1] for version in found), default=0)
        tick = _TICK if newest % 10**9 else 1 + _TICK  # Some file systems count whole seconds.
        if 0 < (wait := newest / 1e9 + tick - time.time()) <= tick:
            time.sleep(wait)
        return found

    def entries(self, path: str) -> list[tuple[str, bool]]:
        if self.kind(path) == stat.S_IFDIR:
            with (
                contextlib.suppress(*_NOT_THERE),
                self._parent(path) as (parent, name),
                _opened(name, _LISTING, parent) as folder,
                os.scandir(folder) as entries,
            ):
                return [(entry.name, entry.is_dir(follow_symlinks=False)) for entry in entries]
        return []

    def kind(self, path: str) -> int | None:
        with contextlib.suppress(*_NOT_THERE), self._parent(path) as (folder, name):
            return stat.S_IFMT(os.stat(name, dir_fd=folder, follow_symlinks=False).st_mode)
        return None

    def resolve(self, path: str, *, shown: str | None = None) -> str:
        if self._anywhere:
            return os.path.realpath(path)
        real = os.path.realpath(os.path.join(self._roots[0], path)) if self._roots else ""
        if not any(os.path.commonpath([root, real]) == root for root in self._roots):
            raise outside(path if shown is None else shown, self._all)
        return real

    @contextlib.contextmanager
    def _parent(self, path: str) -> Iterator[tuple[int, str]]:
        """The open folder that holds `path`, and its name there."""
        *steps, name = self.resolve(path).split("/")
        folder = os.open("/", _PASS_THROUGH)
        try:
            for step in filter(None, steps):
                outer, folder = folder, os.open(step, _PASS_THROUGH, dir_fd=folder)
                os.close(outer)
            yield folder, name or "."
        finally:
            os.close(folder)


def _root(path: str) -> str:
    if not os.path.isdir(path):
        raise InvalidArgumentError(f"the data folder {path!r} does not exist, or is not a folder. Create it first")
    return os.path.realpath(path)


def _version(key: str, status: os.stat_result) -> tuple[str, int, int, int]:
    """No inode's number, which hosts need not agree on. Nobody can set the time of the last change back."""
    return key, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _require_plain(path: str, status: os.stat_result) -> os.stat_result:
    if not stat.S_ISREG(status.st_mode):
        kinds = {stat.S_IFDIR: "a folder", stat.S_IFIFO: "a pipe", stat.S_IFLNK: "a link that leads to no file"}
        kind = kinds.get(stat.S_IFMT(status.st_mode), "a device or a socket")
        raise InvalidArgumentError(f"{path!r} is {kind}. Name a plain file")
    return status


@contextlib.contextmanager
def _opened(name: str, flags: int, folder: int) -> Iterator[int]:
    descriptor = os.open(name, flags, dir_fd=folder)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _unnamed_file(folder: int) -> int | None:
    """A file that vanishes even if this process is killed, where the system and the file system have such files."""
    if not (hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd")):
        return None
    try:
        return os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder)
    except OSError as error:
        if error.errno in (errno.EOPNOTSUPP, errno.EISDIR, errno.EINVAL):
            return None
        raise
