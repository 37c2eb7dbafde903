"""`farhand status`: shows how each task of a cluster is."""

from __future__ import annotations

import argparse
import json
import sys
import time
from typing import Any

from farhand._cli.options import seconds
from farhand._cli.survey import Finding, Roll, survey
from farhand.cluster.specs.description import read_token

_RATE_SECONDS = 0.25
_WATCH_SECONDS = 1.0
_CLEAR_SCREEN = "\x1b[H\x1b[2J"
_HEADINGS = ("TASK", "STATE", "ADDRESS", "VERSION", "UPTIME", "MEMORY", "TENSORS", "HELD", "OPS/S")
_TEXT_COLUMNS = 4
_FIELDS = (
    "version",
    "uptime_seconds",
    "memory_bytes",
    "live_tensors",
    "live_bytes",
    "ops_run",
    "contexts",
    "queued_batches",
    "metrics_address",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The exit code is 0 if every task is up or busy, 1 if not, and 2 for bad usage."
    parser.add_argument(
        "file",
        nargs="?",
        metavar="FILE",
        help="the cluster file, or the workers' folder (default: from the environment)",
    )
    parser.add_argument(
        "--task", action="append", metavar="NAME", help="ask only this task, as in /job:worker/task:0; may be repeated"
    )
    parser.add_argument("--watch", action="store_true", help="show it again every second, until Ctrl-C")
    parser.add_argument("--json", action="store_true", help="print a list of tasks as one line of JSON")
    parser.add_argument(
        "--timeout", type=_timeout, default=3.0, metavar="SECONDS", help="how long to wait for tasks (default: 3)"
    )
    parser.add_argument("--token-file", metavar="FILE", help="the cluster's token (or set FARHAND_TOKEN)")
    parser.add_argument("--credentials", metavar="FILE", help="the file from keygen (or set FARHAND_CREDENTIALS)")


def run(args: argparse.Namespace) -> int:
    token = None if args.token_file is None else read_token(args.token_file)
    roll = Roll(args.file, token, args.credentials)
    chosen = dict.fromkeys(map(roll.find, args.task or ()))

    def look(earlier: list[Finding]) -> list[Finding]:
        known = {finding.task: finding for finding in roll.tasks(earlier)}
        return survey([known[task] for task in chosen or known if task in known], roll.access, args.timeout)

    findings = look([])
    # A rate takes two readings. Tasks that gave no first one are not waited for again.
    if answered := [finding for finding in findings if finding.status]:
        time.sleep(_RATE_SECONDS)
        again = {finding.task: finding for finding in survey(answered, roll.access, args.timeout)}
        findings = [again.get(finding.task, finding) for finding in findings]
    while True:
        text = json.dumps([_record(finding) for finding in findings]) if args.json else _table(findings)
        if not findings and not args.json and roll.folder is not None:
            text = f"No worker has an entry in {roll.folder}. Start one with `{roll.folder.join_command}`."
        if args.watch and not args.json:
            text = _CLEAR_SCREEN + text if sys.stdout.isatty() else text + "\n"
        print(text, flush=True)
        if not args.watch:
            return 0 if findings and all(finding.well for finding in findings) else 1
        time.sleep(_WATCH_SECONDS)
        findings = look(findings)


def _timeout(text: str) -> float:
    if not (value := seconds(text)):
        raise argparse.ArgumentTypeError("it must be more than 0 seconds")
    return value


def _record(finding: Finding) -> dict[str, Any]:
    figures = {name: getattr(finding.status, name, None) for name in _FIELDS}
    figures["metrics_address"] = figures["metrics_address"] or None
    named = {"task": finding.task, "state": finding.state, "address": finding.address}
    return {**named, **figures, "ops_per_second": finding.ops_per_second, "problem": finding.problem}


def _table(findings: list[Finding]) -> str:
    rows = [list(_HEADINGS), *map(_row, findings)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(widths[column]) if column < _TEXT_COLUMNS else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        )
        for row in rows
    ]
    problems = [finding.problem for finding in findings if finding.problem]
    return "\n".join([*lines, "", *problems]).rstrip()


def _row(finding: Finding) -> list[str]:
    named = [finding.task.replace("/replica:0", ""), finding.state, finding.address]
    if (status := finding.status) is None:
        return named + ["-"] * (len(_HEADINGS) - len(named))
    return [
        *named,
        status.version,
        _duration(status.uptime_seconds),
        _size(status.memory_bytes) if status.memory_bytes else "-",
        f"{status.live_tensors:,}",
        _size(status.live_bytes),
        "-" if finding.ops_per_second is None else f"{finding.ops_per_second:,.0f}",
    ]


def _duration(elapsed: float) -> str:
    minutes, second = divmod(int(elapsed), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    if days:
        return f"{days}d{hour:02}h"
    return f"{hour}h{minute:02}m" if hour else f"{minute}m{second:02}s"


def _size(nbytes: int) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes >= 2**power:
            return f"{nbytes / 2**power:.1f} {unit}"
    return f"{nbytes} B"
