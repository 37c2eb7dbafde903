"""`farhand worker`: serves one task until it is told to stop.

Whatever imports NumPy, farhand's errors included, is imported inside the functions, after the BLAS pool is sized.
"""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import functools
import gc
import json
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING, NoReturn

from farhand._cli.logs import log_to_stderr
from farhand._cli.options import add_worker_options, port_number, seconds
from farhand._cli.signals import STOP_SIGNALS, StopSignal, outlive_warnings, spare_forks
from farhand.cluster.launch.cores import fair_share, is_rationed, limit_threads, pin
from farhand.cluster.launch.parent import end_with_parent

if TYPE_CHECKING:
    from farhand._cli.announcing import Announcer
    from farhand.cluster.specs.description import Description
    from farhand.worker.serving.control import Control
    from farhand.worker.serving.server import Server

_STOP_GRACE = 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no file, the cluster and the task come from the TF_CONFIG variable, or else from Slurm."
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--cluster", metavar="FILE", help="the cluster file: JSON, TOML, a ClusterDef or a ServerDef")
    source.add_argument("--server-def", metavar="FILE", help="a ServerDef, as text or bytes, that names this task")
    source.add_argument("--join", type=_path, metavar="FOLDER", help="take a name and a port, and announce them there")
    parser.add_argument("--advertise", metavar="HOST", help="with --join, announce and bind this, not the host's name")
    parser.add_argument("--job", help="this task's job (with --join, worker by default)")
    parser.add_argument("--task", type=int, metavar="N", help="this task's index in its job")
    parser.add_argument("--bind", metavar="HOST[:PORT]", help="listen here instead of at this task's own address")
    parser.add_argument(
        "--data-port", type=port_number, default=0, metavar="PORT", help="the second port, for arrays (default: any)"
    )
    add_worker_options(parser)
    parser.add_argument("--token-file", metavar="FILE", help="the token that callers must give (or set FARHAND_TOKEN)")
    parser.add_argument("--insecure", action="store_true", help="listen beyond loopback without credentials, in clear")
    parser.add_argument(
        "--drain",
        type=seconds,
        default=0,
        metavar="SECONDS",
        help="on SIGTERM, give pools this long to take its blocks, and contexts to close",
    )
    parser.set_defaults(refuse=parser.error)
    # LocalCluster's: the process to end with, the pipe on which to report how the start went, the socket on which to
    # take injections, and the peers that it starts out cut off from.
    parser.add_argument("--parent", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--report-fd", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--control-fd", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--silence", action="append", help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.advertise is not None and args.join is None:
        args.refuse("--advertise goes with --join. A cluster file gives the address itself")
    # Until the server is up there is nothing to put in order.
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: os._exit(0))
    outlive_warnings()
    spare_forks()
    # gRPC would start its threads again in a child that users' code has forked, and they abort it.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    if args.parent is not None:
        end_with_parent(args.parent)
        # Last in line, so that the client's functions and plugins import here but its files shadow nothing.
        sys.path += [folder for folder in json.loads(os.environ.pop("_FARHAND_PATH", "[]")) if folder not in sys.path]
    if args.cpus:
        pin(args.cpus)
    if threads := args.threads or ((args.cpus or is_rationed()) and fair_share(1)):
        limit_threads(threads)
    if args.join is not None:
        _join(args)
    gc.disable()  # Importing makes little garbage, and looking for it takes a tenth of the start.
    try:
        server, task, control = _start(args)
        gc.freeze()
        gc.enable()
    except Exception as error:
        if args.report_fd is None:
            raise
        from farhand.protos.errors import Failure

        failure = Failure.of(error, None)
        _report(args.report_fd, kind=failure.kind, message=failure.message)
        return 1
    stop_signal = StopSignal()
    if args.report_fd is None:
        print(f"{task} is ready at {server.address}", flush=True)
    else:
        _report(args.report_fd, address=server.address)
    while not stop_signal.wait():
        pass
    _stop(server, args.drain if control is None or control.notice is None else control.notice, stop_signal)
    _exit()


def _join(args: argparse.Namespace) -> NoReturn:
    gc.disable()
    from farhand._cli.announcing import Announcer

    token, memory_limit = _token(args) or None, _memory_limit(args)
    announcer = Announcer(args, token, functools.partial(_server, args, token, memory_limit))
    stop_signal = StopSignal()  # From here on, there is an entry to take away.
    announcer.join()
    gc.freeze()
    gc.enable()
    while not stop_signal.wait():
        pass
    _stop(announcer, args.drain, stop_signal)
    announcer.leave()
    _exit()


def _start(args: argparse.Namespace) -> tuple[Server, str, Control | None]:
    memory_limit, token = _memory_limit(args), _token(args)
    description = _describe(args, with_token=not token)
    log_to_stderr(str(description.own_task), args.log_level)

    from farhand.cluster.transport.partitions import PARTITIONS
    from farhand.worker.serving.server import take_injections

    if args.silence:
        PARTITIONS.silence(None, args.silence)
    server = _server(args, token or description.token, memory_limit, description, args.credentials).start()
    control = None if args.control_fd is None else take_injections(server, args.control_fd)
    return server, str(description.own_task), control


def _token(args: argparse.Namespace) -> str:
    from farhand.cluster.specs.description import read_token

    return os.environ.get("FARHAND_TOKEN", "").strip() if args.token_file is None else read_token(args.token_file)


def _memory_limit(args: argparse.Namespace) -> int | None:
    from farhand.cluster.specs.sizes import parse_size
    from farhand.cluster.specs.spec import located

    with located("--memory-limit"):
        return None if args.memory_limit is None else parse_size(args.memory_limit)


def _server(
    args: argparse.Namespace, token: str | None, memory_limit: int | None, description: Description, secrets: str | None
) -> Server:
    from farhand.worker.serving.server import Server

    return Server(
        description,
        bind=args.bind,
        token=token,
        credentials=secrets,
        insecure=args.insecure,
        memory_limit=memory_limit,
        spill_dir=args.spill_dir,
        allow_code=args.allow_code,
        plugins=args.plugin,
        data_dirs=args.data_dir,
        metrics_port=args.metrics_port,
        data_port=args.data_port,
    )


def _path(text: str) -> str:
    if not text.strip():
        raise argparse.ArgumentTypeError("the folder's name is empty")
    return text


def _describe(args: argparse.Namespace, *, with_token: bool) -> Description:
    """The cluster, with this worker's task as its own. The flags win over what the file says."""
    from farhand.cluster.specs.description import describe, environment_source, find_task
    from farhand.cluster.specs.device import parse_task
    from farhand.cluster.specs.spec import located
    from farhand.protos.errors import InvalidArgumentError

    path = args.server_def if args.cluster is None else args.cluster
    if args.report_fd is not None:
        # A worker learns its peers from each client, so a local one need know only itself.
        description = describe({args.job: {args.task: args.bind}})
    elif path is None and environment_source() is None:
        raise InvalidArgumentError(
            "no cluster was given. Use --join FOLDER, or --cluster FILE --job JOB --task N, or --server-def FILE, "
            "or set TF_CONFIG, or start it with Slurm's srun."
        )
    elif path is not None and os.path.isdir(path):
        raise InvalidArgumentError(
            f"the cluster file {path} is a directory. To announce this worker there, use --join."
        )
    else:
        description = describe(path, with_token=with_token)
    job, index = parse_task(description.own_task) if description.own_task else (None, None)
    if args.job is not None and args.job != job:
        job, index = args.job, None
    if args.task is not None:
        index = args.task
    with located(path or str(environment_source())):
        if job is None or index is None:
            raise InvalidArgumentError("it does not say which task this worker is. Add --job JOB --task N.")
        task = find_task(description.spec, job, index)
    # A ServerDef's port is meant for the task that it names.
    port = description.port if description.own_task in (None, task) else 0
    return dataclasses.replace(description, own_task=task, port=port)


def _report(descriptor: int, **fields: str) -> None:
    with open(descriptor, "w") as pipe:
        print(json.dumps(fields), file=pipe)


def _stop(server: Server | Announcer, drain: float, stop_signal: StopSignal) -> None:
    """Returns without waiting for a running op, which cannot be interrupted and may take hours."""
    stopper = threading.Thread(target=lambda: server.stop(drain=drain), name="farhand-stop", daemon=True)
    stopper.start()
    deadline = time.monotonic() + drain + _STOP_GRACE
    while stopper.is_alive() and time.monotonic() < deadline and not stop_signal.wait(0):  # A second signal ends it.
        stopper.join(0.05)


def _exit() -> NoReturn:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, AttributeError):
            stream.flush()
    os._exit(0)
