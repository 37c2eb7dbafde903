"""Real `farhand worker --join` processes, on loopback."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from farhand.cluster.joining.folder import Folder

from support import run_python, wait_until

FARHAND = [sys.executable, "-m", "farhand"]


class Joiner(subprocess.Popen):
    def __init__(self, command, **options):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115  It is closed with the process.
        super().__init__(list(map(str, command)), stdout=subprocess.PIPE, stderr=self._log, text=True, **options)

    def ready(self):
        """Waits for the next line that says so."""
        line = self.stdout.readline()
        assert " is ready at " in line, self.log
        self.task, self.address = line.strip().split(" is ready at ")
        return self

    @property
    def log(self):
        return os.pread(self._log.fileno(), 1 << 20, 0).decode()

    def end(self):
        self.kill()
        self.wait()

    def close(self):
        self.end()
        self.stdout.close()
        self._log.close()


class Joiners(contextlib.ExitStack):
    def __init__(self, path):
        super().__init__()
        self.path = Path(path)

    def launch(self, *options, advertise="127.0.0.1", on=None, **popen):
        """`on` is one of `namespaces.hosts`."""
        words = [*FARHAND, "worker", "--join", self.path, *(["--advertise", advertise] if advertise else []), *options]
        self.callback((joiner := Joiner(words if on is None else on.command(*words), **popen)).close)
        return joiner

    def start(self, *options, **more):
        return self.launch(*options, **more).ready()

    def refusal(self, *options, **more):
        joiner = self.launch(*options, **more)
        assert joiner.wait(60) in (1, 2)
        assert "Traceback" not in joiner.log
        return joiner.log

    def entries(self):
        return {entry.task: entry for entry in Folder(self.path).entries()}

    def await_heartbeat(self, task):
        first = wait_until(lambda: self.entries().get(task))
        wait_until(lambda: self.entries().get(task, first).touched != first.touched)

    def status(self):
        done = run_python("-m", "farhand", "status", self.path, "--json")
        return done.returncode, {row["task"]: row["state"] for row in json.loads(done.stdout)}


def plant(path, name, address, *, age=0, **fields):
    """An entry as a worker would have left it, `age` seconds ago."""
    (place := path / name).mkdir(0o700)
    file = place / f"{os.urandom(16).hex()}.json"
    file.write_text(json.dumps({"address": address, "incarnation": "0" * 32, **fields}))
    backdate(file, age)
    return file


def backdate(file, age):
    os.utime(file, (then := file.stat().st_mtime - age, then))
