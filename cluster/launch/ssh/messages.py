"""What the launcher and a host's agent say over ssh's stdin and stdout: a JSON object a line.

An order has a `verb`, its arguments and a `number`. Its answer has that number, and a `result` or an `error`. A line
with no number is a heartbeat, which the agent echoes. The last line says that the agent has `ended`. Login scripts may
print too, so every message has a mark.
"""

from __future__ import annotations

import json
from typing import Any

from farhand.protos.wire import PROTOCOL_VERSION

PROTOCOL = f"{PROTOCOL_VERSION}.1"  # Raise the second part with any change to the orders.
MAX_LINE = 16 * 2**20

_MARK = b"\x1efarhand "


def encode(**fields: Any) -> bytes:
    return _MARK + json.dumps(fields).encode() + b"\n"


def decode(line: bytes) -> dict[str, Any] | None:
    _, marked, text = line.partition(_MARK)
    return json.loads(text) if marked and text.endswith(b"\n") else None
