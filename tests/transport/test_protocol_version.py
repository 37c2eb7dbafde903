"""Two releases that speak differently must also give different versions, or a mismatch goes unnoticed."""

import hashlib

import numpy as np

from farhand.protos import encoding, instructions, wire, worker_pb2
from farhand.protos.errors import Failure

# When the wire changes, raise wire.PROTOCOL_VERSION and add a line. Change no line of a version that has been released.
DIGESTS = {
    2: "5276f861223b1af4",
}


def description():
    messages = worker_pb2.DESCRIPTOR.message_types_by_name
    array, failure = np.arange(6, dtype=np.int16).reshape(2, 3), Failure("Error", "text", "task", "", "op", 1, True)
    samples = [array, array.T, np.float32(1), np.dtype(bool), slice(1, None), ..., 1j, 2**70, failure, {"a": None}]
    return [
        {
            name: [(field.name, field.number, field.type) for field in kind.fields]
            for name, kind in sorted(messages.items())
        },
        sorted((code, kind.__name__, kind._fields) for code, kind in instructions.KINDS.items()),
        (wire.FREE, instructions.RunOp(1, 2, 3, (4, 5)).flat(), wire.INLINE_BYTES, wire.CHUNK_BYTES, wire.CALL_SLOTS),
        encoding.pack(samples),
        encoding.manifest([array, array.T, failure]),
        encoding.pack_bundle([array, array.T, failure]),
        wire.frame(b"body", worker_pb2.Command(number=1)),
    ]


def test_the_wire_is_that_of_its_version():
    digest = hashlib.sha256(repr(description()).encode()).hexdigest()[:16]
    assert DIGESTS.get(wire.PROTOCOL_VERSION) == digest
    assert len(set(DIGESTS.values())) == len(DIGESTS)
