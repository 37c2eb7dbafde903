"""A worker's store, with no process or socket: what it counts."""

import numpy as np

from farhand.ops.devices import CPU
from farhand.protos import encoding, wire
from farhand.protos.instructions import Define, RunOp
from farhand.worker.execution.executor import Executor
from farhand.worker.monitoring.counters import Counters
from farhand.worker.storage.memory import Memory
from farhand.worker.storage.task import Task
from farhand.worker.storage.variables import TaskContext

from support import TASK_0

MIB = wire.MIB


def executor():
    owner = TaskContext(Task(TASK_0, Memory()))
    return Executor(owner, owner.store, Counters())


def ramp():
    return np.arange(MIB // 8, dtype=float)


def put(store, handle, array):
    store.reserve(array.nbytes)
    store.put(handle, store.memory.track(array))


def add(executor, output, x, y):
    call = Define(0, "add", encoding.pack({}), (False, False), MIB, False, CPU)
    executor.run([wire.DEFINE, call, 0, RunOp(0, output, 0, (x, y)).flat()])


def test_bytes_are_counted_with_no_limit_and_until_the_last_view_goes():
    runner = executor()
    store = runner.store
    put(store, 1, ramp())
    add(runner, 2, 1, 1)
    store.put(3, store.get(2)[::2])
    assert store.memory.used == 2 * MIB
    store.free(1)
    store.free(2)
    assert store.memory.used == MIB
    store.free(3)
    assert store.memory.used == 0
