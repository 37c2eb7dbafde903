"""Reads cluster files and token files, in whatever encoding an editor saved them. Syntax only, not meaning."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from farhand.protos import ClusterDef, ServerDef
from farhand.protos.errors import InvalidArgumentError, NotFoundError, PermissionDeniedError

# Far beyond any cluster, yet a data set given by mistake is not read whole.
_MAX_BYTES = 16 * 2**20

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
# A marker, an item, or a key with no brace after it, as protobuf's text would have.
_YAML = re.compile(
    r"""(?:\s*#.*\n)*\s*(?:---|%YAML|- |(?!job_name|task_index|protocol|port|replica)"""
    r"""["']?[\w-]+["']?:\s+(?![\s{<]|\[\s*[{<]))"""
)
# Lines such as "node1 slots=4", "node1:4" or "10.0.0.1", as Open MPI, MPICH and DeepSpeed have them.
_HOST_LINE = re.compile(r"\w[\w.@:\[\],-]+(?:\s+[\w-]+\s*=\s*\S+)*")
_TOML_START = re.compile(r"""\[+[\w\s."'-]+\]+$|(?:[\w.-]|"[^"]*"|'[^']*'|(?<=\.)\s|\s(?=[\s.=]))+=""")
_TEXT_PROTO_TOKEN = re.compile(r"""#.*|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|\w+|\S""")


def read_bytes(path: str | os.PathLike[str], kind: str) -> bytes:
    """The content of a small file. `kind` says what it is for, in errors."""
    name = os.fspath(path)
    try:
        with open(os.path.expanduser(name), "rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except FileNotFoundError:
        raise NotFoundError(f"the {kind} {name} does not exist. Check the path.") from None
    except OSError as error:
        refusal = PermissionDeniedError if isinstance(error, PermissionError) else InvalidArgumentError
        raise refusal(f"the {kind} {name} cannot be read: {error.strerror}.") from None
    if len(data) > _MAX_BYTES:
        raise InvalidArgumentError(f"{name} is too large to be a {kind}. Check the path.")
    return data


def read_text(path: str | os.PathLike[str], kind: str) -> str:
    return _decode(read_bytes(path, kind))


def read_token(path: str | os.PathLike[str]) -> str:
    """The token in a file, without the white space around it."""
    token = read_text(path, "token file").strip()
    # gRPC carries nothing else in a header.
    if not (token and token.isascii() and token.isprintable()):
        raise InvalidArgumentError(f"the token file {os.fspath(path)} must hold one line of printable ASCII.")
    return token


def parse_cluster_file(data: bytes, name: str) -> dict[str, Any] | ClusterDef | ServerDef:
    """Parses by content, since files are often misnamed. The name only decides whose syntax error to report."""
    text = _decode(data)
    if _CONTROL_CHARACTER.search(text):
        return _parse_binary_proto(data)
    # Text pasted from a web page brings no-break spaces.
    text = re.sub(r"\r\n?", "\n", text).replace("\xa0", " ").rstrip("\x1a")
    words = [token.group() for token in _tokens(text)]
    if not words:
        raise InvalidArgumentError('the file is empty. Write a cluster such as {"worker": ["localhost:7000"]}.')
    if words[0] == "{":
        return parse_json(text)
    suffix = Path(name).suffix.lower()
    is_yaml = suffix in (".yaml", ".yml") or _YAML.match(text)
    if words[0] in ("job", *ServerDef.DESCRIPTOR.fields_by_name) and words[1:2] in (["{"], ["<"], [":"]):
        try:
            return _parse_text_proto(text, ClusterDef() if words[0] == "job" else ServerDef())
        except InvalidArgumentError:
            if not (is_yaml and words[1] == ":"):  # "cluster:" may start either.
                raise
    lines = [line for whole in text.split("\n") if (line := whole.partition("#")[0].strip())]
    if _TOML_START.match(lines[0]):
        return _parse_toml(text)
    if is_yaml:
        raise InvalidArgumentError("this looks like YAML, not JSON, TOML or protobuf text. Write its keys as JSON.")
    if all(map(_HOST_LINE.fullmatch, lines)):
        raise InvalidArgumentError(
            "this looks like an MPI hostfile or a list of hosts, which names no jobs. "
            'Give each task a job and a port, as in {"worker": ["node1:7000", "node1:7001"]}, '
            "or start a cluster from it with 'farhand up --hostfile FILE --out cluster.json'."
        )
    if words[0] == "`":
        raise InvalidArgumentError("this starts with Markdown's code fence. Remove the lines of backticks.")
    if suffix == ".json":
        return parse_json(text)
    if suffix in (".pbtxt", ".txtpb", ".textproto", ".prototxt"):
        return _parse_text_proto(text, ServerDef())
    if suffix == ".toml":
        return _parse_toml(text)
    raise InvalidArgumentError("this is not JSON, TOML, a ServerDef or a ClusterDef. Write the cluster as one of them.")


def parse_json(text: str) -> dict[str, Any]:
    """A JSON object with no repeated keys."""
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        cause = _json_mistake(error)
        raise InvalidArgumentError(f"bad JSON at line {error.lineno}, column {error.colno}: {cause}.") from None
    except RecursionError:
        raise InvalidArgumentError("bad JSON: it is nested too deeply.") from None
    if not isinstance(document, dict):
        raise InvalidArgumentError('the JSON must be an object, such as {"worker": ["localhost:7000"]}.')
    return document


def _json_mistake(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if after.startswith(("//", "/*", "#")):
        return "JSON has no comments. Remove this one, or use TOML"
    if before.endswith(",") and after.startswith(("}", "]")):
        return "JSON allows no comma before a closing bracket. Remove it"
    if after.startswith(("'", "\u201c", "\u201d")):
        return "JSON needs straight double quotes"
    found = repr(after.partition("\n")[0][:20]) if after else "the end"
    return f"{error.msg.removesuffix(' at')}, but found {found}"


def _decode(data: bytes) -> str:
    return data.decode(json.detect_encoding(data), errors="replace").lstrip("\ufeff")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise InvalidArgumentError(f"the key {key!r} appears twice in one object. Keep one.")
        result[key] = value
    return result


def _parse_toml(text: str) -> dict[str, Any]:
    import tomllib

    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidArgumentError(f"bad TOML: {error}.") from None


def _parse_binary_proto(data: bytes) -> ClusterDef | ServerDef:
    # The bytes of either message may parse as the other, but only the right reading has tasks.
    for message in (ServerDef(), ClusterDef()):
        try:
            message.ParseFromString(data)
        except (DecodeError, UnicodeDecodeError):
            continue
        if any(job.tasks for job in _cluster_of(message).job):
            return message
    raise InvalidArgumentError("this binary file is not a ServerDef or ClusterDef with tasks. It may be truncated.")


def _parse_text_proto(text: str, message: ClusterDef | ServerDef) -> ClusterDef | ServerDef:
    from google.protobuf import text_format

    text = _without_session_config(text)
    try:
        text_format.Parse(text, message)
    except text_format.ParseError as error:
        cause = " ".join(str(error).split()).rstrip(".")
        raise InvalidArgumentError(f"bad {type(message).__name__} text at {cause}.") from None
    # Protobuf lets a map entry replace an earlier one in silence, which would lose a task.
    kept = {address for job in _cluster_of(message).job for address in job.tasks.values()}
    words = [token.group() for token in _tokens(text)]
    for field, value, following in zip(words, words[2:], words[3:], strict=False):
        plain_string = value[0] in "\"'" and "\\" not in value and following[0] not in "\"'"
        if field == "value" and plain_string and value[1:-1] not in kept:
            raise InvalidArgumentError(
                f"the task at {value} has the same key as a later one in its job. Give each task its own key."
            )
    return message


def _without_session_config(text: str) -> str:
    """Empties `default_session_config`, keeping line numbers. Allowing unknown fields instead would hide typos."""
    depth, start, field = 0, 0, ""
    for token in _tokens(text):
        word = token.group()
        if word in ("{", "<"):
            if depth == 0:
                start = token.end()
            depth += 1
        elif word in ("}", ">"):
            depth -= 1
            if depth == 0 and field == "default_session_config":
                return text[:start] + re.sub(r".", " ", text[start : token.start()]) + text[token.start() :]
        elif depth == 0 and word != ":":
            field = word
    return text


def _tokens(text: str) -> list[re.Match[str]]:
    return [token for token in _TEXT_PROTO_TOKEN.finditer(text) if not token.group().startswith("#")]


def _cluster_of(message: ClusterDef | ServerDef) -> ClusterDef:
    return message.cluster if isinstance(message, ServerDef) else message
