"""What a context adds to the picture: its work, lines, tensors and pools. It reads, and takes no lock of theirs."""

from __future__ import annotations

import heapq
import itertools
import linecache
import os
import sys
import threading
import time
from collections import Counter, deque
from typing import Any

from farhand._cli.survey import Finding
from farhand.client.connection import progress
from farhand.client.connection.link import Link
from farhand.client.connection.state import ContextState
from farhand.client.events import source_lines
from farhand.client.pool.census import TensorInfo, tensors_of
from farhand.client.pool.place import PoolPlace
from farhand.ops import layouts

Row = dict[str, Any]
MAX_ROWS = 30
_MAX_CODE = 200
_COUNT_EVERY = 1.0
_COUNT_SHARE = 0.005  # The most of the client's time that counting its tensors may take.
_COUNT_WAIT = 0.2
_PACE_SAMPLES = 8


class Program:
    """The board's thread owns every field, except that a count replaces `_tensors` and `_count_at`."""

    def __init__(self, context: ContextState) -> None:
        self._context, self.journal = context, context.journal
        name = os.path.basename(next(iter(sys.argv), ""))
        self.title = "a notebook" if "ipykernel" in sys.modules else "Python" if name in ("", "-", "-c") else name
        self._most = 0.0  # The most work that has been queued since there was none.
        self._falling: deque[tuple[float, float]] = deque(maxlen=_PACE_SAMPLES)  # Since it last rose.
        self._tensors: Row | None = None
        self._count_at = 0.0

    def tasks(self) -> list[Finding]:
        return [Finding(task, link.address) for task, link in self._links().items()]

    def count_if_due(self) -> None:
        if time.monotonic() >= self._count_at:
            self._count_at = float("inf")
            (thread := threading.Thread(target=self._count, name="farhand-census", daemon=True)).start()
            thread.join(_COUNT_WAIT)

    def picture(self, tasks: dict[str, Row]) -> Row:
        """It also corrects the tasks' rows with what the context knows."""
        seconds, gathers = self.journal.seconds.copy(), self.journal.gathers.copy()
        sites = Counter[int]()
        for link in self._links().values():
            if (row := tasks.get(link.task)) is None:
                continue
            session = link.session
            if session.up and (site := session.activity.site):
                row["line"] = os.path.basename(source_lines.line(site))
                sites[site] += 1
            if not session.places and row["state"] == "down":
                row["state"] = "waiting"
            elif link.down and session.places and row["state"] not in ("refused", "mismatch"):
                row |= {"state": "down", "problem": str(link.problem), "cpu": None, "ops": None}
            elif link in self._context.departing and row["state"] == "up":
                row["state"] = "draining"
        return {
            **self._work(),
            "running": [_line(source_lines.line(site)) | {"tasks": count} for site, count in sites.most_common(3)],
            "seconds": sum(seconds.values()),
            "lines": [
                _line(source_lines.line(site)) | {"seconds": seconds[site], "tasks": sites[site]}
                for site in heapq.nlargest(MAX_ROWS, seconds, key=seconds.__getitem__)
            ],
            "gathered": sum(nbytes for _, nbytes in gathers.values()),
            "gathers": [
                _line(source_lines.line(site)) | {"op": op, "count": count, "bytes": nbytes}
                for (op, site), (count, nbytes) in heapq.nlargest(MAX_ROWS, gathers.items(), key=lambda x: x[1][1])
            ],
            "tensors": self._tensors,
            "pools": list(map(_pool, self._pools())),
        }

    def _links(self) -> dict[str, Link]:
        return {link.task: link for link in (*self._context.departing, *self._context.dialled.values())}

    def _pools(self) -> list[PoolPlace]:
        return [pool for pool in self._context.pools.values() if isinstance(pool, PoolPlace)]

    def _work(self) -> Row:
        now, left, falling = time.monotonic(), progress.work_left(self._context), self._falling
        self._most = max(self._most, left) if left else 0.0
        if not left or (falling and left > falling[-1][1]):
            falling.clear()
        falling.append((now, left))
        (then, before), eta = falling[0], None
        if len(falling) > 2 and before > left:
            eta = left * (now - then) / (before - left)
        return {"left": round(left, 1), "done": 1 - left / self._most if left else None, "eta": eta}

    def _count(self) -> None:
        began = time.thread_time()
        try:
            teams = {pool.name: pool.driver.tasks.names() for pool in self._pools()}
            self._tensors = _summary(tensors_of(self._context), teams)
        finally:
            self._count_at = time.monotonic() + max(_COUNT_EVERY, (time.thread_time() - began) / _COUNT_SHARE)


def _line(text: str) -> Row:
    path, _, number = text.rpartition(":")
    code = linecache.getline(path, int(number)) if number.isdecimal() else ""
    return {"path": text, "line": os.path.basename(text), "code": code.strip()[:_MAX_CODE]}


def _summary(tensors: list[TensorInfo], teams: dict[str, list[str]]) -> Row:
    """Those that one line has made alike share a row. Views hold nothing of their own, so they get none."""
    groups: dict[object, list[TensorInfo]] = {}
    for x in tensors:
        if not x.is_view:
            groups.setdefault((x.line, x.op, x.device, x.shape, x.dtype, x.axis, x.is_lost), []).append(x)
    sizes = [(len(group) * (group[0].nbytes or 0), group) for group in groups.values()]
    return {
        "time": time.time(),
        "count": sum(len(group) for _, group in sizes),
        "bytes": sum(size for size, group in sizes if not group[0].is_lost),
        "views": sum(x.is_view for x in tensors),
        "lost": sum(len(group) for _, group in sizes if group[0].is_lost),
        "kinds": len(sizes),
        "rows": [
            _tensor(group[0], len(group), teams) for _, group in heapq.nlargest(MAX_ROWS, sizes, key=lambda x: x[0])
        ],
    }


def _tensor(x: TensorInfo, count: int, teams: dict[str, list[str]]) -> Row:
    rows = Counter(dict.fromkeys(teams.get(str(x.device), ()) if x.blocks else (), 0))  # Some may have no block.
    for task, start, stop in x.blocks:
        rows[task] += stop - start
    return _line(x.line) | {
        "op": x.op,
        "count": count,
        "shape": x.shape,
        "dtype": None if x.dtype is None else x.dtype.name,
        "bytes": None if x.nbytes is None else count * x.nbytes,
        "device": str(x.device),
        "axis": x.axis,
        "spread": list(rows.items()),
        "lost": x.is_lost,
    }


def _pool(pool: PoolPlace) -> Row:
    tasks = pool.driver.tasks
    machine, names = tasks.machine, tasks.names()
    firsts = layouts.first_blocks(pool.options.blocks, len(names)) if names else ()
    if pool.driver.end or pool.driver.stall:
        state = "stalled"
    elif not machine.is_open and not tasks.is_protected:
        state = "recovering"
    elif not machine.tolerate:
        state = "off"
    else:
        state = "protected" if tasks.is_protected else "exposed"
    failure = pool.driver.end or pool.driver.stall
    return {
        "name": pool.name,
        "pattern": str(pool.pattern),
        "state": state,
        "problem": failure and str(failure.error()),
        "tolerate": machine.tolerate,
        "spread": [(name, stop - start) for name, (start, stop) in zip(names, itertools.pairwise(firsts), strict=True)],
        "recoveries": tasks.recoveries,
        "replayed": tasks.ops_replayed,
        "logged": len(machine.log.steps),
    }
