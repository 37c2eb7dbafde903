"""`farhand up --ssh`: runs a cluster on other hosts, from the foreground of this one."""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import os
import queue
import secrets
import shlex
import shutil
import signal
import sys
import threading
from datetime import UTC, datetime, timedelta
from typing import TextIO

from farhand._cli.cluster_file import published
from farhand._cli.keygen import CLOCK_SKEW, DAYS, make_bundle
from farhand.cluster.launch.ssh.fleet import Fleet, Settings
from farhand.cluster.launch.ssh.hosts import assign, parse_hosts, read_hostfile
from farhand.cluster.launch.ssh.login import Login
from farhand.cluster.security.credentials import Credentials
from farhand.cluster.specs.device import parse_task
from farhand.cluster.specs.sizes import parse_size
from farhand.cluster.specs.spec import ClusterSpec, located
from farhand.protos.errors import InvalidArgumentError, NotFoundError

_SILENCE = 30.0
_BACKLOG = 10_000


def run(args: argparse.Namespace, jobs: dict[str, int]) -> int:
    hosts = read_hostfile(args.hostfile) if args.ssh is None else parse_hosts(",".join(args.ssh))
    tasks = assign(hosts, jobs)
    most = max(map(len, tasks.values()))
    for option, first, count in (("--port", args.port, 2 * most), ("--metrics-port", args.metrics_port, most)):
        if first and first + count > 65536:
            raise InvalidArgumentError(f"{option}: a host needs {count} ports from {first} on. Choose a lower one.")
    if args.timeout is not None and args.timeout < 1:
        raise InvalidArgumentError("--timeout must be at least 1 second.")
    login = Login(_ssh_command(args.ssh_command), args.remote_python, args.timeout or _SILENCE)
    token, credentials = secrets.token_hex(32), _credentials(args.credentials)
    files = {"--token-file": token, "--credentials": credentials}
    settings = Settings(files, _worker_options(args), args.port or 0, args.metrics_port)

    async def serve(screen: _Screen) -> None:
        fleet = Fleet(tasks, login, settings, screen.show)
        try:
            await fleet.start()
            addresses: dict[str, dict[int, str]] = {}
            for task, (host, address) in fleet.addresses().items():
                job, index = parse_task(task)
                addresses.setdefault(job, {})[index] = address
                screen.show(f"[{host}] {task} is ready at {address}")
            with published(args.out, ClusterSpec(addresses), token, credentials):
                ready = f"The cluster is ready: farhand.connect({str(args.out)!r}) reaches it, and Ctrl-C stops it."
                screen.show(ready, sys.stdout)
                await fleet.keep_running()
        finally:
            await fleet.close()

    with contextlib.closing(_Screen()) as screen, asyncio.Runner() as runner:
        loop = runner.get_loop()
        serving = loop.create_task(serve(screen))
        # Under nohup, a closed terminal should change nothing.
        hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]
        for number in (signal.SIGINT, signal.SIGTERM, *hang_up):
            loop.add_signal_handler(number, serving.cancel)
        with contextlib.suppress(asyncio.CancelledError):
            loop.run_until_complete(serving)
    return 0


def _ssh_command(text: str | None) -> list[str]:
    try:
        program, *options = shlex.split("ssh" if text is None else text)
    except ValueError:
        raise InvalidArgumentError(f"--ssh-command: {text!r} is not a command, such as 'ssh -i key'.") from None
    if shutil.which(program := os.path.expanduser(program)) is None:
        raise NotFoundError(f"there is no program {program} here. Install OpenSSH's client, or give --ssh-command.")
    return [program, *options]


def _credentials(path: str | None) -> str:
    if (given := Credentials.resolve(path)) is not None:
        return (given.certificate + given.authority + given.key).decode()
    now = datetime.now(UTC)
    return make_bundle(now - CLOCK_SKEW, now + timedelta(days=DAYS)).decode()


def _worker_options(args: argparse.Namespace) -> list[tuple[str, str | None]]:
    """Paths and CPUs are the hosts' own, so only the hosts can check them."""
    if args.memory_limit is not None:
        with located("--memory-limit"):
            parse_size(args.memory_limit)
    options: list[tuple[str, str | None]] = [("--allow-code", None)] if args.allow_code else []
    for name in ("threads", "cpus", "memory_limit", "spill_dir", "plugin", "data_dir", "log_level"):
        given = getattr(args, name)
        values = given if isinstance(given, list) else [] if given is None else [given]
        options += [(f"--{name.replace('_', '-')}", str(value)) for value in values]
    return options


class _Screen:
    """Prints from a thread of its own. A terminal that is paused or gone must not stop the heartbeats."""

    def __init__(self) -> None:
        self._lines: queue.SimpleQueue[tuple[str, TextIO] | None] = queue.SimpleQueue()
        self._dropped = 0  # The caller's thread owns it.
        self._thread = threading.Thread(target=self._print, name="farhand-screen", daemon=True)
        self._thread.start()

    def show(self, line: str, stream: TextIO | None = None) -> None:
        if stream is None and self._lines.qsize() >= _BACKLOG:
            self._dropped += 1
            return
        if self._dropped:
            self._lines.put((f"farhand: {self._dropped:,} lines came too fast to show.", sys.stderr))
            self._dropped = 0
        self._lines.put((line, stream or sys.stderr))

    def close(self) -> None:
        self._lines.put(None)
        self._thread.join(2)

    def _print(self) -> None:
        for line, stream in iter(self._lines.get, None):
            # Past the stream's buffer, whose lock Python needs in order to exit.
            data = f"{line}\n".encode(errors="replace")
            with contextlib.suppress(OSError, AttributeError):
                while data:
                    data = data[os.write(stream.fileno(), data) :]
