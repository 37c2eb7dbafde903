"""A cluster and the faults that can be done to it. It is behind proxies, or `direct`, which lets it share memory."""

import contextlib
import time
from collections import defaultdict

import farhand as fh
from farhand.errors import CancelledError, InvalidArgumentError, StaleHandleError, UnavailableError

from support import TASK_0, TASK_1, TASK_2, wait_until

TASKS = (TASK_0, TASK_1, TASK_2)
FAILURE_TIMEOUT, LEASE = 2.0, 4.0
LOST = (StaleHandleError, UnavailableError)

# Each fault's weight, and the errors that it may cause on its task. Those with none must go unnoticed.
FAULTS = {
    "cut": (30, ()),
    "hangup": (8, ()),
    "delay": (6, ()),
    "stall": (6, ()),
    "hiccup": (6, ()),
    "cancel": (4, (CancelledError,)),
    "blackhole": (2, (UnavailableError,)),
    "freeze": (2, (UnavailableError,)),
    "expire": (1, LOST),
    "restart": (4, LOST),
    "replace": (3, LOST),
    "remove": (3, (*LOST, InvalidArgumentError)),
}
NEED_PROXIES = ("cut", "delay", "stall", "blackhole", "expire")


class Rig(contextlib.ExitStack):
    def __init__(self, direct):
        super().__init__()
        self.direct = direct
        self.cluster = self.enter_context(fh.LocalCluster({"worker": len(TASKS)}))
        self.proxies = {task: self._proxy(task) for task in TASKS}
        self.ctx = fh.connect(self._spec(), token=self.cluster.token, failure_timeout=FAILURE_TIMEOUT, lease=LEASE)
        self.enter_context(self.ctx)
        self.excuses = defaultdict(set)

    def explains(self, error, tasks):
        """Whether a fault of this round accounts for an error in work that touched these tasks."""
        blamed = tasks if error.task is None else tasks & {error.task}
        if isinstance(error, InvalidArgumentError) and "unknown device" not in str(error):
            return False
        return any(isinstance(error, tuple(self.excuses[task])) for task in blamed)

    def inject(self, fault, task):
        for affected in TASKS if fault == "cancel" else [task]:
            self.excuses[affected].update(FAULTS[fault][1])
        getattr(self, f"_{fault}")(task)

    def settle(self):
        for task in TASKS:
            wait_until(lambda task=task: self.ctx.is_alive(task))

    def _proxy(self, task):
        return self.enter_context(fh.testing.FaultProxy(self.cluster.address(task)))

    def _spec(self, without=None):
        address = self.cluster.address if self.direct else lambda task: self.proxies[task].address
        return {"worker": {index: address(task) for index, task in enumerate(TASKS) if task != without}}

    # A sleep below is the length of the fault.
    def _cut(self, task):
        self.proxies[task].cut()

    def _hangup(self, task):
        """Ends the session's stream from the client's side, whatever carries it."""
        if (call := self.ctx._inside.links[task]._call) is not None:
            call.cancel()

    def _delay(self, task):
        self.proxies[task].delay(0.02)
        time.sleep(0.1)
        self.proxies[task].cut()
        self.proxies[task].heal()

    def _stall(self, task):
        self._blackhole(task, 0.1)

    def _hiccup(self, task):
        self._freeze(task, 0.1)

    def _cancel(self, task):
        self.ctx.cancel()

    def _blackhole(self, task, seconds=FAILURE_TIMEOUT):
        self.proxies[task].blackhole()
        time.sleep(seconds)
        self.proxies[task].heal()
        self.settle()

    def _freeze(self, task, seconds=FAILURE_TIMEOUT):
        self.cluster.pause(task)
        time.sleep(seconds)
        self.cluster.resume(task)
        self.settle()

    def _expire(self, task):
        self.proxies[task].blackhole()
        self.proxies[task].cut()
        self._blackhole(task, LEASE + 0.3)

    def _restart(self, task):
        self.cluster.kill(task)
        self.cluster.restart(task)
        self.settle()

    def _replace(self, task):
        self.cluster.replace(task)
        old, self.proxies[task] = self.proxies[task], self._proxy(task)
        self.ctx.update_cluster(self._spec(), timeout=30)
        old.close()

    def _remove(self, task):
        self.ctx.update_cluster(self._spec(without=task))
        time.sleep(0.05)
        self.ctx.update_cluster(self._spec(), timeout=30)
