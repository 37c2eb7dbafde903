"""Runs batches of ops against one context's store. It does no I/O, and one thread owns it."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from farhand.ops.base import REGISTRY, Op, identity
from farhand.ops.devices import ACCELERATORS, CPU, Accelerator, move, on_host
from farhand.ops.manipulation import concat
from farhand.protos import encoding, wire
from farhand.protos.errors import CancelledError, FailedInputError, Failure, InvalidArgumentError, NotFoundError
from farhand.protos.instructions import KINDS, Define, RunOp
from farhand.worker.execution.user_code import Kept
from farhand.worker.fusion import arrays, kernels
from farhand.worker.fusion.backlog import Backlog
from farhand.worker.fusion.node import Origin
from farhand.worker.monitoring.counters import Counters
from farhand.worker.monitoring.profile import Recorder, now
from farhand.worker.storage import promises, variables
from farhand.worker.storage.memory import held_alone, total_bytes
from farhand.worker.storage.spare import SPARE
from farhand.worker.storage.store import Store
from farhand.worker.storage.variables import TaskContext

UNKNOWN_OP = "this worker has no op named {!r}. Start it with --plugin, naming the module that registers it"
_SCALARS = (np.generic, bool, int, float, complex)
_DEFERRED = object()
_CARRY_VOTES = (identity, move)
_GENERAL, _ARRAY, _ARRAY_ARRAY, _ARRAY_SCALAR, _SCALAR_ARRAY, _FUSING = range(6)
_FORMS: dict[tuple[bool, ...], int] = {
    (False,): _ARRAY,
    (False, False): _ARRAY_ARRAY,
    (False, True): _ARRAY_SCALAR,
    (True, False): _SCALAR_ARRAY,
}


def settle(result: Any) -> Any:
    """NumPy gives scalars where the standard gives 0-d arrays."""
    return np.asarray(result) if isinstance(result, _SCALARS) else result


def bind(
    op: Op, attrs: dict[str, Any], owner: TaskContext, nbytes: int, quick: bool, device: str
) -> Callable[..., Any]:
    """The op as a function of its operands, with its results counted against the task's memory."""
    if device != CPU:
        return _bind_to(ACCELERATORS[device], op, attrs, owner)
    kernel = op.bind(owner if op.stateful else np, attrs)
    store, memory = owner.store, owner.task.memory
    if op.in_place or (memory.limit is None and (quick or op.view)):
        return kernel
    if memory.spills and op is concat and attrs["axis"] is not None and not quick:
        return functools.partial(memory.concat, **attrs)

    def counted(*operands: Any) -> Any:
        if nbytes:
            store.reserve(nbytes, at_once=True)
        result = kernel(*operands)
        if owner.task.is_client:  # It has no budget, and its threads take no lock.
            return result
        if isinstance(result, tuple | list):
            return [memory.track(settle(part)) for part in result]
        return memory.track(settle(result))

    return counted


def _bind_to(device: Accelerator, op: Op, attrs: dict[str, Any], owner: TaskContext) -> Callable[..., Any]:
    if op is move:
        return device.hold
    if not op.stateful:
        return lambda *operands: device.run(op, op.compute, operands, attrs)
    kernel = op.bind(owner, attrs)
    as_they_are = op.updates or op is variables.create or op in promises.PREPARING

    def run(*operands: Any) -> Any:
        # Variables hold an accelerator's arrays as they are. User code and files deal in NumPy's.
        result = kernel(*(operands if as_they_are else map(on_host, operands)))
        return device.hold(result) if isinstance(result, np.ndarray | np.generic) else result

    return run


def _refuse(problem: str, *operands: Any) -> None:
    raise InvalidArgumentError(problem)


class Step:
    """A call that the client has defined: an op with its attributes, ready to run."""

    __slots__ = ("form", "kernel", "name", "op", "overwrite", "quick", "run", "scalars", "tally", "target")

    def __init__(self, call: Define, owner: TaskContext, counters: Counters, reuses: int | None = None) -> None:
        """`reuses` is an operand whose buffer may take the result, at its last use."""
        self.op = op = REGISTRY.get(call.op)
        self.name, self.scalars = call.op if op is None else op.label, call.scalars
        self.tally = counters.tally("unknown" if op is None else self.name)  # Made-up names must not pile up.
        self.form, self.quick = _GENERAL, call.quick
        self.kernel: Callable[..., Any] | None = None  # For tiles, if it may be fused.
        self.target: int | None = None  # The operand that it may write to.
        self.overwrite: np.ufunc | None = None  # What then runs in place of `run`.
        if op is None:
            self.run: Callable[..., Any] = self._unknown
            return
        try:
            self.run = bind(op, encoding.unpack(call.attrs), owner, call.nbytes, call.quick, call.device)
        except Exception as error:
            self.run = functools.partial(_refuse, f"the attributes of {self.name} cannot be used on a worker: {error}")
            return
        if op.in_place and call.device == CPU:
            self.target = 0
        elif reuses is not None and isinstance(ufunc := getattr(np, self.name, None), np.ufunc):
            self.target, self.overwrite = reuses, ufunc
        else:
            self.form = _FORMS.get(self.scalars, _GENERAL)
        if call.nbytes * 8 >= arrays.MIN_BYTES and call.device == CPU and kernels.may_fuse(op):
            self.form, self.kernel = _FUSING, op.bind(np, encoding.unpack(call.attrs))

    def _unknown(self, *operands: Any) -> None:
        raise NotFoundError(UNKNOWN_OP.format(self.name))


class Executor:
    def __init__(self, owner: TaskContext, store: Store, counters: Counters) -> None:
        self.owner, self.store, self.counters = owner, store, counters
        self.handlers: dict[int, Callable[[Any], None]] = {wire.DEFINE: self._define}
        self.quick: set[int] = {wire.FREE, wire.PUT, wire.DESCRIBE}  # The codes that never take long.
        self.inner: Executor | None = None  # That of the traced function that is running.
        self.skipping = False  # Set from other threads, to cancel.
        self.stopped = False  # Likewise, when the session ends.
        self.recorder: Recorder | None = None  # While a profile is open.
        self.steps: dict[int, Step] = {}
        self.backlog = Backlog(store, counters)
        self.defers = False  # Whether the backlog may have ops of this loop's, and not just a pool's.
        self._faults = owner.task.faults
        self._batch: Sequence[Any] = ()
        self._cursor: Iterator[Any] = iter(())

    def run(self, batch: Sequence[Any]) -> None:
        """An op's failure goes to its outputs. What this raises is the client's breach of the protocol."""
        # The hot path: plain and repetitive, because each call or lookup here is paid per op. It reads `RunOp.flat`.
        store = self.store
        resident, absent, recyclable, free = store.resident, store.absent, store.recyclable, store.free
        # A fault is looked for once a batch. One that is armed later is not meant for work that was already issued.
        steps, ndarray, watched = self.steps, np.ndarray, self._faults.armed or SPARE.spent
        self._batch = batch
        self._cursor = cursor = iter(batch)
        for code, item in zip(cursor, cursor, strict=True):
            if code == -1:
                if recyclable or resident.pop(item, None) is None:  # `Store.free`, whose usual case is written out.
                    free(item)
            elif code < 0:
                if absent:
                    self.backlog.before(code)
                if self.recorder is None:
                    self.handlers[code](KINDS[code](*item))
                else:
                    self.recorder.time(self.handlers[code], KINDS[code](*item))
            else:
                step = steps[code]
                form = step.form
                try:
                    if absent or watched or self.skipping or self.recorder:
                        result = self._run_watched(step, RunOp.of(item))
                    elif form == 2:
                        result = step.run(resident[item[3]], resident[item[4]])
                    elif form == 3:
                        result = step.run(resident[item[3]], item[4])
                    elif form == 1:
                        result = step.run(resident[item[3]])
                    elif form == 4:
                        result = step.run(item[3], resident[item[4]])
                    elif form == 5:
                        result = self._run_watched(step, RunOp.of(item))
                    else:
                        result = self._run_general(step, item[3:], item[2])
                    if type(result) is ndarray and type(item[1]) is int:
                        step.tally.ran += 1.0
                        resident[item[1]] = result
                    elif result is not _DEFERRED:
                        step.tally.ran += 1.0
                        self._keep(item[1], result)
                except BaseException as error:  # A kernel's SystemExit is its own failure too.
                    self._fail(step, RunOp.of(item), error)
                result = None  # Or the array would not be held alone.
        self._batch = ()

    def upcoming(self) -> Iterator[int]:
        """The codes in the rest of the running batch."""
        batch = self._batch
        return map(batch.__getitem__, range(len(batch) - operator.length_hint(self._cursor), len(batch) - 1, 2))

    def activity(self) -> tuple[float, int]:
        """For any thread: about how many instructions of the running batch and deferred ops are left, and its site."""
        batch, (left, site) = self._batch, self.backlog.activity()
        if not 0 <= (at := len(batch) - operator.length_hint(self._cursor) - 2) < len(batch) - 1:
            return left, site
        with contextlib.suppress(LookupError, TypeError):  # The loop has yet to find that it is malformed.
            code, item = batch[at : at + 2]
            instruction = RunOp.of(item) if code >= 0 else KINDS[code](*item)
            site = site or operator.index(getattr(instruction, "site", 0))
        return left + (len(batch) - at) // 2, site if 0 <= site < 1 << 63 else 0

    def drops_copies(self) -> bool:
        """Whether a cancel ends the waits for copies. After its own vote, a task must hear the others'."""
        return self.skipping and (self.stopped or not self.owner.in_doubt)

    def give_room(self) -> None:
        """For when an allocation is about to be refused."""
        self.backlog.give_room()
        if self.inner is not None:
            self.inner.give_room()

    def put(self, handle: int, value: Any) -> None:
        if type(value) is Kept:
            self.quick.discard(wire.FREE)  # Freeing it runs the user's finalizers.
        self.store.put(handle, value)

    def clear(self) -> None:
        for held in (self.store, self.backlog, self.steps, self.handlers, self.owner.unseen):
            held.clear()

    def _define(self, call: Define) -> None:
        if not 0 <= call.slot < wire.CALL_SLOTS:
            raise ValueError(f"call slot {call.slot} is out of range")
        self.steps[call.slot] = Step(call, self.owner, self.counters)
        (self.quick.add if call.quick else self.quick.discard)(call.slot)

    def _inputs(self, step: Step, op: RunOp) -> list[Any]:
        return [self.store.get(given) for scalar, given in zip(step.scalars, op.operands, strict=True) if not scalar]

    def _run_watched(self, step: Step, op: RunOp) -> Any:
        """For when an input may be absent, memory is scarce, a fault is armed, or under a cancel or a profile.

        It gives `_DEFERRED` for an op that it has put off.
        """
        if step.kernel is not None and not (self.skipping or self.recorder) and self._defer(step, op):
            return _DEFERRED
        self.backlog.make_way(step.op, not step.quick)
        failure = next((value for value in self._inputs(step, op) if type(value) is Failure), None)
        if self.skipping and step.op is not promises.commit and (step.op not in _CARRY_VOTES or self.drops_copies()):
            raise cancelled()
        if failure is not None:
            raise FailedInputError(failure)
        if self._faults.armed:
            self._faults.before_op(step.name)
        began = now()
        try:
            result = self._run_general(step, op.operands, op.last_use)
            if SPARE.spent and step.target is None and step.op and not (step.op.view or step.op.stateful):
                SPARE.admit(total_bytes(result if isinstance(result, tuple | list) else [result]))
            return result
        finally:
            if self.recorder is not None:
                self.recorder.record("op", step.name, began, op.site)

    def _defer(self, step: Step, op: RunOp) -> bool:
        assert step.op is not None and step.kernel is not None and isinstance(op.outputs, int)
        backlog, pairs = self.backlog, list(zip(step.scalars, op.operands, strict=True))

        backlog.settle()
        operands = [x if scalar else backlog.node_of(x) or self.store.get(x) for scalar, x in pairs]
        if (node := arrays.node_for(step.op, step.kernel, operands)) is None or not backlog.admits(node.nbytes):
            return False
        if self._faults.armed:
            self._faults.before_op(step.name)
        handles = [x for scalar, x in pairs if not scalar]
        backlog.add(node, op.outputs, Origin(step.name, op.site, step.tally), handles)
        self.defers = True
        return True

    def _run_general(self, step: Step, given: Sequence[Any], last_use: int) -> Any:
        store, target = self.store, step.target
        operands = [x if scalar else store.resident[x] for scalar, x in zip(step.scalars, given, strict=True)]
        if target is None:
            return step.run(*operands)
        if step.overwrite is None:
            for index in range(1, len(operands)):
                if type(operands[index]) is np.ndarray and np.may_share_memory(operands[0], operands[index]):
                    operands[index] = operands[index].copy()
                    if last_use >> index & 1:  # Or this view would keep the target from being held alone.
                        store.put(given[index], operands[index])
        if not last_use >> target & 1:
            return self._write(step, operands)
        held = store.resident.pop(given[target], None) is not None  # `Store.taking`, which costs more than a small op.
        try:
            return self._write(step, operands)
        finally:
            if held:
                store.resident[given[target]] = operands[target]

    def _write(self, step: Step, operands: list[Any]) -> Any:
        if step.overwrite is None:
            self.owner.store.await_writable(operands)
            try:
                target = self.owner.store.writable(operands)
            except MemoryError as error:
                SPARE.spend_on(error)
                raise _RefusedError(error.with_traceback(None)) from None
            return step.run(target, *operands[1:])
        if held_alone(operands, step.target) or self.owner.store.is_alone(operands, step.target):
            return step.overwrite(*operands, out=operands[step.target or 0])
        return step.run(*operands)

    def _keep(self, outputs: int | tuple[int, ...], result: Any) -> None:
        if isinstance(outputs, int):
            self.put(outputs, settle(result))
        elif outputs:
            for handle, part in zip(outputs, result, strict=True):
                self.put(handle, settle(part))

    def _fail(self, step: Step, op: RunOp, error: BaseException) -> None:
        SPARE.spend_on(error)
        inputs = self._inputs(step, op)
        failure = next((value for value in inputs if isinstance(value, Failure)), None)
        if (
            step.op is not None
            and step.op.in_place
            and isinstance(op.outputs, int)
            and self._spare(step, op, error, inputs)
        ):
            return
        if failure is None:
            origin = ("", 0) if isinstance(error, CancelledError) else (step.name, op.site)
            failure = Failure.of(error, self.owner.task.name, *origin)
            step.tally.failed += not isinstance(error, CancelledError)
        if step.op is not None and step.op.updates and inputs:
            noted = self.owner.note_lost_update(inputs[0], failure)
            if type(inputs[0]) is Failure:  # The variable was never made. A read then reports the update as well.
                self.store.put(op.operands[0], noted)
        for handle in (op.outputs,) if isinstance(op.outputs, int) else op.outputs:
            self.store.put(handle, failure)

    def _spare(self, step: Step, op: RunOp, error: BaseException, inputs: list[Any]) -> bool:
        """Keeps the target of a write that had no room, or that follows such a write. Returns whether it did."""
        assert isinstance(op.outputs, int)
        if isinstance(error, _RefusedError):
            step.tally.failed += 1
            failure = Failure.of(error.args[0], self.owner.task.name, step.name, op.site)._replace(target=op.outputs)
            self.store.withhold(op.outputs, failure, inputs[0])
            return True
        if (kept := self.store.withheld(op.operands[0])) is None:
            return False
        if any(isinstance(x, Failure) and x != inputs[0] for x in inputs):
            return False  # What was to be written has failed for a reason of its own.
        self.store.withhold(op.outputs, inputs[0], kept)
        return True


class _RefusedError(Exception):
    """Carries the MemoryError of a write that has not touched its target."""


def cancelled() -> CancelledError:
    return CancelledError("the work was cancelled before it started")
