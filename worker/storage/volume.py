"""What a disk and an object store have in common. Every method checks its path against the data folders."""

from __future__ import annotations

import abc
import fnmatch
import os
import re
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any, BinaryIO

from farhand.protos.errors import PermissionDeniedError

URL = re.compile(r"[a-z][a-z0-9+.-]+://")
_WILDCARD, _ESCAPED = re.compile(r"[*?[]"), re.compile(r"\[([*?[])\]")


class Volume(abc.ABC):
    """Any thread may use it. It raises `OSError` for what the system or the store refuses."""

    is_disk: bool
    """Whether several writers can share a file, and a reader can map one."""

    @abc.abstractmethod
    def resolve(self, path: str, *, shown: str | None = None) -> str:
        """The one name that a file has, however it is reached."""

    @abc.abstractmethod
    def kind(self, path: str) -> int | None:
        """As `stat.S_IFMT` gives it. None for what is absent or out of reach."""

    @abc.abstractmethod
    def entries(self, path: str) -> list[tuple[str, bool]]:
        """Each name, and whether it is a folder. A link never counts as one, so that `**` cannot go in circles."""

    @abc.abstractmethod
    def versions(self, path: str) -> list[tuple[Any, ...]]:
        """For a file, or each one under a folder, something that changes whenever its content does."""

    @abc.abstractmethod
    def open(self, path: str) -> BinaryIO:
        """A plain file, for reading."""

    @abc.abstractmethod
    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        """Some of a file's bytes. A negative start counts from the end."""

    @abc.abstractmethod
    def replacing(self, path: str) -> AbstractContextManager[BinaryIO]:
        """A new file, which takes the name only once it is whole and on the disk."""

    @abc.abstractmethod
    def drafting(self, path: str, ticket: str, check: Callable[[], str | None]) -> AbstractContextManager[str]:
        """Gives a token for `draft`. What has been written there by the end of the block takes the place of `path`.

        An earlier draft with the same ticket can never do so any more. `check` raises if `path` must not be replaced.
        For a folder it gives the name of the file without which that cannot be read, and for a file None.
        """

    @abc.abstractmethod
    def draft(self, path: str, token: str) -> str:
        """Where any task writes what is to become `path`."""

    @abc.abstractmethod
    def put(self, draft: str, key: str, data: bytes | memoryview) -> None:
        """Writes one file of a folder that is being drafted."""

    def glob(self, pattern: str) -> list[str]:
        """The plain files and folders that match, sorted. Whatever leads outside is treated as absent."""
        scheme = URL.match(pattern)
        start = scheme[0] if scheme else "/" if pattern.startswith("/") else ""
        parts = [part for part in pattern.removeprefix(start).split("/") if part]
        while parts and not _WILDCARD.search(_ESCAPED.sub("", parts[0])):
            start = os.path.join(start, _ESCAPED.sub(r"\1", parts.pop(0)))
        self.resolve(start, shown=pattern)
        found = {start}
        for index, part in enumerate(parts, 1):
            found = {match for path in found for match in self._matches(path, part, last=index == len(parts))}
        kinds = (stat.S_IFDIR,) if pattern.endswith("/") else (stat.S_IFDIR, stat.S_IFREG)
        return sorted(path for path in found if path and self.kind(path) in kinds)

    def _matches(self, path: str, part: str, *, last: bool) -> Iterator[str]:
        if part == "**":
            pending = [path]
            while pending:
                yield (folder := pending.pop())
                for name, is_folder in self.entries(folder):
                    if not name.startswith(".") and (is_folder or last):
                        if is_folder:
                            pending.append(os.path.join(folder, name))
                        else:
                            yield os.path.join(folder, name)
        elif not _WILDCARD.search(part):
            if self.kind(path) == stat.S_IFDIR:
                yield os.path.join(path, part)
        else:
            for name, _ in self.entries(path):
                if fnmatch.fnmatchcase(name, part) and (part.startswith(".") or not name.startswith(".")):
                    yield os.path.join(path, name)


def outside(path: str, roots: Iterable[str]) -> PermissionDeniedError:
    if not (listed := ", ".join(map(repr, roots))):
        return PermissionDeniedError(
            f"{path!r} is out of reach, since this worker has no data folders. "
            "Start it with --data-dir FOLDER, or data_dirs=[FOLDER]"
        )
    return PermissionDeniedError(
        f"{path!r} leads outside this worker's data folders, {listed}. "
        "Use a path inside one, or add its folder with --data-dir"
    )
