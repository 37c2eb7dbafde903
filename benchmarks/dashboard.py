"""Checks what an open dashboard costs a job, with the browser on the same cores. Exits with 1 on a miss.

    python benchmarks/dashboard.py [idle] [large] [small]

Each round runs the job for a few seconds with a page open and as long with no dashboard, in alternating order. Rounds
go on until the noise cannot decide the verdict. It needs chromium and chromedriver on the PATH, and 4 to 15 minutes.
"""

from __future__ import annotations

import contextlib
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import fmean, median, stdev
from typing import Any

import psutil
from pool_jobs import formula
from pools import FEW, on, report
from scaling import Line

import farhand as fh
from farhand._dashboard import board, of_context
from farhand.client.context import state_of

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests" / "browser"))
from chromium import chromium, programs

FEWEST_ROUNDS, MOST_ROUNDS, SECONDS, TARGET = 8, 40, 4.0, 3.0


def browser_seconds(browser: Any) -> dict[int, float]:
    found = {}
    for process in psutil.Process(browser.service.process.pid).children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            found[process.pid] = sum(process.cpu_times()[:2])
    return found


def timed(run: Callable[[], Any], browser: Any) -> tuple[float, float]:
    """The seconds of one run, and the share of a core that the browser has used meanwhile."""
    run()
    before, began, count = browser_seconds(browser), time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < SECONDS:
        run()
        count += 1
    used = sum(seconds - before.get(pid, 0) for pid, seconds in browser_seconds(browser).items())
    return elapsed / count, used / elapsed


def fill_charts(dashboard: Any) -> None:
    """A page costs the most once it has ten minutes to draw."""
    history, now = dashboard._board._history, time.time()
    for back in range(history.maxlen, 0, -1):
        figures = {name: random.randrange(1 << 30) for name in ("held", "copies", "spilled", "resident", "queued")}
        figures |= zip(("least", "mean", "most"), sorted(round(random.random(), 3) for _ in range(3)), strict=True)
        history.append({"time": round(now - back * board.PERIOD, 1), **figures})


def watched(run: Callable[[], Any], browser: Any, ctx: fh.Context) -> tuple[float, float]:
    # What `ctx.dashboard` makes, which would last as long as the context.
    with contextlib.closing(of_context(state_of(ctx))) as dashboard:
        fill_charts(dashboard)
        browser.get(dashboard.serve(0))
        while browser.find_element("id", "pulse").text != "live":
            run()
        figures = timed(run, browser)
        assert browser.find_element("id", "pulse").text == "live"
        browser.get("about:blank")
    return figures


def cost(title: str, prepare: Callable[[fh.Pool], Callable[[], Any]]) -> Line:
    with chromium() as browser, fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        run, rounds = prepare(ctx.pool()), []
        watched(run, browser, ctx)  # The browser's own start has to end first.
        for number in range(MOST_ROUNDS):
            ways = [lambda: timed(run, browser), lambda: watched(run, browser, ctx)][:: (-1) ** number]
            rounds.append([way() for way in ways][:: (-1) ** number])
            if len(costs := [100 * (shown[0] / bare[0] - 1) for bare, shown in rounds]) >= FEWEST_ROUNDS:
                mean, error = fmean(costs), stdev(costs) / len(costs) ** 0.5
                if abs(mean - TARGET) > 2 * error:
                    break
    blank, busy = (median(figures[1] for figures in way) for way in zip(*rounds, strict=True))
    detail = f"+-{error:.1f} in {len(rounds)} rounds; the browser used {busy:.1%} of a core, and {blank:.1%} when blank"
    return Line(f"{title}: % slower with a page", mean, TARGET, detail)


def idle() -> Iterator[Line]:
    """All the processor time that watching takes. Unlike a job's time, it is hardly touched by noise."""
    with chromium() as browser, fh.LocalCluster({"worker": FEW}, threads=1) as cluster, fh.connect(cluster) as ctx:
        kept = [fh.ones(1 << 18, device=ctx.pool()) for _ in range(20)]
        groups = [[psutil.Process()], [psutil.Process(cluster.pid(task)) for task in kept[0].device.tasks]]

        def shares() -> list[float]:
            time.sleep(4)
            readings = []
            for pause in (20, 0):
                own = [sum(sum(process.cpu_times()[:2]) for process in group) for group in groups]
                readings.append([*own, sum(browser_seconds(browser).values())])
                time.sleep(pause)
            return [100 * (after - before) / 20 for before, after in zip(*readings, strict=True)]

        with contextlib.closing(of_context(state_of(ctx))) as dashboard:
            fill_charts(dashboard)
            browser.get(dashboard.serve(0))
            time.sleep(10)  # The browser's own start has to end first.
            client, workers, page = shares()
    detail = f"of one core: client {client:.1f}%, workers {workers:.1f}%, browser {page:.1f}%"
    yield Line("watching: % of two cores", (client + workers + page) / 2, TARGET, detail)


def large() -> Iterator[Line]:
    """The workers keep both cores busy."""
    yield cost("large ops", lambda pool: on(pool, formula, data=0.5))


def small() -> Iterator[Line]:
    """The client's interpreter is the bottleneck."""

    def prepare(pool: fh.Pool) -> Callable[[], Any]:
        def run() -> None:
            y = x
            for _ in range(500):
                y = y + 1.0
            assert y.sum().item() == 501 * 100

        x = fh.ones(100, device=pool)
        return run

    yield cost("small ops", prepare)


if __name__ == "__main__":
    if not all(programs()):
        print("Not run, since it needs chromium and chromedriver on the PATH")
    else:
        report(__doc__, idle, large, small)
