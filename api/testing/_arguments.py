"""Checks that the testing tools share."""

from __future__ import annotations

import numbers

from farhand.protos.errors import InvalidArgumentError


def whole_number(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise InvalidArgumentError(f"{name} must be a whole number, not {value!r}")
    return int(value)
