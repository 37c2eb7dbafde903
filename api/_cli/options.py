"""The options, and kinds of value, that several commands share."""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable

from farhand._cli.logs import LEVELS
from farhand.cluster.launch.cores import parse_cpus


def add_worker_options(parser: argparse.ArgumentParser, *, cpus: Callable[[str], object] | None = None) -> None:
    """`cpus` reads that option, where it may be meant for another machine."""
    parser.add_argument("--threads", type=_positive, metavar="N", help="tiles run at once, and threads in BLAS")
    parser.add_argument("--cpus", type=cpus or cpu_list, metavar="LIST", help="run only on these CPUs, as in 0-3,8")
    parser.add_argument("--memory-limit", metavar="SIZE", help="the most that a worker's tensors may hold, as in 2GiB")
    parser.add_argument("--spill-dir", metavar="FOLDER", help="keep what passes the memory limit on disk here")
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="MODULE", help="load ops or devices from a module or .py file"
    )
    parser.add_argument(
        "--data-dir", action="append", default=[], metavar="FOLDER", help="let clients load and save files here"
    )
    parser.add_argument("--allow-code", action="store_true", help="run clients' Python functions, for fh.call")
    parser.add_argument(
        "--credentials", metavar="FILE", help="use mutual TLS, with a file from keygen (or set FARHAND_CREDENTIALS)"
    )
    parser.add_argument(
        "--metrics-port",
        type=port_number,
        metavar="PORT",
        help="serve Prometheus metrics here, with no token (0: any port)",
    )
    parser.add_argument(
        "--log-level",
        type=str.lower,
        choices=LEVELS,
        default="warning",
        metavar="LEVEL",
        help="what to log on stderr: debug, info, warning (the default) or error",
    )


def seconds(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value <= 1e6:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds from 0 to a million")
    return value


def port_number(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def cpu_list(text: str) -> list[int]:
    try:
        return parse_cpus(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
