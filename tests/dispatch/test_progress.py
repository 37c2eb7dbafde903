"""The bar that a long wait shows."""

import io
import re
import sys
import threading

import pytest

import farhand as fh
from farhand.client.arrays.apply import apply
from farhand.client.connection import progress

from faults import Gate
from gated_worker import wait_at_gate
from support import TASK_0, here, wait_until


class Screen(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal


def show_on_a_screen(monkeypatch, delay):
    monkeypatch.setattr(progress, "DELAY", delay)
    monkeypatch.setattr("sys.stderr", screen := Screen())
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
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
    with fh.connect(workers), pytest.raises(fh.errors.DeadlineExceededError):
        fh.fetch(gate.hold(fh.ones(3, device=TASK_0)), timeout=0.5, progress=True)
    assert "%" in screen.getvalue()
    assert "100%" not in screen.getvalue()
