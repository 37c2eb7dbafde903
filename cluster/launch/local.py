"""A cluster of worker processes on this machine."""

from __future__ import annotations

import atexit
import contextlib
import itertools
import numbers
import os
import secrets
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any, Literal, Self

from farhand.cluster.launch.cores import fair_share, parse_cpus
from farhand.cluster.launch.injection import Injection, Plan
from farhand.cluster.launch.launcher import Launcher, WorkerProcess, stop
from farhand.cluster.launch.ports import HeldPorts
from farhand.cluster.launch.system import require_unix
from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import Credentials, CredentialsPath
from farhand.cluster.specs.address import checked_port, join_address, split_address
from farhand.cluster.specs.description import find_task
from farhand.cluster.specs.device import Device, parse_task, task_name
from farhand.cluster.specs.markup import table
from farhand.cluster.specs.sizes import parse_size
from farhand.cluster.specs.spec import ClusterSpec, located, parse_job
from farhand.cluster.transport.fault_proxy import ways_to
from farhand.cluster.transport.partitions import PARTITIONS
from farhand.protos.errors import (
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnavailableError,
)

_HOST = "127.0.0.1"
CLIENT = "/job:client"
WHILE_STARTING: list[Callable[[], object]] = []  # What the caller does while a new cluster's workers start.

# Each worker option, and the worker command's arguments for a value of it.
_OPTIONS: dict[str, Callable[[Any], list[str]]] = {
    "allow_code": lambda allowed: ["--allow-code"] if allowed else [],
    "cpus": lambda cpus: ["--cpus", _cpu_list(cpus)],
    "data_dirs": lambda folders: [f"--data-dir={_folder(name)}" for name in _names(folders)],
    "plugins": lambda plugins: [f"--plugin={name}" for name in _names(plugins)],
    "memory_limit": lambda size: ["--memory-limit", str(parse_size(size))],
    "metrics_port": lambda port: ["--metrics-port", str(checked_port(port))],
    "log_level": lambda level: ["--log-level", _log_level(level)],
    "spill_dir": lambda folder: [f"--spill-dir={os.path.abspath(folder)}"],
    "threads": lambda count: ["--threads", str(_count(count, least=1))],
}


class LocalCluster:
    """Worker processes on free loopback ports, behind a random token.

        with LocalCluster({"ps": 1, "worker": 2}, memory_limit="2GiB") as cluster, connect(cluster):
            ...

    Each method returns once it has taken effect, and any thread may call it. The workers run until `close`, or until
    this process ends. The options are `threads` (by default, an equal share of the cores), `cpus` (which the workers
    share), `memory_limit`, `spill_dir`, `data_dirs`, `plugins`, `allow_code` (on by default), `log_level` and
    `metrics_port` (the first task's, with the next ports for the others).
    With `credentials`, a file from `farhand keygen`, all traffic goes over mutual TLS.
    """

    # `_lock` orders the changes. `_workers` is replaced and never altered, so that readers need no lock.
    # `_shape_lock` comes first, for changes to `spec`. It alone is held in a handover, so that faults can land there.

    def __init__(
        self, jobs: Mapping[str, int], *, credentials: CredentialsPath | None = None, **worker_options: Any
    ) -> None:
        require_unix()
        self._next_index = _read_counts(jobs)
        self._options = _read_options({"allow_code": True, **worker_options})
        self._metrics_offsets: dict[str, int] = {}
        self._new_offsets = itertools.count()
        self._token = secrets.token_hex(32)
        self._access = Access(self._token, Credentials.resolve(credentials))
        self._owner = os.getpid()
        self._lock, self._shape_lock = threading.RLock(), threading.RLock()
        self._followers: list[Callable[[str, str], object]] = []
        self._workers: dict[str, WorkerProcess] = {}
        self._partitions: set[tuple[str, str]] = set()  # Each pair of addresses, or of one and CLIENT, both ways round.
        self._ports = HeldPorts()
        self._closed = False
        tasks = [task_name(job, index) for job, count in self._next_index.items() for index in range(count)]
        self._launcher = Launcher(self._access)
        atexit.register(self.close)
        try:
            arguments = {task: self._arguments(task, self._new_address(task), len(tasks)) for task in tasks}
            self._workers = self._launcher.start(arguments, WHILE_STARTING)
        except BaseException:
            self.close()
            raise

    @property
    def spec(self) -> ClusterSpec:
        """The tasks as they are now. A killed or paused task is still one of them."""
        return _spec_of(self._workers)

    @property
    def token(self) -> str:
        """The secret that the workers ask of every caller."""
        return self._token

    @property
    def credentials(self) -> str | None:
        """The path of the workers' TLS credentials, if they have any."""
        return self._access.credentials.path if self._access.credentials else None

    def address(self, task: str | Device) -> str:
        """The task's host:port."""
        return self._worker(task).address

    def pid(self, task: str | Device) -> int:
        """The id of the task's latest process."""
        return self._worker(task).pid

    def add(self, job: str) -> str:
        """Starts another task in `job`, which may be a new job, and returns its name. Indices are never reused."""
        job = parse_job(job)
        with self._reshaping(), self._changing():
            index = self._next_index.get(job, 0)
            task = task_name(job, index)
            self._start_on_new_port(task)
            self._next_index[job] = index + 1
            self._announce("add", task)
        return task

    def remove(self, task: str | Device) -> None:
        """Takes the task out of the cluster, lets pools move its blocks, and stops its process."""
        with self._reshaping():
            with self._changing():
                old = self._worker(task)
                self._workers = {name: worker for name, worker in self._workers.items() if worker is not old}
            self._dismiss("remove", old)

    def replace(self, task: str | Device) -> None:
        """Gives the task a new process on a new port, and stops the old one."""
        with self._reshaping():
            with self._changing():
                old = self._worker(task)
                self._start_on_new_port(old.task)
            self._dismiss("replace", old)

    def restart(self, task: str | Device) -> None:
        """Gives the task a new process on the same port, whether the old one is running, paused or dead."""
        with self._changing():
            old = self._worker(task)
            stop([old])
            self._workers = {**self._workers, old.task: self._start(old.task, old.address)}
            self._announce("restart", old.task)

    def kill(self, task: str | Device) -> None:
        """Ends the task's process with SIGKILL, as a crash would. The task stays in the cluster."""
        with self._changing():
            worker = self._worker(task)
            worker.kill()
            self._announce("kill", worker.task)

    def preempt(self, task: str | Device, *, notice: float) -> None:
        """Sends SIGTERM now and SIGKILL after `notice` seconds, as a cloud or a scheduler would. It does not wait.

        The worker drains for that long, so pools move its blocks to other tasks. The task stays in the cluster.
        """
        if isinstance(notice, bool) or not isinstance(notice, numbers.Real) or not 0 <= float(notice) <= 1e6:
            raise InvalidArgumentError(f"notice must be a number of seconds from 0 to a million, not {notice!r}.")
        with self._changing():
            worker = self._worker(task)
            worker.preempt(float(notice))
            if worker.state != "paused":
                self._announce("preempt", worker.task)

    def pause(self, task: str | Device) -> None:
        """Freezes the task's process with SIGSTOP."""
        with self._changing():
            self._worker(task).pause()

    def resume(self, task: str | Device) -> None:
        """Lets a paused task run again."""
        with self._changing():
            worker = self._worker(task)
            worker.resume()
            self._announce("resume", worker.task)

    def inject(
        self,
        task: str | Device,
        fault: Literal["kill", "pause"] | Error,
        *,
        op: str | None = None,
        after_ops: int = 0,
        during: Literal["transfer", "snapshot", "replay"] | None = None,
    ) -> Injection:
        """Arms a fault inside the task's process: `"kill"`, `"pause"`, or an `fh.errors` instance to fail with.

        It lands just before an op, once `after_ops` more have run there, counting only those named `op` if that is
        given. With `during`, it lands in the middle of the next transfer, snapshot or replay instead. The result has
        `fired`, and `wait(timeout=None)`, which returns `fired`.
        """
        plan = Plan.checked(fault, op, after_ops, during)
        with self._changing():
            # Snapshots, replays and a recovery's transfers come of queued work, so waiting for that would miss them.
            is_calm = not self._partitions and all(other.state == "running" for other in self._workers.values())
            if (worker := self._worker(task)).state == "running" and (not during or (during == "transfer" and is_calm)):
                self._announce("inject", worker.task)
            return arm(self, task, plan)

    def partition(self, a: str | Device, b: str | Device) -> None:
        """Lets nothing pass between two tasks, or a task and `"/job:client"`, in either direction, until `heal`.

        The client is every context in this process. A partition outlasts a `restart`, but not a `replace`.
        """
        with self._changing():
            ends = self._end(a), self._end(b)
            if ends[0] == ends[1]:
                raise InvalidArgumentError(f"a partition lies between two tasks, but {a} and {b} are the same one.")
            self._repartition(self._partitions | {ends, ends[::-1]})

    def heal(self) -> None:
        """Ends every partition."""
        with self._changing():
            cut_off = [worker for worker in self._workers.values() if (CLIENT, worker.address) in self._partitions]
            self._repartition(set())
            for worker in cut_off:
                if worker.state == "running":
                    self._announce("heal", worker.task)

    def close(self) -> None:
        """Stops all the workers. In a forked child it does nothing, since they are the parent's."""
        # No lock here: a change that is stuck in another thread must not hold up the program's exit.
        if os.getpid() == self._owner:
            self._closed = True
            self._launcher.close()
            self._ports.close()
            PARTITIONS.forget(self)
            atexit.unregister(self.close)

    def __enter__(self) -> Self:
        """Gives the cluster itself, whose workers already run."""
        return self

    def __exit__(self, *exception: object) -> None:
        """Stops the workers, as `close` does."""
        self.close()

    def __repr__(self) -> str:
        return f"<LocalCluster {self.spec.to_dict()}{', closed' if self._closed else ''}>"

    def _repr_html_(self) -> str:
        rows = [(task, worker.address, worker.pid, worker.state) for task, worker in sorted(self._workers.items())]
        title = f"farhand.LocalCluster{' (closed)' if self._closed else ''}"
        return table(title, ("Task", "Address", "Process", "State"), rows)

    def _announce(self, event: str, task: str) -> None:
        # The stack calls them all, oldest first, even if one raises.
        with contextlib.ExitStack() as stack:
            for callback in self._followers[::-1]:
                stack.callback(callback, event, task)

    def _dismiss(self, event: str, old: WorkerProcess) -> None:
        """The old process must outlast the handover of its blocks, even if that is refused or the wait is cut short."""
        try:
            self._announce(event, old.task)
        except (UnavailableError, ResourceExhaustedError):
            self._reinstate(old)
            raise
        except Exception:
            self._retire(old)
            raise
        except BaseException:
            threading.Thread(target=self._finish, args=(event, old), name="farhand-dismiss", daemon=True).start()
            raise
        self._retire(old)

    def _finish(self, event: str, old: WorkerProcess) -> None:
        """Contexts hear of the change again, and answer once the handover that was interrupted is over."""
        with contextlib.suppress(Error), self._reshaping():
            self._dismiss(event, old)

    def _reinstate(self, old: WorkerProcess) -> None:
        with self._lock:
            successor, self._workers = self._workers.get(old.task), {**self._workers, old.task: old}
        with contextlib.suppress(Error):  # Other contexts may have let go of it.
            self._announce("add" if successor is None else "replace", old.task)
        if successor is not None:
            self._retire(successor)

    def _retire(self, old: WorkerProcess) -> None:
        stop([old])
        self._ports.release(split_address(old.address)[1])
        with self._lock:
            self._repartition({pair for pair in self._partitions if old.address not in pair})

    def _end(self, task: str | Device) -> str:
        """One end of a partition."""
        with contextlib.suppress(InvalidArgumentError):
            if isinstance(task, str | Device) and Device(task).job == "client" and "client" not in self._next_index:
                return CLIENT
        return self._worker(task).address

    def _repartition(self, pairs: set[tuple[str, str]]) -> None:
        """Each end silences its own dials, and no worker dials the client."""
        changed, self._partitions = {near for near, _ in pairs ^ self._partitions}, pairs
        for worker in self._workers.values():
            if worker.address in changed:
                worker.tell("silence", *self._silenced_for(worker.address))
        if CLIENT in changed:
            PARTITIONS.silence(self, self._silenced_for(CLIENT))

    def _silenced_for(self, end: str) -> list[str]:
        return [way for near, far in self._partitions if near == end and far != CLIENT for way in ways_to(far)]

    def _reshaping(self) -> contextlib.AbstractContextManager[None]:
        return self._changing(self._shape_lock)

    @contextlib.contextmanager
    def _changing(self, lock: threading.RLock | None = None) -> Iterator[None]:
        # The process is checked first, because a fork may have copied the lock while it was held.
        if os.getpid() != self._owner:
            raise FailedPreconditionError(
                f"this LocalCluster belongs to process {self._owner}, and a forked child cannot change it."
            )
        with lock or self._lock:
            if self._closed:
                raise FailedPreconditionError("this LocalCluster is closed. Make a new one.")
            yield

    def _worker(self, task: str | Device) -> WorkerProcess:
        workers = self._workers
        job, index = parse_task(task)
        with located(str(task)):
            return workers.get(task_name(job, index)) or workers[find_task(_spec_of(workers), job, index)]

    def _arguments(self, task: str, address: str, workers: int) -> list[str]:
        options = dict(self._options)
        cpus = [int(cpu) for cpu in options["cpus"][1].split(",")] if "cpus" in options else None
        if share := fair_share(workers, cpus):
            options.setdefault("threads", _OPTIONS["threads"](share))
        if "metrics_port" in options and (first := int(options["metrics_port"][1])):
            with located(f"metrics_port of {task}"):
                options["metrics_port"] = _OPTIONS["metrics_port"](first + self._metrics_offsets[task])
        options["silence"] = [f"--silence={peer}" for peer in self._silenced_for(address)]
        return ["--bind", address, *(word for words in options.values() for word in words)]

    def _start(self, task: str, address: str) -> WorkerProcess:
        return self._launcher.start({task: self._arguments(task, address, len({*self._workers, task}))})[task]

    def _start_on_new_port(self, task: str) -> None:
        address, taken = self._new_address(task), {worker.address for worker in self._workers.values()}
        try:
            # Where ports are not held, a dead task's looks free to the system.
            while (worker := self._start(task, address)).address in taken:
                worker.kill()
        except BaseException:
            self._ports.release(split_address(address)[1])
            raise
        self._workers = {**self._workers, task: worker}

    def _new_address(self, task: str) -> str:
        """A replacement starts while the old process still holds its ports, so its metrics move too."""
        self._metrics_offsets[task] = next(self._new_offsets)
        return join_address(_HOST, self._ports.hold(_HOST) if sys.platform == "linux" else 0)


def access_to(cluster: LocalCluster, token: str | None, credentials: CredentialsPath | None) -> Access:
    """What a context shows: the arguments, or else what the workers were given, whatever the environment says."""
    return Access(
        cluster._token if token is None else Access.checked_token(token),
        cluster._access.credentials if credentials is None else Credentials.load(credentials),
    )


def arm(cluster: LocalCluster, task: str | Device, plan: Plan) -> Injection:
    """As `inject`, but at once, whatever is queued."""
    with cluster._changing():
        worker = cluster._worker(task)
        worker.require_alive("given a fault")
        return Injection(worker, plan)


def follow(cluster: LocalCluster, callback: Callable[[str, str], object]) -> None:
    """Has `callback(method_name, task)` called after each change but a pause or a partition, once `spec` shows it.

    For `remove` and `replace` the old process still runs, so that a context can let go of it in good order. For
    `inject` the fault is not armed yet, and `heal` names each running task that the client was cut off from.
    """
    cluster._followers.append(callback)


def unfollow(cluster: LocalCluster, callback: Callable[[str, str], object]) -> None:
    with contextlib.suppress(ValueError):
        cluster._followers.remove(callback)


def ended_tasks(cluster: LocalCluster) -> dict[str, str]:
    """The tasks whose process has ended, and how."""
    return {task: status for task, worker in cluster._workers.items() if (status := worker.exit_status())}


def _spec_of(workers: dict[str, WorkerProcess]) -> ClusterSpec:
    jobs: dict[str, dict[int, str]] = {}
    for task, worker in workers.items():
        job, index = parse_task(task)
        jobs.setdefault(job, {})[index] = worker.address
    return ClusterSpec(jobs)


def _count(value: object, *, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InvalidArgumentError(f"expected a whole number from {least} up, but got {value!r}.")
    return int(value)


def _cpu_list(cpus: object) -> str:
    try:
        return ",".join(map(str, parse_cpus(cpus)))
    except ValueError as error:
        raise InvalidArgumentError(f"{error}.") from None


def _log_level(level: object) -> str:
    if not isinstance(level, str) or level.lower() not in ("debug", "info", "warning", "error"):
        raise InvalidArgumentError(f"{level!r} is not a level. Use 'debug', 'info', 'warning' or 'error'.")
    return level.lower()


def _folder(name: str) -> str:
    """Absolute, so that a worker started after a change of directory gets the same folder."""
    if "://" in name:  # An object store's prefix, which the worker checks.
        return name
    if not os.path.isdir(name):
        raise InvalidArgumentError(f"the data folder {name!r} does not exist, or is not a folder. Create it first.")
    return os.path.realpath(name)


def _read_counts(jobs: Mapping[str, int]) -> dict[str, int]:
    if not isinstance(jobs, Mapping):
        raise InvalidArgumentError(f'LocalCluster takes task counts by job, such as {{"worker": 2}}, but got {jobs!r}.')
    counts = {}
    for name, count in jobs.items():
        job = parse_job(name)
        with located(f"the number of tasks in job {job!r}"):
            counts[job] = _count(count, least=0)
    return counts


def _read_options(options: dict[str, Any]) -> dict[str, list[str]]:
    arguments = {}
    for name, value in options.items():
        if name not in _OPTIONS:
            known = ", ".join(["credentials", *_OPTIONS])
            raise InvalidArgumentError(f"{name!r} is not a worker option. The options are: {known}.")
        if value is not None:
            with located(name):
                arguments[name] = _OPTIONS[name](value)
    return arguments


def _names(given: Any) -> list[str]:
    names = [given] if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable) else list(given)
    names = [name.__name__ if isinstance(name, ModuleType) else name for name in names]
    if not all(isinstance(name, str | os.PathLike) for name in names):
        raise InvalidArgumentError(f"it must be a list of names or paths, but is {given!r}.")
    return [os.fspath(name) for name in names]
