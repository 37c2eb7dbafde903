"""What is in a cluster's folder.

    cluster.pem              the secrets
    worker.3/<claim>.json    the entry of /job:worker/task:3

Only what NFS has is used: no locks and no notifications. A file is written elsewhere and then linked or renamed, so it
appears whole. A folder is listed before a file in it is opened, which makes NFS forget that the file was missing.
Ages come from the times on files alone, since hosts' clocks differ.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import Credentials, CredentialsPath
from farhand.cluster.specs.address import join_address, split_address
from farhand.cluster.specs.device import JOB_NAME, parse_task, task_name
from farhand.cluster.specs.spec import CLIENT_JOB
from farhand.protos import errors

SECRETS = "cluster.pem"
DRAFT = ".draft-"
HEARTBEAT = 2.0  # How often a worker touches its entry.
STALE = 5 * HEARTBEAT
ABANDONED = 600.0  # A worker that has been silent for so long gives up its name.

_NAME = re.compile(rf"(?!{CLIENT_JOB}\.)({JOB_NAME.pattern})\.(0|[1-9][0-9]{{0,8}})")
_CLAIM = re.compile(r"[0-9a-f]{32}\.json")
_MAX_ENTRY_BYTES = 4096
_CLUSTER_FILES = (".json", ".toml", ".pb", ".pbtxt", ".txtpb", ".textproto", ".prototxt", ".yaml", ".yml")


@dataclass(frozen=True)
class Entry:
    """One that has no address belongs to a worker that is still starting, or is damaged."""

    task: str
    path: Path
    touched: float  # By the file system's clock.
    address: str = ""
    incarnation: str = ""
    only_on: str = ""  # The machine, if the address leads to loopback there.


def folder_in(source: object, *, may_be_missing: bool = False) -> Folder | None:
    """The folder, if `source` is the path of one."""
    if not isinstance(source, str | os.PathLike) or not os.fspath(source).strip():
        return None
    folder = Folder(source)
    is_awaited = may_be_missing and not os.path.exists(folder.path) and folder.path.suffix.lower() not in _CLUSTER_FILES
    return folder if is_awaited or os.path.isdir(folder.path) else None


def new_id() -> str:
    return os.urandom(16).hex()


def write_new(path: Path, data: bytes, *, durable: bool = False) -> None:
    """The file is private from its first moment. Closing it takes it to an NFS server, but not yet to a disk."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
        if durable:
            file.flush()
            os.fsync(file.fileno())


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.abspath(os.path.expanduser(path)))
        self.secrets = self.path / SECRETS

    def __str__(self) -> str:
        return str(self.path)

    @property
    def join_command(self) -> str:
        return f"farhand worker --join {shlex.quote(str(self.path))}"

    def is_same(self, other: Folder) -> bool:
        return os.path.realpath(self.path) == os.path.realpath(other.path)

    def make(self) -> None:
        """Whatever the umask, nobody else can write to it or to the parents that are made for it."""
        with self.explained("make"):
            for path in (*reversed(self.path.parents), self.path):
                if not os.path.isdir(path):
                    with contextlib.suppress(FileExistsError):
                        path.mkdir(0o700)

    def names(self) -> list[str]:
        """All that is in it, once it has been found fit to trust."""
        with self.explained("read"):
            names = os.listdir(self.path)
            _check_private(self.path, "folder", 0o022, "write to", "go-w")
        return names

    def tasks(self, names: Iterable[str]) -> list[str]:
        """Those that have a place among `names`, in order."""
        found = (match for name in names if (match := _NAME.fullmatch(name)))
        return [task_name(*task) for task in sorted((match[1], int(match[2])) for match in found)]

    def place(self, task: str) -> Path:
        return self.path / "{}.{}".format(*parse_task(task))

    def entry(self, task: str) -> Entry | None:
        """None if there is none, or none that can be read just now."""
        place = self.place(task)
        with contextlib.suppress(OSError):
            if names := sorted(filter(_CLAIM.fullmatch, os.listdir(place))):
                return _read_entry(task, place / names[0])
        return None

    def entries(self) -> list[Entry]:
        return [entry for task in self.tasks(self.names()) if (entry := self.entry(task))]

    def access(self, token: str | None, credentials: CredentialsPath | None) -> Access:
        """Takes the arguments first, then the folder's secrets, then the environment."""
        if credentials is not None or not os.path.isdir(self.path) or SECRETS not in self.names():
            return Access.resolve(token, None, credentials)
        return Access.resolve(token, None, self.credentials().path)

    def credentials(self) -> Credentials:
        with self.explained("read the secrets in"):
            _check_private(self.secrets, "file", 0o077, "read or change", "go=")
        try:
            return Credentials.load(self.secrets)
        except errors.UnauthenticatedError as error:
            cure = f"Or stop the workers of {self} and remove that file: the next to join makes a new one."
            raise errors.UnauthenticatedError(f"{error} {cure}") from None

    def provide_secrets(self, make: Callable[[], bytes]) -> None:
        """Of several that come at once, one wins. One that is killed on the way leaves only a draft."""
        if SECRETS in self.names():
            return
        draft = self.path / f"{DRAFT}{new_id()}"
        with self.explained("make the secrets in"):
            try:
                write_new(draft, make(), durable=True)
                with contextlib.suppress(FileExistsError):
                    os.link(draft, self.secrets)
            finally:
                draft.unlink(missing_ok=True)

    @contextlib.contextmanager
    def explained(self, action: str) -> Iterator[None]:
        try:
            yield
        except errors.Error:
            raise
        except OSError as error:
            problem = f"cannot {action} the folder {self}: {error.strerror or error}"
            if isinstance(error, NotADirectoryError):
                raise errors.InvalidArgumentError(f"{problem}. Give a folder's path, not a file's.") from None
            if isinstance(error, FileNotFoundError):
                raise errors.NotFoundError(f"{problem}. Check the path, and that this host has it mounted.") from None
            kind = errors.PermissionDeniedError if isinstance(error, PermissionError) else errors.UnavailableError
            raise kind(f"{problem}. Use a folder of your own, on a file system that the hosts share.") from None


def _check_private(path: Path, kind: str, forbidden: int, abuse: str, mode: str) -> None:
    """Whoever can change the folder can name workers of their own, and whoever has the secrets is a member."""
    found = os.stat(path)
    if found.st_uid != os.geteuid():
        raise errors.PermissionDeniedError(
            f"the {kind} {path} belongs to user {found.st_uid}, and this process to user {os.geteuid()}. Use a folder "
            "of your own, and run the workers and the program as one user."
        )
    if found.st_mode & forbidden:
        raise errors.PermissionDeniedError(
            f"others can {abuse} the {kind} {path} (its mode is {stat.S_IMODE(found.st_mode):o}), and so could enter "
            f"the cluster. Run 'chmod {mode} {shlex.quote(str(path))}', or use a new folder."
        )


def _read_entry(task: str, path: Path) -> Entry:
    # Opening a file brings its times up to date on NFS, where `stat` may answer from a cache. A pipe must not block.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        touched, data = os.fstat(file.fileno()).st_mtime, file.read(_MAX_ENTRY_BYTES)
    with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
        fields = json.loads(data)
        host, port = split_address(fields["address"])
        incarnation, only_on = fields["incarnation"], fields.get("only_on", "")
        if port and incarnation and isinstance(incarnation, str) and isinstance(only_on, str):
            return Entry(task, path, touched, join_address(host, port), incarnation, only_on)
    return Entry(task, path, touched)
