"""Rounds of programs and faults. A seed fixes both, though not how they interleave."""

import faulthandler
import gc
import random
import sys
import threading
import time
import warnings
from collections import Counter

import farhand as fh

from chaos.program import Program
from chaos.rig import FAULTS, NEED_PROXIES, TASKS, Rig
from support import wait_until

THREADS = 3
FAULTS_PER_ROUND = 3


def run(seed, faults, *, kinds=None, direct=False, patience=30):
    """Injects `faults` faults, of random kinds or of `kinds` in turn, and returns counts of what happened."""
    chance = random.Random(seed)
    weights = [0 if direct and kind in NEED_PROXIES else weight for kind, (weight, _) in FAULTS.items()]
    kinds = kinds or chance.choices(list(FAULTS), weights, k=faults)
    plan = [(kinds[index % len(kinds)], chance.choice(TASKS), chance.random() / 20) for index in range(faults)]
    try:
        with Rig(direct) as rig, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* keeps retracing")
            programs = [Program(rig, f"{seed}/{index}", patience) for index in range(THREADS)]
            for start in range(0, faults, FAULTS_PER_ROUND):
                _round(rig, programs, plan[start : start + FAULTS_PER_ROUND], patience)
            counts = sum((program.counts for program in programs), Counter(kind for kind, _, _ in plan))
            del programs
            gc.collect()
            for task in TASKS:
                wait_until(lambda task=task: rig.ctx.stats(task).live_tensors == rig.ctx.stats(task).live_bytes == 0)
    except BaseException as error:
        error.add_note(f"chaos seed {seed}, with {faults} faults")
        raise
    return counts


def _round(rig, programs, plan, patience):
    rig.excuses.clear()
    stop, failures = threading.Event(), []

    def work(program):
        try:
            while not stop.is_set():
                program.step()
        except BaseException as error:
            failures.append(error)

    for program in programs:
        program.begin_round()
    threads = [threading.Thread(target=work, args=(program,), daemon=True) for program in programs]
    for thread in threads:
        thread.start()
    try:
        for kind, task, gap in plan:
            time.sleep(gap)
            rig.inject(kind, task)
    finally:
        stop.set()
        for thread in threads:
            thread.join(2 * patience)
    try:
        if any(thread.is_alive() for thread in threads):
            faulthandler.dump_traceback(sys.__stderr__)
            raise AssertionError("a program hangs")
        if failures:
            raise failures[0]
        _audit(rig, programs, patience)
    except BaseException as error:
        error.add_note(f"in a round of {plan}")
        raise


def _audit(rig, programs, patience):
    rig.settle()
    while True:
        try:
            rig.ctx.sync(patience)
            break
        except fh.errors.Error as error:
            if not rig.explains(error, set(TASKS)):
                raise
    for program in programs:
        program.audit()
