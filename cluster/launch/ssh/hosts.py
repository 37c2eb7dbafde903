"""Lists of hosts, from the command line or from a hostfile as MPI has them, and which tasks run on which."""

from __future__ import annotations

import dataclasses
import itertools
import re
import shlex
from collections.abc import Iterable, Mapping

from farhand.cluster.specs.address import join_address, split_address
from farhand.cluster.specs.device import task_name
from farhand.cluster.specs.files import read_text
from farhand.cluster.specs.spec import ClusterSpec, located
from farhand.protos.errors import InvalidArgumentError

MAX_SLOTS = 1024

# ssh puts the user and the host into its ProxyCommand, which a shell runs. So neither may be more than a name.
_HOST = re.compile(
    r"(?P<scheme>ssh://)?(?:(?P<user>\w[\w.@+-]*)@)?"
    r"(?:\[(?P<bracketed>[0-9a-f:.]+)\]|(?P<ipv6>[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]+)|(?P<name>\w[\w.+-]*))"
    r"(?::(?P<number>[0-9]+))?",
    re.ASCII | re.IGNORECASE,
)
_USER = re.compile(r"\w[\w.@+\\-]*", re.ASCII)
_SYNONYMS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "slots_max"), "max_slots"),
    **dict.fromkeys(("user", "username"), "user"),
    **dict.fromkeys(("address", "ifhn"), "address"),
    "port": "port",
    "python": "python",
}
_FORMS = "Write a host as ssh takes it, as in node1, me@node1 or ssh://me@node1:2222, and node1:4 for four workers."


@dataclasses.dataclass(frozen=True)
class Host:
    name: str  # What ssh is given, so perhaps an alias.
    user: str | None = None
    port: int | None = None  # That of its sshd.
    slots: int = 1
    address: str | None = None  # Where to dial its workers, if the user has said.
    python: str | None = None

    @property
    def destination(self) -> list[str]:
        """The end of an ssh command line that logs in here."""
        return [*(["-l", self.user] if self.user else []), *(["-p", str(self.port)] if self.port else []), self.name]

    def __str__(self) -> str:
        where = join_address(self.name, self.port) if self.port else self.name
        return f"{self.user}@{where}" if self.user else where


def parse_hosts(text: str) -> list[Host]:
    """Hosts between commas. Each may be followed by what a hostfile's line may."""
    with located("--ssh"):
        return _merged(_host(words) for part in re.split(r"[,\n]", text) if (words := _words(part)))


def read_hostfile(path: str) -> list[Host]:
    hosts = []
    lines = read_text(path, "hostfile").splitlines()
    with located(path):
        for number, line in enumerate(lines, 1):
            with located(f"line {number}"):
                if words := _words(line):
                    hosts.append(_host(words))
        return _merged(hosts)


def assign(hosts: list[Host], jobs: Mapping[str, int]) -> dict[Host, list[str]]:
    """Each host's tasks. With no jobs, every slot gets a worker. Else the tasks are dealt out as the slots allow."""
    if jobs:
        if sum(jobs.values()) > MAX_SLOTS * len(hosts):
            raise InvalidArgumentError(f"that is more than {MAX_SLOTS:,} tasks a host. Ask for fewer.")
        ClusterSpec({job: [] for job in jobs})
        turns = [host for turn in range(max(host.slots for host in hosts)) for host in hosts if turn < host.slots]
    else:
        turns = [host for host in hosts for _ in range(host.slots)]
        jobs = {"worker": len(turns)}
    tasks: dict[Host, list[str]] = {}
    names = (task_name(job, index) for job, count in jobs.items() for index in range(count))
    for task, host in zip(names, itertools.cycle(turns)):
        tasks.setdefault(host, []).append(task)
    return tasks


def _words(line: str) -> list[str]:
    line = re.sub(r"[\s\x1a\u200b\ufeff]+", " ", line)
    lexer = shlex.shlex(re.sub(r" ?= ?", "=", line), posix=True)
    lexer.whitespace_split, lexer.escape = True, ""  # A backslash belongs to a name, as in DOMAIN\user.
    try:
        words = list(lexer)
    except ValueError:
        raise InvalidArgumentError(f"{line.strip()[:80]!r} has a quote that is not closed.") from None
    return [word for whole in words for word in ([whole.strip(",")] if "=" in whole else whole.split(",")) if word]


def _host(words: list[str]) -> Host:
    match = _HOST.fullmatch(words[0])
    # The resolver would take a bare number for an address.
    if match is None or (match["name"] or "").isdecimal():
        raise InvalidArgumentError(f"{words[0][:80]!r} is not a host. {_FORMS}")
    fields = {"user": match["user"], "port" if match["scheme"] else "slots": match["number"]}
    for word in words[1:]:
        key, equals, value = ("slots=" + word if word.isdecimal() else word).partition("=")
        if not equals:
            raise InvalidArgumentError(
                f"{word[:80]!r} follows the host {words[0]}. "
                "Give hosts one to a line in a hostfile, and between commas after --ssh."
            )
        if (field := _SYNONYMS.get(key.lower().replace("-", "_"))) is None:
            raise InvalidArgumentError(f"{key[:80]!r} is not a setting. Use slots, user, port, address or python.")
        if not value or fields.get(field) is not None:
            raise InvalidArgumentError(f"{words[0]} needs one value for {field}.")
        fields[field] = value
    if (user := fields["user"]) and not _USER.fullmatch(user):
        raise InvalidArgumentError(f"{user[:80]!r} is not a user's name.")
    if address := fields.get("address"):
        try:
            address = split_address(join_address(address.strip("[]"), 1))[0]
        except InvalidArgumentError:
            raise InvalidArgumentError(
                f"address={address[:80]} must be a host's name or number, with no port."
            ) from None
    port = _number("port", fields.get("port"), 65535, "")
    cure = " A port for ssh is written ssh://HOST:PORT." if match["number"] else ""
    slots = _number("slots", fields.get("slots") or fields.get("max_slots"), MAX_SLOTS, cure)
    name = match["bracketed"] or match["ipv6"] or match["name"]
    return Host(name, user, port, slots or 1, address, fields.get("python"))


def _number(field: str, text: str | None, most: int, cure: str) -> int | None:
    if text is not None and not (re.fullmatch(r"[0-9]{1,9}", text) and 1 <= int(text) <= most):
        raise InvalidArgumentError(f"{field} must be a whole number from 1 to {most}, not {text[:80]!r}.{cure}")
    return None if text is None else int(text)


def _merged(hosts: Iterable[Host]) -> list[Host]:
    """A host that is repeated has the slots of all its lines."""
    merged: dict[str, Host] = {}
    for host in hosts:
        if (first := merged.get(str(host))) is not None:
            address, python = first.address or host.address, first.python or host.python
            if host.address not in (None, address) or host.python not in (None, python):
                raise InvalidArgumentError(f"{host} is listed twice, with different settings. Keep one.")
            host = dataclasses.replace(first, slots=first.slots + host.slots, address=address, python=python)
            _number(f"the slots of {host}", str(host.slots), MAX_SLOTS, "")
        merged[str(host)] = host
    if not merged:
        raise InvalidArgumentError(f"there are no hosts. {_FORMS}")
    return list(merged.values())
