"""`farhand up`: runs a local cluster in the foreground, for other programs to connect to."""

from __future__ import annotations

import argparse
import contextlib
import json
import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from farhand._cli.options import add_worker_options
from farhand._cli.signals import StopSignal, outlive_warnings
from farhand.cluster.launch.local import LocalCluster, ended_tasks
from farhand.cluster.specs.spec import ClusterSpec
from farhand.protos.errors import InvalidArgumentError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The options apply to each worker. The first takes --metrics-port, and the others the next ports."
    parser.add_argument("jobs", nargs="+", type=_job, metavar="JOB=COUNT", help="the tasks, as in ps=1 worker=2")
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="the cluster file to write, with its token in FILE.token",
    )
    add_worker_options(parser)


def run(args: argparse.Namespace) -> int:
    jobs = dict(args.jobs)
    if len(jobs) < len(args.jobs):
        raise InvalidArgumentError("a job is given twice. Give each one count, as in ps=1 worker=2.")
    out: Path = args.out
    _check_destination(out)
    token_file = out.with_name(f"{out.name}.token")
    outlive_warnings()
    with (
        contextlib.closing(StopSignal()) as stop_signal,
        LocalCluster(
            jobs,
            threads=args.threads,
            cpus=args.cpus,
            data_dirs=args.data_dir,
            memory_limit=args.memory_limit,
            spill_dir=args.spill_dir,
            credentials=args.credentials,
            plugins=args.plugin,
            allow_code=args.allow_code,
            metrics_port=args.metrics_port,
            log_level=args.log_level,
        ) as cluster,
        _published(token_file, cluster.token + "\n"),
        _published(out, _cluster_file(cluster.spec, token_file.name, toml=out.suffix.lower() == ".toml")),
    ):
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a closed terminal should change nothing.
            signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
        tls = "" if cluster.credentials is None else f", credentials={cluster.credentials!r}"
        print(f"The cluster is ready: farhand.connect({str(out)!r}{tls}) reaches it, and Ctrl-C stops it.", flush=True)
        reported: set[str] = set()
        while not stop_signal.wait(0.5):
            for task, status in ended_tasks(cluster).items():
                if task not in reported:
                    reported.add(task)
                    print(f"farhand: {task} {status}.", file=sys.stderr, flush=True)
            if len(reported) == sum(jobs.values()):
                return 1
    return 0


def _job(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"([^=]+)=([1-9][0-9]*)", text.strip())
    if match is None:
        raise argparse.ArgumentTypeError(f"{text!r} is not a job and its number of tasks, such as worker=2")
    return match[1], int(match[2])


def _check_destination(out: Path) -> None:
    if not out.parent.is_dir():
        raise InvalidArgumentError(f"cannot write {out}: the folder {out.parent} does not exist. Create it first.")
    if not os.access(out.parent, os.W_OK):
        raise InvalidArgumentError(f"cannot write {out}: the folder {out.parent} is not writable. Choose another.")
    if out.exists() and not out.is_file():
        raise InvalidArgumentError(f"cannot write {out}: it is not a plain file. Give --out a file's name.")


def _cluster_file(spec: ClusterSpec, token_file: str, *, toml: bool) -> str:
    jobs = {job: list(tasks.values()) for job, tasks in spec.to_dict().items()}
    if not toml:
        return json.dumps({"cluster": jobs, "token_file": token_file}, indent=2) + "\n"
    # JSON's strings and lists are TOML's too.
    lines = [f"token_file = {json.dumps(token_file, ensure_ascii=False)}", "", "[cluster]"]
    return "\n".join([*lines, *(f"{job} = {json.dumps(addresses)}" for job, addresses in jobs.items()), ""])


@contextlib.contextmanager
def _published(path: Path, text: str) -> Iterator[None]:
    """Keeps `text` at `path` during the block. The file appears whole, and only its owner can ever read it."""
    data = text.encode()
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise
    try:
        yield
    finally:
        # A later cluster may have taken the name.
        with contextlib.suppress(OSError):
            if path.read_bytes() == data:
                path.unlink()
