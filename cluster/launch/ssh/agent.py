"""The far end of an ssh connection: it runs one host's workers for as long as the launcher is heard.

It is a process of its own because an op may hold a worker's GIL for hours. It imports no NumPy, and writes no file.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import IO, Any

from farhand.cluster.launch.cores import fair_share, parse_cpus, usable_cores
from farhand.cluster.launch.ssh import messages
from farhand.cluster.launch.ssh.ports import Ports, arrival_address, own_addresses, probe
from farhand.protos.version import VERSION

_FIRST_SILENCE = 30.0  # Until the launcher says how long it may be silent.
_STOP_GRACE = 1.0
_PATH_OPTIONS = ("--data-dir", "--spill-dir", "--plugin")
# It outlives the agent, however that ends. Each line that it reads lists the workers' process groups. ssh would not end
# while any process had its stderr, so the launcher is told.
_GUARD = """
while read -r line; do last=$line; done
for group in $last; do kill -s KILL -- "-$group"; done
printf %s "$1"
"""


def main(words: Sequence[str]) -> int:
    if words:
        print(
            f"farhand {VERSION}, with protocol {messages.PROTOCOL}" + ("" if sys.platform == "linux" else " off Linux")
        )
        return 0
    command = ["sh", "-c", _GUARD, "farhand-guard", messages.encode(ended=True).decode()]
    guard = subprocess.Popen(
        command, bufsize=0, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    )
    assert guard.stdin
    with guard, contextlib.suppress(asyncio.CancelledError):
        asyncio.run(Agent(guard.stdin).serve())
    return 0


class Agent:
    """One event loop owns every field. Its thread starts the workers, so Linux ends them if this process is killed."""

    def __init__(self, guard: IO[bytes]) -> None:
        self._guard, self._silence = guard, _FIRST_SILENCE
        self._ports = Ports()
        self._secrets: dict[str, IO[bytes]] = {}
        self._options: list[str] = []
        self._workers: dict[str, asyncio.subprocess.Process] = {}
        self._verbs: dict[str, Any] = {
            "reserve": self._ports.reserve,
            "greet": self._ports.greet,
            "addresses": lambda: asyncio.to_thread(own_addresses),
            "probe": probe,
            "configure": self._configure,
            "start": self._start,
            "wait": self._wait,
        }

    async def serve(self) -> None:
        loop, orders, serving = asyncio.get_running_loop(), asyncio.StreamReader(messages.MAX_LINE), set()
        await loop.connect_read_pipe(lambda: asyncio.StreamReaderProtocol(orders), sys.stdin)
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
            loop.add_signal_handler(number, orders.set_exception, EOFError())
        _say(number=0, result={"machine": _machine(), "cores": usable_cores(), "arrival": arrival_address()})
        try:
            with contextlib.suppress(EOFError, OSError):  # A timeout is one.
                while line := await asyncio.wait_for(orders.readline(), self._silence):
                    order = messages.decode(line) or {}
                    if "number" in order:
                        serving.add(task := asyncio.create_task(self._obey(**order)))
                        task.add_done_callback(serving.discard)
                    else:
                        self._silence = order.get("silence", self._silence)
                        _say()
        finally:
            for task in serving:
                task.cancel()
            await asyncio.gather(*map(_stop, self._workers.values()))
            self._workers.clear()
            self._tell_guard()

    async def _obey(self, number: int, verb: str, **arguments: Any) -> None:
        try:
            _say(number=number, result=await self._verbs[verb](**arguments))
        except Exception as error:
            _say(number=number, error=str(error) or repr(error))

    async def _configure(self, secrets: dict[str, str], options: list[tuple[str, str | None]], sharing: int) -> None:
        """`secrets` has the content of each option's file. `sharing` is the number of workers on this machine."""
        self._ports.hush()
        given = dict(options)
        try:
            cpus = parse_cpus(given["--cpus"]) if "--cpus" in given else None
        except ValueError as error:
            raise ValueError(f"refuses --cpus: {error}") from None
        if "--threads" not in given and (threads := fair_share(sharing, cpus)):
            self._options.append(f"--threads={threads}")
        for option, value in options:
            value = os.path.expanduser(value) if value and option in _PATH_OPTIONS else value
            self._options.append(option if value is None else f"{option}={value}")
        for option, content in secrets.items():
            self._secrets[option] = _in_memory(content.encode())

    async def _start(self, task: str, arguments: list[str]) -> None:
        """Returns once the worker serves, or raises what it reported."""
        descriptors = {option: file.fileno() for option, file in self._secrets.items()}
        reader, writer = os.pipe()
        with open(reader, "rb", buffering=0) as pipe:
            try:
                worker = self._workers[task] = await asyncio.create_subprocess_exec(
                    *(sys.executable, "-P", "-u", "-m", "farhand", "worker", *arguments, *self._options),
                    *(f"{option}=/proc/self/fd/{descriptor}" for option, descriptor in descriptors.items()),
                    *(f"--parent={os.getpid()}", f"--report-fd={writer}"),
                    stdin=asyncio.subprocess.DEVNULL,
                    stdout=sys.stderr,
                    pass_fds=[writer, *descriptors.values()],
                    start_new_session=True,
                )
            finally:
                os.close(writer)
            self._tell_guard()
            lines = asyncio.StreamReader(messages.MAX_LINE)
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(lines), pipe
            )
            with contextlib.closing(transport):
                report = json.loads(await lines.readline() or "{}")
        if "address" not in report:
            if report:
                _signal(worker, signal.SIGKILL)
            ending = await self._wait(task)
            raise RuntimeError(report.get("message", f"it {ending}. See its log above"))

    async def _wait(self, task: str) -> str:
        """How the worker ended, once it has."""
        code = await self._workers[task].wait()
        _signal(self._workers.pop(task), signal.SIGKILL)  # For the processes that it started.
        self._tell_guard()
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"

    def _tell_guard(self) -> None:
        with contextlib.suppress(OSError):
            self._guard.write(" ".join(str(worker.pid) for worker in self._workers.values()).encode() + b"\n")


def _say(**fields: Any) -> None:
    with contextlib.suppress(OSError):  # The launcher has gone, and so stdin is about to end.
        os.write(1, messages.encode(**fields))


def _machine() -> str:
    """The same under each of a machine's names."""
    with contextlib.suppress(OSError), open("/proc/sys/kernel/random/boot_id") as boot:
        return f"{socket.gethostname()} {boot.read().strip()}"
    return socket.gethostname()


def _in_memory(content: bytes) -> IO[bytes]:
    """A file with no name, on no disk, that goes with its last descriptor. OpenSSL reads keys only from files."""
    if hasattr(os, "memfd_create"):
        file: IO[bytes] = open(os.memfd_create("farhand"), "wb")  # noqa: SIM115
    else:
        file = tempfile.TemporaryFile(dir="/dev/shm")  # noqa: SIM115
    file.write(content)
    file.flush()
    return file


def _signal(worker: asyncio.subprocess.Process, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(worker.pid, number)


async def _stop(worker: asyncio.subprocess.Process) -> None:
    _signal(worker, signal.SIGTERM)
    _signal(worker, signal.SIGCONT)
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(worker.wait(), _STOP_GRACE)
    _signal(worker, signal.SIGKILL)
    await worker.wait()
