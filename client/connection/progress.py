"""How much of a context's work is left, and a bar that shows it during a long wait."""

from __future__ import annotations

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sized
from typing import Any, TypeVar

from farhand.client.connection.state import ContextState
from farhand.client.events import source_lines
from farhand.client.threads.uninterrupted import start_thread

T = TypeVar("T")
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


def with_bar(contexts: Collection[ContextState], wait: Callable[[], T]) -> T:
    """Calls `wait`, with a bar on a terminal or in a notebook. A thread draws it, so the wait is like any other."""
    if not (contexts and _is_watched()):
        return wait()
    # Plain locks are released by C code, so Ctrl-C cannot leave the thread drawing for ever.
    waiting, drawing, results = threading.Lock(), threading.Lock(), list[T]()
    total = sum(map(work_left, contexts))

    def draw() -> None:
        with drawing:
            _draw(contexts, total, lambda seconds: waiting.acquire(timeout=seconds), results)

    try:
        with waiting:
            start_thread(draw, "farhand-progress")
            results.append(wait())
    finally:
        with drawing:  # The bar's last line comes before whatever the program prints next.
            pass
    return results[0]


def _is_watched() -> bool:
    if hasattr(getattr(sys.modules.get("IPython"), "get_ipython", object)(), "kernel"):
        return True
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # It is missing or closed, or a logger stands in for it.
        return False


def _draw(contexts: Collection[ContextState], total: float, ends_in: Callable[[float], bool], results: Sized) -> None:
    if ends_in(DELAY):
        return
    with new_bar(total=1.0, bar_format=_FORMAT, dynamic_ncols=True) as bar:
        if bar.disable:  # By TQDM_DISABLE.
            return
        bar.start_t -= DELAY
        while True:
            left = sum(map(work_left, contexts))
            total = max(total, left, 1)
            bar.n = max(bar.n, min(1 - left / total, 0.99))  # A recovery adds work, but the bar does not go back.
            line = os.path.basename(next(filter(None, map(current_line, contexts)), ""))
            bar.set_postfix_str("".join(filter(str.isprintable, line)))
            if ends_in(_REFRESH):
                break
        if results:
            bar.n = 1.0
            bar.set_postfix_str("")
