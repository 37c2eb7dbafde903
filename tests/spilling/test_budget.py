"""A budget that spills, with no process or socket."""

import itertools
import mmap
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import farhand as fh
from farhand.protos.instructions import RunOp
from farhand.worker.sessions.recency import Recency
from farhand.worker.storage.memory import held_alone
from farhand.worker.storage.pages import Disk
from farhand.worker.storage.spill import SpillingMemory
from farhand.worker.storage.task import Task
from farhand.worker.storage.variables import Cell, Handle, TaskContext

from support import TASK_0

MIB = 1 << 20


@pytest.fixture
def task(tmp_path):
    task = Task(TASK_0, SpillingMemory(6 * MIB, str(tmp_path)))
    yield task
    task.memory.tenants.clear()
    task.shared.clear()


def session(task):
    store = TaskContext(task).store
    task.memory.tenants.add(recency := Recency(store))
    return store, recency


def ramp(start=0):
    return np.arange(start, start + MIB // 8, dtype=float)


def fill(store, recency, handles):
    for handle in handles:
        with recency.running([0, RunOp(0, handle, 0, ()).flat()]):
            store.put(handle, store.memory.track(ramp(handle)))


def is_on_disk(array):
    """By the kernel's own account of the array's middle."""
    address = array.__array_interface__["data"][0] + mmap.PAGESIZE
    with open("/proc/self/maps") as lines:
        for span, permissions, *_ in map(str.split, lines):
            start, stop = (int(end, 16) for end in span.split("-"))
            if start <= address < stop:
                return permissions.endswith("s")
    raise AssertionError("it is not mapped")


def test_the_coldest_go_first_and_what_the_batch_needs_stays(task):
    store, recency = session(task)
    fill(store, recency, [1, 2, 3, 4])
    assert task.memory.spilled == 0
    with recency.running([0, RunOp(0, 5, 0, ()).flat(), 0, RunOp(0, 6, 0, (1,)).flat()]):
        store.put(5, task.memory.track(ramp(5)))
    assert [handle for handle, array in store.resident.items() if is_on_disk(array)] == [2, 3]
    assert task.memory.used == 3 * MIB
    for handle in range(1, 6):
        np.testing.assert_array_equal(store.get(handle), ramp(handle))


def test_views_pins_and_writes_notice_nothing(task, tmp_path):
    store, recency = session(task)
    fill(store, recency, [0])
    view = store.get(0).reshape(256, 512).T[::-3, 5:]
    store.pin(100, [store.get(0)[1:]])
    fill(store, recency, range(1, 9))
    assert is_on_disk(store.get(0))
    store.get(0)[...] += 1
    task.memory._disk.unmap_pages()
    np.testing.assert_array_equal(view, ramp(1).reshape(256, 512).T[::-3, 5:])
    np.testing.assert_array_equal(store.pinned(100)[0], ramp(1)[1:])
    assert not list(tmp_path.iterdir())
    del view
    store.clear()
    assert (task.memory.used, task.memory.spilled) == (0, 0)
    with open("/proc/self/maps") as lines:
        assert str(tmp_path) not in lines.read()


def test_an_array_that_is_made_on_disk_is_written_in_place(task):
    box = [task.memory.allocate((1024, 1024), np.dtype(float))]
    assert is_on_disk(box[0])
    assert held_alone(box)
    view = box[0][1:]
    assert not held_alone(box)
    del view
    box[0] = box[0].T
    assert held_alone(box)
    box[0][...] = np.arange(1024)
    copy = task.memory.copy(box[0])
    assert (copy.strides, is_on_disk(copy), (copy == np.arange(1024)).all()) == (box[0].strides, True, True)


@pytest.mark.parametrize("writer", ["session", "variable"])
def test_what_another_thread_may_be_writing_stays_where_it_is(task, writer):
    other, others = session(task)
    fill(other, others, [1, 2, 3, 4])
    array = other.get(1)
    other.put(1, Handle(cell := Cell(array, "", "shared"), None))
    store, recency = session(task)
    with others.working if writer == "session" else cell.lock:
        thread = threading.Thread(target=fill, args=(store, recency, range(9)))
        thread.start()
        thread.join()
    assert (len(store.resident), is_on_disk(array), is_on_disk(other.get(2))) == (9, False, writer == "variable")
    fill(store, recency, range(9, 18))
    assert is_on_disk(array)


def test_a_full_disk_leaves_the_whole_limit_and_takes_second_copies_first(task, monkeypatch):
    class Copies(list):
        def arrays(self):
            return list(self)

        def shed(self):
            return bool([self.pop() for _ in list(self)])

    monkeypatch.setattr(Disk, "room", 0)
    task.memory.reserves.add(type("Reserve", (Copies,), {"__hash__": object.__hash__})([task.memory.track(ramp())]))
    store, recency = session(task)
    fill(store, recency, range(6))
    with pytest.raises(fh.errors.ResourceExhaustedError, match=r"cannot spill to .*No space left.*--spill-dir"):
        fill(store, recency, [6])
    np.testing.assert_array_equal(store.get(5), ramp(5))


def test_small_arrays_push_large_ones_out_and_are_refused_past_the_limit(task):
    store, recency = session(task)
    fill(store, recency, range(4))
    small = [task.memory.track(np.ones(4096)) for _ in range(192)]
    assert (task.memory.used, all(map(is_on_disk, store.resident.values()))) == (6 * MIB, True)
    with pytest.raises(fh.errors.ResourceExhaustedError, match="never move"):
        small.append(task.memory.track(np.ones(1)))


def test_shared_variables_move_when_no_session_has_them_open(task):
    for number in range(4):
        task.shared["", str(number)] = Cell(task.memory.track(ramp(number)), "", str(number))
    session(task)
    small = [task.memory.track(np.ones(4096)) for _ in range(192)]
    assert task.memory.used == len(small) * small[0].nbytes
    for number, cell in enumerate(task.shared.values()):
        np.testing.assert_array_equal(cell.box[0], ramp(number))


def test_arrays_on_their_way_leave_room_for_small_ones(task):
    session(task)
    coming = [task.memory.allocate((MIB,), np.dtype(np.uint8)) for _ in range(8)]
    small = task.memory.track(np.ones(4096))
    assert task.memory.used + task.memory.spilled == len(coming) * MIB + small.nbytes


def test_a_small_arrival_is_not_refused_while_its_session_works(task):
    store, recency = session(task)
    fill(store, recency, range(4))
    small = [task.memory.track(np.ones(4096)) for _ in range(64)]
    with recency.working, ThreadPoolExecutor(1) as arrivals:
        small.append(arrivals.submit(task.memory.allocate, (4096,), np.dtype(float)).result())
    small.append(task.memory.track(np.ones(4096)))
    assert task.memory.used <= 6 * MIB


def test_an_idle_session_does_not_raise_the_limit(task):
    session(task), session(task)
    small = [task.memory.track(np.ones(4096)) for _ in range(192)]
    with pytest.raises(fh.errors.ResourceExhaustedError, match="never move"):
        small.append(task.memory.track(np.ones(1)))


@pytest.mark.parametrize("nbytes", [MIB // 32, MIB, 8 * MIB])
def test_a_buffer_that_two_sessions_read_at_once_is_counted_once(task, monkeypatch, nbytes):
    """As a shared variable's is, after a slice has been assigned to it."""
    both, is_new, seen = threading.Barrier(2), task.memory._is_new, threading.local()

    def in_step(buffer):
        found = is_new(buffer)
        if not vars(seen):
            seen.before = both.wait()
        return found

    monkeypatch.setattr(task.memory, "_is_new", in_step)
    box = [np.ones(nbytes, np.uint8)]
    with ThreadPoolExecutor(2) as sessions:
        assert list(sessions.map(lambda _: task.memory.track(box[0]).sum(), range(2))) == [nbytes] * 2
    assert (task.memory.used + task.memory.spilled, weakref.getweakrefcount(box[0]) <= 2) == (
        pytest.approx(nbytes, abs=mmap.PAGESIZE),
        True,
    )
    box.clear()
    assert (task.memory.used, task.memory.spilled) == (0, 0)


def test_a_restore_may_overdraw_when_the_disk_is_full(task, monkeypatch):
    monkeypatch.setattr(Disk, "room", 0)
    with task.memory.overdrawing(True):
        held = [task.memory.track(ramp()) for _ in range(7)] + [task.memory.allocate((MIB,), np.dtype(np.uint8))]
    assert task.memory.used == len(held) * MIB


MAPPINGS = """
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import numpy as np
from farhand.worker.storage.pages import Disk

def growth():
    disk, before, arrays, between = Disk(sys.argv[1]), Path("/proc/self/maps").read_text().count("\\n"), [], []
    for _ in range(200):
        arrays.append(np.ones(9000))
        between.append(np.ones(2000))
        disk.take(arrays[-1])
    arrays.clear()
    return Path("/proc/self/maps").read_text().count("\\n") - before

print(growth(), ThreadPoolExecutor(1).submit(growth).result())
"""


def test_arrays_that_have_been_on_disk_leave_no_mappings_behind(tmp_path):
    """A process may have only so many, and then malloc fails. The first thread's heap is unlike the others'.

    It takes a new process, since a heap that once held a large array keeps NumPy's advice, and so does not merge.
    """
    first, other = map(int, subprocess.check_output([sys.executable, "-c", MAPPINGS, tmp_path]).split())
    assert first < 100 and other < 100


class Copies:
    """A reserve of one array on disk. With it, the disk is full."""

    def __init__(self, memory, monkeypatch):
        self.held = [memory.allocate((8 * MIB,), np.dtype(np.uint8))]
        memory.reserves.add(self)
        monkeypatch.setattr(Disk, "room", property(lambda disk: 0 if self.held else 8 * MIB))

    def arrays(self):
        return list(self.held)

    def shed(self):
        return bool([self.held.pop() for _ in self.arrays()])


@pytest.mark.parametrize("need", ["small", "large", "announced"])
@pytest.mark.parametrize("holder", ["itself", "a neighbour"])
def test_second_copies_on_a_full_disk_give_way(task, tmp_path, monkeypatch, holder, need):
    copies = Copies(task.memory if holder == "itself" else SpillingMemory(6 * MIB, str(tmp_path)), monkeypatch)
    store, recency = session(task)
    try:
        fill(store, recency, range(6))
        assert copies.held
        if need == "announced":
            store.reserve(7 * MIB)
        else:
            task.memory.track(np.ones(1) if need == "small" else ramp())
        assert not copies.held
    finally:
        copies.shed()
        store.clear()


def test_what_the_disk_could_never_hold_is_refused_ahead_and_costs_no_copies(task, monkeypatch):
    copies = Copies(task.memory, monkeypatch)
    with pytest.raises(fh.errors.ResourceExhaustedError, match="cannot spill to"):
        task.memory.check(1 << 60)
    assert copies.shed()


def test_a_refusal_keeps_nothing_of_the_op_alive(task, monkeypatch):
    def op():
        first = task.memory.allocate((8 * MIB,), np.dtype(np.uint8))
        monkeypatch.setattr(Disk, "room", 0)
        try:
            task.memory.allocate(first.shape, first.dtype)
        except MemoryError as error:
            return error.with_traceback(None)

    error = op()
    assert (type(error), task.memory.spilled) == (fh.errors.ResourceExhaustedError, 0)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize("orders", list(itertools.combinations_with_replacement([(0, 1, 2), (2, 1, 0), (1, 2, 0)], 2)))
def test_a_concat_on_disk_lies_as_numpys_does(task, orders, axis):
    cube = np.arange(40**3).reshape(40, 40, 40)
    arrays = [cube.astype(kind).transpose(order) for kind, order in zip(("i2", "f4"), orders, strict=True)]
    arrays += [arrays[0][::-1], arrays[1].take([], axis), arrays[1].take([3], axis)]
    found, expected = task.memory.concat(*arrays, axis=axis), np.concat(arrays, axis)
    assert (found.strides, found.dtype, found.tolist()) == (expected.strides, expected.dtype, expected.tolist())
    with pytest.raises(ValueError, match="must match exactly"):
        task.memory.concat(cube, cube[:3, :3, :3], axis=axis)
