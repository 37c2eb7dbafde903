"""Cuts a graph into parts, each of which one task runs from a single instruction.

A part holds the ops of one device that need no further copy to arrive. Parts go out in order, with the copies between
them bundled, through the same queues as eager ops. So the same rules hold for them, and no wait can form a cycle.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Container, Sequence
from typing import Any

from farhand.client.connection.session import Payload
from farhand.client.connection.state import ContextState
from farhand.client.connection.task_place import TaskPlace
from farhand.client.dispatch import copies, placement
from farhand.client.dispatch.run import run_op
from farhand.client.dispatch.transaction import await_votes, queue_commits
from farhand.client.tracing.graph import Graph, Node, Slot
from farhand.client.values import client_place, signatures
from farhand.client.values.client_place import CLIENT
from farhand.client.values.place import Place
from farhand.client.values.value import Role, Value
from farhand.cluster.specs.device import Device
from farhand.ops.base import REGISTRY, identity, meta
from farhand.ops.devices import CPU
from farhand.protos import encoding, wire
from farhand.protos.errors import InvalidArgumentError, ResourceExhaustedError
from farhand.protos.instructions import MAX_MARKED, Compile, Define, RunOp, RunProgram
from farhand.worker.storage import promises

MAX_PART_BYTES = 32 * wire.MIB


class Part:
    def __init__(self, nodes: list[Node], wanted: set[Slot]) -> None:
        """`wanted` has the slots that later parts or the caller use."""
        self.device, self.nodes = Device(nodes[0].device), nodes
        made = {slot for node in nodes for slot in node.outputs}
        needs = list(dict.fromkeys(slot for node in nodes for slot in node.slots if slot not in made))
        self.arrays = [slot.index for slot in needs if slot.device is not None]
        self.numbers = [slot.index for slot in needs if slot.device is None]
        self.needs = needs
        self.results = [(slot, _meta(slot), node) for node in nodes for slot in node.outputs if slot in wanted]
        self.updates = any(REGISTRY[node.op].updates for node in nodes)
        self.commits = nodes[0].op == promises.commit.name  # It then holds nothing else.
        self.last_uses: list[int] = []
        self._code = b""
        self._registered: Value | None = None  # Freed on the worker with the function.

    def ready(self, known: dict[int, Any], place: Place, site: int) -> Callable[[], None]:
        """Does all that may wait, and gives the function that issues the part."""
        arrays = copies.all_on([known[index] for index in self.arrays], place, site)
        if not isinstance(place, TaskPlace):
            await_votes(arrays if self.commits else ())
            return lambda: self._run_here(known, arrays, place)
        session = place.session
        session.wait_for_room()
        program = self._registered
        if program is None or program.place is not place:
            program = session.new_value(place, None, "function", site)
            code = self._code or self._compile()
            session.submit(Compile(program.id, code), Payload(memoryview(code), 0))
            self._registered = program
        if (budget := session.budget) is not None:
            budget.make_room(self._peak_bytes)
        outputs = []
        for slot, result, node in self.results:
            known[slot.index] = value = session.new_value(place, result, node.op, node.site)
            if result is None:
                value.dtype = slot.dtype
            outputs.append(value.id)
        numbers = [known[index] for index in self.numbers]
        if budget is not None:
            budget.count(known[slot.index] for slot, _, _ in self.results)
        return lambda: session.submit(
            RunProgram(program.id, [value.id for value in arrays], numbers, outputs), updates=self.updates
        )

    @functools.cached_property
    def _peak_bytes(self) -> int | None:
        """The most that its own values take at once, if that is known."""
        kept = {slot for slot, _, _ in self.results}
        last = {slot: node for node in self.nodes for slot in (*node.outputs, *node.slots) if slot not in kept}
        sizes: dict[Slot, int] = {}
        live = peak = 0
        for node in self.nodes:
            op = REGISTRY[node.op]
            for slot in node.slots[:1] if op.updates or op in promises.PREPARING else node.outputs:
                if (known := _meta(slot)) is None:
                    return None
                live += known.nbytes - sizes.get(slot, 0)
                sizes[slot] = known.nbytes
            peak = max(peak, live)
            if not op.view:  # A view keeps its input's buffer.
                live -= sum(sizes.pop(slot, 0) for slot in (*node.slots, *node.outputs) if last.get(slot) is node)
        return peak

    def _run_here(self, known: dict[int, Any], arrays: list[Value], place: Place) -> None:
        own = known | dict(zip(self.arrays, arrays, strict=True))
        kept = {slot for slot, _, _ in self.results}
        last = {slot: node for node in self.nodes for slot in node.slots if slot not in kept}
        for node in self.nodes:
            operands = [own[x.index] if type(x) is Slot else x for x in node.inputs]
            results = run_op(REGISTRY[node.op], operands, dict(node.attrs), node.site, place)
            own.update(zip((slot.index for slot in node.outputs), results, strict=True))
            del operands, results
            for slot in node.slots:
                if last.get(slot) is node:
                    own.pop(slot.index, None)
        known.update((slot.index, own[slot.index]) for slot, _, _ in self.results)

    def _compile(self) -> bytes:
        """The calls, and a batch that uses them, with slots for handles and each value freed after its last use."""
        kept = {slot for slot, _, _ in self.results}
        nodes = _without_copies(self.nodes, kept)
        last = {slot: node for node in nodes for slot in (*node.outputs, *node.slots) if slot not in kept}
        calls: dict[tuple[Any, ...], int] = {}
        batch: list[Any] = []
        kind = f"{self.device.type}:{self.device.index}"
        for node in nodes:
            op, results = REGISTRY[node.op], [_meta(slot) for slot in node.outputs]
            involved = [*results, *(_meta(slot) for slot in node.slots if slot.device is not None)]
            scalars = tuple(type(x) is not Slot for x in node.inputs)
            attrs = encoding.pack(dict(node.attrs))
            definition = Define(0, op.name, attrs, scalars, *signatures.costs(op, results, involved), kind)
            outputs = [slot.index for slot in node.outputs]
            operands = [x.index if type(x) is Slot else x for x in node.inputs]
            dying = [i for i, x in enumerate(node.inputs[:MAX_MARKED]) if type(x) is Slot and last.get(x) is node]
            run = RunOp(node.site, outputs[0] if len(outputs) == 1 else outputs, sum(1 << i for i in dying), operands)
            batch += (calls.setdefault((definition, node.reuses if kind == CPU else None), len(calls)), run.flat())
            for slot in dict.fromkeys((*node.slots, *node.outputs)):
                if last.get(slot) is node:
                    batch += (wire.FREE, slot.index)
        outputs = [slot.index for slot, _, _ in self.results]
        code = encoding.pack([list(calls), batch, self.arrays, self.numbers, outputs])
        if len(code) > MAX_PART_BYTES:
            raise ResourceExhaustedError(
                f"the function has {len(self.nodes):,} ops on {self.device}, which pass the limit of "
                f"{MAX_PART_BYTES:,} bytes. Trace one step of the loop, and call that repeatedly"
            )
        self._code = code
        return code


class Plan:
    def __init__(self, graph: Graph, code: Container[int]) -> None:
        """`code` has the indices of the constants that are a user's function."""
        self._inputs = [slot.index for slot in graph.inputs]
        self._outputs = [(slot.index, Device(slot.device or CLIENT.name)) for slot in graph.outputs]
        self._constants = {
            slot.index: client_place.hold(CLIENT, array, "a constant", 0) for slot, array in graph.constants.items()
        }
        for index, constant in self._constants.items():
            constant.is_code = index in code
        wanted = set(graph.outputs)
        self.parts: list[Part] = []
        for nodes in reversed(_groups(graph)):
            part = Part(nodes, wanted)
            part.last_uses = [slot.index for slot in part.needs if slot not in wanted]
            wanted.update(part.needs)
            self.parts.insert(0, part)
        self.devices = {part.device for part in self.parts}

    def run(self, inputs: Sequence[Any], context: ContextState | None, site: int) -> list[Value]:
        # Every task is checked before anything is queued, so a call on a lost task applies none of its updates.
        places = {device: placement.named(device, context) for device in self.devices}
        known = self._constants | dict(zip(self._inputs, inputs, strict=True))
        commits: list[Callable[[], None]] = []
        for part, following in itertools.zip_longest(self.parts, self.parts[1:]):
            if not part.commits:
                part.ready(known, places[part.device], site)()
            else:
                commits.append(part.ready(known, places[part.device], site))
                if following is None or not following.commits:
                    queue_commits(commits)
                    commits = []
            for index in part.last_uses:
                del known[index]
        return [_delivered(known[index], device, site) for index, device in self._outputs]


def _without_copies(nodes: list[Node], kept: set[Slot]) -> list[Node]:
    """A part's inputs have been brought to it, so the users of a copy can take the input itself."""
    originals: dict[Slot, Slot] = {}
    remaining = []
    for node in nodes:
        inputs = tuple(originals.get(x, x) if type(x) is Slot else x for x in node.inputs)
        if node.op == identity.name and node.outputs[0] not in kept and type(inputs[0]) is Slot and inputs[0].device:
            originals[node.outputs[0]] = inputs[0]
        else:
            remaining.append(dataclasses.replace(node, inputs=inputs))
    return remaining


def _delivered(value: Value, device: Device, site: int) -> Value:
    if value.role is Role.TENSOR and value.place.device is device:
        return value.alias()
    return run_op(identity, [value], {}, site, device)[0]


def _meta(slot: Slot) -> Any:
    return None if slot.shape is None or slot.dtype is None else meta(slot.shape, slot.dtype)


def _groups(graph: Graph) -> list[list[Node]]:
    """Each node runs at the first stage at which its inputs can be there. A copy takes one stage."""
    made: dict[Slot, tuple[int, str | None]] = dict.fromkeys((*graph.inputs, *graph.constants), (0, None))
    stateful: dict[str, int] = defaultdict(int)
    groups: dict[tuple[float, str], list[Node]] = defaultdict(list)
    last = 0  # The latest stage so far.
    for node in graph.nodes:
        if node.op not in REGISTRY or not all(slot in made for slot in node.slots):
            raise InvalidArgumentError(
                f"the engine made a graph with an unknown op, or an input that nothing gives: {node}"
            )
        stages = [stage + (device not in (None, node.device)) for stage, device in map(made.__getitem__, node.slots)]
        stage = max(stages, default=0)
        task = node.device.rpartition("/")[0]
        if node.op == promises.commit.name:  # A step's commits have a stage to themselves, to be queued together.
            groups[last + 0.5, node.device].append(node)
            stateful[task] = last + 1
            continue
        if REGISTRY[node.op].stateful:
            stage = stateful[task] = max(stage, stateful[task])
        groups[stage, node.device].append(node)
        last = max(last, stage)
        made.update((slot, (stage, node.device)) for slot in node.outputs)
    if missing := [slot for slot in graph.outputs if slot not in made]:
        raise InvalidArgumentError(f"the engine made a graph in which nothing gives the output {missing[0]}")
    return [groups[key] for key in sorted(groups, key=lambda key: key[0])]
