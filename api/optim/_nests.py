"""Pairs an optimiser's variables with their gradients, and refuses what does not fit."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from farhand._namespace.creation import asarray
from farhand.client.arrays import tree
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.variable import Variable
from farhand.protos.errors import InvalidArgumentError


class Nest:
    """The variables by their paths, such as `['layer'][0]`. A later change to the user's containers does not count."""

    def __init__(self, variables: Any) -> None:
        self.variables: dict[str, Variable] = {}
        self._outline = self._add(variables, "", ())
        if not self.variables:
            raise InvalidArgumentError(f"an optimiser needs one or more variables, but {variables!r} holds none")
        paths: dict[Any, str] = {}
        for path, variable in self.variables.items():
            if (first := paths.setdefault(anchor_of(variable), path)) != path:
                raise InvalidArgumentError(
                    f"variables{first} and variables{path} are the same, so each step would move it twice. List it once"
                )

    def _add(self, node: Any, path: str, above: tree.Above) -> Any:
        if (found := tree.branches(node, above)) is not None:
            return {
                key: self._add(branch, f"{path}[{_plain(key)!r}]", (*above, node)) for key, branch in found.items()
            }, isinstance(node, list | tuple)
        if not isinstance(node, Variable):
            raise InvalidArgumentError(
                f"variables{path} is a {type(node).__name__}, which an optimiser cannot update. "
                "Pass fh.Variable objects, in lists, tuples, dicts and dataclasses"
            )
        if node.dtype.kind != "f":
            raise InvalidArgumentError(f"variables{path} is {node.dtype}, so it has no gradient. Make it a float")
        while path in self.variables:  # Different keys may print alike.
            path += "'"
        self.variables[path] = node
        return path

    def gradients(self, given: Any) -> dict[str, Array | np.ndarray[Any, Any]]:
        """Those that are not None, by their variables' paths."""
        pairs = _paired(self._outline, given, "")
        return {path: _checked(path, self.variables[path], x) for path, x in pairs if x is not None}


def _plain(key: Any) -> Any:
    return key.item() if isinstance(key, np.generic) else key


def _paired(outline: Any, given: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(outline, str):
        yield outline, given
        return
    (wanted, ordered), found = outline, tree.branches(given)
    if ordered and type(given) in (list, tuple) and len(given) == len(wanted):
        found = dict(zip(wanted, given, strict=True))  # A plain sequence may stand for a named tuple.
    if found is None or found.keys() != wanted.keys():
        has = f"is a {type(given).__name__}" if found is None else f"has the items {list(found)}"
        raise InvalidArgumentError(
            f"gradients{path} {has}, but variables{path} has the items {list(wanted)}. "
            "Nest the gradients as the variables are, with None for one that has none"
        )
    for key, branch in wanted.items():
        yield from _paired(branch, found[key], f"{path}[{key!r}]")


def _checked(path: str, variable: Variable, given: Any) -> Array | np.ndarray[Any, Any]:
    if isinstance(given, list | tuple) and any(isinstance(leaf, Array) for leaf in tree.leaves(given)):
        raise InvalidArgumentError(f"gradients{path} is a {type(given).__name__}, but variables{path} is one variable")
    gradient = given if isinstance(given, Array) else np.asarray(given)
    if gradient.dtype.kind not in "fiu":
        raise InvalidArgumentError(
            f"gradients{path} must hold real numbers, but is a {type(given).__name__} of {gradient.dtype}"
        )
    if gradient.shape != variable.shape:
        raise InvalidArgumentError(
            f"gradients{path} has shape {gradient.shape}, but its variable has shape {variable.shape}"
        )
    return asarray(gradient) if isinstance(gradient, Variable) else gradient
