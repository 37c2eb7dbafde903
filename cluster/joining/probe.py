"""Whether the worker that wrote an entry is still there. Only an answer from its address can prove that it is not."""

from __future__ import annotations

import contextlib
import enum
import os
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple, TypeVar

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
    REFUSES = enum.auto()  # It has other secrets or another protocol, or is a stranger at a dead worker's port.
    SILENT = enum.auto()  # Its port is open.
    UNREACHABLE = enum.auto()
    DEAD = enum.auto()


class Verdict(NamedTuple):
    state: State
    problem: errors.Error | None = None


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
        return ended(entry)
    return _verdict(State.UNREACHABLE, entry, f"cannot be reached: {problems[refused.index(False)]}")


def probe(entry: Entry, dialer: Dialer) -> Verdict:
    """It takes up to about the dialer's failure timeout."""
    if (verdict := knock(entry, dialer.failure_timeout / 4)).state is not State.SILENT:
        return verdict
    try:
        status = dialer.status(entry.address, dialer.failure_timeout * 0.7)
    except grpc.RpcError as error:
        problem = dialer.explain(error, entry.task, entry.address)
        return Verdict(State.REFUSES if isinstance(problem, errors.UnauthenticatedError) else State.SILENT, problem)
    return judge(entry, status)


def judge(entry: Entry, status: TaskStatus) -> Verdict:
    if (status.task, status.incarnation) != (entry.task, entry.incarnation):
        return ended(entry)
    if status.protocol != wire.PROTOCOL_VERSION:
        problem = f"{entry.task} ({entry.address}) runs farhand {status.version}, whose protocol is another"
        cure = "Install the same release on every host"
        return Verdict(State.REFUSES, errors.FailedPreconditionError(f"{problem}. {cure}", task=entry.task))
    return _verdict(State.DRAINING, entry, "is draining") if status.draining else Verdict(State.UP)


def ended(entry: Entry) -> Verdict:
    return _verdict(State.DEAD, entry, "has ended, and left its entry for the next worker to clear")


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


def _verdict(state: State, entry: Entry, problem: str) -> Verdict:
    return Verdict(state, errors.UnavailableError(f"{entry.task} ({entry.address}) {problem}", task=entry.task))
