"""What a client can tell a worker to do. Each instruction travels as a flat tuple of its fields.

A `site` is the client's number for the user's source line. The client numbers handles, pins and requests.
"""

# Without `from __future__ import annotations`, with which making these classes slows down every start.
from collections.abc import Sequence
from typing import Any, NamedTuple

from farhand.protos import wire
from farhand.protos.forms import Form

MAX_MARKED = 63  # Later operands never carry a last-use mark, so that the marks fit a plain integer.


class RunOp(NamedTuple):
    """Runs a defined call. On the wire its code is the call's slot, and the operands are spread after `last_use`."""

    site: int
    outputs: int | Sequence[int]
    last_use: int
    """One bit for each operand, from the lowest. A set bit says that nothing will read that handle's present content
    again, so the op may overwrite it. The handle itself stays until it is freed."""
    operands: Sequence[Any]  # Handles and scalars.

    def flat(self) -> tuple[Any, ...]:
        return self.site, self.outputs, self.last_use, *self.operands

    @staticmethod
    def of(flat: Sequence[Any]) -> "RunOp":
        return RunOp(flat[0], flat[1], flat[2], flat[3:])


class Define(NamedTuple):
    """Says what the call in a slot means from here on."""

    slot: int
    op: str
    attrs: bytes
    scalars: tuple[bool, ...]  # Which operands are.
    nbytes: int  # What it allocates, if that is large.
    quick: bool
    device: str


class Put(NamedTuple):
    """A small array, or a failure."""

    site: int
    output: int
    value: Any


class Upload(NamedTuple):
    """A large array, whose bytes follow on the session's stream or over the data port."""

    site: int
    output: int
    dtype: str
    shape: tuple[int, ...]  # Of its core.
    form: Form = None


class Map(NamedTuple):
    """A large array, in the shared memory that was left with the worker for that output."""

    site: int
    output: int
    dtype: str
    shape: tuple[int, ...]
    form: Form
    offset: int


class Send(NamedTuple):
    """Keeps these values as a bundle under `pin`, and tells the session with the serial `receiver`, unless it is 0."""

    pin: int
    handles: Sequence[int]
    receiver: int


class Receive(NamedTuple):
    """Takes a small bundle, or one of unknown size. If it is late, it comes in beside the other work."""

    site: int
    outputs: Sequence[int]
    sender: int
    pin: int
    known_failures: int  # The failed copies that the client knew of.
    nbytes: int | None = None


class Pull(NamedTuple):
    """Takes a large bundle beside the other work."""

    site: int
    outputs: Sequence[int]
    sender: int
    pin: int
    known_failures: int
    nbytes: int


class TransferPoint(NamedTuple):
    """Ends a batch that announced an `Upload` or a `Pull`, whose outputs exist from here on."""


class Forgive(NamedTuple):
    """The user has now seen this failure."""

    failure: Any


class Resume(NamedTuple):
    """Ends the skipping that began with this cancel."""

    cancel: int


class Fetch(NamedTuple):
    request: int
    handle: int


class Describe(NamedTuple):
    request: int
    handle: int


class Query(NamedTuple):
    request: int
    name: str
    arguments: Sequence[Any]


class Compile(NamedTuple):
    """Keeps a task's part of a traced function."""

    handle: int
    code: bytes


class RunProgram(NamedTuple):
    program: int
    arrays: Sequence[int]
    numbers: Sequence[Any]
    outputs: Sequence[int]


class JoinPool(NamedTuple):
    """Makes the session a member of a team: the sessions that a pool has for a time."""

    team: int
    serials: Sequence[int]  # The members' sessions, by rank.
    rank: int
    options: Sequence[int]  # Those of `layouts.Options`.
    alike: bool
    pool: int
    heals: bool  # Whether the client can replay. A lost peer then ends the team, instead of failing an op.


class LeavePool(NamedTuple):
    """Ends that. These handles are freed, and those that are sound go on the shelf under `keep`."""

    team: int
    keep: int
    handles: Sequence[int]


class RunOnPool(NamedTuple):
    """An op that the members of a team run together. Each gets the same ones in the same order."""

    team: int
    position: int  # In the pool's log.
    failure: Any  # If it is known to fail.
    epoch: int  # The failed copies that the client knew of, on all the members.
    call: bytes  # The op's name, its attributes, and the shapes, dtypes and split axes of its operands and results.
    site: int
    outputs: Sequence[int]
    last_use: int
    operands: Sequence[Any]


class Adopt(NamedTuple):
    """Takes an array as this member's rows of a larger one, at the default cuts, or as all of it if `axis` is None."""

    team: int
    position: int
    site: int
    output: int
    rows: int
    shape: Sequence[int]
    axis: int | None


class Export(NamedTuple):
    """Gives this member's rows of a split array as a plain one."""

    site: int
    output: int
    handle: int


class Amend(NamedTuple):
    """Forgives a failure on a pool, and resets this variable there if it is in one of these containers."""

    team: int
    handle: int
    failure: Any
    containers: Sequence[str]


class Spoil(NamedTuple):
    handle: int
    failure: Any


class Keep(NamedTuple):
    """Puts values on the pool's shelf, with second copies of each member's rows."""

    team: int
    keep: int
    handles: Sequence[int]
    holders: Sequence[Sequence[int]]  # For each rank, those that get its rows.
    is_handover: bool  # Then they each get an equal lot of those rows, and never drop it for lack of memory.


class Restore(NamedTuple):
    """Gives handles what is on the members' shelves, laid out for this team."""

    team: int
    items: Sequence[tuple[int, int]]  # Keeps and handles.


class Release(NamedTuple):
    pool: int
    keep: int
    handle: int


class Replay(NamedTuple):
    """Begins a replay that will restore these items, or ends it."""

    team: int
    items: Sequence[tuple[int, int]] | None
    is_recovery: bool
    fits: bool  # Whether all will fit in the end, so that a restore may pass the memory limit for a moment.


Instruction = (
    Define
    | Put
    | Upload
    | Map
    | Send
    | Receive
    | Pull
    | TransferPoint
    | Forgive
    | Resume
    | Fetch
    | Describe
    | Query
    | Compile
    | RunProgram
    | JoinPool
    | RunOnPool
    | Adopt
    | Export
    | LeavePool
    | Amend
    | Spoil
    | Keep
    | Restore
    | Release
    | Replay
)
Question = type[Fetch] | type[Describe]

CODES: dict[type[Instruction], int] = {
    Define: wire.DEFINE,
    Put: wire.PUT,
    Upload: wire.UPLOAD,
    Map: wire.MAP,
    Send: wire.SEND,
    Receive: wire.RECEIVE,
    Pull: wire.PULL,
    TransferPoint: wire.TRANSFER_POINT,
    Forgive: wire.FORGIVE,
    Resume: wire.RESUME,
    Fetch: wire.FETCH,
    Describe: wire.DESCRIBE,
    Query: wire.QUERY,
    Compile: wire.COMPILE,
    RunProgram: wire.RUN,
    JoinPool: wire.JOIN_POOL,
    RunOnPool: wire.RUN_ON_POOL,
    Adopt: wire.ADOPT,
    Export: wire.EXPORT,
    LeavePool: wire.LEAVE_POOL,
    Amend: wire.AMEND,
    Spoil: wire.SPOIL,
    Keep: wire.KEEP,
    Restore: wire.RESTORE,
    Release: wire.RELEASE,
    Replay: wire.REPLAY,
}
KINDS = {code: kind for kind, code in CODES.items()}
