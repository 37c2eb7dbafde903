"""The `farhand` command.

Each subcommand is a module here with `add_arguments(parser)` and `run(args) -> int`. Only the chosen one is imported,
and nothing else may import NumPy before it runs: a worker has to size the BLAS pool first.
"""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from farhand.cluster.launch.system import require_unix

_COMMANDS = {
    "dashboard": "Serve a live page about a cluster's tasks.",
    "demo": "Run NumPy code on a local pool that loses a worker, and check that no bit changes.",
    "keygen": "Make a cluster's TLS credentials.",
    "status": "Show the state of each task of a cluster.",
    "up": "Run a cluster, here or over ssh, in the foreground and write its cluster file.",
    "worker": "Serve one task of a cluster.",
}


_EPILOG = (
    "'farhand COMMAND --help' shows a command's options. "
    "The exit code is 0 for success, 1 for a failure, 2 for bad usage and 130 after Ctrl-C."
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message.rstrip('.')}. See '{self.prog} --help'.\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line and returns its exit code."""
    try:
        return _run(sys.argv[1:] if argv is None else list(argv))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        from farhand.protos.errors import Error

        if not isinstance(error, Error | OSError):
            raise
        print("farhand:", " ".join(str(error).splitlines()), file=sys.stderr)
        return 1


def _run(words: list[str]) -> int:
    if words[:1] == ["_agent"]:  # What `farhand up --ssh` runs on each host.
        from farhand.cluster.launch.ssh import agent

        return agent.main(words[1:])
    parser = _Parser(prog="farhand", description="Compute on NumPy arrays that live in other processes and machines.")
    parser.epilog = _EPILOG
    parser.add_argument("--version", action="store_true", help="show the version and exit")
    commands = parser.add_subparsers(title="commands", dest="command", metavar="COMMAND")
    chosen = next((word for word in words if not word.startswith("-")), None)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name == chosen:
            require_unix()
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    args = parser.parse_args(words)
    if args.version:
        from farhand.protos.version import VERSION

        print("farhand", VERSION)
        return 0
    if args.command is None:
        parser.print_help(sys.stderr)
        return 2
    return int(module.run(args))
