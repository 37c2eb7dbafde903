"""What a task counts as it works. They are plain numbers, so that counting takes no lock and no library."""

from __future__ import annotations

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass, field

BATCH_SECONDS = (0.0001, 0.001, 0.01, 0.1, 1.0, 10.0, 100.0)


@dataclass(slots=True)
class Tally:
    """The outcomes of one op. One that is skipped, for a failed input or a cancel, counts as neither."""

    ran: float = 0.0  # Exact up to 2**53, and cheaper to add to than an int, which has no free list.
    failed: int = 0


@dataclass
class Counters:
    """Each session has its own, so that only one thread writes to it. Any thread may `add` it to another.

    Bytes are those of arrays. gRPC has carried whatever part of the totals is not listed by transport.
    """

    bytes_sent: int = 0
    bytes_received: int = 0
    sent_by: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    received_by: defaultdict[str, int] = field(default_factory=lambda: defaultdict(int))
    ops: dict[str, Tally] = field(default_factory=dict)
    # How many batches fell under each of BATCH_SECONDS and no lower one, and last, how many under none.
    batches: list[int] = field(default_factory=lambda: [0] * (len(BATCH_SECONDS) + 1))
    batch_seconds: float = 0.0
    fused_ops: int = 0  # Runs of an op whose result was used tile by tile, and not stored.
    pool_copied_bytes: int = 0  # Received as second copies or in a restore. The totals above leave these out.
    pool_recoveries: int = 0
    pool_replayed_ops: int = 0

    @property
    def ops_run(self) -> int:
        return int(sum(tally.ran for tally in self.ops.copy().values()))

    def tally(self, op: str) -> Tally:
        return self.ops.get(op) or self.ops.setdefault(op, Tally())

    def count_batch(self, seconds: float) -> None:
        self.batches[bisect_left(BATCH_SECONDS, seconds)] += 1
        self.batch_seconds += seconds

    def add(self, other: Counters) -> None:
        # Parts are read before their totals, which a writer raises first, so that no part exceeds its total.
        for own, parts in ((self.sent_by, other.sent_by), (self.received_by, other.received_by)):
            for transport, nbytes in parts.copy().items():
                own[transport] += nbytes
        self.bytes_sent += other.bytes_sent
        self.bytes_received += other.bytes_received
        for op, theirs in other.ops.copy().items():
            ours = self.tally(op)
            ours.ran += theirs.ran
            ours.failed += theirs.failed
        self.batches = [ours + theirs for ours, theirs in zip(self.batches, other.batches, strict=True)]
        self.batch_seconds += other.batch_seconds
        self.fused_ops += other.fused_ops
        self.pool_copied_bytes += other.pool_copied_bytes
        self.pool_recoveries += other.pool_recoveries
        self.pool_replayed_ops += other.pool_replayed_ops


@dataclass(frozen=True)
class Figures:
    """A whole task at one moment, with the counts of its past sessions too."""

    counters: Counters
    live_tensors: int
    live_bytes: int
    contexts: int
    queued_batches: int
    reconnects: int
    second_copy_bytes: int
    spilled_bytes: int
