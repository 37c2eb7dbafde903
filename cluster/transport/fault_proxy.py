"""A TCP relay that fails on demand.

The pytest plugin brings this module into every test run, so whatever loads NumPy or protobuf is imported on first use.
"""

from __future__ import annotations

import asyncio
import contextlib
import math
import socket
import threading
from collections.abc import Callable, Coroutine
from typing import Self

_READ_BYTES = 1 << 18
_READS_IN_FLIGHT = 64
_leads_to: dict[str, tuple[FaultProxy, tuple[str, int]]] = {}  # By the address that a proxy here listens at.


class FaultProxy:
    """A relay to `address`, on a free loopback port. Give a context the relay's `.address` in place of the task's.

    Each method returns once it has taken effect, and any thread may call it.
    """

    # `_lock` guards `_closed`, so that no call waits on a loop that has ended. The relay's own thread owns every other
    # field.

    def __init__(self, address: str) -> None:
        from farhand.cluster.specs.address import split_address

        self._target = split_address(address)
        self._listeners = {self._target: _listen(self, self._target)}  # By where each leads. Later ones are detours.
        self.address = _address_of(self._listeners[self._target])
        self._relays: set[asyncio.Task[None]] = set()
        self._flowing, self._closing = asyncio.Event(), asyncio.Event()
        self._flowing.set()
        self._delay = 0.0
        self._loop = asyncio.new_event_loop()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="farhand-proxy", daemon=True)
        self._thread.start()

    def cut(self) -> None:
        """Drops the open connections, with whatever was on its way. New ones are accepted."""
        self._call(self._cut)

    def blackhole(self) -> None:
        """Lets nothing through, on old connections or new, until `heal`."""
        self._do(self._flowing.clear)

    def delay(self, seconds: float) -> None:
        """Holds all bytes for this long, in each direction, until `heal`."""
        from farhand.protos.errors import InvalidArgumentError

        if isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 <= seconds < math.inf):
            raise InvalidArgumentError(f"a delay must be a number of seconds, not {seconds!r}")
        self._do(lambda: setattr(self, "_delay", seconds))

    def heal(self) -> None:
        """Ends a black hole or a delay. What they held back arrives, as it would once TCP had sent it again."""
        self.delay(0)
        self._do(self._flowing.set)

    def close(self) -> None:
        """Drops the open connections and frees the port."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join()

    def __enter__(self) -> Self:
        """Gives the proxy itself, which already listens."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Closes the proxy."""
        self.close()

    def __repr__(self) -> str:
        return f"<FaultProxy {self.address} to {self._target[0]}:{self._target[1]}>"

    def _call(self, work: Callable[[], Coroutine[None, None, None]]) -> None:
        from farhand.protos.errors import FailedPreconditionError

        with self._lock:
            if self._closed:
                raise FailedPreconditionError("the proxy has been closed")
            asyncio.run_coroutine_threadsafe(work(), self._loop).result()

    def _do(self, change: Callable[[], None]) -> None:
        async def run() -> None:
            change()

        self._call(run)

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            self._loop.add_reader(self._listeners[self._target], self._accept)
            self._loop.run_until_complete(self._closing.wait())
            while self._listeners:
                with self._listeners.popitem()[1] as listener:
                    self._loop.remove_reader(listener)
                    del _leads_to[_address_of(listener)]
            self._loop.run_until_complete(self._cut())
            self._loop.run_until_complete(self._loop.shutdown_default_executor())

    async def _cut(self) -> None:
        self._accept()  # To its caller, a connection that waits in the backlog is open too.
        relays = list(self._relays)
        for relay in relays:
            relay.cancel()
        await asyncio.gather(*relays, return_exceptions=True)

    def _accept(self) -> None:
        for target, listener in self._listeners.items():
            with contextlib.suppress(OSError):
                while True:
                    self._start_relay(listener.accept()[0], target)

    def _start_relay(self, near: socket.socket, target: tuple[str, int]) -> None:
        relay = self._loop.create_task(self._relay(near, target))
        self._relays.add(relay)
        relay.add_done_callback(self._relays.discard)
        relay.add_done_callback(lambda _: near.close())

    async def _relay(self, near: socket.socket, target: tuple[str, int]) -> None:
        with contextlib.suppress(OSError, ExceptionGroup):
            await self._flowing.wait()
            with await self._dial(target) as far:
                async with asyncio.TaskGroup() as group:
                    for source, sink in ((near, far), (far, near)):
                        source.setblocking(False)
                        source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                        line: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue(_READS_IN_FLIGHT)
                        group.create_task(self._read(source, line))
                        group.create_task(self._write(sink, line))

    async def _dial(self, target: tuple[str, int]) -> socket.socket:
        problem = OSError()
        for family, kind, _, _, address in socket.getaddrinfo(*target, type=socket.SOCK_STREAM):
            with contextlib.ExitStack() as stack:
                far = stack.enter_context(socket.socket(family, kind))
                far.setblocking(False)
                try:
                    await self._loop.sock_connect(far, address)
                except OSError as error:
                    problem = error
                    continue
                stack.pop_all()
                return far
        raise problem

    async def _read(self, source: socket.socket, line: asyncio.Queue[tuple[float, bytes]]) -> None:
        data = b"."
        while data:
            try:
                data = await self._loop.sock_recv(source, _READ_BYTES)
            except OSError:
                data = b""
            await line.put((self._loop.time(), data))

    async def _write(self, sink: socket.socket, line: asyncio.Queue[tuple[float, bytes]]) -> None:
        while True:
            arrived, data = await line.get()
            while (early := arrived + self._delay - self._loop.time()) > 0:
                await asyncio.sleep(min(early, 0.05))  # In slices, since `heal` may shorten it.
            await self._flowing.wait()
            if not data:
                raise ConnectionResetError  # Ends the other direction too.
            await self._pass_on(sink, data)

    async def _pass_on(self, sink: socket.socket, data: bytes) -> None:
        await self._loop.sock_sendall(sink, data)


def detour(proxy: FaultProxy, address: str) -> str:
    """An address that leads to `address` and shares the proxy's faults, for the task behind it to dial instead."""
    from farhand.cluster.specs.address import split_address
    from farhand.protos.errors import FailedPreconditionError

    target, found = split_address(address), [proxy.address]

    def listen() -> None:
        if target not in proxy._listeners:
            proxy._listeners[target] = _listen(proxy, target)
            proxy._loop.add_reader(proxy._listeners[target], proxy._accept)
        found.append(_address_of(proxy._listeners[target]))

    with contextlib.suppress(FailedPreconditionError):  # Once it is closed, its own address leads nowhere too.
        proxy._do(listen)
    return found[-1]


def ways_to(address: str) -> list[str]:
    """`address`, and those of this process's proxies that lead to it."""
    from farhand.cluster.specs.address import split_address

    target = split_address(address)
    return [address, *(way for near, (_, far) in _leads_to.copy().items() if far == target for way in ways_to(near))]


def alongside(address: str, last_leg: Callable[[str], str]) -> str:
    """An address behind the same proxies of this process as `address`, or "" if `last_leg` gives none.

    `last_leg` is asked what lies beside `address`, and then beside each address that it leads to.
    """
    from farhand.cluster.specs.address import join_address

    if (beside := last_leg(address)) or (found := _leads_to.get(address)) is None:
        return beside
    beside = alongside(join_address(*found[1]), last_leg)
    return beside and detour(found[0], beside)


def _listen(proxy: FaultProxy, target: tuple[str, int]) -> socket.socket:
    listener = socket.create_server(("127.0.0.1", 0))
    listener.setblocking(False)
    _leads_to[_address_of(listener)] = proxy, target
    return listener


def _address_of(listener: socket.socket) -> str:
    return f"127.0.0.1:{listener.getsockname()[1]}"
