"""`farhand up`: runs a cluster in the foreground, for other programs to connect to."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import sys
from pathlib import Path

from farhand._cli.cluster_file import check_destination, published
from farhand._cli.options import add_worker_options, cpu_list, port_number, seconds
from farhand._cli.signals import StopSignal, outlive_warnings
from farhand.cluster.launch.local import LocalCluster, ended_tasks
from farhand.cluster.security.credentials import ENVIRONMENT_VARIABLE
from farhand.protos.errors import InvalidArgumentError

_SSH_ONLY = ("remote_python", "ssh_command", "port", "timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The options apply to each worker. The first takes --metrics-port, and the others the next ports."
    parser.set_defaults(refuse=parser.error)
    parser.add_argument(
        "jobs", nargs="*", type=_job, metavar="JOB=COUNT", help="the tasks, as in ps=1 worker=2 (over ssh: one a slot)"
    )
    parser.add_argument(
        "--out",
        type=Path,
        required=True,
        metavar="FILE",
        help="the cluster file to write, with its token in FILE.token",
    )
    add_worker_options(parser, cpus=str)
    remote = parser.add_argument_group("on other hosts, over TLS")
    hosts = remote.add_mutually_exclusive_group()
    hosts.add_argument(
        "--ssh", action="append", metavar="HOST,HOST", help="start workers on these hosts; HOST:N has N slots"
    )
    hosts.add_argument("--hostfile", metavar="FILE", help="the same, with a host a line, as in 'node1 slots=2'")
    remote.add_argument("--remote-python", metavar="PATH", help="the hosts' Python, environment or farhand command")
    remote.add_argument("--ssh-command", metavar="COMMAND", help="what to run in place of ssh, as in 'ssh -i key'")
    remote.add_argument(
        "--port", type=port_number, help="the first port on each host, where a worker takes two (default: any)"
    )
    remote.add_argument(
        "--timeout", type=seconds, metavar="SECONDS", help="how long workers outlast a silent network (default: 30)"
    )


def run(args: argparse.Namespace) -> int:
    jobs = dict(args.jobs)
    if len(jobs) < len(args.jobs):
        raise InvalidArgumentError("a job is given twice. Give each one count, as in ps=1 worker=2.")
    is_remote = args.ssh is not None or args.hostfile is not None
    inputs = args.hostfile, args.credentials or os.environ.get(ENVIRONMENT_VARIABLE, "").strip()
    check_destination(args.out, inputs, with_credentials=is_remote)
    outlive_warnings()
    if is_remote:
        from farhand._cli import up_ssh

        return up_ssh.run(args, jobs)
    if not jobs:
        args.refuse("give the tasks, as in worker=2, or hosts with --ssh or --hostfile")
    if stray := [name for name in _SSH_ONLY if getattr(args, name) is not None]:
        args.refuse(f"--{stray[0].replace('_', '-')} needs --ssh or --hostfile")
    try:
        cpus = None if args.cpus is None else cpu_list(args.cpus)
    except argparse.ArgumentTypeError as error:
        args.refuse(f"argument --cpus: {error}")
    return _run_here(args, jobs, cpus)


def _run_here(args: argparse.Namespace, jobs: dict[str, int], cpus: list[int] | None) -> int:
    out: Path = args.out
    with (
        contextlib.closing(StopSignal()) as stop_signal,
        LocalCluster(
            jobs,
            threads=args.threads,
            cpus=cpus,
            data_dirs=args.data_dir,
            memory_limit=args.memory_limit,
            spill_dir=args.spill_dir,
            credentials=args.credentials,
            plugins=args.plugin,
            allow_code=args.allow_code,
            metrics_port=args.metrics_port,
            log_level=args.log_level,
        ) as cluster,
        published(out, cluster.spec, cluster.token),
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
        hint = "" if "=" in text else ". Hosts go between commas, as in --ssh a,b"
        raise argparse.ArgumentTypeError(f"{text!r} is not a job and its number of tasks, such as worker=2{hint}")
    return match[1], int(match[2])
