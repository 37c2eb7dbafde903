"""Stand-ins for containers: a process on one of `namespaces.hosts`, with an /etc and a /run of its own.

Names resolve through a hosts file that the test writes. No route leads to a name server, and the private /run hides
the sockets of the machine's own resolvers.
"""

import contextlib
import dataclasses
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from namespaces import Host

from support import ROOT

BIN = Path(sys.executable).parent

# Where the image and the systemd host keep what the checkout has elsewhere.
_INSTALLED = {"/opt/farhand/bin/farhand": BIN / "farhand", "/opt/farhand/check.py": ROOT / "deploy/check.py"}
_ENTER = """
mount -t overlay overlay -o "lowerdir=$1/etc:/etc" /etc && mount --bind "$2" /etc/hosts && mount --bind "$1/run" /run &&
shift 2 && exec "$@"
"""


@dataclasses.dataclass(frozen=True)
class Container(Host):
    root: Path
    hosts_file: Path
    env: dict[str, str]

    def command(self, *words):
        variables = [f"{name}={value}" for name, value in {"PATH": f"{BIN}:{os.environ['PATH']}", **self.env}.items()]
        enter = ["unshare", "--mount", "--propagation", "private", "sh", "-c", _ENTER, "sh", self.root, self.hosts_file]
        return super().command(*enter, "env", *variables, *(_INSTALLED.get(word, word) for word in words))

    def run(self, *words):
        """The output of a command, which must succeed."""
        done = subprocess.run(self.command(*words), capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done.stdout


def container(host, folder, *, files=None, env=None):
    """`files` maps paths under /etc or /run to the files to put there. All containers of a folder share their names."""
    root = Path(tempfile.mkdtemp(dir=folder))
    for name in ("etc", "run"):
        (root / name).mkdir()
    for path, source in (files or {}).items():
        target = root / path.lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, target)
    (folder / "hosts").touch()
    return Container(host.namespace, host.address, host.interface, root, folder / "hosts", env or {})


def publish(folder, names):
    """Makes each name lead to its host. The file is rewritten in place, since the mounts hold its inode."""
    (folder / "hosts").write_text("".join(f"{host.address} {name}\n" for name, host in names.items()))


@contextlib.contextmanager
def serving(*commands):
    """Starts workers, and gives their processes once all are ready."""
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
            processes.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
            stack.callback(processes[-1].kill)
        for process in processes:
            assert " is ready at " in (line := process.stdout.readline()), line
        yield processes
