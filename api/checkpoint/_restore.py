"""Checks a checkpoint against a state, and restores it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

import numpy as np

from farhand.checkpoint import _format, _leaves, _nesting, _staging
from farhand.checkpoint._folders import Folder, PathLike, folder_at
from farhand.checkpoint._format import Entry, Key
from farhand.client.arrays.array import Array
from farhand.client.arrays.pointer import anchor_of
from farhand.client.arrays.tensor import wrap
from farhand.client.arrays.variable import Variable, replicas_of
from farhand.client.dispatch import scope
from farhand.client.values.value import Value
from farhand.protos import encoding
from farhand.protos.errors import Error, InvalidArgumentError

State = TypeVar("State")


def restore(path: PathLike, state: State) -> State:
    """Returns the state that was saved at `path`, which must have the nesting, shapes and dtypes of `state`.

    Named fields go by name, and a list of plain values comes back at its saved length. Variables, optimisers and
    generators are set in place, and each tensor is new, with the device and split axis that it has in `state`. A stale
    variable comes back on its pool, or on the task that now has its name. Nothing changes until all has been verified
    and has arrived.
    """
    folder = folder_at(path)
    _nesting.flattened(state)  # Refuses what no checkpoint could fit.
    leaves: dict[Key, Any] = {}
    if scope.mode.get().holder is not None:
        raise InvalidArgumentError("a step cannot restore a checkpoint, since its updates are held back. Do it outside")
    results: dict[Key, Any] = {}
    assignments: dict[int, tuple[Variable, Value]] = {}  # By identity, since a state may hold a variable twice.
    tensors: list[Value] = []
    with scope.overriding(device=None, records=()):
        with folder.locked(shared=True):
            _, entries, nodes = _format.read_manifest(folder)
            saved = _nesting.Saved(entries, nodes)
            saved.mapped(leaves.setdefault, state)
            _check_fit(folder, entries, leaves)
            changes = _read_plain(folder, entries, leaves, results)
            holders = {key: _holders(leaf) for key, leaf in leaves.items() if isinstance(leaf, Array)}
            homes = _staging.homes([array for arrays in holders.values() for array in arrays])
            for key, arrays in holders.items():
                places = [homes[anchor_of(array).place] for array in arrays]
                staged = _staging.upload(_format.verified(folder, entries[key]), entries[key], places)
                for array in arrays:
                    value = _staging.split_as(anchor_of(array), anchor_of(staged.pop(0)))
                    if isinstance(array, Variable):
                        results[key], assignments[id(array)] = leaves[key], (array, value)
                    else:
                        results[key] = wrap(value)
                        tensors.append(value)
        restored = saved.mapped(lambda key, _: results[key], state)
        _staging.switch(list(assignments.values()), tensors, changes)
    return cast(State, restored)


def _holders(leaf: Array) -> list[Array]:
    return [*replicas_of(leaf)] if isinstance(leaf, Variable) else [leaf]


def _check_fit(folder: Folder, entries: dict[Key, Entry], leaves: dict[Key, Any]) -> None:
    if problems := list(_misfits(entries, leaves)):
        more = f"; and {len(problems) - 5} more" if len(problems) > 5 else ""
        raise InvalidArgumentError(
            f"the checkpoint at {folder.path} does not fit: {'; '.join(problems[:5])}{more}. "
            "Pass a state with the nesting, shapes and dtypes of the one that was saved"
        )


def _misfits(entries: dict[Key, Entry], leaves: dict[Key, Any]) -> Iterator[str]:
    for key, leaf in leaves.items():
        name, kind = _leaves.spelled(key), _leaves.kind_of(key, leaf)
        if (entry := entries.get(key)) is None:
            yield f"{name} was not saved"
        elif entry["kind"] != kind:
            yield f"{name} is of kind {kind!r}, but was saved as {entry['kind']!r}"
        # A shape that depends on the data may have been lost with its task, so it is not asked for.
        elif kind == "array" and (known := anchor_of(leaf).meta if isinstance(leaf, Array) else leaf) is not None:
            given, saved = (encoding.dtype_name(known.dtype), known.shape), (entry["dtype"], tuple(entry["shape"]))
            if given != saved:
                yield f"{name} is {given[0]} of shape {given[1]}, but was saved as {saved[0]} of shape {saved[1]}"
    yield from (f"{_leaves.spelled(key)} was saved, but is not in the state" for key in entries if key not in leaves)


def _read_plain(
    folder: Folder, entries: dict[Key, Entry], leaves: dict[Key, Any], results: dict[Key, Any]
) -> list[Callable[[], None]]:
    """Adds all but variables and tensors to `results`, and returns the changes that generators still need."""
    changes = []
    for key, leaf in leaves.items():
        entry = entries[key]
        if isinstance(leaf, np.ndarray):
            results[key] = np.empty(entry["shape"], entry["dtype"])
            for index, piece in _staging.pieces(_format.verified(folder, entry), entry):
                results[key][index] = piece
        elif not isinstance(leaf, Array):
            try:
                results[key], change = _leaves.revived(key, entry, leaf)
            except Error:
                raise
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                problem = f"has a malformed entry for {_leaves.spelled(key)} ({error!r})"
                raise _format.damaged(folder, _format.MANIFEST, problem) from None
            if change is not None:
                changes.append(change)
    return changes
