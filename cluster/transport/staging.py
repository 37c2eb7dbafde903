"""The private copy that an upload is sent from. The user waits for it, so several cores make a large one."""

from __future__ import annotations

import os
import threading
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.protos import forms, wire

_MAX_STRIPES, _MIN_STRIPE = 4, 16 * wire.MIB


def copied(array: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    """As `forms.copied`."""
    core, form = forms.split(array)
    if core.nbytes < 2 * _MIN_STRIPE or not core.flags.c_contiguous:
        return forms.copied(array, dtype)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    count, copy = min(_MAX_STRIPES, cores, core.nbytes // _MIN_STRIPE), np.empty(core.shape, dtype)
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
    return forms.arranged(copy, form)
