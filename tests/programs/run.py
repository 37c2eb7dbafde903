"""Runs one program on both, and compares every live name after each line."""

import random
import re
import warnings

import numpy as np

import farhand as fh
from farhand.client.arrays.tensor import is_scalar

from programs.lines import HOST, NAMES, NUMPY, Writer

LINES = 14
MAX_SIZE = 400
BLOCKS = (1, 2, 3, 4, 5, 7, 16, None)


class DifferenceError(AssertionError):
    pass


def on_devices(*devices):
    """The names for a program whose arrays start on the first device, and move among them all."""

    def names(random):
        return {
            "new": lambda array: fh.asarray(array, device=devices[0]),
            "moved": lambda x: x.to_device(random.choice(devices)),
        }

    return names


def on_pools(context):
    """The names for a program whose arrays start on one pool, split at random, and move to another and to a task."""

    def names(random):
        def pool():
            return context.pool(blocks=random.choice(BLOCKS), split_bytes=random.choice([0, 0, 0, 64]))

        def split(x):
            return fh.resplit(x, random.choice([None, *range(x.ndim), *range(x.ndim)]))

        def new(array):
            x = fh.asarray(array, device=first)
            return split(x) if random.random() < 0.7 else x

        def moved(x):
            x = x.to_device(random.choice([first, first, second, task]))
            return split(x) if random.random() < 0.5 else x

        first, second = pool(), pool()
        task = random.choice(first.tasks)
        return {"new": new, "moved": moved}

    return names


def check(seed, names):
    """Raises DifferenceError, with the program, unless it does on farhand what it does on NumPy.

    Returns how many lines ran. Only the documented differences are allowed: where NumPy's reshape copies, a write may
    show, if it has warned; a write to a reshaped broadcast is refused; and a masked write reads its source first.
    """
    source = random.Random(seed)
    theirs, ours = dict(NUMPY), {**HOST, "xp": fh, **names(random.Random(seed))}
    lines = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        while len(lines) < LINES:
            line = Writer(source, _live(theirs)).line()
            if not _runs_on_numpy(line, theirs):
                continue
            lines.append(line)
            try:
                exec(line, ours)
                _compare(_live(theirs), _live(ours))
            except Exception as error:
                if any("would have made a copy" in str(warning.message) for warning in caught):
                    break
                if "it is a broadcast" in str(error) and re.search(r"\.(reshape|ravel)\(", "".join(lines)):
                    break
                if re.match(r"(\w)\[.*[<>] -?\d+\] = \1\[", line):
                    break
                raise DifferenceError(
                    "\n".join([f"seed {seed}:", *lines, f"{type(error).__name__}: {error}"])
                ) from error
    return len(lines)


def _live(namespace):
    return {name: namespace[name] for name in NAMES if name in namespace}


def _runs_on_numpy(line, namespace):
    """Runs it if NumPy accepts it. What NumPy refuses, it refuses before it writes."""
    before = _live(namespace)
    try:
        with warnings.catch_warnings(action="error"):
            exec(line, namespace)
    except (ValueError, TypeError, IndexError, AttributeError, OverflowError, ZeroDivisionError, Warning):
        return False
    if all(isinstance(x, np.ndarray | np.generic) and x.size <= MAX_SIZE for x in _live(namespace).values()):
        return True
    for name in NAMES:
        namespace.pop(name, None)
    namespace.update(before)
    return False


def _compare(theirs, ours):
    for name, found in fh.fetch(ours).items():
        expected = theirs[name]
        assert (ours[name].shape, ours[name].dtype) == (expected.shape, expected.dtype), f"{name} is {ours[name]!r}"
        assert found.dtype == expected.dtype and np.array_equal(found, expected), f"{name} is {found}, not {expected}"
        if not np.ndim(expected) and expected.flags.writeable == isinstance(expected, np.ndarray):
            assert is_scalar(ours[name]) == isinstance(expected, np.generic), f"{name} is a {type(expected)} in NumPy"
