"""The files that `farhand up` keeps for programs, for as long as its cluster runs."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from farhand.cluster.specs.spec import ClusterSpec
from farhand.protos.errors import InvalidArgumentError


def check_destination(out: Path, inputs: Iterable[str | None], *, with_credentials: bool) -> None:
    """`inputs` are the paths of the files that the command reads."""
    if not out.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {out}: the folder {out.parent} does not exist. Create it first.")
    if not os.access(out.parent, os.W_OK):
        raise InvalidArgumentError(f"cannot write {out}: the folder {out.parent} is not writable. Choose another.")
    if out.exists() and not out.is_file():
        raise InvalidArgumentError(f"cannot write {out}: it is not a plain file. Give --out a file's name.")
    token, pem = (out.with_name(f"{out.name}.{suffix}") for suffix in ("token", "pem"))
    own = {os.path.realpath(os.path.expanduser(path)) for path in inputs if path}
    for path in (out, token, *[pem] * with_credentials):
        # Credentials that an earlier run has left are never without their token.
        if path.exists() and (os.path.realpath(path) in own or (path == pem and not token.exists())):
            raise InvalidArgumentError(
                f"--out {out} would replace {path}, and remove it at the end. Give --out another name."
            )


@contextlib.contextmanager
def published(out: Path, spec: ClusterSpec, token: str, credentials: str | None = None) -> Iterator[None]:
    """Keeps the cluster file at `out` during the block, and beside it the secrets that it names, which come first."""
    with contextlib.ExitStack() as stack:
        names = {}
        for key, suffix, text in (("token_file", "token", token + "\n"), ("credentials_file", "pem", credentials)):
            if text is not None:
                names[key] = f"{out.name}.{suffix}"
                stack.enter_context(_kept(out.with_name(names[key]), text))
        stack.enter_context(_kept(out, _text(spec, names, toml=out.suffix.lower() == ".toml")))
        yield


def _text(spec: ClusterSpec, names: dict[str, str], *, toml: bool) -> str:
    jobs = {job: list(tasks.values()) for job, tasks in spec.to_dict().items()}
    if not toml:
        return json.dumps({"cluster": jobs, **names}, indent=2) + "\n"
    # JSON's strings and lists are TOML's too.
    lines = [*(f"{key} = {json.dumps(name, ensure_ascii=False)}" for key, name in names.items()), "", "[cluster]"]
    return "\n".join([*lines, *(f"{job} = {json.dumps(addresses)}" for job, addresses in jobs.items()), ""])


@contextlib.contextmanager
def _kept(path: Path, text: str) -> Iterator[None]:
    """Keeps `text` at `path` during the block. The file appears whole, and only its owner can ever read it."""
    data = text.encode()
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
            own = os.fstat(descriptor)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    try:
        yield
    finally:
        # A later cluster may have taken the name, and with the same credentials.
        with contextlib.suppress(OSError):
            if os.path.samestat(path.stat(), own) and path.read_bytes() == data:
                path.unlink()
