"""What the fault tests share: ways to hold work at a known point, and to watch a wait from outside."""

import contextlib
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np

import farhand as fh
from farhand.client.arrays.apply import apply
from farhand.client.threads import waiting
from farhand.cluster.launch import launcher

import gated_worker
from support import wait_until

FAILURE_TIMEOUT = 2
SLACK = 1.5  # Added to each promised time, for a busy machine.
MIB = 1 << 20


def ramp(nbytes):
    """An array in which a lost, repeated or misplaced chunk shows."""
    return np.arange(nbytes // 8)


def choose_transport(patch, name):
    """For this process and the workers that it starts. Any name but "shared memory" and "grpc" means the data port."""
    patch.setenv("FARHAND_SHARED_MEMORY", str(int(name == "shared memory")))
    patch.setenv("FARHAND_DIRECT_TCP", str(int(name != "grpc")))


@contextlib.contextmanager
def gated_cluster(workers, **settings):
    """A LocalCluster whose workers, restarted ones included, know the ops of `gated_worker`."""

    def start(command, **options):
        at = command.index("-m")
        return subprocess.Popen([*command[:at], gated_worker.__file__, *command[at + 2 :]], **options)

    with (
        mock.patch.object(launcher, "subprocess", mock.Mock(Popen=start, DEVNULL=subprocess.DEVNULL)),
        fh.LocalCluster({"worker": workers}, **settings) as cluster,
    ):
        yield cluster


def connect(cluster, via=None, **options):
    """A context that is told nothing of the cluster's changes. `via` maps tasks to the proxies that it dials."""
    detours = {cluster.address(task): proxy.address for task, proxy in (via or {}).items()}
    jobs = {
        job: {index: detours.get(address, address) for index, address in tasks.items()}
        for job, tasks in cluster.spec.to_dict().items()
    }
    return fh.connect(jobs, token=cluster.token, **{"failure_timeout": FAILURE_TIMEOUT, **options})


class Gate:
    """Keeps an op running, without the GIL, until it is opened."""

    def __init__(self, parent):
        self._folder = Path(tempfile.mkdtemp(dir=parent))

    def hold(self, tensor):
        """The same value, from an op that has started by the time that this returns."""
        return self._start(gated_worker.wait_at_gate, tensor)

    @property
    def folder(self):
        return str(self._folder)

    def hog(self, tensor, seconds):
        """Like `hold`, but the op keeps the GIL, and ends by itself."""
        return self._start(gated_worker.hog, tensor, seconds=seconds)

    def open(self):
        (self._folder / "open").touch()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.open()

    def _start(self, op, tensor, **attrs):
        result = apply(op, tensor, folder=str(self._folder), **attrs)
        wait_until((self._folder / "reached").exists)
        return result


class Valve(fh.testing.FaultProxy):
    """A proxy that can stop a transfer part of the way through, until `heal`."""

    def __init__(self, address):
        self.passed, self._mark, self.shut = 0, None, threading.Event()
        super().__init__(address)

    def shut_after(self, nbytes):
        self.shut.clear()
        self._mark = self.passed + nbytes

    async def _pass_on(self, sink, data):
        await super()._pass_on(sink, data)
        self.passed += len(data)
        if self._mark is not None and self.passed >= self._mark:
            self._mark = None
            self._flowing.clear()
            self.shut.set()


def is_waiting(thread):
    """Whether the thread is in one of the client's waits."""
    frame = sys._current_frames().get(thread.ident)
    return frame is not None and frame.f_code is waiting.wait_on.__code__


class Background(threading.Thread):
    """Calls a function at once, on a thread that cannot hang the test run."""

    def __init__(self, function, *args):
        super().__init__(daemon=True)
        self._function, self._arguments = function, args
        self.value = self.error = self.ended_at = None
        self.start()

    def run(self):
        try:
            self.value = self._function(*self._arguments)
        except Exception as error:
            self.error = error
        self.ended_at = time.monotonic()

    def blocked(self):
        wait_until(lambda: is_waiting(self) or not self.is_alive())
        assert self.is_alive(), f"it did not wait, but gave {self.error or self.value!r}"
        return self

    def result(self, timeout=60):
        self.join(timeout)
        assert not self.is_alive(), f"it was still waiting after {timeout} s"
        if self.error is not None:
            raise self.error
        return self.value


class Producer:
    """Adds `operand` to `total` again and again, and counts the ops that were accepted."""

    def __init__(self, total, operand=1):
        self.total, self.count, self._operand = total, 0, operand
        self.stopped = False

    def run(self):
        while not self.stopped:
            self.total = self.total + self._operand
            self.count += 1

    def wait_until_held(self, thread):
        """A producer also waits briefly for a sender that is merely behind, so it must be seen to stand still."""

        def held():
            before = self.count
            time.sleep(0.2)
            return self.count == before and is_waiting(thread)

        wait_until(held)


@contextlib.contextmanager
def within(seconds):
    """The block must end in this time, give or take the machine's noise."""
    start = time.monotonic()
    yield
    assert time.monotonic() - start < seconds + SLACK
