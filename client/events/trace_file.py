"""Writes timelines in the Trace Event format, which Perfetto and Chrome read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from farhand.client.events import source_lines
from farhand.client.events.timeline import Event, Timeline


def write(file: TextIO, timelines: Sequence[Timeline], origin: int) -> None:
    """A record at a time, so that the whole text is never in memory."""
    file.write('{"displayTimeUnit": "ms", "traceEvents": [')
    for index, record in enumerate(_records(timelines, origin)):
        file.write(f"{',' if index else ''}\n{json.dumps(record)}")
    file.write("\n]}\n")


def _records(timelines: Sequence[Timeline], origin: int) -> Iterator[dict[str, Any]]:
    rows: dict[tuple[int, tuple[int, str]], int] = {}  # Viewers want thread numbers that no two processes share.

    def at(pid: int, event: Event) -> dict[str, Any]:
        return {"pid": pid, "tid": rows[pid, event.thread], "ts": (event.start - origin) / 1000}

    def span(pid: int, event: Event) -> dict[str, Any]:
        details = {"line": event.site and source_lines.line(event.site), "bytes": event.nbytes}
        args = {key: value for key, value in details.items() if value}
        length = (event.end - event.start) / 1000
        return {"ph": "X", "cat": event.category, "name": event.name, **at(pid, event), "dur": length, "args": args}

    sends: dict[int, tuple[int, Event]] = {}
    for pid, timeline in enumerate(timelines, 1):
        args = {"name": timeline.task, "clock_error_us": timeline.clock_error / 1000}
        yield {"ph": "M", "name": "process_name", "pid": pid, "args": args}
        yield {"ph": "M", "name": "process_sort_index", "pid": pid, "args": {"sort_index": pid}}
        if remark := gap(timeline):
            end = timeline.events[-1].end if timeline.events else origin
            yield {"ph": "i", "s": "p", "cat": "gap", "name": remark, "pid": pid, "ts": (end - origin) / 1000}
        for time, text in timeline.marks:
            yield {"ph": "i", "s": "g", "cat": "pool", "name": text, "pid": pid, "ts": (time - origin) / 1000}
        for event in timeline.events:
            if (pid, event.thread) not in rows:
                rows[pid, event.thread] = tid = len(timelines) + len(rows) + 1
                yield {"ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": {"name": event.thread[1]}}
            if event.category == "send":
                sends[event.copy] = pid, event

    for pid, timeline in enumerate(timelines, 1):
        # An event is recorded when it ends, and viewers want one that holds others to come before them.
        for event in sorted(timeline.events, key=lambda event: (event.start, -event.end)):
            if event.category == "receive" and event.copy in sends:
                source, send = sends[event.copy]
                if event.start < send.start < event.end:  # Until the sender got to it, the receiver could only wait.
                    name = f"wait for {timelines[source - 1].task}"
                    yield span(pid, event._replace(category="wait", name=name, end=send.start, nbytes=0))
                    event = event._replace(start=send.start)
                flow = {"cat": "copy", "name": "copy", "id": event.copy}
                # An arrow's end belongs to the event around it, and the middle is inside no neighbour.
                landing = event._replace(start=(event.start + event.end) // 2)
                leaving = send._replace(start=min((send.start + send.end) // 2, max(send.start + 1, landing.start - 1)))
                yield {"ph": "s", **flow, **at(source, leaving)}
                yield {"ph": "f", "bp": "e", **flow, **at(pid, landing)}
            yield span(pid, event)


def gap(timeline: Timeline) -> str:
    """What the timeline lacks, if anything."""
    if timeline.missing:
        return f"no events: {timeline.missing}"
    return f"{timeline.dropped:,} later events were dropped; profile a shorter block" if timeline.dropped else ""
