"""The bar that a long wait shows."""

import io
import re
import sys
import threading
import types

import pytest

import farhand as fh
from farhand.client.arrays.apply import apply
from farhand.client.connection import progress

from faults import Gate
from gated_worker import wait_at_gate
from support import TASK_0, here, interruptions, run_python, wait_until


class Screen(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal


def show_on_a_screen(monkeypatch, delay):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr("sys.stderr", screen := Screen())
    return screen


@pytest.mark.parametrize(("on_pool", "wait"), [(False, "fetch"), (True, "sync")])
def test_a_bar_shows_how_far_the_work_is_and_on_which_line(workers, tmp_path, monkeypatch, on_pool, wait):
    screen = show_on_a_screen(monkeypatch, 0)
    with fh.connect(workers) as ctx, Gate(tmp_path) as first, Gate(tmp_path) as second:
        one = here() + 1
        x = apply(wait_at_gate, fh.ones(3, device=ctx.pool() if on_pool else TASK_0), folder=first.folder)
        for _ in range(100):
            x = x + 1
        x, two = apply(wait_at_gate, x, folder=second.folder), here()
        for _ in range(100):
            x = x + 1

        def watch():
            try:
                wait_until(lambda: re.search(rf"\r +\d%[^\r]* test_progress\.py:{one}\b", screen.getvalue()))
                first.open()
                wait_until(lambda: re.search(rf"\r +[45]\d%[^\r]* test_progress\.py:{two}\b", screen.getvalue()))
                seen.append((one, two))
            finally:
                first.open(), second.open()

        seen = []
        (watcher := threading.Thread(target=watch)).start()
        assert (fh.fetch(x, progress=True) if wait == "fetch" else ctx.sync(progress=True) or x).tolist() == [201] * 3
        watcher.join()
    assert seen, screen.getvalue()
    assert screen.getvalue().rsplit("\r")[-1].startswith("100%")


def test_a_short_wait_or_a_file_shows_nothing(ctx, monkeypatch):
    screen = show_on_a_screen(monkeypatch, 600)
    assert fh.fetch(fh.ones(2, device=TASK_0), progress=True).tolist() == [1, 1]
    monkeypatch.setattr(progress, "DELAY", 0)
    screen.is_terminal = False
    ctx.sync(progress=True)
    assert screen.getvalue() == ""


def test_a_wait_that_fails_does_not_end_at_100(workers, gate, monkeypatch):
    screen = show_on_a_screen(monkeypatch, 0)
    wait_half_a_second(workers, gate)
    assert "%" in screen.getvalue()
    assert "100%" not in screen.getvalue()


def wait_half_a_second(workers, gate):
    with fh.connect(workers), pytest.raises(fh.errors.DeadlineExceededError):
        fh.fetch(gate.hold(fh.ones(3, device=TASK_0)), timeout=0.5, progress=True)


@pytest.mark.parametrize("shell", [None, types.SimpleNamespace(kernel=object())], ids=["script", "notebook"])
def test_a_notebook_gets_a_bar_and_a_script_that_imports_its_kernel_none(workers, gate, monkeypatch, shell):
    progress.new_bar(disable=True)  # tqdm chooses its kind of bar once, and must not see the stand-in.
    (log := show_on_a_screen(monkeypatch, 0)).is_terminal = False
    monkeypatch.setitem(sys.modules, "ipykernel", types.ModuleType("ipykernel"))
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    wait_half_a_second(workers, gate)
    assert ("%" in log.getvalue()) == (shell is not None)


@pytest.mark.parametrize("kind", ["closed", "a logger", "none"])
def test_any_standard_error_leaves_the_wait_as_it_is(ctx, monkeypatch, kind):
    (closed := io.StringIO()).close()
    monkeypatch.setattr("sys.stderr", {"closed": closed, "a logger": types.SimpleNamespace(write=len)}.get(kind))
    assert fh.fetch(fh.ones(2, device=TASK_0), progress=True).tolist() == [1, 1]


def test_a_bar_that_the_environment_turns_off_prints_nothing():
    code = """
import os, sys, time
os.environ["TQDM_DISABLE"], sys.stderr.isatty = "1", lambda: True
import farhand as fh
from farhand.client.connection import progress
progress.DELAY = 0
with fh.LocalCluster({"worker": 1}, allow_code=True) as cluster, fh.connect(cluster):
    print(fh.fetch(fh.call(lambda: time.sleep(0.5) or 1, device="/job:worker/task:0"), progress=True))
"""
    done = run_python("-c", code)
    assert (done.stdout, done.stderr) == ("1\n", "")


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_no_bar_outlives_ctrl_c(ctx, monkeypatch):
    show_on_a_screen(monkeypatch, 600)
    kept = []  # As an interactive session keeps its last traceback.

    def action():
        try:
            ctx.sync(progress=True)
        except KeyboardInterrupt as interrupt:
            kept.append(interrupt)

    for _ in interruptions(action):
        wait_until(lambda: all(thread.name != "farhand-progress" for thread in threading.enumerate()), timeout=5)
