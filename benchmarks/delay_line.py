"""Gives back every packet that is routed to a TUN device, some time later. It stands in for tc's netem.

    python delay_line.py DEVICE SECONDS

The kernel hands over runs of up to 64 KiB of a TCP stream as one packet, which keeps the cost of a gigabit small.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
CHECKSUMS, TCP_SEGMENTS = 0x1, 0x2
BURST = 16  # The most to read before it looks at what is due.


def main(name: str, delay: float) -> None:
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(device, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(device, TUNSETOFFLOAD, CHECKSUMS | TCP_SEGMENTS)
    with contextlib.suppress(PermissionError):  # A wire does not wait for a core.
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(1))
    print("ready", flush=True)
    line: deque[tuple[float, bytes]] = deque()
    while True:
        if select.select([device], [], [], max(0, line[0][0] - time.monotonic()) if line else None)[0]:
            with contextlib.suppress(BlockingIOError):
                for _ in range(BURST):
                    line.append((time.monotonic() + delay, os.read(device, 1 << 17)))
        while line and line[0][0] <= time.monotonic():
            os.write(device, line.popleft()[1])


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]))
