"""What a state may hold, and how the manifest spells each thing that is not an array."""

from __future__ import annotations

import copy
import datetime
import enum
import functools
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from farhand.checkpoint._format import Entry, Key
from farhand.client.arrays import tree
from farhand.client.arrays.array import Array
from farhand.optim._optimizer import Optimizer
from farhand.optim._rate import Rate
from farhand.protos import encoding
from farhand.protos.errors import InvalidArgumentError
from farhand.random import Generator, set_state, state_of

# By the manifest's name for it: a type, how a value is written in JSON, and how it is read back.
_TYPES: dict[str, tuple[Any, Callable[[Any], Any], Callable[[Any], Any]]] = {
    "none": (type(None), lambda _: None, lambda _: None),
    "bool": (bool, bool, bool),
    "int": (int, int, int),
    "float": (float, float.__repr__, float),  # JSON has no NaN, infinity or complex numbers.
    "complex": (complex, complex.__repr__, complex),
    "str": (str, str.__str__, str),
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (Path, str, Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "date": (datetime.date, datetime.date.isoformat, datetime.date.fromisoformat),
    "timedelta": (datetime.timedelta, lambda t: [t.days, t.seconds, t.microseconds], lambda v: datetime.timedelta(*v)),
    "dtype": (np.dtype, encoding.dtype_name, encoding.DTYPES.__getitem__),
    "enum": (
        enum.Enum,
        lambda member: member.name,
        str,
    ),  # Last, since one that is a number or string is saved as that.
}
_KINDS: dict[str, Any] = {
    "array": Array | np.ndarray,
    "generator": Generator,
    "numpy_generator": np.random.Generator,
    "numpy_random_state": np.random.RandomState,
    "python_generator": random.Random,
    "scalar": (np.number, np.bool, Rate, *(kind for kind, _, _ in _TYPES.values())),
}


def spelled(key: Key) -> str:
    return "state" + "".join(f"[{part!r}]" for part in key)


def kind_of(key: Key, leaf: Any) -> str:
    # A mask would be lost, and a combination of flags has no name to find it by.
    lossy = isinstance(leaf, np.ma.MaskedArray | enum.Flag) and not isinstance(leaf, int)
    for kind, types in _KINDS.items():
        if isinstance(leaf, types) and not lossy:
            return kind
    raise InvalidArgumentError(
        f"{spelled(key)} is a {type(leaf).__name__}, which a checkpoint cannot hold. Use variables, tensors, arrays, "
        "numbers, strings, optimisers and random generators, in lists, tuples, dicts and dataclasses"
    )


def is_stateful(leaf: Any) -> bool:
    """Whether it is an array, a generator, or an optimiser or its rate."""
    kinds = [types for kind, types in _KINDS.items() if kind != "scalar"]
    return isinstance(leaf, (*kinds, Optimizer, Rate))


def describe(leaf: Any) -> Entry:
    if isinstance(leaf, Rate):
        return describe(float(leaf.given))
    if isinstance(leaf, Generator):
        return dict(zip(("seed", "draws"), state_of(leaf), strict=True))
    if isinstance(leaf, np.random.Generator):
        return {"state": tree.map_leaves(_plain, leaf.bit_generator.state)}
    if isinstance(leaf, np.random.RandomState):
        return {"state": tree.map_leaves(_plain, leaf.get_state(legacy=False))}
    if isinstance(leaf, random.Random):
        return {"state": leaf.getstate()}
    entry = {"dtype": encoding.dtype_name(leaf.dtype)} if isinstance(leaf, np.number | np.bool) else {}
    value = _plain(leaf)
    name, write = next((name, write) for name, (kind, write, _) in _TYPES.items() if isinstance(value, kind))
    return {**entry, "type": name, "value": write(value)}


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def revived(key: Key, entry: Entry, leaf: Any) -> tuple[Any, Callable[[], None] | None]:
    """What takes the leaf's place in the result, and the change that is still to be made to it, which cannot fail."""
    if isinstance(leaf, Generator):
        state = entry["seed"], entry["draws"]
        set_state(Generator(0), state)
        return leaf, functools.partial(set_state, leaf, state)
    if isinstance(leaf, np.random.Generator | np.random.RandomState):
        saved, given = entry["state"]["bit_generator"], describe(leaf)["state"]["bit_generator"]
        if saved != given:
            raise InvalidArgumentError(f"{spelled(key)} uses {given}, but was saved with {saved}. Make it with {saved}")
    if isinstance(leaf, np.random.Generator | np.random.RandomState | random.Random):
        _set_position(copy.deepcopy(leaf), entry["state"])
        return leaf, functools.partial(_set_position, leaf, entry["state"])
    value = _TYPES[entry["type"]][2](entry["value"])
    if isinstance(leaf, Rate):
        return leaf, functools.partial(setattr, leaf, "given", float(value))
    if entry["type"] == "enum":
        if not (isinstance(leaf, enum.Enum) and value in type(leaf).__members__):
            raise InvalidArgumentError(
                f"{spelled(key)} was saved as the member {value} of an enum. Pass one of that enum"
            )
        return type(leaf)[value], None
    if isinstance(leaf, enum.Enum):
        return next((member for member in type(leaf) if member == value), value), None
    return (encoding.DTYPES[entry["dtype"]].type(value) if "dtype" in entry else value), None


def _set_position(generator: np.random.Generator | np.random.RandomState | random.Random, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, np.random.RandomState):
        generator.set_state(state)
    else:
        version, words, spare = state
        generator.setstate((version, tuple(words), spare))
