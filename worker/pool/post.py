"""The rounds of an op, as letters: exchanges, word of a failure, and the vote on an update."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from farhand.protos import encoding, wire
from farhand.protos.errors import FailedInputError, Failure, InternalError, TaskLostError
from farhand.protos.pools import BROKEN
from farhand.worker.transfers.mail import ABORT, FORGOTTEN, VOTE, Address, Mail

_MAX_UNCONFIRMED = 1024
# A letter that is pushed saves three trips over the link, but both ends hold a copy that no memory limit counts.
_PUSHED_BYTES, _ALL_PUSHED_BYTES = wire.MIB - 1, 16 * wire.MIB


class TeamPost:
    """One team's side of the mail. It belongs to the session's thread."""

    def __init__(self, mail: Mail, team: int, serials: Sequence[int], rank: int) -> None:
        self._mail, self._team, self._serials, self._rank = mail, team, serials, rank
        self._others = [(rank + offset) % len(serials) for offset in range(1, len(serials))]
        self._rounds: Counter[int] = Counter()  # In this op, by peer.
        self._unconfirmed: dict[int, list[int]] = {other: [] for other in self._others}
        self._limit = max(wire.INLINE_BYTES, min(_PUSHED_BYTES, _ALL_PUSHED_BYTES // len(serials)))
        self._has_failed = False
        self.missed: int | None = None  # Once a letter has failed to come: its sender's serial, if this task can tell.

    def spans_hosts(self) -> bool:
        return not self._mail.share_a_host(self._serials)

    def exchange(
        self, letters: Mapping[int, Sequence[Any]], into: Mapping[int, encoding.Allocator] | None = None
    ) -> dict[int, list[Any]]:
        """As `team.Post` says."""
        # Each begins with its own successor, so that no member is pulled from by all at once.
        ranks = sorted(letters, key=lambda rank: (rank - self._rank) % len(self._serials))
        large = {rank for rank in ranks if self._write(rank, self._rounds[rank], letters[rank])}
        received = {}
        addresses = {self._serials[rank]: self._address(self._rounds[rank], self._rank) for rank in ranks}
        with self._mail.expecting(addresses, {self._serials[rank]: into[rank] for rank in ranks} if into else {}):
            for rank in ranks:
                received[rank] = items = self._read(rank, self._rounds[rank])
                self._rounds[rank] = (self._rounds[rank] + 1) % VOTE
                if items and type(items[0]) is Failure:
                    raise FailedInputError(items[0])
                if encoding.nbytes(items) > self._limit:
                    large.add(rank)
        if large:
            self.exchange(dict.fromkeys(large, ()))  # Receipts, after which the arrays are free again.
        return received

    def fail(self, failure: Failure) -> None:
        """Tells the others that nothing more will come in this op, except a vote."""
        if not self._has_failed:
            self._has_failed = True
            self._mail.note_failure(self._team, failure)
            for rank in self._others:
                pins = self._unconfirmed[rank]
                while pins and Address.of(pins[-1]).step == self._mail.step(self._team):
                    self._mail.discard([pins.pop()])  # Whoever pulls one gets the failure.
                self._mail.write(self._address(ABORT, rank), self._serials[rank], [failure], self._limit, keep=False)

    def vote(self, failure: Failure | None) -> Failure | None:
        """Every member's verdict on the op, which is the failure of the lowest rank. If this raises, it is unknown."""
        if failure is not None:
            self.fail(failure)
        votes: dict[int, Sequence[Any]] = {self._rank: [] if failure is None else [failure]}
        for rank in self._others:
            self._write(rank, VOTE, votes[self._rank])
        for rank in self._others:
            votes[rank] = self._read(rank, VOTE)
        return next((votes[rank][0] for rank in sorted(votes) if votes[rank]), None)

    def end_op(self) -> None:
        self._rounds.clear()
        self._has_failed, self.missed = False, None
        self._mail.advance(self._team)

    def _address(self, number: int, reader: int) -> Address:
        return Address(self._team, self._mail.step(self._team), number, reader)

    def _write(self, rank: int, number: int, items: Sequence[Any]) -> bool:
        address, pins = self._address(number, rank), self._unconfirmed[rank]
        pins.append(address.pin)
        if len(pins) > _MAX_UNCONFIRMED:  # Votes, to a peer that has long been out of reach.
            self._mail.discard([pins.pop(0)])
        return self._mail.write(address, self._serials[rank], items, self._limit)

    def _read(self, rank: int, number: int) -> list[Any]:
        sender = self._serials[rank]
        try:
            items = self._mail.read(self._address(number, self._rank), sender)
        except (TaskLostError, InternalError):
            self.missed = sender if self._mail.is_cut_off(sender) else 0
            raise
        if items and type(items[0]) is Failure and items[0].message in (FORGOTTEN, BROKEN.message):
            self.missed = 0
            raise FailedInputError(items[0])
        pins = self._unconfirmed[rank]
        if not items or type(items[0]) is not Failure or number == VOTE:
            self._mail.discard(pins[:-1])  # It has written this one, so it is done with all before.
            del pins[:-1]
        return items
