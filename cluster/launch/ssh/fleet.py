"""Starts workers on all hosts or on none, and starts again those that die."""

from __future__ import annotations

import asyncio
import collections
import dataclasses
import time
from collections.abc import Awaitable, Callable, Iterable
from typing import Any

from farhand.cluster.launch.ssh.addresses import Address, find_address
from farhand.cluster.launch.ssh.connection import Connection, Dropped, HostError
from farhand.cluster.launch.ssh.hosts import Host
from farhand.cluster.launch.ssh.login import Login
from farhand.cluster.specs.address import join_address
from farhand.cluster.specs.device import parse_task
from farhand.protos.errors import UnavailableError

_LOGINS_AT_ONCE = 8  # By default a jump host's sshd begins to refuse at 10.
_START_SECONDS = 120.0
_FIRST_PAUSE, _LONGEST_PAUSE, _STEADY_SECONDS = 0.25, 15.0, 30.0


@dataclasses.dataclass(frozen=True)
class Settings:
    """What every worker is given."""

    secrets: dict[str, str] = dataclasses.field(repr=False)  # The content of each option's file.
    options: list[tuple[str, str | None]]
    port: int  # The first on each host, or 0 for any.
    metrics_port: int | None


@dataclasses.dataclass
class _Site:
    """A host, with what stays the same from one connection to the next."""

    host: Host
    tasks: list[str]
    connection: Connection
    ports: list[int]  # Two for each task.
    address: Address = Address("", "")  # noqa: RUF009
    sharing: int = 1  # The workers on its machine, under any of that machine's names.


class Backoff:
    """Pauses that double, and begin anew once a try has lasted."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock, self._pause, self._since = clock, 0.0, clock()

    def succeeded(self) -> None:
        self._since = self._clock()

    def failed(self) -> float:
        if self._clock() - self._since >= _STEADY_SECONDS:
            self._pause = 0
        self._pause, self._since = min(max(2 * self._pause, _FIRST_PAUSE), _LONGEST_PAUSE), float("inf")
        return self._pause


class Fleet:
    """The event loop owns every field. `show` takes a line for the user, and must not block."""

    def __init__(
        self, tasks: dict[Host, list[str]], login: Login, settings: Settings, show: Callable[[str], None]
    ) -> None:
        self._login, self._settings, self._show = login, settings, show
        self._turn = asyncio.Semaphore(_LOGINS_AT_ONCE)
        self._sites = []
        for host, names in tasks.items():
            ports = [settings.port and settings.port + offset for offset in range(2 * len(names))]
            self._sites.append(_Site(host, names, Connection(host, login, show), ports))

    def addresses(self) -> dict[str, tuple[Host, str]]:
        """Each task's host and address, once they have started."""
        return {
            task: (site.host, join_address(site.address.dialled, port))
            for site in self._sites
            for task, port in zip(site.tasks, site.ports[::2], strict=True)
        }

    async def start(self) -> None:
        """No host gets the secrets, or a worker, until all have passed their checks."""
        await self._on_all(self._log_in)
        workers = collections.Counter[str]()
        for site in self._sites:
            workers[site.connection.facts["machine"]] += len(site.tasks)
        for site in self._sites:
            site.sharing = workers[site.connection.facts["machine"]]
        await self._on_all(self._find_address)
        await self._on_all(self._start_workers)

    async def keep_running(self) -> None:
        await _all(map(self._keep_host, self._sites))

    async def close(self) -> None:
        await asyncio.gather(*(site.connection.close() for site in self._sites))

    def _tell(self, text: str) -> None:
        self._show(f"farhand: {text.rstrip('.')}.")

    async def _on_all(self, step: Callable[[_Site], Awaitable[None]]) -> None:
        """Names each host that fails, as it does, so that one run shows all that there is to cure."""
        failed = []

        async def on(site: _Site) -> None:
            try:
                await step(site)
            except HostError as error:
                failed.append(site.host)
                self._tell(f"{site.host} {error}")

        await _all(map(on, self._sites))
        if failed:
            names = ", ".join(str(site.host) for site in self._sites if site.host in failed)
            raise UnavailableError(f"the cluster did not start, because of {names}. Nothing is left running.")

    async def _log_in(self, site: _Site) -> None:
        await site.connection.open(self._turn)
        host, cores = site.host, site.connection.facts["cores"]
        if len(site.tasks) > max(16, 2 * cores):
            hint = f", or write ssh://{host.name}:{host.slots} if that is a port for ssh" if host.slots > 16 else ""
            raise HostError(f"has {cores} cores, too few for {len(site.tasks)} workers. Ask for fewer{hint}")
        try:
            site.ports = await site.connection.ask("reserve", ports=site.ports)
        except Dropped:
            raise
        except HostError as error:
            cure = "" if site.address.dialled else ". Stop what holds it, or choose another --port"
            raise HostError(f"cannot listen: {error}{cure}") from None

    async def _find_address(self, site: _Site) -> None:
        connections = {each.host: each.connection for each in self._sites}
        site.address = await find_address(site.host, site.ports, connections, self._login, self._tell)

    async def _start_workers(self, site: _Site) -> None:
        await self._configure(site)
        await _all(self._start_worker(site, task) for task in site.tasks)

    async def _configure(self, site: _Site) -> None:
        settings = self._settings
        await site.connection.ask("configure", secrets=settings.secrets, options=settings.options, sharing=site.sharing)

    async def _start_worker(self, site: _Site, task: str) -> None:
        (job, index), slot = parse_task(task), site.tasks.index(task)
        port, data_port = site.ports[2 * slot : 2 * slot + 2]
        words = [f"--job={job}", f"--task={index}", f"--bind={join_address(site.address.bound, port)}"]
        words.append(f"--data-port={data_port}")
        if (metrics_port := self._settings.metrics_port) is not None:
            words.append(f"--metrics-port={metrics_port and metrics_port + slot}")
        try:
            await asyncio.wait_for(site.connection.ask("start", task=task, arguments=words), _START_SECONDS)
        except TimeoutError:
            raise Dropped(f"did not have {task} ready after {_START_SECONDS:g} s. Check its load") from None
        except Dropped:
            raise
        except HostError as error:
            raise HostError(f"could not start {task}: {error}") from None

    async def _keep_host(self, site: _Site) -> None:
        backoff, is_first = Backoff(), True
        while True:
            try:
                if not is_first:
                    site.connection = Connection(site.host, self._login, self._show)
                    await self._log_in(site)
                    await self._configure(site)
                    backoff.succeeded()
                await _all(self._keep_worker(site, task, is_running=is_first) for task in site.tasks)
            except (HostError, OSError) as error:
                is_first, pause = False, backoff.failed()
                self._tell(f"{site.host} {str(error).rstrip('.')}. Logging in again in {pause:g} s")
                await site.connection.close()
                await asyncio.sleep(pause)

    async def _keep_worker(self, site: _Site, task: str, *, is_running: bool) -> None:
        backoff = Backoff()
        while True:
            try:
                if not is_running:
                    await self._start_worker(site, task)
                    self._tell(f"{task} on {site.host} is back at {self.addresses()[task][1]}")
                    backoff.succeeded()
                problem = f"{task} on {site.host} {await site.connection.ask('wait', task=task)}"
            except Dropped:
                raise
            except HostError as error:
                problem = f"{site.host} {str(error).rstrip('.')}"
            is_running, pause = False, backoff.failed()
            self._tell(f"{problem}. Starting it again in {pause:g} s")
            await asyncio.sleep(pause)


async def _all(steps: Iterable[Awaitable[Any]]) -> None:
    """Runs them side by side. The first error ends the others, and is raised as itself and not in a group."""
    tasks = [asyncio.ensure_future(step) for step in steps]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
