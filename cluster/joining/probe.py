"""How a task is, by its answer. Only an answer from its address can prove that an entry's worker is gone."""

from __future__ import annotations

import contextlib
import enum
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import grpc

from farhand.cluster.joining.folder import Entry
from farhand.cluster.specs.address import is_loopback, split_address
from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.names import numbers_of
from farhand.protos import errors, wire
from farhand.protos.monitor_pb2 import TaskStatus

T = TypeVar("T")


class State(enum.Enum):
    UP = enum.auto()
    DRAINING = enum.auto()
    BUSY = enum.auto()  # It is alive, but an op holds the GIL.
    REFUSED = enum.auto()  # It has other secrets, or is a stranger at a dead worker's port.
    MISMATCH = enum.auto()  # It is another task, or speaks another protocol.
    SILENT = enum.auto()  # Its port is open.
    UNREACHABLE = enum.auto()
    DEAD = enum.auto()


ALIVE = (State.UP, State.DRAINING, State.BUSY)
UNFIT = (State.REFUSED, State.MISMATCH)


class Verdict(NamedTuple):
    state: State
    problem: errors.Error | None = None
    status: TaskStatus | None = None


def this_machine() -> str:
    """Tells apart the places that have a loopback of their own."""
    with contextlib.suppress(OSError):
        return f"{socket.gethostname()} {os.readlink('/proc/self/ns/net')}"
    return socket.gethostname()


def leads_to_loopback(host: str) -> bool:
    return all(map(is_loopback, numbers_of(host)))


def knock(entry: Entry, timeout: float) -> Verdict:
    """Opens a connection and says nothing, which costs a worker little and needs no secret."""
    host, port = split_address(entry.address)
    if entry.only_on and entry.only_on != this_machine():
        cure = "Start it with --advertise and an address at which other hosts reach it"
        return _verdict(State.UNREACHABLE, entry, f"listens only on the loopback of another host. {cure}")
    try:
        numbers = numbers_of(host)
    except OSError as error:
        return _verdict(State.UNREACHABLE, entry, f"has a name that does not resolve ({error.strerror})")
    problems: list[OSError] = []
    for number in numbers:
        try:
            socket.create_connection((number, port), timeout).close()
            return _verdict(State.SILENT, entry, "does not answer")
        except OSError as error:
            problems.append(error)
    refused = [isinstance(problem, ConnectionRefusedError) for problem in problems]
    if all(refused) or (any(refused) and is_loopback(host)):  # A machine may have no ::1.
        return _ended(entry)
    return _verdict(State.UNREACHABLE, entry, f"cannot be reached: {problems[refused.index(False)]}")


def probe(entry: Entry, dialer: Dialer) -> Verdict:
    """It takes up to about the dialer's failure timeout."""
    if (verdict := knock(entry, dialer.failure_timeout / 4)).state is not State.SILENT:
        return verdict
    with dialer.open(entry.address) as channel:
        return ask(channel, entry.task, entry.address, entry, dialer, dialer.failure_timeout * 0.7)


def ask(channel: Any, task: str, address: str, entry: Entry | None, dialer: Dialer, wait: float) -> Verdict:
    """With an entry, only the process that wrote it counts. `wait` must outlast the opening of a connection."""
    who = f"{task} ({address})"
    try:
        status = dialer.status_over(channel, wait)
    except grpc.RpcError as error:
        # A frozen process fails sooner, since it opens no connection. Opening one needs no GIL, and answering does.
        if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
            problem = f"{who} is alive but gave no figures in {wait:g} s. An op may be holding the GIL"
            return Verdict(State.BUSY, errors.UnavailableError(problem, task=task))
        cause = dialer.explain(error, task, address)
        return Verdict(State.REFUSED if isinstance(cause, errors.UnauthenticatedError) else State.SILENT, cause)
    if entry is not None and (status.task, status.incarnation) != (task, entry.incarnation):
        return _ended(entry)
    if status.task != task:
        problem = f"{task} should be at {address}, but {status.task} is there. Check the cluster file"
        return Verdict(State.MISMATCH, errors.FailedPreconditionError(problem, task=task))
    if status.protocol != wire.PROTOCOL_VERSION:
        problem = (
            f"{who} speaks protocol {status.protocol} (farhand {status.version}), and this process "
            f"{wire.PROTOCOL_VERSION}. Install the same version of farhand on both"
        )
        return Verdict(State.MISMATCH, errors.FailedPreconditionError(problem, task=task), status)
    if status.draining:
        return Verdict(State.DRAINING, errors.UnavailableError(f"{who} is draining", task=task), status)
    return Verdict(State.UP, None, status)


def aside(work: Callable[[], T]) -> Future[T]:
    """Runs it on a thread that nobody has to wait for, since a resolver may take any time."""
    answer: Future[T] = Future()

    def run() -> None:
        try:
            answer.set_result(work())
        except Exception as error:
            answer.set_exception(error)

    threading.Thread(target=run, name="farhand-probe", daemon=True).start()
    return answer


def _ended(entry: Entry) -> Verdict:
    return _verdict(State.DEAD, entry, "has ended, and left its entry for the next worker to clear")


def _verdict(state: State, entry: Entry, problem: str) -> Verdict:
    return Verdict(state, errors.UnavailableError(f"{entry.task} ({entry.address}) {problem}", task=entry.task))
