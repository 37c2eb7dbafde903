"""Names and helpers that the tests share."""

import contextlib
import gc
import inspect
import itertools
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import psutil

ROOT = Path(__file__).resolve().parent.parent

CLIENT = "/job:client/replica:0/task:0"
PS = "/job:ps/replica:0/task:0"
TASK_0, TASK_1, TASK_2, TASK_3 = (f"/job:worker/replica:0/task:{index}" for index in range(4))

M = np.array([[1, 2], [3, 4]], dtype=np.float32)
M.flags.writeable = False
MM = [[7, 10], [15, 22]]


def cpu(task):
    """The full name of a task's CPU."""
    return f"{task}/device:CPU:0"


def task_of(tensor):
    """The full name of the task that holds a tensor or a variable."""
    return str(tensor.device).partition("/device:")[0]


def wait_until(condition, *, timeout=20):
    """Polls `condition` and returns its first true value. Raises AssertionError if there is none in time."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"{condition.__qualname__} was still false after {timeout} s")
        time.sleep(0.01)
    return value


def free_ports(count, host="127.0.0.1"):
    """Distinct ports on which nothing listens just now."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server((host, 0), family=family)).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def refusing_address():
    """A loopback address that refuses connections. The port stays bound, so that no other process can take it."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def run_python(*args, timeout=100, **options):
    """Runs this interpreter to its end, with its output captured as text."""
    return subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, timeout=timeout, **options)


def _zarrs_threads():
    """Zarr starts an event loop on its first use, and keeps it and its executor for the life of the process."""
    if (sync := sys.modules.get("zarr.core.sync")) is None or sync.loop[0] is None:
        return set()
    return {sync.iothread[0], *getattr(sync.loop[0]._default_executor, "_threads", ())}


class LeakCheck:
    """Finds the child processes and Python threads that began after it was made and have not ended."""

    def __init__(self):
        self._processes = set(psutil.Process().children(recursive=True))
        self._threads = set(threading.enumerate())

    def verify(self, *, threads=True, timeout=10):
        """Raises AssertionError unless they all end in time. Leaked processes are killed, to spare later tests."""

        def leaks():
            return self._new_processes() + (
                [x for x in self._new_threads() if x not in _zarrs_threads()] if threads else []
            )

        if not leaks():
            return
        gc.collect()
        with contextlib.suppress(AssertionError):
            wait_until(lambda: not leaks(), timeout=timeout)
        names = [repr(leak) for leak in leaks()]
        processes = self._new_processes()
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, timeout=timeout)
        if names:
            raise AssertionError(f"left running: {', '.join(names)}")

    def _new_processes(self):
        return [child for child in psutil.Process().children(recursive=True) if child not in self._processes]

    def _new_threads(self):
        # Python lists a native thread for ever once it has called into the interpreter, running or not.
        ours = (thread for thread in threading.enumerate() if not isinstance(thread, threading._DummyThread))
        return [thread for thread in ours if thread not in self._threads]


def interruptions(action, stride=1):
    """Yields after each run of `action`, interrupted one point later: as a function starts, or a call to C ends."""
    action()
    for point in itertools.count(0, stride):
        passed = itertools.count()

        def interrupt(frame, event, argument, point=point, passed=passed):
            if event in ("call", "c_return") and next(passed) == point:
                raise KeyboardInterrupt

        with contextlib.suppress(KeyboardInterrupt):
            try:
                sys.setprofile(interrupt)
                action()
            finally:
                sys.setprofile(None)
        if next(passed) <= point:
            assert point > 3
            return
        yield point


def here():
    """The caller's line number."""
    return inspect.currentframe().f_back.f_lineno
