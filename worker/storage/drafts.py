"""Files and folders that several tasks write beside their target, and that then take its place in one step.

A folder's drafts lie in one hidden folder, which is there only while it has any. Whoever began a draft holds a lock on
it, so a later save can tell the abandoned ones. A draft is renamed before it is removed, and writers never make its
top, so one that has lost files cannot be committed.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
from typing import Self

NEW, _OLD, _LOCK = "new", "old", "lock"
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_EXCHANGE = 2  # RENAME_EXCHANGE in Linux, and RENAME_SWAP in macOS.
_TRIES = 20


def _home() -> str:
    return f".farhand-drafts-{os.getuid()}"


class Draft:
    """Leaving its block removes it, or after `commit` what it has replaced."""

    def __init__(self, folder: int, ticket: str, is_folder: bool, mode: int | None) -> None:
        self._folder, self._ticket, self._is_folder, self._mode = folder, ticket, is_folder, mode
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        clear(self._folder, self._ticket)
        for tries_left in reversed(range(_TRIES)):
            try:
                self._begin()
                break
            except BaseException as error:
                self._stack.close()
                # Another save's clearing can get in before the lock is held.
                if not (tries_left and isinstance(error, FileNotFoundError | BlockingIOError)):
                    raise
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def path(self) -> str:
        """From the target's folder."""
        return f"{self.token}/{NEW}"

    def _begin(self) -> None:
        folder, self.token = self._folder, f"{_home()}/{self._ticket}-{os.urandom(6).hex()}"
        with contextlib.suppress(FileExistsError):
            os.mkdir(_home(), dir_fd=folder)
        self._stack.callback(clear, folder)
        self._stack.callback(os.close, home := os.open(_home(), _FOLDER, dir_fd=folder))
        os.mkdir(name := os.path.basename(self.token), dir_fd=home)
        self._stack.callback(_remove, home, name)
        self._stack.callback(os.close, _lock(home, name))
        if self._is_folder:
            os.mkdir(f"{name}/{NEW}", dir_fd=home)
        else:
            os.close(os.open(f"{name}/{NEW}", os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=home))
        if self._mode is not None:  # Others may read no more of it than of what it replaces.
            os.chmod(f"{name}/{NEW}", self._mode | (0o700 if self._is_folder else 0o600), dir_fd=home)

    def commit(self, name: str) -> None:
        folder, new = self._folder, self.path
        if self._is_folder:
            for _, _, _, inner in os.fwalk(new, dir_fd=folder):
                os.fsync(inner)
        elif self._mode is not None:
            os.chmod(new, self._mode & 0o777, dir_fd=folder)
        try:
            os.replace(new, name, src_dir_fd=folder, dst_dir_fd=folder)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise
            if not _exchange(folder, new, name):
                self._swap_in_two_steps(new, name)
        os.fsync(folder)

    def _swap_in_two_steps(self, new: str, name: str) -> None:
        folder, old = self._folder, f"{self.token}/{_OLD}"
        os.rename(name, old, src_dir_fd=folder, dst_dir_fd=folder)
        try:
            os.rename(new, name, src_dir_fd=folder, dst_dir_fd=folder)
        except BaseException:
            os.rename(old, name, src_dir_fd=folder, dst_dir_fd=folder)
            raise


def put(folder: int, path: str, data: bytes | memoryview) -> None:
    """Writes a file and makes the folders on its way, except the first."""
    top, *steps, name = path.split("/")
    with contextlib.ExitStack() as stack:
        stack.callback(os.close, folder := os.open(top, _FOLDER, dir_fd=folder))
        for step in steps:
            with contextlib.suppress(FileExistsError):
                os.mkdir(step, dir_fd=folder)
            stack.callback(os.close, folder := os.open(step, _FOLDER, dir_fd=folder))
        with open(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=folder), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())


def clear(folder: int, ticket: str | None = None) -> None:
    """Removes the drafts that nobody holds, and those with this ticket, whose holder may only be frozen."""
    with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
        stack.callback(os.close, home := os.open(_home(), _FOLDER, dir_fd=folder))
        for name in os.listdir(home):
            with contextlib.suppress(OSError), contextlib.ExitStack() as held:
                if name.partition("-")[0] != ticket:
                    held.callback(os.close, _lock(home, name))
                _remove(home, name)
        os.rmdir(_home(), dir_fd=folder)


def _lock(home: int, name: str) -> int:
    descriptor = os.open(f"{name}/{_LOCK}", os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=home)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:
        pass  # The file system has no locks. Saves that overlap in one folder may then fail, but cannot mix.
    return descriptor


def _remove(home: int, name: str) -> None:
    with contextlib.suppress(OSError):
        os.rename(name, doomed := f"removed-{os.urandom(6).hex()}", src_dir_fd=home, dst_dir_fd=home)
        shutil.rmtree(doomed, ignore_errors=True, dir_fd=home)


def _exchange(folder: int, first: str, second: str) -> bool:
    """Swaps two names at once. Returns whether the system and the file system can."""
    libc = ctypes.CDLL(None, use_errno=True)
    if (swap := getattr(libc, "renameat2", None) or getattr(libc, "renameatx_np", None)) is None:
        return False
    if swap(folder, os.fsencode(first), folder, os.fsencode(second), _EXCHANGE) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(number, os.strerror(number))
