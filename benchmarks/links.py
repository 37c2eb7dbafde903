"""Workers in network namespaces, each on a link of its own to a router, which is this process's namespace.

It is for a process under `confine.prefix()`: no route leads out, and all that it makes ends with it.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import confine

RATE = 1e9  # Bits a second, for each link in each direction.
LATENCY = 0.001  # From one worker to another, one way.
ROUTER, PORT, CLOSED_PORT = "192.0.2.254", 7000, 7002  # 192.0.2.0/24 is reserved for examples.
TABLE = 100

PING = """
import socket, statistics, sys, time
times = []
for _ in range(50):
    began = time.perf_counter()
    with socket.socket() as probe:
        probe.connect_ex((sys.argv[1], int(sys.argv[2])))
    times.append(time.perf_counter() - began)
print(statistics.median(times))
"""


def run(*lines: str, within: list[str] | None = None) -> None:
    for line in lines:
        subprocess.run([*(within or ()), *shlex.split(line)], check=True, capture_output=True)


class Network:
    def __init__(self, count: int) -> None:
        if not confine.is_confined():
            sys.exit("a Network changes routes, so it runs only inside the namespaces that confine.py makes.")
        self.hosts = [f"192.0.2.{index + 1}" for index in range(count)]
        self.cluster = {"worker": [f"{host}:{PORT}" for host in self.hosts]}
        self._processes: list[subprocess.Popen[str]] = []
        Path("/proc/sys/net/ipv4/ip_forward").write_text("1")
        for setting in ("all/rp_filter", "default/rp_filter"):
            Path("/proc/sys/net/ipv4/conf", setting).write_text("0")
        self._entries = [self._add_host(index, host) for index, host in enumerate(self.hosts)]
        self.has_netem = self._has_netem()
        if not self.has_netem:
            self._start(sys.executable, str(Path(__file__).with_name("delay_line.py")), "delay", str(LATENCY))
            run("ip link set delay up txqueuelen 10000", f"ip route add default dev delay table {TABLE}")

    def start_workers(self, *options: str) -> None:
        for index, entry in enumerate(self._entries):
            described = json.dumps({"cluster": self.cluster, "task": {"type": "worker", "index": index}})
            self._start(*entry, sys.executable, "-m", "farhand", "worker", *options, TF_CONFIG=described)

    def round_trip(self) -> float:
        """The seconds between two workers' hosts and back, from how long a closed port takes to refuse."""
        words = [*self._entries[0], sys.executable, "-c", PING, self.hosts[1], str(CLOSED_PORT)]
        return float(subprocess.check_output(words))

    @contextlib.contextmanager
    def shaped(self) -> Iterator[None]:
        """The latency is between workers. The router, where the client is, has only the rate to bear."""
        bucket = f"root handle 1: tbf rate {RATE:.0f}bit burst 256k latency 50ms"
        with contextlib.ExitStack() as undo:
            for index, entry in enumerate(self._entries):
                run(f"tc qdisc add dev link{index} {bucket}")
                undo.callback(run, f"tc qdisc del dev link{index} root")
                run(f"tc qdisc add dev uplink {bucket}", within=entry)
                undo.callback(run, "tc qdisc del dev uplink root", within=entry)
                if self.has_netem:
                    run(f"tc qdisc add dev uplink parent 1:1 netem delay {LATENCY}s limit 10000", within=entry)
                else:
                    run(f"ip rule add iif link{index} table {TABLE}")
                    undo.callback(run, f"ip rule del iif link{index} table {TABLE}")
            yield

    def close(self) -> None:
        for process in reversed(self._processes):
            process.kill()
            process.communicate()

    def _start(self, *words: str, **variables: str) -> int:
        """Returns once it has printed a line."""
        process = subprocess.Popen(words, stdout=subprocess.PIPE, text=True, env=os.environ | variables)
        self._processes.append(process)
        if not process.stdout.readline():
            sys.exit(f"{shlex.join(words)} did not start.")
        return process.pid

    def _add_host(self, index: int, host: str) -> list[str]:
        """Gives the words that run a command there."""
        holder = self._start("unshare", "--net", "sh", "-c", "echo ready; exec sleep infinity")
        entry = ["nsenter", f"--net=/proc/{holder}/ns/net"]
        run(
            f"ip link add name link{index} type veth peer name uplink netns {holder}",
            f"ip address add {ROUTER} peer {host} dev link{index}",
            f"ip link set link{index} up",
        )
        run(
            "ip link set lo up",
            f"ip address add {host} peer {ROUTER} dev uplink",
            "ip link set uplink up",
            f"ip route add 192.0.2.0/24 via {ROUTER}",
            within=entry,
        )
        return entry

    def _has_netem(self) -> bool:
        try:
            run("tc qdisc add dev link0 root netem", "tc qdisc del dev link0 root")
        except subprocess.CalledProcessError:
            return False
        return True
