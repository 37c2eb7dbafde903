"""`fh.function`: trace once per signature, then run with one instruction per task."""

from __future__ import annotations

import functools
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any, Generic, ParamSpec, TypeVar, overload

from farhand.client.arrays.array import Array
from farhand.client.connection.topology import ALONE
from farhand.client.dispatch import placement, scope
from farhand.client.dispatch.run import run_op
from farhand.client.events import source_lines
from farhand.client.tracing import engines
from farhand.client.tracing.arguments import Arguments
from farhand.client.tracing.attributes import Names, run_watched
from farhand.client.tracing.contents import Contents
from farhand.client.tracing.graph import Graph
from farhand.client.tracing.plan import Plan
from farhand.client.tracing.replay import replay
from farhand.client.tracing.results import Call, Results
from farhand.client.tracing.trace import Trace
from farhand.client.values.value import Value
from farhand.ops.base import identity
from farhand.protos.errors import InvalidArgumentError

P = ParamSpec("P")
R = TypeVar("R")
MAX_TRACES = 64
MAX_VARIANTS = 16  # For one signature, by what the function found when it looked at its floats.
_NOTHING = Contents((), Names())


class _Traced:
    """The function for one signature."""

    def __init__(
        self, f: Callable[..., Any], name: str, engine: engines.Rewrite, arguments: Arguments, *, watch: bool
    ) -> None:
        self.trace = trace = Trace(name)
        self.watchers: list[weakref.ref[Any]] = []
        # By id, the objects in its signature, and the tensors and variables that it found in them.
        self.owners: set[int] = set()
        self.arrays: set[int] = set()
        self.variants: list[_Traced] = []  # Earlier traces of the same signature.
        with scope.overriding(trace=trace, records=(), holder=None):
            stand_ins = arguments.stand_ins(trace)
            self._results = Results(stand_ins)
            run = functools.partial(f, *stand_ins[0][0], **stand_ins[0][1])
            result, self.read, self.written = run_watched(run) if watch else (run(), Names(), set())
            self._results.finish(result)
        traced = trace.finish(self._results.outputs)
        self.graph = engine(traced)
        if not isinstance(self.graph, Graph) or (self.graph.inputs, len(self.graph.outputs)) != (
            traced.inputs,
            len(traced.outputs),
        ):
            raise InvalidArgumentError(
                "an engine must return a graph with the inputs and as many outputs as it was given"
            )
        self.plan = Plan(self.graph, {symbol.index for symbol, value in trace.constants.items() if value.is_code})

    def __call__(self, parts: list[Any], known: dict[Any, Any]) -> Any:
        trace, outputs = self.trace, self._results.outputs
        for symbol, feed in trace.feeds:
            known[symbol] = feed(known)
        if scope.mode.get().watched:
            replay(trace, known)
            values = [run_op(identity, [known[x]], {}, source_lines.here(), x.place.device)[0] for x in outputs]
        else:
            inputs = list(known.values())
            context = placement.context_of([value for value in inputs if type(value) is Value])
            values = self.plan.run(inputs, context, source_lines.here())
        return self._results.deliver(Call(parts, known, values))


class Function(Generic[P, R]):
    """What `fh.function` returns. Threads may share one; two that meet a new signature at once both trace it."""

    def __init__(self, f: Callable[P, R], engine: str) -> None:
        self._engine = engines.find(engine)
        if not callable(f):
            raise InvalidArgumentError(f"fh.function takes a function, not {f!r}")
        functools.update_wrapper(self, f, updated=())
        self._f, self._name = f, getattr(f, "__name__", type(f).__name__)
        self._traces: dict[Any, _Traced] = {}
        self._read = Names()  # By any of its traces.
        # For the latest calls under each scope, since every worker of a job needs a trace. None once it has warned.
        self._misses: dict[Any, deque[bool]] | None = {}

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """Runs the graph for these arguments, and traces it first if their signature is new."""
        mode = scope.mode.get()
        if mode.trace is not None or mode.bindings is not None:
            return self._f(*args, **kwargs)  # Its ops join the outer function's.
        arguments = Arguments(args, kwargs)
        traced, known = self._find(arguments)
        result: R = traced(arguments.parts, known)
        return result

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts without traces, since they hold the original's variables."""
        return {**vars(self), "_traces": {}, "_misses": {}}

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)

    def trace(self, *args: P.args, **kwargs: P.kwargs) -> Graph:
        """The graph that a call with these arguments runs."""
        return self._find(Arguments(args, kwargs))[0].graph

    def _find(self, arguments: Arguments) -> tuple[_Traced, dict[Any, Any]]:
        inputs, fixed = arguments.inputs, arguments.fixed
        context = placement.context_of([value for value in inputs if type(value) is Value])
        settings = None if context is None else (context.policy, context.default_device, context.client.name)
        head = arguments.signature, scope.mode.get().device, scope.mode.get().replica, settings
        if type(self._f) is not FunctionType:  # A bound method's object can change too.
            fixed.append(self._f)
        names = self._read
        contents = Contents(fixed, names) if fixed else _NOTHING
        latest = self._traces.get((head, contents.key))
        topology = ALONE if context is None else context.topology
        for traced in () if latest is None else (latest, *latest.variants):
            # A partial device name may have led to a task that has since left.
            if (known := traced.trace.admit(inputs)) is not None and all(map(topology.has, traced.plan.devices)):
                self._note(False)
                return traced, known
        self._note(True)
        traced = _Traced(self._f, self._name, self._engine, arguments, watch=contents.partial)
        self._read = self._read.joined(traced.read)
        fuller = contents if self._read == names else Contents(fixed, self._read)
        if fuller.attributes == contents.attributes:
            self._keep(traced, head, contents)
        elif fuller.attributes.isdisjoint(traced.written):  # Otherwise what it found there is no longer known.
            self._keep(traced, head, fuller)
        return traced, traced.trace.traced_with(inputs)

    def _keep(self, traced: _Traced, head: Any, contents: Contents) -> None:
        traces, key = self._traces, (head, contents.key)
        traced.watchers = [weakref.ref(thing, lambda _: traces.pop(key, None)) for thing in contents.objects]
        traced.owners = {id(thing) for thing in contents.objects if not isinstance(thing, Array)}
        traced.arrays = {id(thing) for thing in contents.objects if isinstance(thing, Array)}
        if (latest := traces.pop(key, None)) is not None:
            traced.variants, latest.variants = [latest, *latest.variants][: MAX_VARIANTS - 1], []
        for other, old in list(traces.items()):
            # It would keep alive a tensor that these objects have let go of.
            if old.owners and (other[0], old.owners) == (head, traced.owners) and not old.arrays <= traced.arrays:
                traces.pop(other, None)
        for oldest in list(traces)[: 1 - MAX_TRACES]:
            traces.pop(oldest, None)
        traces[key] = traced

    def _note(self, miss: bool) -> None:
        if (by_scope := self._misses) is None:
            return
        if (misses := by_scope.get(device := scope.mode.get().device)) is None:
            misses = by_scope[device] = deque(maxlen=10)
        misses.append(miss)
        if miss and sum(misses) >= 5:
            self._misses = None
            warnings.warn(
                f"{self._name} keeps retracing: {sum(misses)} times in its last {len(misses)} calls. Each new shape, "
                "dtype, device or Python value is a new trace, and so is a changed attribute. Pass changing numbers as "
                "float or tensor arguments, use ** or NumPy on them in place of math, and keep shapes fixed",
                stacklevel=4,
            )


class _Method(functools.partial[Any]):
    """A traced method, bound to its instance."""

    def trace(self, *args: Any, **kwargs: Any) -> Graph:
        assert isinstance(self.func, Function)
        return self.func.trace(*self.args, *args, **kwargs)


@overload
def function(f: Callable[P, R], *, engine: str = ...) -> Function[P, R]: ...
@overload
def function(*, engine: str = ...) -> Callable[[Callable[P, R]], Function[P, R]]: ...
def function(f: Callable[..., Any] | None = None, *, engine: str = "optimized") -> Any:
    """Traces `f` once per signature, and from then on runs its graph with one message per task.

    The signature is the arguments' nesting, shapes, dtypes and devices, their Python values other than floats, the
    attributes that it reads from them, and the device scope. A float counts only as far as Python looks at it.
    Captured tensors, variables and farhand generators are read at each call.
    """
    engines.find(engine)
    return functools.partial(Function, engine=engine) if f is None else Function(f, engine)
