"""Replaces the checkpoint in a folder atomically, or deletes it.

The manifest's rename is the one step that changes which checkpoint a folder holds. All that it names is durable before
that step, and nothing that the old one names goes until after it. Files that farhand did not name are never touched.
"""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Iterable, Iterator

from farhand.checkpoint._folders import Bytes, Folder
from farhand.checkpoint._format import DATA_FILE, MANIFEST


class Draft:
    def __init__(self, folder: Folder) -> None:
        self._folder, self._before = folder, folder.names()
        self._written: set[str] = set()
        self._manifest: bytes | None = None

    def write(self, name: str, chunks: Iterable[Bytes], mode: int | None) -> None:
        self._written.add(name)
        if name != MANIFEST and name not in self._before:
            return self._folder.write(name, chunks, mode)
        temporary = f"{name}.{secrets.token_hex(8)}.tmp"
        self._written.add(temporary)
        self._folder.write(temporary, chunks, mode)
        self._folder.rename(temporary, name)

    def publish(self, manifest: bytes, mode: int | None) -> None:
        self._folder.sync()
        self._manifest = manifest
        self.write(MANIFEST, [manifest], mode)
        self._folder.sync()
        _remove(self._folder, self._before - self._written)

    def abandon(self) -> None:
        # An error or a Ctrl-C may come just after the rename, so only the folder can say whether that has happened.
        if self._manifest is not None and MANIFEST in self._folder.names():
            with self._folder.open(MANIFEST) as file:
                if file.read() == self._manifest:
                    return _remove(self._folder, [name for name in self._written if name.endswith(".tmp")])
        _remove(self._folder, self._written - self._before)


@contextlib.contextmanager
def drafting(folder: Folder, mode: int | None = None) -> Iterator[Draft]:
    """A block that ends with `publish`. If it fails before that, the folder is left as it was."""
    with folder.made(mode), folder.locked(shared=False):
        draft = Draft(folder)
        try:
            yield draft
        except BaseException:
            with contextlib.suppress(Exception):  # The first error is the one to report.
                draft.abandon()
            raise


def delete(folder: Folder) -> None:
    with folder.locked(shared=False):
        folder.remove(MANIFEST)  # First, so that what an interruption leaves is not taken for a checkpoint.
        _remove(folder, folder.names())
    folder.remove_if_empty()


def _remove(folder: Folder, names: Iterable[str]) -> None:
    for name in names:
        final = name.rsplit(".", 2)[0] if name.endswith(".tmp") else name
        if final == MANIFEST or DATA_FILE.fullmatch(final):
            with contextlib.suppress(OSError):  # The next save tries again.
                folder.remove(name)
