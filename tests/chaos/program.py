"""One thread's random program, run on farhand and on NumPy side by side. Integers keep the comparison exact."""

import contextlib
import operator
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

import farhand as fh

from chaos.rig import TASKS
from support import task_of

SIZES = (4, 4, 4, 4, 4, 4, 140, 140, 140, 600)  # Inline, in one chunk, and in several.
SLOTS = 4096
VIEWS = (lambda x: x.T, lambda x: x[::-1], lambda x: x[:, ::-1], lambda x: x[None][0])


@dataclass
class Pair:
    tensor: fh.Tensor
    model: np.ndarray
    tasks: set  # Those that its content has depended on in this round. A root and its views share the set.


@dataclass
class Tally:
    """A variable whose every update adds 1 to a slot of its own, so that a lost or repeated one shows."""

    variable: fh.Variable
    task: str
    slots: list = field(default_factory=list)  # For each, the tasks that its operand depended on, or None if refused.


def spanning(x, y, variable, slot, first, second):
    with fh.device(first):
        difference = (x - y).T
    with fh.device(second):
        variable.scatter_add(slot, fh.ones((), dtype=fh.int8))
        return difference * 3 + x


class Program:
    def __init__(self, rig, seed, patience):
        self.rig, self.random, self.patience = rig, random.Random(seed), patience
        self.pairs, self.tallies = [], []
        self.functions = [fh.function(spanning, engine=engine) for engine in ("graph", "optimized")]
        self.raised = set()  # The slots of traced calls that raised, before or after they queued their update.
        self.counts = Counter()

    def step(self):
        if len(self.pairs) < 3:
            return self.create()
        steps = {self.create: 2, self.compute: 8, self.copy: 3, self.view: 2, self.write: 4, self.update: 6}
        steps |= {self.drop: 1 + len(self.pairs) // 2, self.read: 2, self.read_tally: 1, self.call: 4}
        self.counts["steps"] += 1
        self.random.choices(list(steps), list(steps.values()))[0]()

    @contextlib.contextmanager
    def excusing(self, *task_sets):
        try:
            yield
        except fh.errors.Error as error:
            if not self.rig.explains(error, set().union(*task_sets)):
                raise
            self.counts["errors"] += 1

    def pick(self, like=None):
        return self.random.choice([p for p in self.pairs if like is None or p.model.shape == like.model.shape])

    def create(self):
        task, size = self.random.choice(TASKS), self.random.choice(SIZES)
        model = np.random.default_rng(self.random.getrandbits(32)).integers(-9, 9, (size, size))
        with self.excusing({task}):
            self.pairs.append(Pair(fh.asarray(model, device=task), model, {task}))

    def compute(self):
        x, task = self.pick(), self.random.choice(TASKS)
        y, scalar = self.pick(like=x), self.random.randrange(-5, 5)
        function = self.random.choice([operator.add, operator.sub, lambda a, b: a * scalar ^ b])
        tasks = x.tasks | y.tasks | {task}
        with self.excusing(tasks), fh.device(task):
            self.pairs.append(Pair(function(x.tensor, y.tensor), function(x.model, y.model), tasks))

    def call(self):
        """A traced function that spans up to four tasks, and updates a variable."""
        x, (first, second) = self.pick(), self.random.choices(TASKS, k=2)
        y, tally = self.pick(like=x), self.random.choice(self.tallies)
        tasks, slot = x.tasks | y.tasks | {first, second}, len(tally.slots)
        if slot == SLOTS:
            return
        tally.slots.append({second})
        with self.excusing(tasks, {tally.task}):
            self.raised.add((tally.task, slot))
            result = self.random.choice(self.functions)(
                x.tensor, y.tensor, tally.variable, np.asarray(slot), first, second
            )
            self.raised.remove((tally.task, slot))
            self.pairs.append(Pair(result, (x.model - y.model).T * 3 + x.model, tasks))

    def copy(self):
        x, task = self.pick(), self.random.choice(TASKS)
        with self.excusing(x.tasks, {task}):
            self.pairs.append(Pair(x.tensor.to_device(task), x.model.copy(), x.tasks | {task}))

    def view(self):
        x, function = self.pick(), self.random.choice(VIEWS)
        with self.excusing(x.tasks):
            self.pairs.append(Pair(function(x.tensor), function(x.model), x.tasks))

    def write(self):
        x = self.pick()
        y, (row, other) = self.pick(like=x), self.random.choices(range(4), k=2)
        whole = self.random.random() < 0.3
        with self.excusing(x.tasks, y.tasks):
            if whole:
                x.tensor += y.tensor
                x.model += y.model
            else:
                x.tensor[row] = y.tensor[other]
                x.model[row] = y.model[other].copy()  # NumPy itself garbles a row that is set from a crossing column.
            x.tasks |= y.tasks

    def drop(self):
        self.pairs.pop(self.random.randrange(len(self.pairs)))

    def update(self):
        tally, via = self.random.choice(self.tallies), self.random.choice([None, *TASKS])
        slot = len(tally.slots)
        if slot == SLOTS:
            return
        tally.slots.append(None)
        with self.excusing({tally.task, via}):
            tally.variable.scatter_add(slot, 1 if via is None else fh.ones((), dtype=fh.int8, device=via))
            tally.slots[slot] = set() if via is None else {via}

    def read(self, x=None):
        x = x or self.pick()
        with self.excusing(x.tasks):
            np.testing.assert_array_equal(x.tensor.numpy(self.patience), x.model, strict=True)
            self.counts["reads"] += 1
            return True

    def read_tally(self, tally=None):
        tally = tally or self.random.choice(self.tallies)
        with self.excusing({tally.task}, *filter(None, tally.slots)):
            counts = tally.variable.numpy(self.patience).tolist()
            for slot, tasks in enumerate(tally.slots):
                allowed = {0} if tasks is None else {0, 1} if self.may_have_failed(tally, slot) else {1}
                assert counts[slot] in allowed, f"update {slot} on {tally.task} was applied {counts[slot]} times"
            self.counts["reads"] += 1
            return True

    def may_have_failed(self, tally, slot):
        """An update with no remote operand is applied whatever happens to the connection, unless it is cancelled."""
        excuses = self.rig.excuses
        if (tally.task, slot) in self.raised:
            return True
        remote = tally.slots[slot] - {tally.task}
        return any(excuses[task] for task in remote) or fh.errors.CancelledError in excuses[tally.task]

    def begin_round(self):
        self.raised.clear()
        self.tallies = [Tally(fh.Variable(np.zeros(SLOTS, np.int8), device=task), task) for task in TASKS]
        fh.fetch([tally.variable for tally in self.tallies], self.patience)

    def audit(self):
        """With the faults over, checks all that is left, and keeps what is good as the next round's start."""
        self.pairs = [pair for pair in self.pairs if self.read(pair)]
        for pair in self.pairs:
            pair.tasks.intersection_update({task_of(pair.tensor)})
        for tally in self.tallies:
            lost = fh.errors.StaleHandleError in self.rig.excuses[tally.task]
            assert self.read_tally(tally) or lost, f"a variable on {tally.task} is still failing after sync"
        self.tallies = []
