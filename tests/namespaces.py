"""Separate hosts on one Linux machine: network namespaces, on a bridge or with a link of its own between each two.

No link or route leads out of them, and the machine's own network is never touched.
"""

import contextlib
import itertools
import os
import pickle
import secrets
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

_NOBODY = "02:00:00:00:00:00"  # A hardware address that no interface has.
_CALL = "import pickle, sys; function, args = pickle.load(sys.stdin.buffer); function(*args)"


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str
    interface: str  # What each other host calls its link to this one.

    def command(self, *words):
        """The command line that runs `words` on this host, in the very process that it starts."""
        return ["ip", "netns", "exec", self.namespace, *map(str, words)]

    def call(self, function, *args, timeout=60):
        """Runs a test module's top-level function in a new interpreter on this host, and fails if it raises."""
        folders = (str(Path(file).parent) for file in (__file__, sys.modules[function.__module__].__file__))
        path = os.pathsep.join(filter(None, [*folders, os.environ.get("PYTHONPATH")]))
        done = subprocess.run(
            self.command(sys.executable, "-P", "-c", _CALL),
            input=pickle.dumps((function, args)),
            env={**os.environ, "PYTHONPATH": path},
            stderr=subprocess.PIPE,
            timeout=timeout,
        )
        assert done.returncode == 0, done.stderr.decode()

    def ip(self, *words):
        _ip("-netns", self.namespace, *words)


@contextlib.contextmanager
def hosts(count):
    """That many hosts. It skips the test where this process may not make them. End their processes inside the block."""
    with _unconnected(count) as made:
        for a, b in itertools.combinations(made, 2):
            a.ip("link", "add", b.interface, "type", "veth", "peer", "name", a.interface, "netns", b.namespace)
        for near, far in itertools.permutations(made, 2):
            near.ip("address", "add", near.address, "peer", far.address, "dev", far.interface)
            near.ip("link", "set", far.interface, "up")
        yield made


@contextlib.contextmanager
def bridged_hosts(count):
    """As `hosts`, but each has one link, `eth0`. The last of the list is one more, the switch that has the bridge."""
    with _unconnected(count + 1) as (*made, switch):
        switch.ip("link", "add", "bridge0", "up", "type", "bridge")
        for host in made:
            switch.ip("link", "add", host.interface, "type", "veth", "peer", "name", "eth0", "netns", host.namespace)
            switch.ip("link", "set", host.interface, "master", "bridge0", "up")
            host.ip("address", "add", f"{host.address}/24", "dev", "eth0")
            host.ip("link", "set", "eth0", "up")
        yield [*made, switch]


@contextlib.contextmanager
def _unconnected(count):
    if shutil.which("ip") is None:
        if os.geteuid() != 0:
            pytest.skip("making network namespaces needs root")
        pytest.fail("the ip command is missing. Install iproute2")
    prefix = f"farhand-{os.getpid()}-{secrets.token_hex(4)}"
    # 192.0.2.0/24 is reserved for examples, so these are nobody's addresses.
    made = [Host(f"{prefix}-{index}", f"192.0.2.{index + 1}", f"to{index}") for index in range(count)]
    with contextlib.ExitStack() as stack:
        try:
            for host in made:
                _ip("netns", "add", host.namespace)
                stack.callback(_ip, "netns", "delete", host.namespace)
                host.ip("link", "set", "lo", "up")
        except PermissionError as error:
            pytest.skip(f"making network namespaces needs CAP_SYS_ADMIN and CAP_NET_ADMIN: {error}")
        yield made


def cut(a, b):
    """Loses every packet between two hosts. Neither is told, as it would be if an interface went down."""
    for near, far in ((a, b), (b, a)):
        near.ip("neighbour", "replace", far.address, "lladdr", _NOBODY, "dev", far.interface, "nud", "permanent")


def heal(a, b):
    for near, far in ((a, b), (b, a)):
        near.ip("neighbour", "delete", far.address, "dev", far.interface)


def _ip(*words):
    done = subprocess.run(["ip", *words], capture_output=True, text=True, env={**os.environ, "LC_ALL": "C"})
    if done.returncode:
        denied = any(text in done.stderr for text in ("not permitted", "Permission denied", "Read-only file system"))
        raise (PermissionError if denied else OSError)(f"ip {' '.join(words)}: {done.stderr.strip()}")
