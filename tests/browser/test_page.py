"""The dashboard as a user sees it, in headless Chromium. Screenshots go to build/screenshots."""

import contextlib
import json
import signal
import subprocess
import sys

import numpy as np
import pytest

import farhand as fh
from farhand.client.arrays.apply import apply

import gated_worker
from chromium import chromium, dress
from faults import connect
from support import ROOT, TASK_0, TASK_2, refusing_address, wait_until

MARKUP = "<img src=x onerror=alert(1)><script>alert(2)<\\script>&amp;"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        browser.get("data:,")
        yield browser


@pytest.fixture(autouse=True)
def _test_leaks_nothing():
    """The browser starts processes as it likes. The module's check still finds any that outlive it."""


@pytest.fixture
def page(browser):
    """It must log no error, but for requests that find the server gone."""
    dress(browser)
    yield browser
    browser.get("data:,")
    assert [x["message"] for x in browser.get_log("browser") if "net::ERR_" not in x["message"]] == []


def text(page, selector):
    code = "const x = document.querySelector(arguments[0]); return x?.checkVisibility() ? x.innerText : ''"
    return page.execute_script(code, selector)


def shows(page, selector, *words):
    try:
        wait_until(lambda: all(word in text(page, selector) for word in words), timeout=40)
    except AssertionError:
        pytest.fail(f"{selector} lacks one of {words}: {text(page, selector)!r}")


def count(page, selector):
    return len(page.find_elements("css selector", selector))


def photograph(page, name):
    (folder := ROOT / "build" / "screenshots").mkdir(parents=True, exist_ok=True)
    page.save_screenshot(folder / f"{name}.png")


def fits(page):
    """Whether nothing sticks out of the window, or out of its card."""
    code = "return [...document.querySelectorAll('html, .card')].every(x => x.scrollWidth <= x.clientWidth)"
    return page.execute_script(code)


def test_a_job_through_a_kill_a_recovery_and_its_end(page):
    with fh.LocalCluster({"worker": 3}, threads=1) as cluster, fh.connect(cluster) as ctx:
        page.get(url := ctx.dashboard())
        shows(page, "#tasks-answer", "3 of 3 up")
        shows(page, "#safety-answer", "No pool")
        readings = fh.asarray(np.arange(1_200_000.0).reshape(-1, 4), device=(pool := ctx.pool()))
        doubled = np.asarray(readings * 2)
        pool.settle()
        shows(page, "#tensors", "readings = fh.asarray", "float64[300000, 4]", "9.2 MiB")
        shows(page, "#gathers", "doubled = np.asarray", "9.2 MiB")
        shows(page, "#pools", "21 to 22 blocks on each of 3 tasks", "Protected")
        wait_until(lambda: count(page, "#tensors .strip i") == 3)

        cluster.kill(TASK_2)
        shows(page, "#tasks-answer", "2 of 3 up", "worker:2 down")
        shows(page, "#safety-answer", "Protected", "1 recovery")
        shows(page, "#events", "is down", "lost worker:2", "goes on with 2 tasks")
        shows(page, "#pools", "32 blocks on each of 2 tasks")
        wait_until(lambda: count(page, "#tensors .strip i") == 2)
        assert count(page, "#memory-chart .mark.bad") == count(page, "#memory-chart .mark.good") == 1
        assert page.execute_script("return document.querySelector('.series.held').getBBox().height") > 0
        photograph(page, "recovered")
        for width in (360, 600, 800, 1060, 1280):
            dress(page, width=width)
            wait_until(lambda: fits(page))

        cluster.restart(TASK_2)
        shows(page, "#tasks-answer", "3 of 3 up")
        shows(page, "#pools", "on each of 3 tasks")
        np.testing.assert_array_equal((readings * 2).numpy(), doubled)
        loaded = page.execute_script("return performance.getEntriesByType('resource').map(x => x.name)")
        assert len(loaded) > 5 and all(name.startswith(url.partition("?")[0]) for name in loaded)
        assert not text(page, "#stale")
    shows(page, "#stale", "Stale", "has ended")
    assert page.title.startswith("(stale)") and "readings" in text(page, "#tensors")
    photograph(page, "stale")


def test_queued_work_and_its_line_whose_markup_stays_text(page, workers, gate, tmp_path):

    (path := tmp_path / f"{MARKUP}.py").write_text(f"y = apply(op, x + 1, folder=folder) + 1  # {MARKUP}\nz = x + 2\n")
    with connect(workers) as ctx:
        names = {"apply": apply, "op": gated_worker.wait_at_gate, "folder": gate.folder, "x": fh.ones(3, device=TASK_0)}
        exec(compile(path.read_text(), path, "exec"), names)
        page.get(ctx.dashboard())
        shows(page, "#work-answer", "% done", f"On {MARKUP}.py:1")
        shows(page, "#lines", f"{MARKUP}.py:1", f"+ 1 # {MARKUP}", "100%")
        shows(page, "#tensors", f"{MARKUP}.py:2", "worker:0")
        assert count(page, "body img, body script") == 0
        dress(page, width=360)
        wait_until(lambda: fits(page))
        gate.open()
        shows(page, "#work-answer", "Nothing queued")


def test_a_hundred_tasks_in_light_and_dark_and_a_narrow_window_and_then_a_frozen_server(page, tmp_path):
    with contextlib.ExitStack() as stack:
        configs = [
            {"cluster": {"worker": {n: "127.0.0.1:0"}}, "task": {"type": "worker", "index": n}} for n in range(100)
        ]
        addresses = [stack.enter_context(fh.Server(config)).address for config in configs]
        addresses[57] = stack.enter_context(refusing_address())
        (file := tmp_path / f"{MARKUP}.json").write_text(json.dumps({"worker": addresses}))
        command = [sys.executable, "-m", "farhand", "dashboard", file]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(process.kill)
        page.get(process.stdout.readline())
        shows(page, "#tasks-answer", "99 of 100 up", "worker:57 down")
        assert text(page, "#title") == file.name and count(page, "body img") == 0
        assert (count(page, ".tile"), text(page, ".tile.bad").split()) == (100, ["57", "down"])
        assert page.execute_script("return document.querySelector('#tasks').getBoundingClientRect().bottom") < 900
        shades = {}
        for scheme in ("light", "dark"):
            dress(page, scheme=scheme)
            style = page.execute_script(
                "const x = getComputedStyle(document.body); return [x.color, x.backgroundColor]"
            )
            shades[scheme] = [int(colour[4:].split(",")[0]) > 128 for colour in style]
            photograph(page, f"hundred-{scheme}")
        assert shades == {"light": [False, True], "dark": [True, False]}
        page.find_element("css selector", "#tasks button").click()
        assert count(page, "#tasks tbody tr") == 100
        dress(page, width=360)
        wait_until(lambda: fits(page))
        photograph(page, "hundred-narrow")

        process.send_signal(signal.SIGSTOP)
        shows(page, "#stale", "Stale", "not answering")
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: text(page, "#pulse") == "live" and not text(page, "#stale"))
