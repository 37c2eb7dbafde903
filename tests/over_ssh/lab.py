"""A desk and three servers on a bridge. Each is a network namespace with its own accounts, names and home folder.

The servers run a real sshd each, and cannot see the desk's files. All mounts are private to the processes made here.
"""

import contextlib
import shlex
import shutil
import signal
import subprocess
import sys
import threading

import namespaces
import psutil
import pytest

from support import wait_until

SYSTEM_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
USER = "lab"

# Three ways to name a server. `bare` is c again, through an sshd that cannot see this environment.
_SSH_CONFIG = """
Host a
    HostName {a.address}
    User lab
Host b
    HostName {b.address}
    User lab
    Port 2222
    RequestTTY force
Host c
    HostName {c.address}
    User lab
    ProxyJump a
Host bare
    HostName {c.address}
    User lab
    Port 2200
"""
# As Debian's, it sets up the PATH only for an interactive shell. Its banner is not UTF-8, and ends in no newline.
_BASHRC = r"""
printf 'Welcome to the lab \377\n{"number": 0}\nno newline'; echo 'Mind your quota' >&2
case $- in *i*) PATH=$HOME/.hidden/bin:$PATH ;; esac
"""


class Machine:
    def __init__(self, name, host, root):
        self.name, self.host, self.address, self.root = name, host, host.address, root
        self.home, self.etc = root / name / "home", root / name / "etc"
        (self.home / ".ssh").mkdir(parents=True)
        self.etc.mkdir()
        account = "desk" if name == "desk" else USER
        (self.etc / "passwd").write_text(f"{account}:*:0:0::{self.home}:/bin/bash\nsshd:*:65534:65534::/:/bin/false\n")
        (self.etc / "hosts").write_text(f"127.0.0.1 localhost\n127.0.1.1 {name}\n")
        self.daemons = []

    def command(self, *words, hidden=()):
        """The command line that runs `words` here, in the very process that it starts."""
        steps = [
            *(["mount", "-n", "--bind", self.etc / name, f"/etc/{name}"] for name in ("passwd", "hosts")),
            *(["mount", "-n", "-t", "tmpfs", "none", folder] for folder in ("/run", *hidden)),
            ["mkdir", "-m", "755", "/run/sshd"],
            ["hostname", self.name],
            ["exec", *words],
        ]
        script = " && ".join(shlex.join(map(str, step)) for step in steps)
        return self.host.command("unshare", "--mount", "--uts", "sh", "-c", script)

    def serve_ssh(self, port, hidden=(), address=None):
        config = self.etc / f"sshd-{port}"
        config.write_text(
            f"ListenAddress {address or self.address}:{port}\nListenAddress 127.0.0.1:{port}\n"
            f"HostKey {self.root}/host_key\n"
            "PidFile none\nStrictModes no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
            "KexAlgorithms curve25519-sha256\n"
        )
        log = self.etc / f"sshd-{port}.log"
        log.write_text("")
        words = [shutil.which("sshd", path=SYSTEM_PATH), "-D", "-f", config, "-E", log]
        daemon = subprocess.Popen(self.command(*words, hidden=[self.root / "desk", *hidden]), env={"PATH": SYSTEM_PATH})
        self.daemons.append(daemon)
        wait_until(lambda: log.read_text().count("Server listening") == 2 or daemon.poll() is not None)
        assert daemon.poll() is None, log.read_text()

    def processes(self):
        """All that runs here, but for the sshd daemons themselves."""
        listed = subprocess.run(["ip", "netns", "pids", self.host.namespace], capture_output=True, check=True).stdout
        found = []
        for pid in set(map(int, listed.split())) - {daemon.pid for daemon in self.daemons}:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(process := psutil.Process(pid))
                process.words = []
                process.words = process.cmdline()
        return found

    def running(self, word):
        return [process for process in self.processes() if word in process.words]

    def kill_all(self):
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()

    def power_off(self):
        while self.daemons:
            (daemon := self.daemons.pop()).kill()
            daemon.wait()
        self.kill_all()


class Up:
    """A run of `farhand up` on the desk, with what it has printed so far."""

    def __init__(self, process):
        self.process, self.out, self.err = process, [], []
        pairs = (self.out, process.stdout), (self.err, process.stderr)
        self._readers = [threading.Thread(target=lines.extend, args=[stream]) for lines, stream in pairs]
        for reader in self._readers:
            reader.start()

    @property
    def log(self):
        return "".join(self.err)

    def ready(self):
        wait_until(lambda: self.out or self.process.poll() is not None, timeout=90)
        assert self.out and "The cluster is ready" in self.out[0], self.log
        return self

    def says(self, text, times=1):
        with contextlib.suppress(AssertionError):
            wait_until(lambda: self.log.count(text) >= times, timeout=60)
        assert self.log.count(text) >= times, self.log

    def end(self, number=None):
        if number is not None:
            self.process.send_signal(number)
        code = self.process.wait(60)
        for reader in self._readers:
            reader.join()
        assert "Traceback" not in self.log and "Warning" not in self.log, self.log
        return code


class Lab:
    def __init__(self, root, hosts):
        *hosts, self.switch = hosts
        names = ("desk", "a", "b", "c")
        self.machines = [Machine(name, host, root) for name, host in zip(names, hosts, strict=True)]
        self.desk, self.a, self.b, self.c = self.machines
        self.servers = self.machines[1:]
        keys = self.desk.home / ".ssh"
        for key in (root / "host_key", keys / "id_ed25519"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", "", "-f", key], check=True)
        (keys / "known_hosts").write_text("* " + (root / "host_key.pub").read_text())
        (keys / "config").write_text(_SSH_CONFIG.format(a=self.a, b=self.b, c=self.c))
        for server in self.servers:
            shutil.copy(keys / "id_ed25519.pub", server.home / ".ssh" / "authorized_keys")
            (server.home / ".bashrc").write_text(_BASHRC)
            (server.home / ".bash_profile").write_text(". ~/.bashrc\n")

    def start(self, *words):
        pipe = subprocess.PIPE
        environment = {"PATH": SYSTEM_PATH, "HOME": str(self.desk.home), "PYTHONWARNINGS": "default::ResourceWarning"}
        command = self.desk.command(*words)
        return subprocess.Popen(
            command, cwd=self.desk.home, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True
        )

    @contextlib.contextmanager
    def up(self, *words):
        """Afterwards it checks that nothing is left running on any machine."""
        with self.start(sys.executable, "-m", "farhand", "up", "--out", "cluster.json", *words) as process:
            run = Up(process)
            try:
                yield run
                run.end(signal.SIGTERM)
                self.await_quiet(self.machines)
            finally:
                for machine in self.machines:
                    machine.kill_all()

    def await_quiet(self, machines, word=None):
        def left():
            return [each.words for machine in machines for each in machine.processes() if word in (None, *each.words)]

        with contextlib.suppress(AssertionError):
            wait_until(lambda: not left())
        assert left() == []

    @contextlib.contextmanager
    def unplugged(self, machine):
        """Its packets are lost, and nobody is told."""
        self.switch.ip("link", "set", machine.host.interface, "nomaster")
        try:
            yield
        finally:
            self.switch.ip("link", "set", machine.host.interface, "master", "bridge0")


@contextlib.contextmanager
def changed(machine, kind, *words):
    """An address, route or rule that the machine has during the block."""
    machine.host.ip(kind, "add", *words)
    try:
        yield
    finally:
        machine.host.ip(kind, "delete", *words)


@contextlib.contextmanager
def built(root):
    with namespaces.bridged_hosts(4) as hosts:
        if not (shutil.which("sshd", path=SYSTEM_PATH) and shutil.which("ssh")):
            pytest.fail("OpenSSH is missing. Install openssh-server and openssh-client")
        lab = Lab(root, hosts)
        try:
            for server, port in ((lab.a, 22), (lab.b, 2222), (lab.c, 22)):
                server.serve_ssh(port)
            lab.c.serve_ssh(2200, hidden=[sys.prefix] if sys.prefix != sys.base_prefix else [])
            yield lab
        finally:
            for machine in lab.machines:
                machine.power_off()
