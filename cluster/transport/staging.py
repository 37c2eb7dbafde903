"""The private copy that an upload is sent from. The user waits for it, so several cores make a large one."""

from __future__ import annotations

import contextlib
import math
import os
import sys
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos import forms, wire

_MAX_STRIPES, _MIN_STRIPE = 4, 16 * wire.MIB
_KEPT_SECONDS = 1.0
_kept: dict[threading.Timer, NDArray[Any]] = {}  # The latest copy, by the timer that drops it.


def allocate(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """`np.empty`, or the latest copy if that is alike and has been sent. Fresh pages take longer than a transfer."""
    with contextlib.suppress(KeyError):
        while math.prod(shape) * dtype.itemsize >= 2 * _MIN_STRIPE:
            timer, array = _kept.popitem()
            timer.cancel()
            if (array.shape, array.dtype) == (tuple(shape), dtype) and sys.getrefcount(array) == _ALONE:
                return array
            del array
    return np.empty(shape, dtype)


def _references_of_a_local() -> int:
    array = np.empty(0)
    return sys.getrefcount(array)


_ALONE = _references_of_a_local()


def _keep(copy: NDArray[Any]) -> None:
    timer = threading.Timer(_KEPT_SECONDS, lambda: _kept.pop(timer, None))
    timer.name, timer.daemon = "farhand-share", True
    _kept[timer] = copy
    try:
        timer.start()
    except RuntimeError:  # The system has no more threads.
        _kept.pop(timer, None)


def copied(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `forms.copied`."""
    core, form = forms.split(array)
    if core.nbytes < 2 * _MIN_STRIPE or not core.flags.c_contiguous:
        return forms.copied(array, dtype)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count, copy = min(_MAX_STRIPES, cores, core.nbytes // _MIN_STRIPE), allocate(core.shape, dtype)
    stripes = dict(enumerate(zip(*(np.array_split(x.reshape(-1), count) for x in (copy, core)), strict=True)))

    def fill(index: int) -> None:
        np.copyto(*stripes[index])
        del stripes[index]

    helpers = [threading.Thread(target=fill, args=(n,), name="farhand-share", daemon=True) for n in range(1, count)]
    for started, helper in enumerate(helpers):
        try:
            helper.start()
        except RuntimeError:
            del helpers[started:]
    fill(0)
    for helper in helpers:
        helper.join()
    for index in list(stripes):  # Those that no helper has done.
        fill(index)
    _keep(copy)
    return forms.arranged(copy, form)
