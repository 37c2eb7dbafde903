"""Gives each leaf of a state its key in a checkpoint, and lays a saved nesting over a state.

A named tuple's leaves are keyed by position and its node lists the names, so either finds them. A manifest may list
no nodes; its keys then show the nesting, but for names, empty nodes and which sequences were tuples.
"""

from __future__ import annotations

import copy
import functools
import warnings
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np

from farhand.checkpoint._format import Entry, Key
from farhand.checkpoint._leaves import is_stateful, kind_of, spelled
from farhand.client.arrays import tree
from farhand.client.dispatch import scope
from farhand.optim._optimizer import Optimizer, state_of
from farhand.protos.errors import InvalidArgumentError

Visit = Callable[[Key, Any], Any]
_BLANKS: dict[str, Any] = {"list": list, "tuple": tuple, "dict": dict}


def flattened(state: Any, *, saving: bool = False) -> tuple[dict[Key, Any], list[Entry]]:
    """The leaves by their keys, and what the manifest says of the nodes."""
    if scope.mode.get().trace is not None:
        raise InvalidArgumentError("a traced function cannot save or restore a checkpoint. Do it between the calls")
    leaves: dict[Key, Any] = {}
    nodes: list[Entry] = []
    others: dict[str, Any] = {}  # Attributes of dataclasses that are neither fields nor cached properties.

    def add(node: Any, key: Key, above: tree.Above) -> None:
        if (found := _branches(node, above)) is None:
            kind_of(key, node)
            leaves[key] = node
            return
        kind = _type_of(node)
        nodes.append({"key": key, "type": kind, **({"fields": list(found)} if kind == "named_tuple" else {})})
        if kind == "dataclass":
            for name, value in getattr(node, "__dict__", {}).items():
                if name not in found and not isinstance(getattr(type(node), name, None), functools.cached_property):
                    others[f"{spelled(key)}.{name}"] = value
        for position, (name, branch) in enumerate(found.items()):
            part = position if kind == "named_tuple" else int(name) if isinstance(name, np.integer) else name
            if not isinstance(part, str | int):
                raise InvalidArgumentError(f"{spelled(key)} has the key {part!r}. Use strings or integers as keys")
            add(branch, (*key, part), (*above, node))

    add(state, (), ())
    if saving and others:
        held = set(map(id, leaves.values()))
        for where, value in others.items():
            if any(is_stateful(leaf) and id(leaf) not in held for leaf in tree.leaves(value)):
                warnings.warn(f"{where} is not a field of its dataclass, so it is not saved. Make it one", stacklevel=3)
    return leaves, nodes


def _branches(node: Any, above: tree.Above = ()) -> dict[Any, Any] | None:
    if isinstance(node, Optimizer):
        return state_of(node)
    return tree.branches(list(node) if isinstance(node, deque) else node, above)


def _type_of(node: Any) -> str:
    if isinstance(node, tuple):
        return "named_tuple" if hasattr(node, "_fields") else "tuple"
    return "dict" if isinstance(node, dict | Optimizer) else "dataclass" if tree.is_record(node) else "list"


class Saved:
    """The nesting that a manifest describes."""

    def __init__(self, entries: dict[Key, Entry], nodes: dict[Key, Entry]) -> None:
        self._nodes = nodes
        self._parts: dict[Key, dict[Any, None]] = defaultdict(dict, {key: {} for key in nodes})
        self._not_plain: set[Key] = set()
        for key in (*entries, *nodes):
            for depth, part in enumerate(key):
                self._parts[key[:depth]][part] = None
                if key in entries and entries[key]["kind"] != "scalar":
                    self._not_plain.add(key[:depth])

    def mapped(self, visit: Visit, node: Any, key: Key = ()) -> Any:
        """The state, with `visit`'s result for each leaf and its saved key. Plain values come in their saved number."""
        if (found := _branches(node)) is None:
            return visit(key, node)
        given = dict(zip(self._parts_for(node, found, key), found.values(), strict=True))
        if resized := self._is_resized(node, key):
            parts = list(self._parts[key]) if isinstance(node, dict) else range(len(self._parts[key]))
            last = [*given.values()][-1:]
            given = {part: self._model((*key, part), [given[part], *last] if part in given else last) for part in parts}
        new = [self.mapped(visit, branch, (*key, part)) for part, branch in given.items()]
        if isinstance(node, Optimizer):
            return node
        if isinstance(node, deque):
            return deque(new, node.maxlen)
        if resized and isinstance(node, dict):
            node = copy.copy(node)
            for part in given:  # Not `update`, which adds in a Counter.
                node[part] = None
        return tree.rebuilt(node, new)

    def _parts_for(self, node: Any, found: dict[Any, Any], key: Key) -> list[Any]:
        if fields := self._nodes.get(key, {}).get("fields"):
            return [fields.index(name) if name in fields else name for name in found]
        by_position = _type_of(node) == "named_tuple" and 0 in self._parts.get(key, ())
        return list(range(len(found)) if by_position else found)

    def _type_at(self, key: Key) -> str:
        if key in self._nodes:
            return str(self._nodes[key]["type"])
        return "list" if list(self._parts[key]) == list(range(len(self._parts[key]))) else "dict"

    def _is_resized(self, node: Any, key: Key) -> bool:
        """Whether it takes what was saved: a list of plain values, or an empty dict or tuple."""
        if key not in self._parts or key in self._not_plain:
            return False
        if isinstance(node, dict):
            return not node and (key not in self._nodes or self._type_at(key) == "dict")
        return (
            (_type_of(node) == "list" or (_type_of(node) == "tuple" and not node))
            and self._type_at(key) in ("list", "tuple")
            and not any(map(is_stateful, flattened(node)[0].values()))
        )

    def _model(self, key: Key, examples: list[Any]) -> Any:
        """What to restore an item into: an example that fits, since only that can supply a class, or else a blank."""
        for example in examples:
            if (found := _branches(example)) is None:
                if key not in self._parts:
                    return example
            elif key in self._parts and (
                self._is_resized(example, key) or set(self._parts_for(example, found, key)) == set(self._parts[key])
            ):
                return example
        if key not in self._parts:
            return None
        if (kind := self._type_at(key)) not in _BLANKS:
            raise InvalidArgumentError(
                f"{spelled(key)} was saved as a {kind.replace('_', ' ')}, and a checkpoint holds no classes. "
                "Put one with the same fields in the state, as an example"
            )
        return _BLANKS[kind]()
