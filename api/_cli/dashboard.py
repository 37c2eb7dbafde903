"""`farhand dashboard`: serves a live page about a cluster's tasks, with no context."""

from __future__ import annotations

import argparse
import contextlib
import os

from farhand._cli.options import port_number
from farhand._cli.signals import StopSignal
from farhand._cli.survey import Roll
from farhand._dashboard import Dashboard
from farhand._dashboard.board import Board
from farhand.cluster.specs.description import read_token


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "It prints the URL, which holds a secret, and serves until Ctrl-C."
    parser.add_argument("file", nargs="?", metavar="FILE", help="the cluster file, or the workers' folder")
    parser.add_argument("--port", type=port_number, default=0, help="listen on this port of loopback (default: any)")
    parser.add_argument("--token-file", metavar="FILE", help="the cluster's token (or set FARHAND_TOKEN)")
    parser.add_argument("--credentials", metavar="FILE", help="the file from keygen (or set FARHAND_CREDENTIALS)")


def run(args: argparse.Namespace) -> int:
    token = None if args.token_file is None else read_token(args.token_file)
    roll = Roll(args.file, token, args.credentials)
    title = os.path.basename(os.path.abspath(args.file)) if args.file else "the environment's cluster"
    board = Board(title, roll.tasks, lambda: roll.access)
    with contextlib.closing(StopSignal()) as stop, contextlib.closing(Dashboard(board)) as dashboard:
        print(dashboard.serve(args.port), flush=True)
        while not stop.wait():
            pass
    return 0
