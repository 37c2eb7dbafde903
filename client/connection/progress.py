"""How much of a context's work is left, and a bar that shows it during a long wait."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any

from farhand.client.connection.state import ContextState
from farhand.client.events import source_lines

DELAY = 2.0  # A shorter wait shows nothing.
_REFRESH = 0.2
_FORMAT = "{percentage:3.0f}%|{bar}| {elapsed}{postfix}"


def work_left(context: ContextState) -> float:
    """In instructions. Tasks work side by side, so the one with the most counts."""
    queued = sum([pool.queued for pool in context.pools.values()])
    return queued + max([link.work_left for link in context.links.values()], default=0)


def current_line(context: ContextState) -> str:
    """The line of the user's that most tasks are on, if any."""
    sites = Counter([site for session in context.sessions if session.up and (site := session.activity.site)])
    return source_lines.line(sites.most_common(1)[0][0]) if sites else ""


def new_bar(**options: Any) -> Any:
    from tqdm.auto import tqdm

    return type("Bar", (tqdm,), {"monitor_interval": 0})(**options)  # Its monitor thread would never end.


@contextlib.contextmanager
def showing(contexts: Collection[ContextState]) -> Iterator[None]:
    """A bar for the block's wait, on a terminal or in a notebook. A thread draws it, so the wait is like any other."""
    if not (contexts and ("ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty()))):
        yield
        return
    ended, succeeded = threading.Event(), threading.Event()
    total = sum(map(work_left, contexts))
    thread = threading.Thread(
        target=_draw, args=(contexts, total, ended, succeeded), name="farhand-progress", daemon=True
    )
    try:
        thread.start()
        yield
        succeeded.set()
    finally:
        ended.set()
        if thread.ident is not None:
            thread.join()


def _draw(contexts: Collection[ContextState], total: float, ended: threading.Event, succeeded: threading.Event) -> None:
    if ended.wait(DELAY):
        return
    with new_bar(total=1.0, bar_format=_FORMAT, dynamic_ncols=True) as bar:
        bar.start_t -= DELAY
        while True:
            left = sum(map(work_left, contexts))
            total = max(total, left, 1)
            bar.n = max(bar.n, min(1 - left / total, 0.99))  # A recovery adds work, but the bar does not go back.
            line = os.path.basename(next(filter(None, map(current_line, contexts)), ""))
            bar.set_postfix_str("".join(filter(str.isprintable, line)))
            if ended.wait(_REFRESH):
                break
        if succeeded.is_set():
            bar.n = 1.0
            bar.set_postfix_str("")
