"""One ssh connection to a host, and the agent at its far end."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import itertools
import os
import re
import signal
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

from farhand.cluster.launch.ssh import messages
from farhand.cluster.launch.ssh.hosts import Host
from farhand.cluster.launch.ssh.login import LOGGED_IN, Login

_LOGIN_SECONDS = 60.0  # A login script, and Python on a network's disk, can be slow.
_CLOSE_SECONDS = 3.0
_KEPT_LINES = 200
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f-\x9f]")


class HostError(Exception):
    """Its text follows the host's name, as in "refuses your ssh key"."""


class Dropped(HostError):
    """The connection has ended."""


class Connection:
    """The event loop owns every field."""

    def __init__(self, host: Host, login: Login, show: Callable[[str], None]) -> None:
        self.facts: dict[str, Any] = {}  # What the agent first says of its host.
        self._host, self._login, self._show = host, login, show
        self._ssh: asyncio.subprocess.Process | None = None
        self._numbers = itertools.count(1)
        self._answers: dict[int, asyncio.Future[dict[str, Any]]] = {}
        self._chores: list[asyncio.Task[None]] = []
        self._printed: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._complaints: collections.deque[str] = collections.deque(maxlen=_KEPT_LINES)
        self._logged_in = asyncio.Event()
        self._ending: str | None = None
        self._heard = time.monotonic()

    async def open(self, turn: asyncio.Semaphore) -> None:
        """Returns once the agent has answered. It holds `turn` while it logs in."""
        hello = self._answers[0] = asyncio.get_running_loop().create_future()
        with contextlib.suppress(TimeoutError):
            async with turn, asyncio.timeout(_LOGIN_SECONDS):
                await self._run_ssh()
                await self._logged_in.wait()
            self.facts = (await asyncio.wait_for(hello, _LOGIN_SECONDS)).get("result", {})
        if not self.facts:
            if self._ending is None:
                self._complaints.append(f"no answer in {_LOGIN_SECONDS:g} s")
            raise HostError(self._login.explain(self._host, list(self._printed), list(self._complaints)))
        self._complaints.clear()
        self._chores.append(asyncio.create_task(self._beat()))

    async def ask(self, verb: str, **arguments: Any) -> Any:
        answer: dict[str, Any] = {}
        if self._ending is None:
            number = next(self._numbers)
            self._answers[number] = asyncio.get_running_loop().create_future()
            self._send(messages.encode(number=number, verb=verb, **arguments))
            try:
                answer = await self._answers[number]
            finally:
                del self._answers[number]
        if not answer:
            raise Dropped(self._ending)
        if "error" in answer:
            raise HostError(answer["error"])
        return answer["result"]

    async def close(self) -> None:
        """The end of its stdin makes the agent stop its workers, and ssh ends when it has."""
        if (ssh := self._ssh) is not None:
            assert ssh.stdin
            ssh.stdin.close()
            try:
                if self.facts and self._ending is None:
                    await asyncio.wait(self._chores[:1], timeout=_CLOSE_SECONDS)
            finally:
                self._ssh = None
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(ssh.pid, signal.SIGKILL)  # A jump's ssh is in the group.
                for chore in self._chores:
                    chore.cancel()
                self._end("was disconnected")
            with contextlib.suppress(TimeoutError):  # A master connection that the user keeps may hold the pipes.
                await asyncio.wait_for(ssh.wait(), 1)

    async def _run_ssh(self) -> None:
        pipe = asyncio.subprocess.PIPE
        # Its own session keeps a terminal's Ctrl-C away from it, so that it can see the workers stop.
        self._ssh = await asyncio.create_subprocess_exec(
            *self._login.command(self._host), stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        self._send(self._login.script(self._host))
        assert self._ssh.stdout and self._ssh.stderr
        log = asyncio.create_task(self._read_log(self._ssh.stderr))
        self._chores += [asyncio.create_task(self._read_answers(self._ssh.stdout, log)), log]

    def _send(self, data: bytes) -> None:
        if self._ssh and self._ssh.stdin and not self._ssh.stdin.is_closing():
            self._ssh.stdin.write(data)

    async def _read_answers(self, stream: asyncio.StreamReader, log: asyncio.Task[None]) -> None:
        async for line in _lines(stream):
            self._heard = time.monotonic()
            if (message := messages.decode(line)) is None:
                if text := _text(line):
                    self._printed.append(text)
                if text == LOGGED_IN:
                    self._logged_in.set()
            elif message.get("ended"):
                break
            elif (answer := self._answers.get(message.get("number", -1))) and not answer.done():
                answer.set_result(message)
        await asyncio.wait([log], timeout=1)
        self._end("lost its ssh connection")

    async def _read_log(self, stream: asyncio.StreamReader) -> None:
        """Until the agent answers, these are banners or ssh's complaints. After that they are the workers' lines."""
        async for line in _lines(stream):
            self._heard = time.monotonic()  # ssh carries both streams in one queue, where a heartbeat may be far back.
            if self.facts:
                self._show(f"[{self._host}] {_text(line)}")
            elif text := _text(line):
                self._complaints.append(text)

    async def _beat(self) -> None:
        silence = self._login.silence
        while time.monotonic() - self._heard < silence:
            self._send(messages.encode(silence=silence))
            await asyncio.sleep(min(1, silence / 10))
        self._end(f"has not been heard for {silence:g} s")

    def _end(self, ending: str) -> None:
        self._ending = self._ending or ending
        self._logged_in.set()
        for answer in self._answers.values():
            if not answer.done():
                answer.set_result({})


async def _lines(stream: asyncio.StreamReader) -> AsyncIterator[bytes]:
    """Unlike `readline`, it gives a very long line in pieces, and does not drop it."""
    while not stream.at_eof():
        try:
            yield await stream.readuntil()
        except asyncio.LimitOverrunError as error:
            yield await stream.read(error.consumed)
        except asyncio.IncompleteReadError as error:
            if error.partial:
                yield error.partial


def _text(line: bytes) -> str:
    """Without the control characters by which a line could hide its host's name, or command the terminal."""
    return _CONTROL.sub(" ", line.decode(errors="replace").rstrip())
