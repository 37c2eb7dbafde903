"""Finds the address at which this machine and every other host can dial a host's workers.

A name is no guide: ssh's may be an alias, and a host's own may resolve to loopback. So the agent listens on the
workers' ports, and everybody dials it. The address at which ssh arrived comes first, and the others only if it fails.
"""

from __future__ import annotations

import asyncio
import contextlib
import secrets
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from farhand.cluster.launch.ssh.connection import Connection, HostError
from farhand.cluster.launch.ssh.hosts import Host
from farhand.cluster.launch.ssh.login import Login
from farhand.cluster.launch.ssh.ports import dialable, probe
from farhand.cluster.specs.address import is_loopback, join_address
from farhand.cluster.transport.names import numbers_soon

_MAX_OTHERS = 16


class Address(NamedTuple):
    dialled: str
    bound: str  # Another, where the network translates addresses.


class _Trial(NamedTuple):
    address: Address
    problem: str | None
    data_problem: str | None


async def find_address(
    host: Host, ports: list[int], connections: dict[Host, Connection], login: Login, warn: Callable[[str], None]
) -> Address:
    """`ports` has each worker's port and then its data port. Only the ends of that range are tried."""
    word, own = secrets.token_hex(8), connections[host]
    dialled = list(dict.fromkeys([ports[0], ports[-2], ports[-1]]))
    peers = {str(other): connection for other, connection in connections.items() if other != host}

    async def attempt(address: str) -> _Trial:
        bound = await own.ask("greet", address=address, ports=dialled, word=word)
        targets = [(address, port, word) for port in dialled]
        found = await asyncio.gather(probe(targets), *(_probe_from(peer, targets) for peer in peers.values()))
        problems = [
            _in_words(join_address(address, port), dict(zip(["this machine", *peers], causes, strict=True)))
            for port, *causes in zip(dialled, *found, strict=True)
        ]
        return _Trial(Address(address, bound), next(filter(None, problems[:-1]), None), problems[-1])

    trials: dict[str, _Trial] = {}
    async for candidates in _candidates(host, connections, login):
        fresh = [address for address in candidates if address not in trials]
        trials.update(zip(fresh, await asyncio.gather(*map(attempt, fresh)), strict=True))
        for trial in trials.values():
            if trial.problem is None:
                if trial.data_problem:
                    warn(f"{host} has its data port closed, so arrays go over gRPC, more slowly: {trial.data_problem}.")
                return trial.address
    if not trials:
        raise HostError(f"has no known address. Give one, as in '{host.name} address=ADDRESS'.")
    raise HostError(
        f"answers ssh, but {', and '.join(str(trial.problem) for trial in list(trials.values())[:3])}. "
        f"Let {len(ports)} ports through its firewall and give the first as --port, or write '{host.name} "
        "address=ADDRESS' if it has a better address. If a jump host is the only way in, run this command and your "
        "program on one of the hosts."
    )


async def _probe_from(peer: Connection, targets: list[tuple[str, int, str]]) -> list[str | None]:
    try:
        return list(await peer.ask("probe", targets=targets))
    except HostError as error:  # It is the peer's, and must not pass for the dialled host's.
        return [f"the former {error}"] * len(targets)


async def _candidates(host: Host, connections: dict[Host, Connection], login: Login) -> AsyncIterator[list[str]]:
    if host.address:
        yield dialable(await asyncio.wrap_future(numbers_soon(host.address)), loopback=True)
        return
    own = connections[host]
    is_alone = len({connection.facts["machine"] for connection in connections.values()}) == 1
    if (arrival := own.facts["arrival"]) and (is_alone or not is_loopback(arrival)):
        yield [arrival]
    yield dialable([*await _as_ssh_dials(host, login), *await own.ask("addresses")])[:_MAX_OTHERS]


async def _as_ssh_dials(host: Host, login: Login) -> list[str]:
    """The numbers of the host's name in ssh's configuration. Behind a jump they would be another network's."""
    quiet = asyncio.subprocess.DEVNULL
    ssh = await asyncio.create_subprocess_exec(
        *login.command(host, "-G"), stdin=quiet, stdout=asyncio.subprocess.PIPE, stderr=quiet
    )
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(5):
                lines = (await ssh.communicate())[0].decode(errors="replace").splitlines()
                settings = dict(line.split(" ", 1) for line in lines if " " in line)
                if "hostname" in settings and not settings.keys() & {"proxyjump", "proxycommand"}:
                    return await asyncio.wrap_future(numbers_soon(settings["hostname"]))
        return []
    finally:
        if ssh.returncode is None:
            ssh.kill()


def _in_words(address: str, causes: dict[str, str | None]) -> str | None:
    if not (failed := [caller for caller, cause in causes.items() if cause]):
        return None
    who = ", ".join(failed[:4]) + (f" and {len(failed) - 4} more" if len(failed) > 4 else "")
    return f"{who} cannot reach {address} ({causes[failed[0]]})"
