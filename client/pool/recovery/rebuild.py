"""From a log and what is left on the shelves, the least work that brings every living value back."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from farhand.client.pool.recovery.log import Fact, Keep, Kind, Log, Step
from farhand.protos import pools, wire
from farhand.protos.pools import Holding

GROUP_VALUES = 1024  # The most in one instruction.
_GROUP_BYTES = 32 * wire.MIB  # A group is laid out anew before its old layout can give way.

Stock = Mapping[tuple[int, int], Holding]  # One task's, by keep and handle.
Group = list[tuple[Keep, Fact]]  # To be restored together.
Action = Step | Group | int  # An int is a handle to free.


class Plan(NamedTuple):
    actions: list[Action]
    sources: dict[Fact, Keep | None]  # For all that it brings back. None means that its step runs again.
    lost: list[Fact]


def plan(log: Log, stocks: Sequence[Stock]) -> Plan:
    """`stocks` are those of the new team's members, by rank."""
    tainted: set[Step | None] = set()  # Steps that failed, or may have inherited a failure, on some task.
    runnable: set[Step | None] = set()

    @functools.cache
    def shelved(fact: Fact) -> Keep | None:
        for keep in reversed(fact.keeps):
            holdings = [stock.get((keep.number, fact.handle)) for stock in stocks]
            # The survivors may hold a good value for an op that the user has seen fail on the task that is gone.
            is_doubtful = keep.is_salvage and fact.step in tainted and fact.step in runnable
            if pools.suffices(holdings) and (not is_doubtful or pools.covers(filter(None, holdings))):
                return keep
        return None

    def source(fact: Fact) -> Keep | None:
        """Results of two runs of one step must not be mixed."""
        if (step := fact.step) is not None and step.kind is Kind.ONCE and step in runnable:
            return shelved(fact) if all(shelved(x) for x in step.facts if x.step is step) else None
        return shelved(fact)

    def is_available(fact: Fact) -> bool:
        return fact.step in runnable or source(fact) is not None

    for step in log.steps.values():
        if step.failure is not None or any(fact.step in tainted for fact in step.inputs):
            tainted.add(step)
        if all(map(is_available, step.inputs)):
            runnable.add(step)

    wanted, sources = [x for x in (*log.live.values(), *log.unsecured) if is_available(x)], {}
    steps: dict[Step, None] = {}
    while wanted:
        if (fact := wanted.pop()) not in sources:
            sources[fact] = source(fact)
            if sources[fact] is None and fact.step is not None and fact.step not in steps:
                steps[fact.step] = None
                wanted += fact.step.inputs
    restores = [(keep, fact) for fact, keep in sources.items() if keep is not None]
    lost = [fact for fact in log.live.values() if fact not in sources]
    return Plan(_with_frees(_in_order(restores, steps), log), sources, lost)


def _in_order(restores: Group, steps: Iterable[Step]) -> list[Step | Group]:
    """Restores come first, so that the pool is soon protected. One whose handle has other uses must keep its place."""
    uses = Counter([fact.handle for _, fact in restores] + [fact.handle for step in steps for fact in step.facts])
    timed: list[tuple[float, Step | Group]] = [(step.position, step) for step in steps]
    timed += [(fact.born + 0.5, [(keep, fact)]) for keep, fact in restores if uses[fact.handle] > 1]
    groups: list[Group] = []
    nbytes = 0
    for keep, fact in restores:
        if uses[fact.handle] == 1:
            if not groups or len(groups[-1]) >= GROUP_VALUES or nbytes + fact.size > _GROUP_BYTES:
                groups.append([])
                nbytes = 0
            groups[-1].append((keep, fact))
            nbytes += fact.size
    return [*groups, *(action for _, action in sorted(timed, key=lambda pair: pair[0]))]


def _with_frees(work: Sequence[Step | Group], log: Log) -> list[Action]:
    seen, actions = set(log.live), list[Action]()
    for action in reversed(work):
        facts = [*action.inputs, *action.facts] if isinstance(action, Step) else [fact for _, fact in action]
        actions += (last := {fact.handle for fact in facts} - seen)
        actions.append(action)
        seen |= last
    return actions[::-1]
