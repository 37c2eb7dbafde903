"""Runs a command where loopback is the only network, and where all that it starts ends with it.

`prefix()` gives the words to put before the command. They run this file as process 1 of new namespaces.
"""

from __future__ import annotations

import fcntl
import os
import socket
import struct
import subprocess
import sys
from pathlib import Path

SELF = str(Path(__file__).resolve())
SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
IFREQ = struct.Struct("16sH22x")


class UnavailableError(Exception):
    """This system does not give this user the namespaces."""


def prefix() -> list[str]:
    # unshare ignores SIGTERM while it waits, so only SIGKILL ends it when the caller dies.
    words = ["setpriv", "--pdeathsig", "KILL", "unshare", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]
    if os.geteuid() != 0:
        words += ["--user", "--map-root-user"]
    words += [sys.executable, SELF]
    try:
        trial = subprocess.run([*words, "true"], capture_output=True, text=True)
    except OSError as error:
        raise UnavailableError(str(error)) from error
    if trial.returncode:
        raise UnavailableError(trial.stderr.strip())
    return words


def is_confined() -> bool:
    try:
        first_process = Path("/proc/1/cmdline").read_bytes().split(b"\0")
    except OSError:
        return False
    return os.fsencode(SELF) in first_process and interfaces_up() == ["lo"]


def interface_flags(request: int, name: str, flags: int = 0) -> int:
    with socket.socket() as control:
        return IFREQ.unpack(fcntl.ioctl(control, request, IFREQ.pack(name.encode(), flags)))[1]


def interfaces_up() -> list[str]:
    # Some kernels put tunnel devices, all down, into every new namespace.
    return [name for _, name in socket.if_nameindex() if interface_flags(SIOCGIFFLAGS, name) & IFF_UP]


def main(command: list[str]) -> int:
    if os.getpid() != 1 or interfaces_up():
        sys.exit("confine.py must be the first process of new pid and network namespaces: use its prefix().")
    interface_flags(SIOCSIFFLAGS, "lo", interface_flags(SIOCGIFFLAGS, "lo") | IFF_UP)
    child = os.posix_spawnp(command[0], command, os.environ)
    while True:  # Process 1 inherits every orphan, and has to reap them.
        pid, status = os.wait()
        if pid == child:
            return os.waitstatus_to_exitcode(status)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
