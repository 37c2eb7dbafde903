"""What all the contexts on one task share."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from farhand.worker.storage.faults import Faults
from farhand.worker.storage.folders import Folders
from farhand.worker.storage.memory import Memory
from farhand.worker.threads.workers import Workers

if TYPE_CHECKING:
    from farhand.worker.storage.variables import Cell


@dataclass(eq=False)
class Task:
    """A worker, or the client's own process."""

    name: str
    memory: Memory = field(default_factory=Memory)
    allow_code: bool = False
    is_client: bool = False
    data_dirs: Folders = field(default_factory=Folders)
    shared: dict[tuple[str, str], Cell] = field(default_factory=dict)  # By container and name.
    shared_lock: threading.RLock = field(default_factory=threading.RLock)
    faults: Faults = field(default_factory=Faults)
    workers: Workers = field(default_factory=Workers)

    @property
    def folders(self) -> Folders:
        """The client's device is the user's own process, so it may use any file."""
        return Folders(anywhere=True) if self.is_client else self.data_dirs
