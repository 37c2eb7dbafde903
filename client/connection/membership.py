"""How a context's tasks change. Its `changing` lock admits one change at a time."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from farhand.client.connection.link import Link
from farhand.client.connection.session import LOST, Session
from farhand.client.connection.state import DRAIN_SECONDS, ContextState, PoolState, dismiss
from farhand.client.threads.uninterrupted import uninterrupted
from farhand.client.threads.waiting import Signal, wait_on
from farhand.cluster.specs.description import Description
from farhand.protos import errors

_log = logging.getLogger("farhand.client")


class NotReachedInTimeError(errors.UnavailableError, errors.DeadlineExceededError):
    """Either name is a fair one to catch it by."""


def update(state: ContextState, description: Description, timeout: float | None) -> None:
    """All or nothing. Tasks that it adds or moves have `timeout` to answer. With None, each is taken in as it does.

    Pools hand over the blocks of the tasks that leave. Once that has begun, an interruption ends only the wait. If a
    pool cannot, the update is undone, except that tasks which are out of reach stay removed, and that new ones stay
    if a pool has come to need them.
    """
    given_up = threading.Event()
    try:
        uninterrupted(lambda: _update(state, description, timeout, given_up))
    except BaseException:
        given_up.set()
        raise


def await_tasks(state: ContextState, count: int, timeout: float) -> None:
    """Returns once so many of the cluster's tasks are up. The cluster may grow meanwhile."""
    _await(
        lambda: list(state.dialled.values()), count, [state.changes], time.monotonic() + timeout, lambda: state.closed
    )
    state.check_open()


def _update(state: ContextState, description: Description, timeout: float | None, given_up: threading.Event) -> None:
    deadline = time.monotonic() + (timeout or 0)
    wanted = {task: address for task, address in description.tasks.items() if task != state.client.task}
    with state.changing:
        state.check_open()
        kept = {task: link for task, link in state.dialled.items() if wanted.get(task) == link.address}
        added = {task: Link(state, task, address) for task, address in wanted.items() if task not in kept}
        try:
            for link in (links := list(added.values())):
                link.thread.start()
            if timeout is not None:
                signals = [link.changes for link in links]
                _await(lambda: links, len(links), signals, deadline, lambda: given_up.is_set() or state.closed)
            state.check_open()
            if given_up.is_set():
                raise errors.CancelledError("the update was interrupted")
        except BaseException:
            dismiss(added.values(), gone="was never added")
            raise
        before, filters = state.dialled, state.filters
        leaving = [link for task, link in before.items() if task not in kept]
        state.change({task: kept.get(task) or added[task] for task in wanted}, leaving, description.filters)
        try:
            if (objection := _hand_over(state, wanted)) is not None:
                staying = {task: link for task, link in before.items() if task in kept or link in state.departing}
                state.change(staying, list(added.values()), filters)
                wanted = {}
                if (need := _hand_over(state, wanted)) is not None:
                    _keep_newcomers(state, need)
                raise objection.error()
            _drain(state, [link.session for link in state.departing])
        finally:
            _see_off(state, state.departing, wanted)


def _await(
    links: Callable[[], list[Link]],
    count: int,
    signals: Sequence[Signal],
    deadline: float,
    is_over: Callable[[], object],
) -> None:
    def waiting() -> list[Link]:
        return [link for link in links() if not link.session.up]

    def lacking() -> int:
        return count - sum([link.session.up for link in links()])

    def refusals() -> list[errors.Error]:
        """Those that leave too few tasks, among enough."""
        found = [link.problem for link in waiting() if not isinstance(link.problem, errors.UnavailableError)]
        return found if len(links()) - len(found) < count <= len(links()) else []

    notice = time.monotonic() + 1
    while not wait_on(signals, lambda: lacking() <= 0 or refusals() or is_over(), min(notice, deadline)):
        late, is_all = waiting(), count == len(links())
        tally = "" if is_all else f"{count - lacking()} of the {count} tasks that are needed have answered"
        if time.monotonic() >= deadline and lacking() > 0:
            problems = "; ".join(filter(None, [tally, *(str(link.problem) for link in late)]))
            cure = "Check that it runs and listens there" if late else "Start more workers, or lower min_tasks"
            raise NotReachedInTimeError(f"{problems}. {cure}", task=late[0].task if late else None)
        names = ", ".join(f"{link.task} ({link.address})" for link in late) or "more workers"
        _log.warning("waiting for %s%s", names, tally and f": {tally}")
        notice += 10
    if refused := refusals():
        raise refused[0]


def _hand_over(state: ContextState, wanted: dict[str, str]) -> errors.Failure | None:
    """Waits while pools move their blocks off the departing tasks, and returns why one could not."""

    def ask(pool: PoolState) -> Any:
        future = pool.farewell([link.session for link in state.departing])
        future.wait(lambda: future.done or state.closed)
        return None if state.closed else future.answer

    while True:
        _see_off(state, [link for link in state.departing if link.down or link.session.ended], wanted)
        # One pool's move may have taken up the room that another's needed.
        refused = [pool for pool in state.pools.values() if state.departing and ask(pool) is not None]
        objection: errors.Failure | None = next(filter(None, map(ask, refused)), None)
        if state.closed or not any(link.down for link in state.departing):
            return objection


def _keep_newcomers(state: ContextState, need: errors.Failure) -> None:
    """Work went on while pools had their room. One that was to replace a task cannot stay beside it, under one name."""
    if newcomers := {link.task: link for link in state.departing if link.task not in state.dialled}:
        rest = [link for link in state.departing if link.task not in newcomers]
        state.change(state.dialled | newcomers, rest, state.filters)
        _log.warning("the update cannot be wholly undone: %s", need.message)
        _hand_over(state, {})


def _drain(state: ContextState, leaving: list[Session]) -> None:
    involved = {other for session in leaving if session.up for other in (session, *session.receivers)}
    busy = [session for session in involved if session.up and (session.has_work or session.failed_updates)]
    barriers = state.ask_all(busy, "sync")
    futures = list(barriers.values())
    wait_on(futures, lambda: all(future.done for future in futures), time.monotonic() + DRAIN_SECONDS)
    answers = [barrier.answer for session, barrier in barriers.items() if session in leaving and barrier.done]
    state.unseen += [answer for answer in answers if answer is not None and answer is not LOST]


def _see_off(state: ContextState, links: Sequence[Link], wanted: dict[str, str]) -> None:
    # They stay in the list of peers until it says why they have gone, so that a copy that waits for one can name it.
    for link in links:
        moved = f"has been replaced by the worker at {wanted.get(link.task)}"
        link.close(gone=moved if link.task in wanted else "has been removed from the cluster")
    state.forget(links)
