"""Contexts: a program's connection to a cluster."""

from __future__ import annotations

import atexit
import contextlib
import functools
import logging
import math
import numbers
import os
import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

from farhand.client.arrays import html
from farhand.client.connection import membership
from farhand.client.connection.following import Follower, alive_in
from farhand.client.connection.link import Link
from farhand.client.connection.profile import Profile
from farhand.client.connection.progress import with_bar
from farhand.client.connection.session import LOST, Session
from farhand.client.connection.state import DONE, UPDATED, ContextState
from farhand.client.dispatch import reading, scope
from farhand.client.dispatch.placement import POLICIES
from farhand.client.threads.uninterrupted import uninterrupted
from farhand.client.threads.waiting import Future, deadline_in, seconds, wait_for, wait_on
from farhand.client.values import client_place
from farhand.client.values.client_place import CLIENT, ClientPlace
from farhand.client.values.signatures import MAX_ATTRIBUTE_BYTES
from farhand.client.values.value import next_id
from farhand.cluster.joining.folder import folder_in
from farhand.cluster.launch.local import LocalCluster, access_to, follow, unfollow
from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import CredentialsPath
from farhand.cluster.specs.description import Description, Source, describe, environment_source
from farhand.cluster.specs.device import Device, parse_task, task_name
from farhand.cluster.specs.slurm import is_alone_in_step
from farhand.cluster.transport.channels import Dialer
from farhand.protos import ServerDef, encoding
from farhand.protos.errors import (
    Error,
    FailedPreconditionError,
    Failure,
    InvalidArgumentError,
    ResourceExhaustedError,
    TaskLostError,
)
from farhand.protos.instructions import Resume

if TYPE_CHECKING:
    from farhand._dashboard import Dashboard
    from farhand.client.pool.census import TensorInfo
    from farhand.client.pool.pool import Pool

_log = logging.getLogger("farhand.client")
_EXIT_WAIT = 1.5  # For queued variable updates, when a program ends without closing its context.
_FORKED = "this process was forked while a context was open, and gRPC cannot be used after a fork. Use the spawn method"
_unclosed: dict[ContextState, Context] = {}
_forked = False


@dataclass(frozen=True)
class Stats:
    """A whole task's figures, over all its clients. Bytes are those of arrays, and a buffer with views counts once."""

    live_tensors: int
    live_bytes: int
    ops_run: int
    bytes_sent: int
    bytes_received: int


def connect(
    cluster: LocalCluster | Source = None,
    *,
    timeout: float = 60,
    failure_timeout: float = 10,
    lease: float = 120,
    placement: Literal["silent", "warn", "explicit"] = "silent",
    default_device: str | Device | None = None,
    token: str | None = None,
    credentials: CredentialsPath | None = None,
    min_tasks: int | None = None,
) -> Context:
    """Opens a context, which becomes the current one, once every task has answered.

    With `min_tasks` it returns once so many have, and takes the others in as they answer. Given the folder of
    `farhand worker --join`, it takes the workers that are alive there, and follows them as they come and go.
    `timeout` bounds that wait. A task that goes silent is given up within `failure_timeout`. A worker keeps this
    context's values for `lease` seconds after losing contact. `placement` says what happens when an op needs a tensor
    from another task. New tensors go to `default_device`, or else stay on the client. `token` and `credentials` (a
    file from `farhand keygen`) default to the cluster's own, and then to FARHAND_TOKEN and FARHAND_CREDENTIALS.
    """
    if _forked:
        raise FailedPreconditionError(_FORKED)
    if placement not in POLICIES:
        raise InvalidArgumentError(f"placement must be one of {', '.join(map(repr, POLICIES))}, not {placement!r}")
    timeout, lease = seconds("timeout", timeout), seconds("lease", lease, positive=True)
    failure_timeout = min(seconds("failure_timeout", failure_timeout, positive=True), 1e6)
    folder = folder_in(cluster, may_be_missing=min_tasks is not None)
    description = _describe(cluster if folder is None else {}, with_token=token is None)
    if min_tasks is not None:
        _check_min_tasks(min_tasks, len(description.tasks) if folder is None else math.inf)
    if isinstance(cluster, LocalCluster):
        access = access_to(cluster, token, credentials)
    elif folder is not None:
        access = folder.access(token, credentials)
    else:
        access = Access.resolve(token, description.token, credentials, description.credentials)
    dialer, client = Dialer(access, failure_timeout), CLIENT
    if cluster is None and environment_source() == "Slurm" and is_alone_in_step(os.environ):
        _log.warning(
            "this program runs in a Slurm step of one task, so it sees one worker. If another srun started more, "
            "run it outside srun, or through farhand.sbatch"
        )
    if _is_own_task(cluster, description, dialer):
        client = ClientPlace(Device(f"{description.own_task}/device:CPU:0"))
    default = None if default_device is None else Device(default_device)
    inside = ContextState(dialer, min(lease, 1e9), client, client_place.new_owner(), placement, default)
    context = Context(inside, cluster if isinstance(cluster, LocalCluster) else None, timeout)
    try:
        if folder is not None:
            context._follow(follower := Follower(inside, folder, functools.partial(folder.access, token, credentials)))
            follower.await_tasks(min_tasks, timeout)
        elif min_tasks is None:
            membership.update(inside, description, timeout)
        else:
            membership.update(inside, description, None)
            membership.await_tasks(inside, min(min_tasks, len(inside.dialled)), timeout)
        if default is not None:
            inside.topology.find(default)
    except BaseException:
        context._release()
        raise
    _unclosed[inside] = context
    scope.open_contexts.append(inside)
    return context


def _check_min_tasks(count: Any, most: float) -> None:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or int(count) < 0:
        raise InvalidArgumentError(f"min_tasks must be a whole number from 0 up, not {count!r}")
    if int(count) > most:
        raise InvalidArgumentError(f"min_tasks is {count}, but the cluster has only {most} tasks")


def _is_own_task(cluster: LocalCluster | Source, description: Description, dialer: Dialer) -> bool:
    """Whether the client takes the place of the task that the description names."""
    if description.own_task is None:
        return False
    if description.names_program:  # A chief may have started a worker for its own address.
        return not dialer.is_served(description.tasks[description.own_task])
    return isinstance(cluster, ServerDef)


def _describe(cluster: LocalCluster | Source, *, with_token: bool = False) -> Description:
    description = describe(cluster.spec if isinstance(cluster, LocalCluster) else cluster, with_token=with_token)
    for task, address in description.tasks.items():
        is_own = task == description.own_task and (isinstance(cluster, ServerDef) or description.names_program)
        if address.endswith(":0") and not is_own:
            raise InvalidArgumentError(f"{task} has port 0, which cannot be dialled. Give the port that it listens on")
    return description


class Context:
    """What `fh.connect` returns. Any thread may use it."""

    def __init__(self, inside: ContextState, followed: LocalCluster | None, timeout: float) -> None:
        self._inside, self._followed, self._timeout = inside, followed, timeout
        self._follower: Follower | None = None
        self._updating = threading.Lock()  # One update at a time may replace that.
        self._ops_before = client_place.counters.ops_run
        self._dashboard: Dashboard | None = None
        self._showing = threading.Lock()  # Guards that.
        if followed is not None:
            follow(followed, self._on_change)

    def devices(self, pattern: str | Device | None = None) -> list[Device]:
        """The devices that match, the client's included, in order of job and task."""
        self._inside.check_open()
        topology = self._inside.topology
        return [place.device for place in (topology.places if pattern is None else topology.matching(Device(pattern)))]

    def pool(
        self,
        pattern: str | Device = "/job:worker",
        *,
        blocks: int | None = None,
        split_bytes: int = 1 << 20,
        gather_bytes: int = 256 << 20,
        tolerate: int = 1,
    ) -> Pool:
        """One device made of the tasks that match. The same arguments give the same pool.

        A tensor of at least `split_bytes` is cut into `blocks` blocks, 64 by default, and a smaller one is kept whole
        on every task. At most `gather_bytes` of split tensors may come to one place unasked. Its tensors outlive the
        loss of `tolerate` tasks at a time, and 0 turns that off.
        """
        from farhand.client.pool.pool import pool_of  # A program without a pool starts sooner.

        return pool_of(self._inside, pattern, blocks, split_bytes, gather_bytes, tolerate)

    def update_cluster(self, cluster: LocalCluster | Source = None, *, timeout: float | None = None) -> None:
        """Adds, removes and replaces tasks to match `cluster`, or changes nothing and raises.

        A new task has `timeout` seconds to answer, by default the failure timeout. It returns once pools have
        moved their blocks off the tasks that leave, and raises if one cannot. A folder of workers is followed from then
        on, until the next update. A context that follows one and is given no other just catches up with it.
        """
        inside, folder = self._inside, folder_in(cluster)
        inside.check_open()
        limit = inside.dialer.failure_timeout if timeout is None else seconds("timeout", timeout)
        with self._updating:
            follower = self._follower
            if follower is not None and (cluster is None or (folder is not None and folder.is_same(follower.folder))):
                return follower.await_tasks(None, limit)
            description = _describe(cluster) if folder is None else alive_in(folder, inside.dialer, limit)
            successor = None if follower is None else follower.anew()
            try:
                self._unfollow()
                membership.update(inside, description, limit)
                successor = None if folder is None else Follower(inside, folder)
            finally:
                if successor is not None and not inside.closed:
                    self._follow(successor)

    def sync(self, timeout: float | None = None, *, progress: bool = False) -> None:
        """Waits for all that was issued, and raises a failed variable update that nobody has seen.

        With `progress`, a wait of over two seconds shows a bar on a terminal or in a notebook.
        """
        if progress:
            return with_bar([self._inside], lambda: self.sync(timeout))
        inside, deadline = self._inside, deadline_in(timeout)
        inside.check_open()
        barriers = inside.await_pools(DONE, deadline)
        busy = [
            session for session in inside.sessions if not session.ended and (session.has_work or session.failed_updates)
        ]
        for session in busy:
            session.link.revive()
        self._raise_unseen([*barriers, *inside.sync(busy, deadline, inside.downloads)])
        while inside.in_doubt:
            session = inside.in_doubt.popleft()
            if session.update_reported != session.updated:
                raise session.error()

    def cancel(self) -> None:
        """Makes work that has not started fail with `CancelledError`. A running op finishes."""
        self._inside.check_open()
        number = next_id()
        for pool in self._inside.pools.values():
            pool.cancel(number)
        for session in self._inside.sessions:
            # The end of the skipping is queued first, so that an interruption here cannot make it endless.
            session.submit(Resume(number))
            session.cancels = max(session.cancels, number)
            session.wake()

    def is_alive(self, task: str | Device) -> bool:
        """Asks the task now."""
        name = task_name(*parse_task(task))
        try:
            link = self._inside.link(name)
        except InvalidArgumentError:
            if self._follower is None:
                raise
            return False  # It has left the folder, or is yet to come.
        return link is None or self._inside.is_alive(link)

    def stats(self, task: str | Device | None = None) -> Stats:
        """A task's figures after this context's queued work, or with no task the client's own."""
        inside = self._inside
        link = inside.link(inside.client.task if task is None else task)
        if link is None:
            ops, counters = client_place.counters.ops_run - self._ops_before, inside.counters
            return Stats(*client_place.usage(), ops, counters.bytes_sent, counters.bytes_received)
        return Stats(**self._settled_answer(link, "stats"))

    def read_metric(self, name: str, task: str | Device, **labels: object) -> float:
        """A worker's metric after this context's queued work, summed over the labels that are left out."""
        if not isinstance(name, str):
            raise InvalidArgumentError(f'a metric is named by a string, such as "farhand_ops_total", not {name!r}')
        if (link := self._inside.link(task)) is None:
            raise InvalidArgumentError(f"{task} is the client, and only workers have metrics. Use ctx.stats()")
        question = name, tuple((label, str(value)) for label, value in labels.items())
        if len(encoding.pack(question)) > MAX_ATTRIBUTE_BYTES:
            raise ResourceExhaustedError(
                f"the metric's name and labels pass the limit of {MAX_ATTRIBUTE_BYTES:,} bytes"
            )
        return float(self._settled_answer(link, "metric", *question))

    def reset(self, containers: str | Iterable[str] | None = None) -> None:
        """Destroys the shared variables, and this context's own, in these containers on every task."""
        inside = self._inside
        inside.check_open()
        names = ("",) if containers is None else (containers,) if isinstance(containers, str) else tuple(containers)
        if not all(isinstance(name, str) for name in names):
            raise InvalidArgumentError(f"containers must be names, not {containers!r}")
        if len(encoding.pack(names)) > MAX_ATTRIBUTE_BYTES:
            raise ResourceExhaustedError(f"the containers' names pass the limit of {MAX_ATTRIBUTE_BYTES:,} bytes")
        for link in inside.links.values():
            link.revive()
        inside.owner.reset(names)
        for pool in inside.pools.values():
            pool.amend(None, names)
        self._answers(inside.sessions, "reset", names)

    def profile(self, path: str | os.PathLike[str]) -> contextlib.AbstractContextManager[None]:
        """A `with` block that writes one timeline of the client and all tasks to `path`, for Perfetto or Chrome.

        Its end waits for the work that was issued in it. A lost task or an exception still gives a file.
        """
        return Profile(self._inside, path)

    def tensors(self) -> list[TensorInfo]:
        """The tensors and variables on this context's tasks and pools, largest first. It waits for no queued work.

        Each record has `shape`, `dtype`, `nbytes`, `device`, `op`, `line`, `axis`, `blocks`, `is_view` and `is_lost`.
        """
        from farhand.client.pool.census import tensors_of

        self._inside.check_open()
        return tensors_of(self._inside)

    def dashboard(self, *, port: int = 0) -> str:
        """Serves a live, read-only page about this context until it closes, and returns the URL, which holds a secret.

        It listens on loopback, by default on any free port. Asking again gives the same URL.
        """
        from farhand._dashboard import of_context

        urls = []

        def serve() -> None:
            with self._showing:
                self._inside.check_open()
                dashboard = self._dashboard or of_context(self._inside)
                urls.append(dashboard.serve(port))
                self._dashboard = dashboard

        uninterrupted(serve)
        return urls[0]

    def as_current(self) -> contextlib.AbstractContextManager[None]:
        """A `with` block in which this context is the current one, for this thread or asyncio task alone."""
        self._inside.check_open()
        return scope.overriding(context=self._inside)

    def close(self) -> None:
        """Frees all that this context holds, after waiting up to the failure timeout for queued variable updates.

        It raises a failed update that nobody has seen, and is closed even so.
        """
        self._close(self._inside.dialer.failure_timeout)

    def __enter__(self) -> Self:
        """Gives the context itself."""
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        """Closes the context. If the block raised, it waits only briefly and adds no error of its own."""
        if kind is None:
            self.close()
        else:
            self._close_quietly(_EXIT_WAIT)

    def __repr__(self) -> str:
        state = "closed" if self._inside.closed else ", ".join(self._inside.links) or "no tasks"
        return f"<farhand.Context: {state}>"

    def _repr_html_(self) -> str:
        return html.of_context(self._inside)

    def _follow(self, follower: Follower) -> None:
        self._follower = follower
        follower.start()

    def _unfollow(self) -> None:
        if (follower := self._follower) is not None:
            follower.stop()
            self._follower = None

    def _settled_answer(self, link: Link, query: str, *arguments: Any) -> Any:
        inside = self._inside
        link.revive()
        inside.await_pools(DONE, None)
        # What the task has pinned for others is freed once they have received it.
        receivers = [session for session in link.session.receivers if session.up and session.has_work]
        wait_for([*inside.ask_all(receivers, "sync").values(), *inside.downloads], None, lambda answer: False)
        return self._answers([link.session], query, *arguments)[0]

    def _answers(self, sessions: Iterable[Session], query: str, *arguments: Any) -> list[Any]:
        futures = self._inside.ask_all(sessions, query, *arguments)
        wait_for(list(futures.values()), None, reading.is_failure)
        for session, future in futures.items():
            if future.done and reading.is_failure(future.answer):
                raise session.loss() if future.answer is LOST else reading.explain(future.answer)
        return [future.answer for future in futures.values()]

    def _raise_unseen(self, barriers: Iterable[Future]) -> None:
        answers = [barrier.answer for barrier in barriers if barrier.done]
        for failure in (self._inside.owner.first_unseen(), *self._inside.unseen, *answers):
            if isinstance(failure, Failure) and failure is not LOST:
                raise reading.surface(failure, [self._inside])

    def _close(self, wait: float) -> None:
        inside = self._inside
        if inside.closed:
            return
        try:
            busy = [
                session for session in inside.sessions if session.up and (session.has_updates or session.failed_updates)
            ]
            barriers = [*inside.ask_all(busy, "sync").values(), *(x.barrier(UPDATED) for x in inside.pools.values())]
            wait_on(barriers, lambda: all(barrier.done for barrier in barriers), time.monotonic() + wait)
            for session in {*inside.sessions, *inside.in_doubt}:
                if session.has_updates and session.update_reported != session.updated:
                    _log.warning("variable updates on %s were not confirmed, so their outcome is unknown", session.task)
            self._raise_unseen(barriers)
        finally:
            self._release()

    def _close_quietly(self, wait: float) -> None:
        try:
            self._close(wait)
        except Error as error:
            _log.warning("%s", error)

    def _release(self) -> None:
        inside = self._inside
        with contextlib.suppress(ValueError):
            scope.open_contexts.remove(inside)
        _unclosed.pop(inside, None)
        if self._followed is not None:
            unfollow(self._followed, self._on_change)
        try:
            inside.close("the context has been closed, and its remote values are gone. Open a new one with fh.connect")
            self._unfollow()
        finally:
            with self._showing:
                dashboard, self._dashboard = self._dashboard, None
            if dashboard is not None:
                uninterrupted(dashboard.close)

    def _on_change(self, event: str, task: str) -> None:
        """Keeps in step with the local cluster, before the method that changed it returns."""
        inside = self._inside
        assert self._followed is not None
        try:
            if event in ("add", "remove", "replace"):
                membership.update(inside, _describe(self._followed), self._timeout)
            elif event in ("restart", "resume", "heal") and (link := inside.dialled.get(task)) is not None:
                inside.is_alive(link)
            elif event == "kill" and inside.pools and (link := inside.links.get(task)) is not None:
                link.changes.wait(lambda: not link.session.up, time.monotonic() + 1)  # So that no pool seems protected.
            elif event == "preempt" and (told := inside.links.get(task)) is not None:
                inside.changes.wait(lambda: told.session.is_draining or not told.session.up, time.monotonic() + 1)
            elif event == "inject":
                inside.catch_up(task)
        except (FailedPreconditionError, TaskLostError):
            if not inside.closed:
                raise


def state_of(context: Context) -> ContextState:
    return context._inside


@atexit.register
def _close_all() -> None:
    deadline = time.monotonic() + _EXIT_WAIT
    for context in list(_unclosed.values()):
        context._close_quietly(max(0, deadline - time.monotonic()))


def _after_fork() -> None:
    global _forked
    for inside in _unclosed:
        _forked = True
        inside.disown(_FORKED)


os.register_at_fork(after_in_child=_after_fork)
