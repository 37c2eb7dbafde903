"""Tools for testing your own programs. pytest imports this at every start, so the heavy names load on first use."""

from __future__ import annotations

import importlib as _importlib
import typing as _typing

from farhand.cluster.transport.fault_proxy import FaultProxy

if _typing.TYPE_CHECKING:
    from farhand.testing._chaos import chaos
    from farhand.testing._recovery import check_recovery
    from farhand.testing.gradients import check_gradients, numerical_gradient

__all__ = ["FaultProxy", "chaos", "check_gradients", "check_recovery", "numerical_gradient"]
_HOMES = {"chaos": "_chaos", "check_recovery": "_recovery"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'farhand.testing' has no attribute {name!r}")
    return getattr(_importlib.import_module(f"farhand.testing.{_HOMES.get(name, 'gradients')}"), name)
