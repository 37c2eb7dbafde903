"""A worker's hold on a name in a cluster's folder.

A name is a subfolder that holds one file, whose own name is random. It is taken by renaming a folder that has the file
already, which fails unless the target is missing or empty. It is freed by removing that very file. So of several that
clear a dead worker's entry at once, none can remove its successor's.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import errno
import functools
import itertools
import json
import logging
import os
import shutil
from collections.abc import Callable
from pathlib import Path

from farhand.cluster.joining.folder import ABANDONED, DRAFT, STALE, Entry, Folder, new_id, write_new
from farhand.cluster.joining.probe import ALIVE, State, aside, knock, probe
from farhand.cluster.specs.device import task_name
from farhand.cluster.transport.channels import Dialer
from farhand.protos import errors

_log = logging.getLogger("farhand.worker")
_PATIENCE = 1.0  # For all the other entries' workers together.
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR)


class Claim:
    """One thread uses it at a time."""

    def __init__(self, folder: Folder, job: str, index: int | None, dialer: Dialer | None) -> None:
        """Takes that index, or else the lowest that is free. With a dialer, it first clears the dead away."""
        self._folder, self._file, self._content = folder, f"{new_id()}.json", b"{}\n"
        with folder.explained("write to"):
            if dialer is not None:
                _clear(folder, None if index is None else task_name(job, index), dialer)
            listed = set(folder.tasks(folder.names()))
            for self.task in (task_name(job, n) for n in (itertools.count() if index is None else [index])):
                if not (self.task in listed and folder.entry(self.task)) and self._take():
                    return
        raise errors.AlreadyExistsError(
            f"another worker has the name {self.task} in {folder}. Stop it first, or leave out --task.", task=self.task
        )

    def announce(self, **fields: str) -> bool:
        """Whether the name is still its own."""
        self._content = json.dumps(fields).encode() + b"\n"
        with self._folder.explained("write to"):
            return self.renew(self._folder.names)

    def renew(self, check: Callable[[], object]) -> bool:
        """Touches the entry, and puts it back if it is damaged or gone. False if another has taken the name.

        `check` raises if the folder is no longer one to return to.
        """
        try:
            if self._path.read_bytes() != self._content:
                self._rewrite()
            os.utime(self._path)  # With no time given, NFS takes the server's.
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ESTALE, errno.ENOTDIR):
                raise
            check()
            return self._take()
        return True

    def release(self) -> None:
        _remove(self._path)

    @property
    def _path(self) -> Path:
        return self._folder.place(self.task) / self._file

    def _rewrite(self) -> None:
        """The draft keeps the subfolder from being taken, so the entry cannot land beside a successor's."""
        draft = self._path.with_name(f"{DRAFT}{new_id()}")
        try:
            write_new(draft, self._content)
            self._path.read_bytes()
            draft.rename(self._path)
        finally:
            draft.unlink(missing_ok=True)

    def _take(self) -> bool:
        draft = self._folder.path / f"{DRAFT}{new_id()}"
        draft.mkdir(0o700)
        try:
            write_new(draft / self._file, self._content)
            draft.rename(self._path.parent)
        except OSError as error:
            # NFS sends a request again if the reply is lost, and then reports a failure of what has succeeded.
            with contextlib.suppress(OSError):
                if self._file in os.listdir(self._path.parent):
                    return True
            if error.errno not in _TAKEN:
                raise
            return False
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        return True


def _clear(folder: Folder, wanted: str | None, dialer: Dialer) -> None:
    """Removes the entries of workers that are dead or long silent, and what was left half written."""
    now, entries = _time_in(folder), folder.entries()

    def look(entry: Entry) -> State:
        return (probe(entry, dialer) if now - entry.touched > STALE else knock(entry, _PATIENCE)).state

    looks = {entry: aside(functools.partial(look, entry)) for entry in entries if entry.address}
    concurrent.futures.wait(looks.values(), _PATIENCE)
    for entry in entries:
        age, answer = now - entry.touched, looks.get(entry)
        # Whoever asks for a name knows that its last holder has gone, perhaps with its host.
        is_due = age > (STALE if entry.task == wanted else ABANDONED)
        if answer is not None and is_due:
            concurrent.futures.wait([answer], 2 * dialer.failure_timeout)
        state = answer.result() if answer is not None and answer.done() else State.UNREACHABLE
        if state is State.DEAD:
            _remove(entry.path)
        elif is_due and state not in ALIVE and (state is State.UNREACHABLE or age > ABANDONED):
            _log.warning("%s has given no sign of life for %.0f s, so its name is free again", entry.task, age)
            _remove(entry.path)
    for place in (folder.path, *map(folder.place, folder.tasks(folder.names()))):
        with contextlib.suppress(OSError):  # Others are clearing too.
            for draft in place.glob(f"{DRAFT}*"):
                if now - draft.lstat().st_mtime > ABANDONED:
                    (shutil.rmtree if draft.is_dir() else os.unlink)(draft)


def _time_in(folder: Folder) -> float:
    """The present, by the clock that stamps the entries."""
    draft = folder.path / f"{DRAFT}{new_id()}"
    try:
        write_new(draft, b"")
        return draft.stat().st_mtime
    finally:
        draft.unlink(missing_ok=True)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
    with contextlib.suppress(OSError):
        path.parent.rmdir()
