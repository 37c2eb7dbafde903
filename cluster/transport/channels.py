"""gRPC channels and servers, set up to notice a silent peer in time and to dial nothing but their target."""

from __future__ import annotations

import asyncio
import contextlib
import time
from dataclasses import dataclass
from typing import Any

import grpc

from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import MEMBER_NAME
from farhand.cluster.security.tls_diagnosis import disagreement
from farhand.cluster.transport.names import look_up
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.protos import wire
from farhand.protos.errors import Error, UnauthenticatedError, UnavailableError, bug
from farhand.protos.monitor_pb2 import TaskStatus
from farhand.protos.worker_pb2 import Identity

SERVICE = "farhand.Worker"
BUG = "farhand: "  # Begins the details of a call that a worker ended for a fault in its own code.
Options = list[tuple[str, Any]]


def _options(ping_every: float, ping_timeout: float) -> Options:
    return [
        ("grpc.max_send_message_length", wire.MAX_MESSAGE_BYTES),
        ("grpc.max_receive_message_length", wire.MAX_MESSAGE_BYTES),
        ("grpc.keepalive_time_ms", _milliseconds(ping_every)),
        ("grpc.keepalive_timeout_ms", _milliseconds(ping_timeout)),
        ("grpc.http2.ping_timeout_ms", _milliseconds(ping_timeout)),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.enable_channelz", 0),
    ]


def _milliseconds(seconds: float) -> int:
    return int(min(max(seconds * 1000, 10), 2**31 - 2))


SERVER_OPTIONS: Options = [
    *_options(ping_every=10, ping_timeout=20),
    ("grpc.so_reuseport", 0),
    ("grpc.server_handshake_timeout_ms", 20_000),  # A stranger who says nothing would hold a socket for 2 minutes.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 1),
    ("grpc.http2.max_ping_strikes", 0),
]


def is_bug(error: grpc.RpcError) -> bool:
    return error.code() == grpc.StatusCode.INTERNAL and (error.details() or "").startswith(BUG)


@dataclass(frozen=True)
class Dialer:
    """Opens channels for one context.

    A silent peer must be given up within `failure_timeout`. That time is split: 15% until a ping leaves, 45% for its
    answer and 25% for one new connection, which leaves 15% to spare. Pings need no GIL, so a busy peer answers.

    gRPC sends at most one ping a second. Under a short timeout the other two shares shrink to make up for that, but
    only so far, or a busy machine would look dead.
    """

    access: Access
    failure_timeout: float

    @property
    def _after_ping(self) -> float:
        whole = self.failure_timeout
        return min(0.7 * whole, max(0.45 * whole, 0.95 * whole - 1))

    @property
    def grace(self) -> float:
        """How long to go on redialling a peer that refuses, before it counts as unavailable."""
        return min(0.4, self.pull_grace)

    @property
    def pull_grace(self) -> float:
        """The same for a pull, which outlasts a run of cuts. The client's link tells it sooner of a dead task."""
        return self._after_ping * 20 / 70

    @property
    def silence(self) -> float:
        """How long a data port may say nothing before gRPC is asked. A new channel then awaits no ping."""
        return min(1.0, self.failure_timeout / 10)

    @property
    def _connect_timeout(self) -> float:
        return self._after_ping * 25 / 70

    @property
    def _lookup_timeout(self) -> float:
        return max(self._connect_timeout, 2)

    def open(self, address: str, *, patient: bool = False) -> Any:
        """A new channel. Each dial gets its own, so that no backoff or DNS answer is inherited from the last.

        It waits while a host's name is looked up.
        """
        began, target = time.monotonic(), None
        with contextlib.suppress(TimeoutError):
            target = look_up(address).result(self._lookup_timeout)
        return self._channel(grpc, address, target, began, patient)

    async def open_async(self, address: str) -> Any:
        """As `open`, for an event loop."""
        began, target = time.monotonic(), None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._lookup_timeout):
                target = await asyncio.wrap_future(look_up(address))
        return self._channel(grpc.aio, address, target, began, False)

    def _channel(self, module: Any, address: str, target: str | None, began: float, patient: bool) -> Any:
        """Without a target from the system, gRPC has the rest of the time to find one, and reports it if it cannot."""
        if (void := PARTITIONS.to_dial(address)) != address:
            target = f"ipv4:{void}"
        target = target or f"dns:///{address}"
        options = [
            *_options(self.failure_timeout * 0.15, self._after_ping * 45 / 70),
            ("grpc.enable_http_proxy", 0),
            ("grpc.enable_retries", 0),
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.service_config_disable_resolution", 1),
            ("grpc.dns_ares_query_timeout", _milliseconds(began + self._lookup_timeout - time.monotonic())),
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.min_reconnect_backoff_ms", _milliseconds(max(self._connect_timeout, 2 if patient else 0.1))),
        ]
        if (credentials := self.access.credentials) is None:
            return module.insecure_channel(target, [*options, ("grpc.default_authority", address)])
        options.append(("grpc.ssl_target_name_override", MEMBER_NAME))
        return module.secure_channel(target, credentials.for_channel(), options)

    def hello(self, address: str, timeout: float) -> Identity:
        """Asks who serves `address`."""
        with self.open(address) as channel:
            call = channel.unary_unary(f"/{SERVICE}/Hello")
            return Identity.FromString(call(b"", timeout=timeout, metadata=self.access.metadata))

    def status(self, address: str, timeout: float) -> TaskStatus:
        """Asks whoever serves `address` how it is."""
        with self.open(address) as channel:
            return self.status_over(channel, timeout)

    def status_over(self, channel: Any, timeout: float) -> TaskStatus:
        call = channel.unary_unary("/farhand.Monitor/Status")
        return TaskStatus.FromString(call(b"", timeout=timeout, metadata=self.access.metadata))

    def is_served(self, address: str) -> bool:
        """Whether anything answers at `address` just now, if only with a refusal."""
        try:
            self.hello(address, self._lookup_timeout)
        except grpc.RpcError as error:
            return error.code() not in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED)
        return True

    def explain(self, error: grpc.RpcError, task: str, address: str) -> Error:
        """The error for a call that failed. It may block for a tenth of `failure_timeout`, out of the time to spare."""
        if error.code() == grpc.StatusCode.UNAUTHENTICATED:
            shown = "the token is wrong" if self.access.token else "it needs a token"
            cure = "Pass the cluster's token as token=, or set FARHAND_TOKEN."
            return UnauthenticatedError(f"{task} ({address}) refused the call: {shown}. {cure}", task=task)
        if is_bug(error):
            return bug(f"a call to {task}", (error.details() or "").removeprefix(BUG))
        detail = (error.details() or error.code().name).rpartition("last error: ")[2]
        if problem := disagreement(detail, self.access.credentials, self.failure_timeout * 0.1):
            return UnauthenticatedError(f"{task} ({address}) {problem}", task=task)
        detail = detail.replace(PARTITIONS.to_dial(address), address)
        return UnavailableError(f"{task} ({address}) cannot be reached: {detail}", task=task)


class Patience:
    """Decides when a peer counts as unavailable: once a redial has failed, and `grace` has passed with no contact."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._since: float | None = None
        self.failed_dials = 0

    def reached(self) -> None:
        self._since, self.failed_dials = None, 0

    def exhausted(self, now: float) -> bool:
        """Notes that a call broke or a dial failed."""
        if self._since is None:
            self._since = now
            return False
        self.failed_dials += 1
        return now - self._since >= self._grace

    @property
    def pause(self) -> float:
        """How long to wait before the next dial."""
        return min(0.25, 0.01 * self.failed_dials**2)
