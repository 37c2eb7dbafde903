"""Engines: the steps from a graph as traced to the graph that runs. Each keeps ops with state in program order."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from farhand.client.tracing.graph import Graph, Node, Slot
from farhand.client.values.client_place import CLIENT
from farhand.client.values.signatures import freeze
from farhand.cluster.specs.device import POOL, Device
from farhand.ops.base import REGISTRY, identity, stop_gradient
from farhand.ops.elementwise import UFUNCS
from farhand.protos import forms, wire
from farhand.protos.errors import AlreadyExistsError, InvalidArgumentError

Rewrite = Callable[[Graph], Graph]
_PASS_THROUGH = (identity.name, stop_gradient.name)
_UFUNC_NAMES = {op.name for op in UFUNCS.values() if op.kernel is None}


def register_engine(name: str, rewrite: Rewrite) -> None:
    """Adds an engine for `fh.function`. `rewrite` takes the graph as traced, and returns the one to run."""
    if not (isinstance(name, str) and name and callable(rewrite)):
        raise InvalidArgumentError(f"an engine needs a name and a function, not {name!r} and {rewrite!r}")
    if name in _engines:
        raise AlreadyExistsError(f"an engine named {name!r} is already registered; choose another name")
    _engines[name] = rewrite


def find(name: str) -> Rewrite:
    if not isinstance(name, str) or name not in _engines:
        raise InvalidArgumentError(f"unknown engine {name!r}. The known engines are {', '.join(sorted(_engines))}")
    return _engines[name]


def _small(slot: Slot) -> bool:
    return (
        slot.shape is not None
        and slot.dtype is not None
        and math.prod(slot.shape) * slot.dtype.itemsize < wire.LARGE_BYTES
    )


def _fold_constants(graph: Graph) -> Graph:
    """Works out, once, the small results that depend on no input."""
    constants, known, nodes = dict(graph.constants), dict(graph.constants), []
    next_index = 1 + max((slot.index for slot in _all_slots(graph)), default=0)
    for node in graph.nodes:
        results = _evaluate(node, known)
        if results is None:
            nodes.append(node)
            continue
        for slot, array in zip(node.outputs, results, strict=True):
            constant = replace(slot, index=next_index, device=CLIENT.name)
            known[slot] = constants[constant] = array
            nodes.append(Node(identity.name, (constant,), {}, (slot,), node.device, node.site))
            next_index += 1
    return replace(graph, constants=constants, nodes=tuple(nodes))


def _all_slots(graph: Graph) -> list[Slot]:
    return [*graph.inputs, *graph.constants, *(slot for node in graph.nodes for slot in node.outputs)]


def _evaluate(node: Node, known: dict[Slot, Any]) -> list[Any] | None:
    op = REGISTRY[node.op]
    if op.stateful or not op.bounded or not node.device.endswith("/device:CPU:0") or not all(map(_small, node.outputs)):
        return None
    if not all(slot in known and _small(slot) for slot in node.slots):
        return None
    # The copies keep their memory order, which decides how sums round.
    operands = [forms.copied(known[x]) if type(x) is Slot else x for x in node.inputs]
    try:
        with np.errstate(all="ignore"):
            result = op.bind(np, dict(node.attrs))(*operands)
    except Exception:
        return None  # It fails at each call instead, as it would have eagerly.
    return [forms.copied(np.asarray(part)) for part in (result if isinstance(result, tuple | list) else [result])]


def _merge_repeats(graph: Graph) -> Graph:
    """Drops repeats of an op, and identities that neither move a value nor give an output its device."""
    same: dict[Slot, Slot] = {}
    copied: dict[Slot, Slot] = {}
    seen: dict[Any, Node] = {}
    nodes = []

    def nearest(slot: Slot, device: str) -> Slot:
        slot = origin = same.get(slot, slot)
        if Device(device).type == POOL:  # A copy that comes back is split afresh.
            return slot
        while origin.device != device and origin in copied:
            origin = copied[origin]
        if origin.device == device:
            return origin
        return slot

    for node in graph.nodes:
        node = replace(node, inputs=tuple(nearest(x, node.device) if type(x) is Slot else x for x in node.inputs))
        if node.op in _PASS_THROUGH and type(source := node.inputs[0]) is Slot and source.device is not None:
            if source.device == node.device:
                same[node.outputs[0]] = source
                continue
            copied[node.outputs[0]] = source
        if not REGISTRY[node.op].stateful:
            scalars = freeze({str(index): x for index, x in enumerate(node.inputs) if type(x) is not Slot})
            earlier = seen.setdefault((node.op, node.device, *node.slots, scalars, freeze(dict(node.attrs))), node)
            if earlier is not node:
                same.update(zip(node.outputs, earlier.outputs, strict=True))
                continue
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes), outputs=tuple(same.get(slot, slot) for slot in graph.outputs))


def _prune(graph: Graph) -> Graph:
    needed, nodes = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if needed.intersection(node.outputs) or (REGISTRY[node.op].stateful and node.op != "read"):
            needed.update(node.slots)
            nodes.append(node)
    constants = {slot: array for slot, array in graph.constants.items() if slot in needed}
    return replace(graph, constants=constants, nodes=tuple(nodes[::-1]))


def _reuse_buffers(graph: Graph) -> Graph:
    """Lets a large elementwise result overwrite an input that is used for the last time."""
    later, nodes = {*graph.outputs, *graph.inputs, *graph.constants}, []
    for node in reversed(graph.nodes):
        if node.op in _UFUNC_NAMES and (result := node.outputs[0]).shape is not None and not _small(result):
            spare = [x for x in node.slots if x not in later and (x.shape, x.dtype) == (result.shape, result.dtype)]
            node = replace(node, reuses=next(i for i, x in enumerate(node.inputs) if x is spare[0])) if spare else node
        later.update(node.slots)
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes[::-1]))


def _optimize(graph: Graph) -> Graph:
    return _reuse_buffers(_prune(_merge_repeats(_fold_constants(_prune(graph)))))


_engines: dict[str, Rewrite] = {"graph": lambda graph: graph, "optimized": _optimize}
