"""Numbered checkpoints in one folder, of which the newest few are kept."""

from __future__ import annotations

import re
import threading
from typing import Any

from farhand.checkpoint._draft import delete
from farhand.checkpoint._folders import PathLike, folder_at
from farhand.checkpoint._format import MANIFEST
from farhand.checkpoint._restore import State, restore
from farhand.checkpoint._save import save
from farhand.protos.errors import InvalidArgumentError, NotFoundError

_NAME = re.compile(r"checkpoint-([0-9]{6,})")


class Manager:
    """Keeps the newest `keep` checkpoints in `folder`. All that it knows is there, so a new process carries on."""

    def __init__(self, folder: PathLike, keep: int = 3) -> None:
        if type(keep) is not int or keep < 1:
            raise InvalidArgumentError(f"keep counts checkpoints from 1, so it cannot be {keep!r}")
        self._folder, self._keep = folder_at(folder), keep
        self._lock = threading.Lock()  # Admits one save or restore at a time.

    @property
    def latest(self) -> str | None:
        """The path of the newest checkpoint, if there is one."""
        return next((path for _, path in self._numbered() if _is_whole(path)), None)

    def save(self, state: Any) -> str:
        """Saves the next checkpoint, then deletes those beyond `keep`. Returns its path."""
        with self._lock:
            earlier = self._numbered()
            whole = [(number, path) for number, path in earlier if _is_whole(path)]
            new = self._folder.join(f"checkpoint-{whole[0][0] + 1 if whole else 1:06}")
            save(new, state)
            kept = {new, *(path for _, path in whole[: self._keep - 1])}
            for _, path in earlier:
                if path not in kept:
                    delete(folder_at(path))
            return new

    def restore(self, state: State, missing_ok: bool = False) -> State:
        """Restores the newest checkpoint. With none and `missing_ok`, it returns `state` as it is."""
        with self._lock:
            if (path := self.latest) is not None:
                return restore(path, state)
        if not missing_ok:
            raise NotFoundError(f"{self._folder.path} holds no checkpoint. Pass missing_ok=True to start without one")
        return state

    def _numbered(self) -> list[tuple[int, str]]:
        """Newest first, with those that a killed process left unfinished."""
        matches = filter(None, map(_NAME.fullmatch, self._folder.names()))
        return sorted(((int(match[1]), self._folder.join(match[0])) for match in matches), reverse=True)

    def __repr__(self) -> str:
        return f"<checkpoint.Manager {self._folder.path!r} keep={self._keep}>"


def _is_whole(path: str) -> bool:
    return MANIFEST in folder_at(path).names()
