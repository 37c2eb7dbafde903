"""Keeps a context's tasks in step with a folder in which workers announce themselves.

The folder says whom to ask, and the workers say who is there. A task is taken in once the process that wrote its entry
has answered. One that answers is never dropped for anything that happens to the folder.
"""

from __future__ import annotations

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from farhand.client.connection import membership
from farhand.client.connection.link import Link
from farhand.client.connection.state import ContextState
from farhand.client.threads.uninterrupted import uninterrupted
from farhand.client.threads.waiting import Signal, wait_on
from farhand.cluster.joining.folder import ABANDONED, HEARTBEAT, SECRETS, STALE, Entry, Folder
from farhand.cluster.joining.probe import UNFIT, State, Verdict, aside, probe
from farhand.cluster.security.access import Access
from farhand.cluster.specs.address import canonical_host, split_address
from farhand.cluster.specs.description import Description, describe
from farhand.cluster.specs.device import parse_task
from farhand.cluster.transport.channels import Dialer
from farhand.protos import errors

_log = logging.getLogger("farhand.client")
_LOOK_EVERY = 0.25
_PROBE_AGAIN = 30.0  # For an entry that nobody touches.
_BRIEF_WAIT = 1.0
_QUIET = (State.SILENT, State.BUSY)


@dataclasses.dataclass
class _Lead:
    """An entry whose worker is not in use."""

    entry: Entry
    asking: Future[Verdict]
    asked: float
    stirred: float = -math.inf  # When the entry was last seen to change.
    verdict: Verdict | None = None  # The latest.
    is_reported: bool = False


class Follower:
    """Its thread writes all but the two flags, and replaces `_leads` whole. It changes the context under `_lock`."""

    def __init__(self, state: ContextState, folder: Folder, access: Callable[[], Access] | None = None) -> None:
        """`access` gives the secrets, for a context that is to take the folder's."""
        self.folder, self._state, self._access = folder, state, access
        self._leads: dict[str, _Lead] = {}
        self._sightings: dict[Link, tuple[Entry | None, float]] = {}  # For one that is down: its entry, and since when.
        self._secrets = b""
        self._newest = -math.inf  # The latest time on the entry of a worker that has answered.
        self._trouble: errors.Error | None = None  # Why the folder could not be read last time.
        self._turns_begun = self._turns_done = 0
        self._is_stopped, self._is_awaited = False, access is not None
        self._changes, self._lock = Signal(), threading.Lock()
        self._bell: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="farhand-follower", daemon=True)

    def anew(self) -> Follower:
        """One to go on where this has stopped."""
        follower = Follower(self._state, self.folder, self._access)
        follower._is_awaited = False
        return follower

    def start(self) -> None:
        self._state.is_open_ended = True
        uninterrupted(self._thread.start)

    def stop(self) -> None:
        """It changes nothing once this has returned, even if its thread is stuck on the folder's server."""

        def stop() -> None:
            with self._lock:
                self._state.is_open_ended = False
            self._bell.put(None)
            if self._thread.ident is not None:
                self._thread.join(_BRIEF_WAIT)

        self._is_stopped = True
        uninterrupted(stop)

    def await_tasks(self, count: int | None, timeout: float) -> None:
        """Returns once so many are up. With None, once all are that are alive now, of which there must be one."""
        state, deadline, turn = self._state, time.monotonic() + timeout, self._turns_begun + 1

        def is_over() -> bool:
            if state.closed or self._turns_done < turn:
                return bool(state.closed)
            if count is None:
                return not self._expected()
            return self._up() >= count or self._obstacle(count) is not None

        self._is_awaited, notice = True, time.monotonic() + 1
        try:
            self._bell.put(None)
            while not wait_on([self._changes, state.changes], is_over, min(notice, deadline)):
                if time.monotonic() >= deadline:
                    break
                _log.warning("waiting for workers to join %s: %s", self.folder, self._tally(count))
                notice += 10
        finally:
            self._is_awaited = False
        state.check_open()
        if (obstacle := self._obstacle(count)) is not None:
            raise obstacle
        if self._up() < (1 if count is None else count):
            cure = f"Start some with `{self.folder.join_command}`"
            cure += ", and pass min_tasks to wait for them" if count is None else ", or lower min_tasks"
            raise membership.NotReachedInTimeError(f"too few workers in {self.folder}: {self._tally(count)}. {cure}")

    def _up(self) -> int:
        return sum(link.session.up for link in self._state.dialled.values())

    def _expected(self) -> bool:
        """Whether one more may be about to answer. An entry that is much older than a live one gets little time."""
        leads, links, now = list(self._leads.values()), self._state.dialled, time.monotonic()
        for lead in leads:
            if lead.verdict is None:
                if lead.entry.touched > self._newest - STALE or now < lead.asked + _BRIEF_WAIT:
                    return True
            elif lead.verdict.state is State.UP or (lead.verdict.state in _QUIET and now < lead.stirred + STALE):
                return True
        return any(not (link.session.up or link.down) for link in links.values())

    def _obstacle(self, count: int | None) -> errors.Error | None:
        """What no wait would cure."""
        trouble = self._trouble
        may_pass = count is not None and isinstance(trouble, errors.NotFoundError | errors.UnavailableError)
        if trouble is not None and not may_pass:
            return trouble
        # A stranger may have a dead worker's port, so a refusal counts only from one that keeps its entry fresh.
        leads = [] if self._state.dialled or count == 0 else self._leads.values()
        verdicts = [lead.verdict for lead in leads if lead.verdict and (lead.is_reported or count is None)]
        return next((verdict.problem for verdict in verdicts if verdict.state in UNFIT), None)

    def _tally(self, count: int | None) -> str:
        tally = f"{self._up()} have answered" + ("" if count is None else f", of the {count} that are needed")
        problems = [self._trouble, *(lead.verdict.problem for lead in self._leads.values() if lead.verdict)]
        problems += [link.problem for link in self._state.dialled.values() if not link.session.up]
        return "; ".join([tally, *[str(problem).rstrip(".") for problem in problems if problem][:5]])

    def _run(self) -> None:
        while not (self._is_stopped or self._state.closed):
            self._turns_begun += 1
            try:
                self._turn()
            except Exception as error:
                if self._state.closed:
                    return
                self._note(error if isinstance(error, errors.Error) else errors.bug("following a folder", error))
            self._turns_done += 1
            self._changes.notify()
            with contextlib.suppress(queue.Empty):
                self._bell.get(timeout=_LOOK_EVERY)
                while True:
                    self._bell.get_nowait()

    def _note(self, trouble: errors.Error | None) -> None:
        is_news = trouble is not None and str(trouble) != str(self._trouble)
        if is_news and not self._is_awaited and (self._state.dialled or not isinstance(trouble, errors.NotFoundError)):
            _log.warning("the context keeps the tasks that it has, but can take in no more for now: %s", trouble)
        self._trouble = trouble

    def _turn(self) -> None:
        links = self._state.dialled
        try:
            entries = self._read(links)
        except errors.Error as trouble:
            self._note(trouble)
            self._leads, self._sightings, gone = {}, {}, set()
        else:
            self._note(None)
            self._pursue(entries, links)
            gone = self._gone(entries, links)
        wanted = {task: link.address for task, link in links.items() if task not in gone and not self._is_spent(link)}
        found = [task for task, lead in self._leads.items() if lead.verdict and lead.verdict.state is State.UP]
        for task in found:
            entry = self._leads[task].entry
            rivals = [links.get(x) for x, at in wanted.items() if x == task or _port(at) == _port(entry.address)]
            # Whoever had its name or its port keeps them while it may be alive and in reach.
            if all(link is not None and link.down for link in rivals):
                for link in filter(None, rivals):
                    if not (link.is_refused or link.session.gone):
                        _log.warning("%s (%s) is silent, and a new worker has its place", link.task, link.address)
                    del wanted[link.task]
                wanted[task] = entry.address
        if wanted != {task: link.address for task, link in links.items()}:
            with self._lock:
                if not self._is_stopped:
                    membership.update(self._state, _described(wanted), None)
        taken = [task for task in found if wanted.get(task) == self._leads[task].entry.address]
        self._leads = {task: lead for task, lead in self._leads.items() if task not in taken}

    def _read(self, links: dict[str, Link]) -> dict[str, Entry]:
        """The entries of the tasks that are not in use. So while all is well, a look costs one listing."""
        folder, state = self.folder, self._state
        names = folder.names()
        # The folder may be made, or made anew, while the context has nobody.
        if self._access is not None and not links and SECRETS in names:
            with folder.explained("read the secrets in"):
                secrets = folder.secrets.read_bytes() if folder.secrets.is_file() else b"?"
            if secrets != self._secrets:
                state.dialer, self._secrets = dataclasses.replace(state.dialer, access=self._access()), secrets
                self._leads = {}
        tasks = [task for task in folder.tasks(names) if task not in links or not links[task].session.up]
        return {task: entry for task in tasks if task != state.client.task and (entry := folder.entry(task))}

    def _pursue(self, entries: dict[str, Entry], links: dict[str, Link]) -> None:
        """Asks each entry's worker once, and again whenever the entry shows a sign of life."""
        leads, now = {}, time.monotonic()
        for task, entry in entries.items():
            link, lead = links.get(task), self._leads.get(task)
            is_dialled = link is not None and link.address == entry.address
            if not entry.address or is_dialled:
                continue
            if lead is None or lead.entry.incarnation != entry.incarnation:
                lead = _Lead(entry, self._ask(entry), now)
            elif lead.asking.done():
                is_alive = entry.touched != lead.entry.touched
                lead.verdict = verdict = lead.asking.result()
                if verdict.state is State.UP:
                    self._newest = max(self._newest, entry.touched)
                if is_alive:
                    lead.stirred = now
                is_amiss = verdict.state in (*UNFIT, State.UNREACHABLE)
                if is_alive and is_amiss and not lead.is_reported:
                    lead.is_reported = True
                    _log.warning("a worker in %s is left out: %s", self.folder, verdict.problem)
                if verdict.state is not State.UP and now > lead.asked + (HEARTBEAT / 2 if is_alive else _PROBE_AGAIN):
                    lead.entry, lead.asking, lead.asked = entry, self._ask(entry), now
            leads[task] = lead
        self._leads = leads

    def _ask(self, entry: Entry) -> Future[Verdict]:
        asking = aside(functools.partial(probe, entry, self._state.dialer))
        asking.add_done_callback(lambda _: self._bell.put(None))
        return asking

    def _gone(self, entries: dict[str, Entry], links: dict[str, Link]) -> set[str]:
        """Those whose worker and entry both say so. One that is only silent may come back with its data."""
        gone, sightings, now = set(), {}, time.monotonic()
        for task, link in links.items():
            if link.down:
                entry, (seen, since) = entries.get(task), self._sightings.get(link, (None, now))
                is_successors = entry is not None and entry.incarnation not in ("", link.session.identity.incarnation)
                if is_successors and isinstance(link.problem, errors.UnauthenticatedError):
                    gone.add(task)  # A worker with other secrets has its port.
                if entry is not None and entry.address not in ("", link.address):  # Its name has passed on.
                    entry = None
                sightings[link] = entry, since = entry, since if entry == seen else now
                if link.is_refused or link.session.is_draining:
                    is_gone = entry is None or now > since + STALE
                else:
                    is_gone = entry is None and now > since + ABANDONED
                if is_gone:
                    gone.add(task)
        self._sightings = sightings
        return gone

    def _is_spent(self, link: Link) -> bool:
        """Whether the context has nothing there. Letting go of a task that drains lets it end before its time is up."""
        session = link.session
        if link.down:
            return bool(session.gone) or not session.places
        is_unused = session.up and session.is_draining and not session.issued
        return is_unused and not any(pool.needs(session) for pool in self._state.pools.values())


def alive_in(folder: Folder, dialer: Dialer, timeout: float) -> Description:
    """The workers that answer there now, of which there is at least one."""
    asked = {entry: aside(functools.partial(probe, entry, dialer)) for entry in folder.entries() if entry.address}
    concurrent.futures.wait(asked.values(), timeout)
    verdicts = {entry: answer.result() for entry, answer in asked.items() if answer.done()}
    if tasks := {entry.task: entry.address for entry, verdict in verdicts.items() if verdict.state is State.UP}:
        return _described(tasks)
    for verdict in verdicts.values():
        if verdict.state is State.MISMATCH and verdict.problem:
            raise verdict.problem
    if any(verdict.state is State.REFUSED for verdict in verdicts.values()):
        raise errors.UnauthenticatedError(
            f"the workers in {folder} do not take this context's secrets, which cannot change. Open another context "
            "with fh.connect"
        )
    raise errors.UnavailableError(f"no worker in {folder} answers. Start some with `{folder.join_command}`")


def _port(address: str) -> tuple[str, int]:
    host, port = split_address(address)
    return canonical_host(host), port


def _described(tasks: dict[str, str]) -> Description:
    jobs: dict[str, dict[int, str]] = {}
    for task, address in tasks.items():
        job, index = parse_task(task)
        jobs.setdefault(job, {})[index] = address
    return describe(jobs)
