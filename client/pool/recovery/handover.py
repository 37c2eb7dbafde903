"""Before members leave, they deal a copy of their rows to those that stay. It is shelved like a salvage."""

from __future__ import annotations

from collections.abc import Sequence

from farhand.client.pool.recovery.log import Fact, Keep, Log, is_view_of_living
from farhand.client.pool.recovery.orders import Orders
from farhand.client.pool.recovery.rebuild import GROUP_VALUES
from farhand.client.pool.recovery.roster import Roster


class Handover:
    """One that is under way ends in `finish` or `withdraw`, once a mark has confirmed it, or else with its team."""

    def __init__(self, log: Log, roster: Roster, orders: Orders) -> None:
        self._log, self._roster, self._orders = log, roster, orders
        self.is_under_way = False
        self.is_refused = False  # Whether a member has had no room for it.
        self.keeps: dict[Keep, Sequence[Fact]] = {}
        self._leavers: Sequence[int] = ()
        self._too_small: tuple[set[int], float] = set(), 0  # These tasks had no room for about so many live bytes.

    @property
    def has_lacked_room(self) -> bool:
        return bool(self._too_small[0])

    def is_due(self, members: Sequence[int]) -> bool:
        """Whether some would leave, and the rest may have room for their rows."""
        staying = set(members).difference(leavers := self._roster.leavers(members))
        tried, nbytes = self._too_small
        return bool(leavers and staying) and not (staying <= tried and self._log.live_bytes >= nbytes)

    def begin(self, members: Sequence[int]) -> None:
        facts = [fact for fact in self._log.live.values() if not (fact.is_split and is_view_of_living(fact))]
        self.is_under_way, self._leavers = True, self._roster.leavers(members)
        for start in range(0, len(facts), GROUP_VALUES):
            group = facts[start : start + GROUP_VALUES]
            self.keeps[keep := self._log.keep(group, members, is_salvage=True)] = group
            self._orders.hand_over(keep.number, [fact.handle for fact in group], self._roster.heirs(members))

    def hear_no_room(self, number: int) -> None:
        self.is_refused |= any(keep.number == number for keep in self.keeps)

    def finish(self) -> None:
        """The leavers are free to go. The team's end follows."""
        for keep in self.keeps:
            keep.is_agreed = True
        self._roster.release(self._leavers)

    def withdraw(self, members: Sequence[int]) -> None:
        for keep, facts in self.keeps.items():
            for fact in facts:
                self._log.retain(fact, [other for other in fact.keeps if other is not keep])
        self.end()
        self.put_off([serial for serial in members if serial not in self._leavers])

    def end(self) -> None:
        self.is_under_way, self.is_refused, self.keeps = False, False, {}

    def put_off(self, staying: Sequence[int]) -> None:
        """Until there are more tasks than these, or fewer bytes, or `reconsider`."""
        self._too_small = set(staying), self._log.live_bytes * 0.75
        self._orders.cannot_shrink()

    def reconsider(self) -> None:
        self._too_small = set(), 0
