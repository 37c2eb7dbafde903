"""The farhand command, with two ops that let a test decide how long a worker is busy."""

import ctypes
import sys
import time
from pathlib import Path

from farhand._cli import main
from farhand.ops.base import define


def keep_the_gil(seconds):
    # A function that is called through PyDLL keeps the GIL, and this one spends no CPU on it.
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def _wait_at_gate(xp, x, *, folder):
    Path(folder, "reached").touch()
    while not Path(folder, "open").exists():
        time.sleep(0.01)
    return x


def _hog(xp, x, *, folder, seconds):
    Path(folder, "reached").touch()
    keep_the_gil(seconds)
    return x


def _unchanged(x, **attrs):
    return x.shape, x.dtype


wait_at_gate = define("test_wait_at_gate", _wait_at_gate, _unchanged, bounded=False, plugin=True)
hog = define("test_hog", _hog, _unchanged, bounded=False, plugin=True)

if __name__ == "__main__":
    sys.exit(main())
