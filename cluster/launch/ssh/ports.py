"""A host's own addresses and ports, and trying another's before any worker starts."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable

from farhand.cluster.launch.ports import HeldPorts

_PROBE_SECONDS = 4.0  # Time for a third try at a connection, which Linux makes after three seconds.
_PROBES_AT_ONCE = 256
_SIOCGIFADDR = 0x8915


class Ports:
    """The ports of one host's workers."""

    def __init__(self) -> None:
        self._held = HeldPorts()
        self._greeters: dict[tuple[str, int], asyncio.Server] = {}

    async def reserve(self, ports: list[int]) -> list[int]:
        """Takes these ports, and a free one for each 0."""
        taken = []
        for port in ports:
            try:
                taken.append(self._held.hold("", port))
            except OSError as error:
                problem = "is already in use" if error.errno == errno.EADDRINUSE else f"is refused: {error.strerror}"
                raise ValueError(f"port {port} {problem}") from None
        return taken

    async def greet(self, address: str, ports: list[int], word: str) -> str:
        """Says `word` to whoever dials these ports, and returns the address that it bound.

        An address that is not this host's own may be one that the network translates, as a cloud's public ones are.
        """

        def greet_one(_: asyncio.StreamReader, caller: asyncio.StreamWriter) -> None:
            caller.write(word.encode())
            caller.close()

        own = address if _is_own(address) else arrival_address() or address
        for port in ports:
            if (own, port) not in self._greeters:
                try:
                    self._greeters[own, port] = await asyncio.start_server(greet_one, own, port, backlog=4096)
                except OSError as error:
                    problem = os.strerror(error.errno).lower() if error.errno else str(error)
                    raise ValueError(
                        f"cannot listen at {own}:{port}: {problem}. If it is listed under two names, keep one and give "
                        "it more slots. Or choose another --port"
                    ) from None
        return own

    def hush(self) -> None:
        while self._greeters:
            self._greeters.popitem()[1].close()


async def probe(targets: Iterable[tuple[str, int, str]]) -> list[str | None]:
    """For each address and port, what keeps this machine from hearing the word there. It sends nothing."""
    room = asyncio.Semaphore(_PROBES_AT_ONCE)

    async def listen_for(address: str, port: int, word: str) -> str | None:
        try:
            async with room, asyncio.timeout(_PROBE_SECONDS):
                reader, writer = await asyncio.open_connection(address, port)
                with contextlib.closing(writer):
                    return None if await reader.read(len(word)) == word.encode() else "something else answers there"
        except OSError as error:
            return os.strerror(error.errno).lower() if error.errno else "no answer"

    return await asyncio.gather(*(listen_for(*target) for target in targets))


def arrival_address() -> str | None:
    """The address of this host at which the ssh connection came in."""
    words = os.environ.get("SSH_CONNECTION", "").split()
    return next(iter(dialable(words[2:3], loopback=True)), None)


def own_addresses() -> list[str]:
    """Those of this host's name, and then those of its interfaces."""
    found = []
    with contextlib.suppress(OSError, UnicodeError):
        found += [str(entry[4][0]) for entry in socket.getaddrinfo(socket.gethostname(), None)]
    with socket.socket() as asker:
        for _, name in socket.if_nameindex():
            with contextlib.suppress(OSError):
                answer = fcntl.ioctl(asker, _SIOCGIFADDR, struct.pack("40s", os.fsencode(name)))
                found.append(socket.inet_ntoa(answer[20:24]))
    with contextlib.suppress(OSError), open("/proc/net/if_inet6") as table:
        found += [str(ipaddress.IPv6Address(bytes.fromhex(line.split()[0]))) for line in table]
    return [address for address in dialable(found) if _is_own(address)]


def dialable(addresses: Iterable[str], *, loopback: bool = False) -> list[str]:
    """Once each, the numbers among these that can mean the same on another machine."""
    kept = []
    for address in addresses:
        with contextlib.suppress(ValueError):
            ip = ipaddress.ip_address(address)
            ip = getattr(ip, "ipv4_mapped", None) or ip
            if not (ip.is_link_local or ip.is_unspecified) and (loopback or not ip.is_loopback):
                kept.append(str(ip))
    return list(dict.fromkeys(kept))


def _is_own(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True
