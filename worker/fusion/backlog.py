"""The ops that a session has put off, and the decisions on when they run and which of their results are stored.

A deferred op's handle is `absent` from the store until something asks for it. Then it runs in one sweep with all that
it is chained to. A result whose handle has been freed by then is never stored. Nor, for a moment, is a cheap one that
the sweep has used and that nothing else has asked for: it *lingers*, since such a name is usually about to be dropped.
Every op runs at least once, wanted or not.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from farhand.ops.base import Op
from farhand.protos import wire
from farhand.protos.errors import Error, Failure
from farhand.worker.fusion.buffers import Buffers
from farhand.worker.fusion.node import Kind, Node, Origin
from farhand.worker.fusion.sweep import Sweep
from farhand.worker.monitoring.counters import Counters
from farhand.worker.storage.spare import SPARE
from farhand.worker.storage.store import Store

BUSY = -1  # This handle is absent while the backlog has anything, which keeps the hot loop and the event loop away.
_MAX_NODES = 256
_WAIT, _LINGER = 0.01, 0.1  # How long an idle session waits for the rest of a chain, and for the last frees.
_SLACK = 16 * wire.MIB  # Under a memory limit, nothing waits unless there is this much room besides.
_GROWTH = 64 * wire.MIB  # Without one, nothing waits once the task has grown by this and by two results.
_REGRET = 16  # How often a line's result is stored, after one that lingered was wanted again.
_MAX_REGRETS = 4096
_OWN_WAY = frozenset({wire.DEFINE, wire.RELEASE, wire.RUN_ON_POOL, wire.QUERY})
_PASSING = frozenset({wire.PUT, wire.ADOPT, wire.FETCH, wire.DESCRIBE})  # These force only what they read.
_RUNS_CODE = ("once", "map", "load", "save")


@dataclass(slots=True)
class Demand:
    """What the store calls for a deferred value."""

    backlog: Backlog
    node: Node

    def __call__(self) -> None:
        self.backlog.force(self.node)


class Backlog:
    """It belongs to the session's thread."""

    def __init__(self, store: Store, counters: Counters) -> None:
        self._counters = counters
        self._store, self._absent, self._buffers = store, store.absent, Buffers(store)
        self._fresh: dict[Node, None] = {}  # Those that have never run, in program order.
        self._owed: deque[Callable[[], object]] = deque()  # The ends of sinks' ops, and what must follow them.
        self._is_settling = False
        self._sweeping: Sweep | None = None
        self._least_used, self._largest = math.inf, 0  # The task's bytes and an op's, since all was last finished.
        self._regrets: dict[tuple[str, int], int] = {}
        self._active_at = 0.0
        self.seconds = 0.0  # Spent in sweeps.

    @property
    def has_work(self) -> bool:
        return BUSY in self._absent and bool(self._fresh or self._owed or self._live())

    def patience(self) -> float | None:
        """How long an idle session may wait before it must `rest`."""
        if BUSY not in self._absent:
            return None
        return min(_WAIT if self._fresh or self._owed else _LINGER, self._active_at + _LINGER - time.monotonic())

    def activity(self) -> tuple[float, int]:
        """For any thread: how many ops are left, and the site of the sweep that is running."""
        left, site = (0.0, 0) if (sweep := self._sweeping) is None else sweep.activity()
        return left + len(self._fresh), site

    def node_of(self, handle: int) -> Node | None:
        demand = self._absent.get(handle)
        return demand.node if type(demand) is Demand else None

    def admits(self, nbytes: int) -> bool:
        """Whether an op that takes so many bytes may wait. One that could be refused them must be so at its place."""
        if len(self._fresh) + len(self._owed) >= _MAX_NODES or len(self._absent) > 2 * _MAX_NODES:
            self.finish()
        memory = self._store.memory
        if not memory.is_strict:
            # Nodes keep their inputs, and any copies that were made for them, long after the program has let go.
            used = memory.used + memory.spilled
            self._least_used, self._largest = min(self._least_used, used), max(self._largest, nbytes)
            if used - self._least_used > _GROWTH + 2 * self._largest:
                self.finish(regrets=False)
        elif memory.shortfall(nbytes + _SLACK):
            for node in [node for node in self._fresh if not self._is_live(node)]:
                node.room = None
        return not SPARE.spent and memory.could_hold(nbytes) and not memory.shortfall(nbytes + _SLACK)

    def add(self, node: Node, handle: int, origin: Origin, operands: Iterable[Any]) -> None:
        """`operands` are the handles of the op's arrays. It raises if the result has no room."""
        store = self._store
        if store.memory.is_strict and node.nbytes:
            try:
                node.room = store.memory.stand_in(node.nbytes)
            except (Error, MemoryError):
                self.settle()
                raise
        node.handle, node.origin = handle, origin
        node.held = [x for x in operands if getattr(store.resident.get(x), "nbytes", 0) >= wire.MIB]
        self._absent[handle] = Demand(self, node)
        self._note(node)

    def owe(self, sink: Node, outputs: Sequence[int], conclude: Callable[[], object]) -> None:
        """`conclude` ends the sink's op and puts its outputs, which may take the other tasks."""

        def pay() -> None:
            freed = [handle for handle in outputs if not self._store.arrived(handle)]
            conclude()
            for handle in freed:
                self._store.free(handle)

        self._store.expect(outputs, self.settle)
        self._owed.append(pay)
        self._note(sink)

    def then(self, call: Callable[[], object]) -> None:
        """Makes the call once all that is owed so far has been settled."""
        if self._owed:
            self._owed.append(call)
        else:
            call()

    def settle(self) -> None:
        """Ends the sinks' ops. It comes before anything else that may talk or wait, so all tasks talk in one order."""
        if self._owed and not self._is_settling:
            self._is_settling = True
            try:
                while sinks := [node for node in self._fresh if node.kind is Kind.SINK]:
                    self._run([sink for sink in sinks if sink.cuts == sinks[0].cuts])
                while self._owed:
                    self._owed.popleft()()
            finally:
                self._is_settling, self._active_at = False, time.monotonic()

    def force(self, node: Node) -> None:
        """Afterwards it has its value or its error, and so has its handle."""
        if not node.is_done and not (node.kind is Kind.SINK and node.has_run):
            self._run([node])

    def make_way(self, op: Op | None, is_large: bool) -> None:
        """For an op that runs at once: it must not copy, or be refused, because of what deferred ones hold."""
        if BUSY not in self._absent:
            return
        self.settle()
        if op is None or op.view:
            if op is not None and op.pattern == "reshape" and is_large:  # It may copy, and that is not counted.
                self._let_go(())
            return
        memory = self._store.memory
        if op.pattern in _RUNS_CODE or memory.shortfall(_SLACK) or (is_large and memory.is_strict):
            self.rest()
        elif is_large and (op.in_place or op.updates):
            self.finish()
        elif is_large:
            self._let_go(())
            self._buffers.drop_spare()

    def give_room(self) -> None:
        """Lets go of the memory that would be free if no op had been put off. It may come in the middle of an op."""
        if BUSY in self._absent and self._sweeping is None:
            self.finish(regrets=False)
            self._buffers.drop_spare()

    def before(self, code: int) -> None:
        """`make_way`, for an instruction that is not an op."""
        if code in _OWN_WAY or BUSY not in self._absent:
            return
        if self._store.memory.is_strict and (code not in _PASSING or self._store.memory.shortfall(_SLACK)):
            self.rest()
        elif code in _PASSING:
            self.settle()
        else:
            self.finish(regrets=False)

    def finish(self, *, regrets: bool = True) -> None:
        """Runs all that has been put off, and stores all that has a handle."""
        if BUSY in self._absent:
            self.settle()
            while node := next(iter(self._fresh), None):
                self._run([node], lingers=False, regrets=regrets)
            for node in reversed(self._live()):
                if not node.is_done:
                    self._run([node], lingers=False, regrets=regrets)
        self._least_used, self._largest = math.inf, 0

    def rest(self, *, regrets: bool = False) -> None:
        """The same, and then it holds nothing. That is its last step, so the event loop may take over at once."""
        self.finish(regrets=regrets)
        self._buffers.clear()
        self._absent.pop(BUSY, None)

    def clear(self) -> None:
        self._fresh.clear()
        self._owed.clear()
        self._buffers.clear()

    def _note(self, node: Node) -> None:
        self._fresh[node], self._active_at = None, time.monotonic()
        self._absent[BUSY] = self.rest

    def _live(self) -> list[Node]:
        return [demand.node for demand in self._absent.values() if type(demand) is Demand]

    def _is_live(self, node: Node) -> bool:
        return type(demand := self._absent.get(node.handle)) is Demand and demand.node is node  # type: ignore[arg-type]

    def _holds_freed(self, node: Node) -> bool:
        """Whether its own inputs keep memory that would otherwise be free."""
        done = [x.handle for x in node.inputs if type(x) is Node and x.is_done]
        return any(handle not in self._store.resident for handle in (*node.held, *done))

    def _let_go(self, besides: Collection[Node]) -> None:
        """Runs the nodes that keep freed memory alive, so that it cannot pile up."""
        others = [node for node in (*self._live(), *self._fresh) if node not in besides and node.kind is not Kind.SINK]
        holding: set[Node] = set()
        for node in _with_inputs(others):
            if self._holds_freed(node) or any(type(x) is Node and x in holding for x in node.inputs):
                holding.add(node)
        for node in others:
            if node in holding and not node.is_done and (node in self._fresh or self._is_live(node)):
                self._run([node], lingers=False, regrets=False)

    def _group(self, targets: Sequence[Node]) -> list[Node]:
        """These, what they need, and every fresh node that is chained to any of that. Inputs come before their ops."""
        group, size = _with_inputs(targets), 0
        while size != len(group):
            size = len(group)
            for node in self._fresh:
                if node not in group and any(type(x) is Node and x in group for x in node.inputs):
                    _with_inputs([node], group)
        return list(group)

    def _to_store(self, group: Sequence[Node], targets: Sequence[Node], lingers: bool) -> set[Node]:
        stored = {node for node in targets if node.kind is not Kind.SINK and node.handle is None}
        stored.update(filter(self._is_live, targets))
        kept = [node for node in group if self._is_live(node)]
        if not lingers or not kept:
            stored.update(kept)
        else:
            used = {x for node in group for x in node.inputs if type(x) is Node}
            dear: set[Node] = set()  # Those that are not stored, and that should not be computed again.
            for node in group:
                is_dear = node.is_dear or node.has_run or self._holds_freed(node)
                is_dear = is_dear or any(type(x) is Node and x in dear for x in node.inputs)
                if node in kept and (is_dear or node not in used or self._is_regretted(node)):
                    stored.add(node)
                elif is_dear and node not in stored:
                    dear.add(node)
        for node in reversed(group):
            if node.kind is Kind.VIEW and node in stored:
                stored.add(node.inputs[0])
        return stored

    def _is_regretted(self, node: Node) -> bool:
        if (count := self._regrets.pop(node.origin[:2], 0)) > 1:
            self._regrets[node.origin[:2]] = count - 1
        return count > 0

    def _run(self, targets: Sequence[Node], *, lingers: bool = True, regrets: bool = True) -> None:
        group = self._group(targets)
        stored = self._to_store(group, targets, lingers)
        if stored and lingers and BUSY in self._absent:
            self._let_go(set(group))
            group = self._group([node for node in targets if not node.is_done])
            if not (group := [node for node in group if node.kind is not Kind.SINK or not node.has_run]):
                return
        began = time.monotonic()
        if regrets and len(self._regrets) < _MAX_REGRETS:
            self._regrets |= {node.origin[:2]: _REGRET for node in group if node.has_run and self._is_live(node)}
        for node in group:
            self._fresh.pop(node, None)
            if not self._is_live(node):
                node.room = None
        if (error := self._sweep(group, stored)) is None:
            self._counters.fused_ops += sum([x.kind not in (Kind.SINK, Kind.VIEW) and x not in stored for x in group])
            for node in group:
                self._deliver(node)
        else:
            del stored
            self._run_singly(group, error)
        self._active_at = time.monotonic()
        self.seconds += self._active_at - began

    def _run_singly(self, nodes: list[Node], error: BaseException) -> None:
        """After a sweep has failed, finds out whose failure that is, as running them in turn would have.

        It empties the list as it goes, so that each result is freed after its last use.
        """
        is_known = len(nodes) == 1
        while nodes:
            node = nodes.pop(0)
            node.error = next((x.error for x in node.inputs if type(x) is Node and x.error is not None), None)
            if node.error is None:
                node.error = error if is_known else self._sweep([node], [node] * (node.kind is not Kind.SINK))
            if node.error is not None:
                node.inputs, node.room = (), None
                if isinstance(node.error, BaseException) and node.handle is not None:
                    node.error = Failure.of(node.error, self._store.task.name, node.origin.op, node.origin.site)
                    node.origin.tally.failed += 1
                    node.origin.report(node.error)
            self._deliver(node)

    def _sweep(self, group: Sequence[Node], stored: Any) -> BaseException | None:
        try:
            self._sweeping = Sweep(group, stored, self._store, self._buffers)
            self._sweeping.run()
        except BaseException as error:  # A kernel's SystemExit is its own failure too.
            SPARE.spend_on(error)
            self._buffers.clear()
            return error.with_traceback(None)
        finally:
            self._sweeping = None
        return None

    def _deliver(self, node: Node) -> None:
        if node.handle is not None and not node.is_counted:
            node.origin.tally.ran += node.error is None
            node.is_counted = True
        if node.kind is Kind.SINK:
            node.inputs = ()
        elif node.is_done and node.handle is not None and self._is_live(node):
            store = self._store
            store.put(node.handle, node.value if node.error is None else node.error)
            del self._absent[node.handle]
            if BUSY in self._absent and store.memory.limit is None and node.nbytes:
                store.recyclable.add(node.handle)


def _with_inputs(nodes: Iterable[Node], found: dict[Node, None] | None = None) -> dict[Node, None]:
    """Adds these to what has been found, each after whichever of its inputs are not done."""
    found = {} if found is None else found
    for node in nodes:
        path = [node]
        while path:
            for x in path[-1].inputs:
                if type(x) is Node and x not in found and not x.is_done:
                    path.append(x)
                    break
            else:
                found[path.pop()] = None
    return found
