"""NumPy's own functions, called on tensors. Each runs where the tensor lives, or is refused by name.

Left alone, NumPy would fetch the tensor and compute on the client, which is slow in a way that nobody sees.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from farhand.ops import elementwise, linalg

CURE = "use a farhand function, or fetch with .numpy() first"
_UFUNCS = {**elementwise.UFUNCS, np.matmul: linalg.matmul}


def call_ufunc(xp: ModuleType, ufunc: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if method == "__call__" and not options and ufunc in _UFUNCS:
        return xp._apply(_UFUNCS[ufunc], *inputs)
    if method not in xp._numpy.UFUNC_METHODS:
        raise TypeError(f"the NumPy ufunc {ufunc.__name__}.{method} does not run on tensors; {CURE}")
    return xp._numpy.UFUNC_METHODS[method](ufunc, *inputs, **options)


def call_function(xp: ModuleType, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    name = f"{function.__module__}.{function.__name__}"
    translation = xp._numpy.TRANSLATIONS.get(name.removeprefix("numpy."))
    if translation is None:
        raise TypeError(f"{name} does not run on tensors; {CURE}")
    arguments, options = _tidied(function, arguments, options)
    try:
        _signature(translation).bind(*arguments, **options)
    except TypeError as error:
        raise TypeError(f"{name} does not run on tensors with these arguments ({error}); {CURE}") from None
    return translation(*arguments, **options)


def with_numpys_parameters(xp: ModuleType, name: str, standard: Any) -> Any:
    """A function of the standard, which hands a call that does not fit its parameters to NumPy's function of that name.

    So `fh.sum(x, 0)` and `fh.sort(x, kind="stable")` work, and a call that fits loads nothing more.
    """
    if not inspect.isfunction(standard) or isinstance(getattr(np, name, np.add), np.ufunc):
        return standard
    function = getattr(np, name)

    @functools.wraps(standard)
    def either(*arguments: Any, **options: Any) -> Any:
        try:
            return standard(*arguments, **options)
        except TypeError as error:
            was_entered = error.__traceback__ is not None and error.__traceback__.tb_next is not None
            if was_entered or not _fits(xp._numpy.TRANSLATIONS.get(function.__name__), function, arguments, options):
                raise
        return call_function(xp, function, arguments, options)

    home = sys.modules[standard.__module__]
    if vars(home).get(either.__name__) is standard:
        setattr(home, either.__name__, either)  # Where pickle looks for it.
    return either


def _fits(translation: Any, function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> bool:
    arguments, options = _tidied(function, arguments, options)
    try:
        _signature(translation).bind(*arguments, **options)
    except TypeError:
        return False
    return True


def _tidied(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    options = {key: value for key, value in options.items() if not (key in _IDLE and _IDLE[key](value))}
    for required in _required(function)[len(arguments) :]:  # The standard has other names for these, or none.
        if required not in options:
            break
        arguments = (*arguments, options.pop(required))
    return arguments, options


@functools.cache
def _required(function: Any) -> list[str]:
    """The names of a NumPy function's leading parameters that have no default."""
    if not inspect.isfunction(inspect.unwrap(function)):
        return _REQUIRED_IN_C.get(function.__name__, [])
    parameters = inspect.signature(function).parameters.values()
    return [
        p.name for p in parameters if p.default is p.empty and p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)
    ]


# NumPy 2.3 has no signatures for these.
_REQUIRED_IN_C = {"can_cast": ["from_", "to"], "dot": ["a", "b"], "empty_like": ["prototype"]}
# Options that ask for nothing when they have these values.
_IDLE: dict[str, Callable[[Any], bool]] = {
    "out": lambda value: value is None,
    "order": lambda value: value is None or value == "C",
    "subok": lambda value: True,
}
_signature = functools.cache(inspect.signature)
