"""From a log and what is left on the shelves, the least work that brings every living value back."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from farhand.client.pool.recovery.log import Fact, Keep, Kind, Log, Step, is_view_of_living
from farhand.protos import pools
from farhand.protos.pools import Holding

GROUP_VALUES = 1024  # The most in one instruction.

Stock = Mapping[tuple[int, int], Holding]  # One task's, by keep and handle.
Group = list[tuple[Keep, Fact]]  # To be restored together.
Action = Step | Group | int  # An int is a handle to free.


class Plan(NamedTuple):
    actions: list[Action]
    sources: dict[Fact, Keep | None]  # For all that it brings back. None means that its step runs again.
    lost: list[Fact]
    bound: set[int]  # The handles of objects that cannot leave their task.

    def peak(self, tasks: int) -> int:
        """About the most that one task holds on the way."""
        held: dict[int, int] = {}
        total = most = 0
        for action in self.actions:
            if isinstance(action, int):
                total -= held.pop(action, 0)
                continue
            if isinstance(action, list):
                facts = [fact for _, fact in action]
            else:  # A view takes nothing, and a write takes the place of its target.
                is_view = action.kind is Kind.CHEAP and bool(action.inputs)
                facts = [] if is_view else [x for x in action.facts if x.handle not in action.rewrites]
                total -= sum(held.pop(handle, 0) for handle in action.rewrites if facts)
            for fact in facts:
                size = fact.size // (tasks if fact.is_split else 1)
                total += size - held.get(fact.handle, 0)
                held[fact.handle] = size
            most = max(most, total)
        return most


def plan(log: Log, stocks: Sequence[Stock], group_bytes: int) -> Plan:
    """`stocks` are those of the new team's members, by rank. A group is laid out anew before its old layout can go."""
    tainted: set[Step | None] = set()  # Steps that failed, or may have inherited a failure, on some task.
    runnable: set[Step | None] = set()
    failed = {item for stock in stocks for item, holding in stock.items() if holding.needs == pools.FAILURE}

    @functools.cache
    def shelved(fact: Fact) -> Keep | None:
        for keep in sorted(fact.keeps, key=lambda keep: ((keep.number, fact.handle) not in failed, -keep.number)):
            holdings = [stock.get((keep.number, fact.handle)) for stock in stocks]
            # The survivors may hold a good value for an op that the user has seen fail on the task that is gone.
            is_doubtful = fact.step in tainted and fact.step in runnable and not keep.is_agreed
            if pools.suffices(holdings) and (not is_doubtful or pools.covers(filter(None, holdings))):
                return keep
        return None

    def source(fact: Fact) -> Keep | None:
        """A view is taken again, so that it stays one. So is a step whose keep was cut short before anyone went on."""
        if (step := fact.step) is None or step not in runnable:
            return shelved(fact)
        return None if step.kind is Kind.ONCE or (fact.is_split and is_view_of_living(fact)) else shelved(fact)

    def is_tainted(fact: Fact) -> bool:
        return fact.step in tainted or any((keep.number, fact.handle) in failed for keep in fact.keeps)

    def is_available(fact: Fact) -> bool:
        return fact.step in runnable or source(fact) is not None

    for step in log.steps.values():
        if step.failure is not None or any(map(is_tainted, step.inputs)):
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
    bound = {item[1] for stock in stocks for item, holding in stock.items() if holding.needs == pools.FIRST_RANK}
    return Plan(_with_frees(_in_order(restores, steps, group_bytes), log), sources, lost, bound)


def _in_order(restores: Group, steps: Iterable[Step], group_bytes: int) -> list[Step | Group]:
    """Restores come first, so that the pool is soon protected. One whose handle has other uses must keep its place."""
    uses = Counter([fact.handle for _, fact in restores] + [fact.handle for step in steps for fact in step.facts])
    timed: list[tuple[float, Step | Group]] = [(step.position, step) for step in steps]
    timed += [(fact.born + 0.5, [(keep, fact)]) for keep, fact in restores if uses[fact.handle] > 1]
    groups: list[Group] = []
    nbytes = 0
    for keep, fact in restores:
        if uses[fact.handle] == 1:
            if not groups or len(groups[-1]) >= GROUP_VALUES or nbytes + fact.size > group_bytes:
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
