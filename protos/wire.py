"""The protocol's numbers: version, limits, instruction codes, and the framing of large bodies.

A batch is a flat list `[code, item, code, item, ...]`. A code from 0 up runs the call that was defined in that slot.
`instructions` names the fields of each item.
"""

from __future__ import annotations

from typing import Any, Final, TypeVar

from google.protobuf.message import Message

PROTOCOL_VERSION = (
    2  # Raise it with any change to this file, `instructions`, `encoding` or worker.proto that alters bytes.
)

FREE: Final = -1  # Its item is the handle itself.
DEFINE: Final = -2
PUT: Final = -3
TRANSFER_POINT: Final = -4
SEND: Final = -5
RECEIVE: Final = -6
FORGIVE: Final = -7
RESUME: Final = -8
FETCH: Final = -9
DESCRIBE: Final = -10
QUERY: Final = -11
COMPILE: Final = -12
RUN: Final = -13
JOIN_POOL: Final = -14
RUN_ON_POOL: Final = -15
ADOPT: Final = -16
EXPORT: Final = -17
LEAVE_POOL: Final = -18
AMEND: Final = -19
MAP: Final = -20
KEEP: Final = -23
RESTORE: Final = -24
RELEASE: Final = -25
REPLAY: Final = -26
SPOIL: Final = -27

# Transfers, which a command announces beside its batch.
UPLOAD: Final = -21
PULL: Final = -22

REQUESTS: Final = frozenset({FETCH, DESCRIBE, QUERY})
NOTICE: Final = 0  # In place of a request's number, for what a worker says unasked.

KIB, MIB = 1 << 10, 1 << 20
MAX_MESSAGE_BYTES = 64 * MIB
MAX_RANK = 64
INLINE_BYTES = 128 * KIB  # Larger arrays travel in chunks.
CHUNK_BYTES = 2 * MIB
LARGE_BYTES = 64 * KIB  # From here up, a result's size is checked before it is allocated.
CALL_SLOTS = 4096
MAX_TEAMS, MAX_MEMBERS = 1 << 14, 1 << 12  # Of one context, and of one pool.
BATCH_ENTRIES = 4096  # A busy program lets its sender run only once in 5 ms, so a batch must hold that much.
BATCH_BYTES = 1 * MIB
WINDOW_BATCHES = 16  # Sent, but not yet run.
WINDOW_CHUNKS = 16  # Sent, but not yet in their array.
MAX_LAYOUTS = 4096  # The handles in one question about layouts.
PULSE_SECONDS = 0.1  # Between two reports of a session's activity.

_M = TypeVar("_M", bound=Message)
_BODY_TAG = 0x0A
_PREFIX = 5


def frame(body: Any, rest: Message | None = None) -> bytes:
    """Serializes `rest` with the buffer `body` as its field 1, copying the body once."""
    size = len(body)
    # The length is a varint padded to four bytes, which is valid protobuf and puts the body at a fixed offset.
    prefix = bytes((_BODY_TAG, size & 127 | 128, size >> 7 & 127 | 128, size >> 14 & 127 | 128, size >> 21))
    return b"".join((prefix, body, b"" if rest is None else rest.SerializeToString()))


def split(data: bytes, kind: type[_M]) -> tuple[memoryview, _M]:
    """Undoes `frame`, without copying the body. It also reads a message that protobuf itself serialized."""
    if len(data) >= _PREFIX and data[0] == _BODY_TAG and data[1] & data[2] & data[3] & 128 and data[4] < 128:
        end = _PREFIX + (data[1] & 127 | (data[2] & 127) << 7 | (data[3] & 127) << 14 | data[4] << 21)
        if end <= len(data):
            return memoryview(data)[_PREFIX:end], kind.FromString(data[end:])
    message: Any = kind.FromString(data)
    return memoryview(message.body), message
