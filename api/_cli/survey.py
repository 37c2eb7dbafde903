"""Asks tasks how they are, all at once and with no session."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from farhand.cluster.joining import probe
from farhand.cluster.joining.folder import Entry, Folder, folder_in
from farhand.cluster.joining.probe import State, Verdict, knock
from farhand.cluster.security.access import Access
from farhand.cluster.specs.description import describe, find_task
from farhand.cluster.specs.device import parse_task, task_name
from farhand.cluster.transport.channels import Dialer
from farhand.protos.errors import Error, InvalidArgumentError
from farhand.protos.monitor_pb2 import TaskStatus

_LEAST_WAIT = 2.5  # Longer than a name lookup may take, so that a stuck one does not pass for a busy worker.
_MAX_THREADS = 256
_DOWN = (State.SILENT, State.UNREACHABLE, State.DEAD)


@dataclasses.dataclass(frozen=True)
class Finding:
    task: str
    address: str
    state: str = "down"
    problem: str | None = None
    status: TaskStatus | None = None
    ops_per_second: float | None = None
    cores: float | None = None  # How many it kept busy.
    entry: Entry | None = None  # Its own, if the cluster is a folder.

    @property
    def well(self) -> bool:
        return self.state in ("up", "busy")


class Roll:
    """A cluster's tasks, and the secrets to ask them with. A folder's change from one look to the next."""

    def __init__(self, source: str | None, token: str | None, credentials: str | None) -> None:
        self.folder, self._given = folder_in(source), (token, credentials)
        self._description = describe(source if self.folder is None else {}, with_token=token is None)
        self._entries: dict[str, Entry] = {}
        if self.folder is None:
            self.access = Access.resolve(token, self._description.token, credentials, self._description.credentials)
        else:
            self._read(self.folder)

    def find(self, name: str) -> str:
        """The full name of a task that it has."""
        if self.folder is None:
            return find_task(self._description.spec, *parse_task(name))
        if (task := task_name(*parse_task(name))) not in self._entries:
            raise InvalidArgumentError(
                f"{task} is not in {self.folder}, which has {', '.join(self._entries) or 'none'}."
            )
        return task

    def tasks(self, earlier: Iterable[Finding] = ()) -> list[Finding]:
        """What to `survey` next. While a folder cannot be read, its last entries stand."""
        if self.folder is not None:
            with contextlib.suppress(Error):
                self._read(self.folder)
        fresh = [Finding(task, address) for task, address in self._description.tasks.items()]
        fresh += [Finding(task, entry.address, entry=entry) for task, entry in self._entries.items()]
        known = {finding.task: finding.status for finding in earlier}
        return [dataclasses.replace(finding, status=known.get(finding.task)) for finding in fresh]

    def _read(self, folder: Folder) -> None:
        self._entries = {entry.task: entry for entry in folder.entries() if entry.address}
        self.access = folder.access(*self._given)


def survey(earlier: Iterable[Finding], access: Access, timeout: float) -> list[Finding]:
    """A new finding for each earlier one, with the rate of ops between the two."""
    dialer = Dialer(access, 2 * timeout)  # That gives a connection half of `timeout` to open.
    with ThreadPoolExecutor(_MAX_THREADS) as pool:
        wait = max(timeout, _LEAST_WAIT)
        return list(pool.map(lambda last: dataclasses.replace(_ask(last, dialer, wait), entry=last.entry), earlier))


def _ask(last: Finding, dialer: Dialer, wait: float) -> Finding:
    if (finding := absence(last, dialer)) is not None:
        return finding
    with dialer.open(last.address) as channel:
        return ask(channel, last, dialer, wait)


def absence(last: Finding, dialer: Dialer) -> Finding | None:
    """If a folder's entry leads nowhere."""
    if last.entry is None or (verdict := knock(last.entry, dialer.failure_timeout / 4)).state is State.SILENT:
        return None
    return _finding(last, verdict)


def ask(channel: Any, last: Finding, dialer: Dialer, wait: float) -> Finding:
    return _finding(last, probe.ask(channel, last.task, last.address, last.entry, dialer, wait))


def _finding(last: Finding, verdict: Verdict) -> Finding:
    state, problem, status = verdict
    word = "down" if state in _DOWN else state.name.lower()
    if status is None or state is State.MISMATCH:
        return Finding(last.task, last.address, word, f"{str(problem).rstrip('.')}.", status)
    ops, cores = (_rate(last.status, status, name) for name in ("ops_run", "cpu_seconds"))
    return Finding(last.task, last.address, word, None, status, ops, cores)


def _rate(before: TaskStatus | None, now: TaskStatus, name: str) -> float | None:
    if before is None or before.incarnation != now.incarnation or now.uptime_seconds <= before.uptime_seconds:
        return None
    return float(getattr(now, name) - getattr(before, name)) / (now.uptime_seconds - before.uptime_seconds)
