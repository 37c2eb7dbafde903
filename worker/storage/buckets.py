"""Data folders that are prefixes in an object store, through fsspec. Credentials are the worker's own."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import posixpath
import stat
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

from farhand.protos import wire
from farhand.protos.errors import Error, FailedPreconditionError, InvalidArgumentError
from farhand.worker.storage.volume import URL, Volume, outside

UNFINISHED = b"farhand is replacing this array, or was stopped while it did: "
_DRAFTS = ".farhand-drafts"
_VERSION_FIELDS = ("ETag", "etag", "generation", "mtime", "LastModified", "last_modified", "updated", "created")
AT_ONCE = 16  # Requests, for the many small objects of a Zarr array.


def root(url: str) -> str:
    """Checks a data folder's URL, without asking the store."""
    scheme, _, rest = url.partition("://")
    if scheme in ("file", "local", "http", "https") or not rest.strip("/"):  # Links and escapes could lead out.
        raise InvalidArgumentError(f"the data folder {url!r} is neither a path nor a prefix such as s3://bucket/data")
    _store(url)
    return _normal(url)


def _normal(url: str) -> str:
    scheme, _, rest = url.partition("://")
    return f"{scheme}://{posixpath.normpath('/' + rest.lstrip('/'))[1:]}"


def _store(url: str) -> Any:
    scheme = url.partition("://")[0]
    try:
        import fsspec

        return fsspec.filesystem(scheme, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        cure = "'farhand[s3]'" if scheme == "s3" else f"'farhand[fsspec]', and fsspec's package for {scheme}://"
        raise FailedPreconditionError(f"{url!r} cannot be reached: {error}. Run pip install {cure}") from None


@contextlib.contextmanager
def _asking(url: str) -> Iterator[Any]:
    """Gives the store, whose errors become the system's."""
    try:
        yield _store(url)
    except (Error, MemoryError):
        raise
    except FileNotFoundError:
        raise OSError(errno.ENOENT, "No such object or bucket") from None
    except PermissionError as error:
        raise OSError(errno.EACCES, str(error)) from None
    except Exception as error:
        raise OSError(errno.EHOSTUNREACH, f"{type(error).__name__}: {error}") from None


class Buckets(Volume):
    is_disk = False

    def __init__(self, roots: Sequence[str], *, anywhere: bool) -> None:
        self._roots, self._anywhere = roots, anywhere

    def resolve(self, path: str, *, shown: str | None = None) -> str:
        url = _normal(path if URL.match(path) else f"{self._roots[0]}/{path}")
        if not (self._anywhere or any(f"{url}/".startswith(f"{root}/") for root in self._roots)):
            raise outside(path if shown is None else shown, self._roots)
        return url

    def kind(self, path: str) -> int | None:
        with contextlib.suppress(FileNotFoundError, Error), _asking(url := self.resolve(path)) as store:
            return stat.S_IFDIR if store.info(url)["type"] == "directory" else stat.S_IFREG
        return None

    def entries(self, path: str) -> list[tuple[str, bool]]:
        with contextlib.suppress(FileNotFoundError, Error), _asking(url := self.resolve(path)) as store:
            found = {_key(url, x["name"]): x["type"] == "directory" for x in store.ls(url, detail=True)}
            return [(name, is_folder) for name, is_folder in found.items() if name]
        return []

    def versions(self, path: str) -> list[tuple[Any, ...]]:
        with _asking(url := self.resolve(path)) as store:
            found = store.find(url, detail=True)
        return sorted(
            (_key(url, name), info["size"], next((str(info[x]) for x in _VERSION_FIELDS if x in info), ""))
            for name, info in found.items()
        )

    def open(self, path: str) -> BinaryIO:
        with _asking(url := self.resolve(path)) as store:
            info = store.info(url)
        if info["type"] == "directory":
            raise InvalidArgumentError(f"{path!r} is a folder. Name a plain file")
        return io.BufferedReader(_Object(url, info["size"]), 256 * wire.KIB)

    def read(self, path: str, start: int = 0, stop: int | None = None) -> bytes:
        with _asking(url := self.resolve(path)) as store:
            return bytes(store.cat_file(url, start=start or None, end=stop))

    @contextlib.contextmanager
    def replacing(self, path: str) -> Iterator[BinaryIO]:
        if self.kind(path) == stat.S_IFDIR:
            raise InvalidArgumentError(f"{path!r} is a folder. Name a plain file")
        with _asking(url := self.resolve(path)) as store:
            file = store.open(url, "wb", autocommit=False)
        try:
            yield file
            with _asking(url):
                file.close()
                file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            file.closed = True  # Or it would be sent when it is collected.
            raise

    @contextlib.contextmanager
    def drafting(self, path: str, ticket: str, check: Callable[[], str | None]) -> Iterator[str]:
        """For folders. A store cannot rename, so the target is unreadable while the draft is copied over it."""
        url, token, head = self.resolve(path), f"{ticket}-{os.urandom(6).hex()}", check()
        assert head is not None
        draft = self.draft(path, token)
        self._remove(url + _DRAFTS)
        try:
            self.put(draft, _DRAFTS, b"")
            yield token
            check()
            keys = {key for key, *_ in self.versions(draft)} - {_DRAFTS, head}
            self.read(f"{draft}/{_DRAFTS}")  # Another save removes this first, so the list is complete.
            self.put(url, head, mark := UNFINISHED + token.encode())
            self._remove(url, but={head, *keys})
            _each(url, lambda store, key: store.cp_file(f"{draft}/{key}", f"{url}/{key}"), keys)
            if self.read(f"{url}/{head}") != mark:
                self.put(url, head, mark)
                raise FailedPreconditionError(f"two saves of {path!r} overlapped, so it is unreadable. Save it again")
            self.put(url, head, self.read(f"{draft}/{head}"))
        finally:
            with contextlib.suppress(OSError):
                self._remove(draft)

    def draft(self, path: str, token: str) -> str:
        return self.resolve(f"{self.resolve(path)}{_DRAFTS}/{token}", shown=path + _DRAFTS)

    def put(self, draft: str, key: str, data: bytes | memoryview) -> None:
        with _asking(url := self.resolve(f"{draft}/{key}")) as store:
            store.pipe_file(url, bytes(data))

    def _remove(self, url: str, but: set[str] | None = None) -> None:
        keys = {key for key, *_ in self.versions(url) if key} - (but or set())
        marks = {key for key in keys if posixpath.basename(key) == _DRAFTS}
        for group in (marks, keys - marks):
            _each(url, lambda store, key: store.rm_file(f"{url}/{key}"), group)


def _key(url: str, name: str) -> str:
    """What follows the URL in a name that the store has listed."""
    return name.lstrip("/").removeprefix(url.partition("://")[2]).strip("/")


def _each(url: str, request: Callable[[Any, str], object], keys: set[str]) -> None:
    with _asking(url) as store, ThreadPoolExecutor(AT_ONCE, "farhand-store") as threads:
        list(threads.map(lambda key: request(store, key), keys))


class _Object(io.RawIOBase):
    """Asks for just the bytes that are read, where fsspec's own files read tens of megabytes ahead."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        if (stop := min(self._position + len(view), self._size)) <= self._position:
            return 0
        with _asking(self._url) as store:
            data = store.cat_file(self._url, start=self._position, end=stop)
        view[: len(data)] = data
        self._position += len(data)
        return len(data)
