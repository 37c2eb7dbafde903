"""Reading many tensors at once."""

from __future__ import annotations

from typing import Any

from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import value_of
from farhand.client.arrays.tree import leaves, with_leaves
from farhand.client.connection.progress import with_bar
from farhand.client.dispatch import reading, scope
from farhand.client.threads.waiting import deadline_in


def fetch(tree: Any, timeout: float | None = None, *, progress: bool = False) -> Any:
    """Nested lists, tuples, dicts and dataclasses with a NumPy array for each tensor and variable, in one wait.

    With `progress`, a wait of over two seconds shows a bar on a terminal or in a notebook.
    """
    if progress:
        return with_bar(list(scope.open_contexts), lambda: fetch(tree, timeout))
    deadline, found = deadline_in(timeout), leaves(tree)
    arrays = iter(reading.arrays([value_of(leaf, deadline) for leaf in found if isinstance(leaf, Array)], deadline))
    return with_leaves(tree, (next(arrays) if isinstance(leaf, Array) else leaf for leaf in found))
