"""Starts, signals and stops worker processes on this machine."""

from __future__ import annotations

import contextlib
import io
import json
import math
import os
import queue
import selectors
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from farhand.cluster.launch.control import Control, poll
from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import ENVIRONMENT_VARIABLE
from farhand.cluster.specs.device import parse_task
from farhand.protos.errors import DeadlineExceededError, FailedPreconditionError, Failure, InternalError

_START_TIMEOUT = 120.0
_STOP_GRACE = 1.0
_ORDER_TIMEOUT = 10.0  # An op that holds the GIL for longer leaves the order to be carried out after it.


class WorkerProcess:
    """One run of `farhand worker`.

    It shares our stdout and stderr, and reports how its start went, as one line of JSON, on a pipe of its own. It takes
    injections on `control`.
    """

    def __init__(self, task: str, arguments: list[str], environment: dict[str, str]) -> None:
        self.task = task
        self.address = ""  # Known once `wait_until_ready` returns.
        self._paused = self._has_notice = self._has_ended = False
        job, index = parse_task(task)
        reader, writer = os.pipe()
        self._report = io.FileIO(reader)
        near, far = socket.socketpair()
        self.control = Control(near, self._await_landing)
        # -P keeps the working folder off the import path, and -u means that a kill loses no output.
        command = [sys.executable, "-P", "-u", "-m", "farhand", "worker", "--job", job, "--task", str(index)]
        command += [*arguments, "--parent", str(os.getpid()), "--report-fd", str(writer)]
        command += ["--control-fd", str(far.fileno())]
        try:
            # Its own session keeps a terminal's Ctrl-C away from it.
            self._popen = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[writer, far.fileno()],
                start_new_session=True,
            )
        except BaseException:
            self._report.close()
            near.close()
            raise
        finally:
            os.close(writer)
            far.close()
        self.pid, self._parent = self._popen.pid, os.getpid()

    def exit_status(self) -> str | None:
        """How the process ended, in words, or None while it lives. The processes that it started end with it."""
        # To a forked child, which cannot wait for it, `poll` would say that it has ended.
        code = self._popen.poll() if os.getpid() == self._parent else self._popen.returncode
        if code is None:
            return None
        if not self._has_ended:  # Only now, since its number may later be another's.
            self._has_ended = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        return f"exited with code {code}" if code >= 0 else f"was ended by signal {-code}"

    @property
    def state(self) -> str:
        self.control.listen()
        return self.exit_status() or ("paused" if self._paused else "running")

    def tell(self, verb: str, *arguments: Any) -> int:
        """Gives an order, and returns its number once it is carried out. A paused worker does that as it resumes."""
        number = self.control.order(verb, *arguments)
        self._await_orders()
        return number

    def _await_orders(self) -> None:
        poll(lambda: self.control.has_obeyed() or self.state != "running", _ORDER_TIMEOUT)

    def _await_landing(self, fault: str) -> None:
        if fault == "kill":
            self._await_end()
        else:
            poll(self._has_stopped, _ORDER_TIMEOUT)
            self._paused = True

    def _await_end(self) -> None:
        self._popen.wait()
        self.exit_status()

    def _has_stopped(self) -> bool:
        if self.exit_status():
            return True
        try:
            if hasattr(os, "waitid"):
                # WNOWAIT leaves the state in place, for a second pause and for Popen.
                return os.waitid(os.P_PID, self.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT | os.WNOHANG) is not None
            return self._paused or bool(os.waitpid(self.pid, os.WUNTRACED | os.WNOHANG)[0])
        except ChildProcessError:  # Another thread has just seen it end.
            return True

    def wait_until_ready(self) -> None:
        """Raises the worker's own error if it could not start."""
        with self._report:
            line = self._read_report()
        if not line.endswith(b"\n"):
            self._popen.wait()
            raise InternalError(
                f"{self.task} {self.exit_status()} before it was ready. See what it printed on stderr.", task=self.task
            )
        report = json.loads(line)
        if "address" not in report:
            raise Failure(report["kind"], f"{self.task} could not start: {report['message']}", self.task).error()
        self.address = report["address"]

    def _read_report(self) -> bytes:
        deadline = time.monotonic() + _START_TIMEOUT
        line = b""
        with selectors.DefaultSelector() as selector:
            selector.register(self._report, selectors.EVENT_READ)
            while not line.endswith(b"\n"):
                # A fork elsewhere in this program may hold the pipe open, so its end alone cannot be relied on.
                ended = self._popen.poll() is not None
                if selector.select(0.1):
                    if not (chunk := self._report.read(65536)):
                        break
                    line += chunk
                elif ended:
                    break
                elif time.monotonic() > deadline:
                    raise DeadlineExceededError(
                        f"{self.task} was not ready after {_START_TIMEOUT:.0f} s. Check the machine's load.",
                        task=self.task,
                    )
        return line

    def kill(self) -> None:
        self._popen.kill()
        self._await_end()
        self.control.close()

    def preempt(self, notice: float) -> None:
        """Only the first notice comes with a signal, since a second would end the drain."""
        self.require_alive("preempted")
        deadline, signalled = time.monotonic() + notice, threading.Event()
        is_first, self._has_notice = not self._has_notice, True

        def end() -> None:
            if is_first:  # A worker that is paused or busy must not see the signal before it knows how long it has.
                self.control.order("drain", notice)
                poll(lambda: self.control.has_obeyed() or self.exit_status(), deadline - time.monotonic())
                self._popen.terminate()
            signalled.set()
            if not poll(self.exit_status, deadline - time.monotonic()):
                self._popen.kill()
                self._await_end()

        threading.Thread(target=end, name="farhand-preempt", daemon=True).start()
        poll(lambda: signalled.is_set() or self.state != "running", _STOP_GRACE)

    def pause(self) -> None:
        self.require_alive("paused")
        self._popen.send_signal(signal.SIGSTOP)
        poll(self._has_stopped, math.inf)
        self._paused = True

    def resume(self) -> None:
        self.require_alive("resumed")
        self._popen.send_signal(signal.SIGCONT)
        self._paused = False
        self._await_orders()

    def require_alive(self, action: str) -> None:
        self.control.listen()  # A fault that has been announced lands first.
        if status := self.exit_status():
            raise FailedPreconditionError(
                f"{self.task} cannot be {action}: its process {status}. Restart or replace it.", task=self.task
            )


def stop(processes: Iterable[WorkerProcess]) -> None:
    """Asks them all to end, and kills those that have not after a moment."""
    processes = list(processes)
    try:
        for process in processes:
            process.control.listen()
            process._popen.terminate()
            process._popen.send_signal(signal.SIGCONT)
        deadline = time.monotonic() + _STOP_GRACE
        while time.monotonic() < deadline and not all(process.exit_status() for process in processes):
            time.sleep(0.005)
    finally:
        for process in processes:
            process.kill()


class Launcher:
    """Starts workers from a thread of its own, because Linux ends them when the *thread* that started them ends.

    That thread owns `_processes`. `_lock` keeps requests from following the last one.
    """

    def __init__(self, access: Access) -> None:
        self._access = access
        self._processes: list[WorkerProcess] = []
        self._requests: queue.SimpleQueue[tuple[Future[WorkerProcess], str, list[str]] | None] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._closed = False
        self._thread = threading.Thread(target=self._serve, name="farhand-launcher", daemon=True)
        self._thread.start()

    def start(
        self, arguments: dict[str, list[str]], meanwhile: Iterable[Callable[[], object]] = ()
    ) -> dict[str, WorkerProcess]:
        """Starts these tasks side by side and waits until all are ready. If one fails, none is left running."""
        futures: dict[str, Future[WorkerProcess]] = {}
        try:
            with self._lock:
                if self._closed:
                    raise FailedPreconditionError("this LocalCluster is closed. Make a new one.")
                for task, words in arguments.items():
                    future: Future[WorkerProcess] = Future()
                    self._requests.put((future, task, words))
                    futures[task] = future
            processes = {task: future.result() for task, future in futures.items()}
            for chore in meanwhile:
                chore()
            for process in processes.values():
                process.wait_until_ready()
        except BaseException:
            for future in futures.values():
                if future.exception() is None:
                    future.result().kill()
                    future.result()._report.close()
            raise
        return processes

    def close(self) -> None:
        """Stops every process that was started here."""
        with self._lock:
            if not self._closed:
                self._closed = True
                self._requests.put(None)
        self._thread.join()

    def _serve(self) -> None:
        while request := self._requests.get():
            future, task, arguments = request
            for ended in [process for process in self._processes if process.exit_status()]:
                ended.control.close()
                self._processes.remove(ended)
            try:
                self._processes.append(WorkerProcess(task, arguments, self._environment()))
            except Exception as error:
                future.set_exception(error)
            else:
                future.set_result(self._processes[-1])
        # Stopping them here lets them end cleanly before this thread does, and Ctrl-C cannot cut it short.
        stop(self._processes)

    def _environment(self) -> dict[str, str]:
        # Other users can read a process's arguments, but not its environment.
        environment = {**os.environ, "FARHAND_TOKEN": self._access.token or ""}
        environment[ENVIRONMENT_VARIABLE] = self._access.credentials.path if self._access.credentials else ""
        environment["_FARHAND_PATH"] = json.dumps([os.path.abspath(folder) for folder in sys.path])
        package = Path(__file__).parents[1]
        folder = str(package.parent)
        # This program may have found farhand beside its script, where a fresh interpreter would not look.
        if (package / "__main__.py").exists() and package.parent.name not in ("site-packages", "dist-packages"):
            environment["PYTHONPATH"] = os.pathsep.join(filter(None, [environment.get("PYTHONPATH"), folder]))
        return environment
