"""One cluster's faults. Each program has a twin on a pool of one task that is left alone, and must give its bits."""

import faulthandler
import gc
import itertools
import random
import sys
import threading
import time
import warnings
from collections import Counter
from unittest import mock

import farhand as fh
from farhand.client.pool.tasks import Tasks
from farhand.cluster.launch.local import ended_tasks
from farhand.errors import StaleHandleError, TaskLostError, UnavailableError

from pool_chaos.program import Program
from programs.run import DifferenceError, check
from support import CLIENT, wait_until

WORKERS, FAILURE_TIMEOUT, PATIENCE = 3, 2, 120
BEYOND = ("client cut off from all", "two frozen", "two killed")
CHANGES = ("joined, and another removed", "replaced", "preempted", "drained")


class Run:
    def __init__(self, seed, cluster, ctx, calm):
        self.seed, self.cluster, self.ctx, self.calm = seed, cluster, ctx, calm
        self.tasks = [f"/job:worker/replica:0/task:{index}" for index in range(WORKERS)]
        self.counts, self.failures, self.stop = Counter(), [], threading.Event()
        self.excused = ()  # The errors that the present fault may cause.
        self.laps = Counter()  # For each thread, how often it has begun something new.
        self.deaths = 0  # Of two tasks at once.

    def long_programs(self):
        for seed in itertools.count(self.seed * 100_000):
            deaths = self.deaths - (StaleHandleError in self.excused)
            try:
                self._long_program(seed)
            except StaleHandleError:
                if deaths == self.deaths:
                    raise
                self.counts["stale"] += 1
            if self.stop.is_set():
                return

    def _long_program(self, seed):
        program, twin = self._patiently(lambda: Program(seed, self.ctx)), Program(seed, self.calm)
        for index in range(150):
            self._patiently(lambda: program.is_spoilt or program.step())
            if program.is_spoilt or self.stop.is_set():
                return
            twin.step()
            self.counts["steps"] += 1
            if index % 10 == 9:
                found = self._patiently(lambda: fh.fetch(program.state(), timeout=PATIENCE))
                for name, expected in fh.fetch(twin.state()).items():
                    assert found[name].tobytes() == expected.tobytes(), f"{name} differs at step {index} of {seed}"
                self.counts["comparisons"] += 1
                self.laps["long"] += 1
                time.sleep(0.05)  # Faults should also land on an idle pool.

    def _patiently(self, attempt):
        while True:
            try:
                return attempt()
            except UnavailableError:
                if UnavailableError not in self.excused:
                    raise
                self.counts["unavailable"] += 1
                time.sleep(0.05)

    def short_programs(self):
        def names(draw):
            pools = [self.ctx.pool(split_bytes=0, blocks=blocks) for blocks in (5, None)]
            return {"new": lambda x: fh.asarray(x, device=pools[0]), "moved": lambda x: x.to_device(draw.choice(pools))}

        for seed in itertools.count(self.seed * 500):
            try:
                check(seed % 20_000, names)
                self.counts["short programs"] += 1
            except DifferenceError as error:
                if not isinstance(error.__cause__, self.excused):
                    raise
            self.laps["short"] += 1
            if self.stop.wait(0.1):
                return

    def go_beyond(self, kind, draw):
        cluster, pair = self.cluster, draw.sample(self.tasks, 2)
        self.excused = (UnavailableError, StaleHandleError) if kind == "two killed" else (UnavailableError,)
        self.deaths += kind == "two killed"
        for task in self.tasks if kind == BEYOND[0] else pair:
            {BEYOND[0]: lambda task: cluster.partition(task, CLIENT), BEYOND[1]: cluster.pause}.get(kind, cluster.kill)(
                task
            )
        time.sleep(draw.uniform(0.1, 1.5) * FAILURE_TIMEOUT)
        cluster.heal()
        for task in pair:
            {BEYOND[1]: cluster.resume, BEYOND[2]: cluster.restart}.get(kind, len)(task)
        wait_until(lambda: all(map(self.ctx.is_alive, self.tasks)))
        self.settle()
        laps = self.laps.copy()
        wait_until(
            lambda: self.failures or all(self.laps[x] > laps[x] + 1 for x in ("long", "short")), timeout=PATIENCE
        )
        self.excused = ()

    def change(self, kind, draw):
        """Only a preemption's notice may be too short, which makes it one loss."""
        cluster, task = self.cluster, draw.choice(self.tasks)
        self.settle()
        before = self.recoveries()
        if kind == "preempted":
            cluster.preempt(task, notice=draw.choice([0.01, 0.1, 1]) * draw.random())
            wait_until(lambda: task in ended_tasks(cluster))
            cluster.restart(task)
        elif kind == "drained":
            leavers = draw.sample(self.tasks, draw.randint(1, WORKERS - 1))
            for task in leavers:
                cluster.preempt(task, notice=PATIENCE)
                time.sleep(draw.uniform(0, 0.05))
            self.settle(WORKERS - len(leavers))
            for task in leavers:
                cluster.restart(task)
        elif kind == "replaced":
            cluster.replace(task)
        else:
            self.tasks.append(cluster.add("worker"))
            time.sleep(draw.uniform(0, 0.3))
            cluster.remove(task)
            self.tasks.remove(task)
        self.settle()
        assert kind == "preempted" or self.recoveries() == before, f"a task was {kind}, and that cost a recovery"

    def recoveries(self):
        return sum(pool.stats().recoveries for pool in self.pools())

    def counting_moves(self):
        """Counts what the pools did, beside what was done to them."""
        changed, teams = Tasks.changed, {}

        def count(tasks, change):
            members = set(tasks.machine.members)
            if not change.is_recovery and change.restored:
                self.counts["pool joins"] += bool(members - teams.get(tasks, members))
                self.counts["pool handovers"] += change.is_handover
            teams[tasks] = members
            changed(tasks, change)

        return mock.patch.object(Tasks, "changed", count)

    def settle(self, size=WORKERS):
        for pool in self.pools():
            wait_until(lambda pool=pool: pool.settle(PATIENCE) or len(pool.tasks) == size, timeout=PATIENCE)

    def pools(self):
        return [self.ctx.pool(split_bytes=size, blocks=blocks) for size in (0, 1 << 16) for blocks in (5, None)]

    def disturb(self, faults):
        draw, landed = random.Random(self.seed), 0
        while landed < faults and not self.failures:
            wanted = min(draw.randint(1, 12), faults - landed)
            with fh.testing.chaos(self.cluster, seed=draw.getrandbits(32), every=0.3) as chaos:
                wait_until(lambda: len(chaos.log) >= wanted or self.failures, timeout=wanted * PATIENCE)  # noqa: B023
                if self.failures:
                    raise self.failures[0]
            for index, line in enumerate(chaos.log):
                moment = next((x for x in ("transfer", "snapshot") if x in line and index not in chaos.missed), "")
                self.counts[f"{line.split()[0]} {moment}".strip()] += 1
            if (landed := landed + len(chaos.log)) < faults:
                self.go_beyond(kind := draw.choice(BEYOND), draw)
                self.counts[kind] += 1
                landed += 1
            for kind in draw.sample(CHANGES, 2):
                self.change(kind, draw)
                self.counts[kind] += 1
        self.counts["faults"] = landed

    def watched(self, work):
        try:
            work()
        except BaseException as error:
            self.failures.append(error)

    def check_for_leaks(self):
        gc.collect()
        self.settle()
        try:
            self.ctx.sync()
        except TaskLostError:  # An update of a variable that was then lost.
            assert self.deaths
        logged = [pool.stats().logged_ops for pool in self.pools()]
        assert max(logged) <= 2, f"the logs leak: {logged}"  # Two ops store the code of `own_code`, which lives on.
        for task in self.tasks:
            assert (stats := self.ctx.stats(task)).live_tensors == stats.live_bytes == 0, f"{task} leaks"
            assert self.ctx.read_metric("farhand_pool_second_copy_bytes", task) == 0, f"{task} leaks second copies"
        self.counts["recoveries"] = self.recoveries()
        self.counts["replayed"] = sum(pool.stats().ops_replayed for pool in self.pools())


def run(seed, faults):
    """Returns counts of what happened."""
    with (
        fh.LocalCluster({"worker": WORKERS}) as cluster,
        fh.LocalCluster({"worker": 1}) as lone,
        fh.connect(lone) as calm,
        fh.connect(cluster, failure_timeout=FAILURE_TIMEOUT) as ctx,
        warnings.catch_warnings(action="ignore"),
    ):
        this = Run(seed, cluster, ctx, calm)
        this.pools()
        threads = [
            threading.Thread(target=this.watched, args=[x], daemon=True)
            for x in (this.long_programs, this.short_programs)
        ]
        for thread in threads:
            thread.start()
        try:
            with this.counting_moves():
                this.disturb(faults)
        finally:
            this.stop.set()
            for thread in threads:
                thread.join(PATIENCE)
            if any(thread.is_alive() for thread in threads):
                faulthandler.dump_traceback(sys.__stderr__)
                raise AssertionError("a program hangs")
        if this.failures:
            raise this.failures[0]
        this.check_for_leaks()
        return this.counts
