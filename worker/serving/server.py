"""A worker inside this process."""

from __future__ import annotations

import atexit
import errno
import functools
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import grpc

from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import CredentialsPath
from farhand.cluster.specs.address import checked_port, is_loopback, join_address, split_address
from farhand.cluster.specs.description import Description, describe
from farhand.cluster.specs.sizes import parse_size
from farhand.cluster.specs.spec import located
from farhand.cluster.transport import data_port as direct
from farhand.cluster.transport.channels import SERVER_OPTIONS
from farhand.cluster.transport.names import numbers_of
from farhand.ops.devices import ACCELERATORS, CPU
from farhand.ops.plugins import load_plugin
from farhand.protos import errors, wire
from farhand.protos.version import VERSION
from farhand.protos.worker_pb2 import Identity
from farhand.worker.execution import files as files  # Importing it registers its ops.
from farhand.worker.pool import arithmetic
from farhand.worker.serving import reflection
from farhand.worker.serving.control import Control
from farhand.worker.serving.health import Health
from farhand.worker.serving.service import Service
from farhand.worker.storage.folders import Folders
from farhand.worker.storage.memory import Memory
from farhand.worker.storage.spare import SPARE
from farhand.worker.storage.task import Task
from farhand.worker.threads.limits import Limits
from farhand.worker.threads.loop import LOOP

if TYPE_CHECKING:
    from farhand.worker.monitoring.metrics import Exporter

_log = logging.getLogger("farhand.worker")
_OP_GRACE = 0.5  # How long `stop` waits for a running op. Its thread is then left to finish alone.


class _Serving(NamedTuple):
    server: grpc.aio.Server
    service: Service
    health: Health
    exporter: Exporter | None


class Server:
    """Serves the task that `server_def` names.

    It binds the host and port of that task's own address, or `bind` (`"host"` or `"host:port"`) if given. Every caller
    must show `token` and `credentials` (a file from `farhand keygen`), where those are set. Off loopback it needs
    credentials, or else `insecure=True`.

    `memory_limit` bounds the bytes of the arrays that it holds, as a number or as `"8GiB"`. With `spill_dir`, what
    passes it goes to disk there. `allow_code` lets clients use `fh.call`, and `plugins` are loaded into this process.
    `data_dirs` are the folders that `fh.load`, `fh.save` and `fh.glob` may use.
    `threads` is for tiles and BLAS, and `cpus` (`[0, 1]` or `"0-3,8"`) sets
    the CPU affinity, both for this whole process, until `stop`. `metrics_port` serves Prometheus metrics on the same
    host, over plain HTTP and with no token; 0 picks a free port. `data_port` fixes the second port on that
    host, over which arrays travel, so that a firewall can name it. By default it is any free one.
    """

    def __init__(
        self,
        server_def: Any,
        *,
        bind: str | None = None,
        token: str | None = None,
        credentials: CredentialsPath | None = None,
        insecure: bool = False,
        memory_limit: int | str | None = None,
        spill_dir: str | os.PathLike[str] | None = None,
        allow_code: bool = False,
        plugins: Iterable[str | os.PathLike[str]] = (),
        data_dirs: Iterable[str | os.PathLike[str]] = (),
        threads: int | None = None,
        cpus: Iterable[int] | str | None = None,
        metrics_port: int | None = None,
        data_port: int = 0,
    ) -> None:
        description = server_def if isinstance(server_def, Description) else describe(server_def)
        name = description.own_task
        if name is None:
            raise errors.InvalidArgumentError("a server needs to know its task: set job_name and task_index")
        if name not in description.tasks:
            raise errors.InvalidArgumentError(f"{name} is not in the cluster, which has {', '.join(description.tasks)}")
        self._name = name
        self._filters = [str(device) for device in description.filters.get(name, ())]
        self._access = Access.resolve(token, description.token, credentials, description.credentials)
        self._limit = None if memory_limit is None else parse_size(memory_limit)
        self._new_memory = _memory_maker(self._limit, spill_dir)
        host, port = split_address(description.tasks[name])
        self._host, self._port = _overridden(host, description.port or port, bind)
        if not (is_loopback(self._host) or self._access.credentials or insecure):
            raise errors.FailedPreconditionError(
                f"{name} would listen on {self.address}, where other machines can reach it, without encryption. "
                "Pass --credentials with a file from 'farhand keygen FILE', or --insecure if you trust the network"
            )
        if allow_code and not (self._access.token or self._access.credentials):
            raise errors.FailedPreconditionError(
                f"{name} would run the code of anyone who can reach it. --allow-code needs a token or credentials"
            )
        self._allow_code = allow_code
        with located("metrics_port"):
            self._metrics_port = None if metrics_port is None else checked_port(metrics_port)
        with located("data_port"):
            self._data_port = checked_port(data_port)
        self._task_ports = {split_address(address)[1] for address in description.tasks.values()}
        self._folders = Folders([data_dirs] if isinstance(data_dirs, str | os.PathLike) else data_dirs)
        self._limits = Limits(threads, cpus)
        for plugin in [plugins] if isinstance(plugins, str | os.PathLike) else plugins:
            load_plugin(plugin)
        self._lock = threading.RLock()  # Guards `_serving`.
        self._serving: _Serving | None = None
        self._stopped = threading.Event()
        self._pid = os.getpid()

    @property
    def address(self) -> str:
        """The host and port that it binds."""
        return f"[{self._host}]:{self._port}" if ":" in self._host else f"{self._host}:{self._port}"

    @property
    def metrics_address(self) -> str | None:
        """The host and port of its metrics, while it serves them."""
        serving = self._serving
        return serving.exporter.address if serving and serving.exporter else None

    def start(self) -> Self:
        """Returns once it serves. After `stop`, it starts again as a new incarnation that holds nothing."""
        with self._lock:
            if self._serving is None:
                hosts = self._free_hosts()
                LOOP.acquire()
                try:
                    self._limits.impose()
                    self._serving = LOOP.run(self._serve(hosts))
                except BaseException:
                    self._limits.lift()
                    LOOP.release()
                    raise
                self._stopped.clear()
                atexit.register(self.stop)
                _log.info("%s: serving at %s", self._name, self.address)
                if self.metrics_address:
                    _log.info("%s: metrics are at http://%s/metrics", self._name, self.metrics_address)
        return self

    def stop(self, *, drain: float = 0) -> None:
        """Frees the port and all that the task holds.

        First, for up to `drain` seconds, it serves only the contexts that are open, and reports that it is not serving.
        """
        if isinstance(drain, bool) or not isinstance(drain, int | float) or not drain >= 0:
            raise errors.InvalidArgumentError(f"drain must be a number of seconds from 0 up, not {drain!r}")
        if os.getpid() != self._pid:
            return
        with self._lock:
            if self._serving is not None:
                _log.info("%s: draining for up to %g s", self._name, drain)
                LOOP.run(self._serving.health.drain(drain))
            serving, self._serving = self._serving, None
            if serving is not None:
                atexit.unregister(self.stop)
                threads = LOOP.run(_shut_down(serving.server, serving.service))
                _log.info("%s: stopped", self._name)
                deadline = time.monotonic() + _OP_GRACE
                for thread in threads:
                    thread.join(max(0, deadline - time.monotonic()))
                if serving.exporter is not None:
                    serving.exporter.close()
                del serving
                self._limits.lift()
                LOOP.release()
            self._stopped.set()

    def join(self, timeout: float | None = None) -> None:
        """Waits until it has stopped, or for `timeout` seconds."""
        self._stopped.wait(timeout)

    def __enter__(self) -> Self:
        """Starts serving, and gives the server."""
        return self.start()

    def __exit__(self, *exception: object) -> None:
        """Stops serving, as `stop` does."""
        self.stop()

    def __repr__(self) -> str:
        return f"<farhand.Server {self._name} at {self.address}, {'serving' if self._serving else 'not serving'}>"

    def _free_hosts(self) -> list[str]:
        """The numbers of its host that this machine has. The port must be free on all, since clients may dial any.

        gRPC says only that binding failed, and is content with one address of a name that has several.
        """
        try:
            numbers = numbers_of(self._host)
        except OSError as error:
            raise errors.InvalidArgumentError(f"cannot listen on {self.address}: {error.strerror}") from None
        hosts, problems = [], []
        for number in numbers:
            try:
                family, kind, _, _, address = socket.getaddrinfo(number, self._port, type=socket.SOCK_STREAM)[0]
                with socket.socket(family, kind) as probe:
                    probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                    probe.bind(address)
                hosts.append(number)
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    raise self._taken() from None
                problems.append(error.strerror)
        if not hosts:
            cure = "If this machine is known by another address from outside, pass --bind"
            raise errors.InvalidArgumentError(f"cannot listen on {self.address}: {problems[0]}. {cure}")
        return hosts

    def _taken(self) -> errors.Error:
        problem = f"cannot listen on {self.address}: port {self._port} is already in use"
        return errors.AlreadyExistsError(f"{problem}. Stop what holds it, or choose another port", task=self._name)

    async def _serve(self, hosts: list[str]) -> _Serving:
        memory = self._new_memory()
        identity = Identity(
            protocol=wire.PROTOCOL_VERSION,
            version=VERSION,
            task=self._name,
            incarnation=os.urandom(16).hex(),
            devices=[CPU, *ACCELERATORS],
            device_filters=self._filters,
            memory_limit=min(self._limit or 0, 2**63) if memory.is_strict else None,
            arithmetic=arithmetic.fingerprint(),
        )
        SPARE.keep()
        task = Task(self._name, memory, self._allow_code, data_dirs=self._folders)
        task.workers.count = self._limits.threads
        service = Service(task, identity, self._access)
        health = Health(service)
        handlers = [_Gate(self._access), service.handler(), *health.handlers(), *reflection.handlers()]
        server = grpc.aio.server(handlers=handlers, options=SERVER_OPTIONS)
        try:
            for host in hosts:
                if (credentials := self._access.credentials) is None:
                    self._port = server.add_insecure_port(join_address(host, self._port))
                else:
                    self._port = server.add_secure_port(join_address(host, self._port), credentials.for_server())
        except RuntimeError:
            await server.start()  # Only a server that has started gives back the addresses that it did bind.
            await _shut_down(server, service)
            raise self._taken() from None
        identity.port = self._port
        try:
            if direct.enabled():
                spared = {*self._task_ports, self._metrics_port or 0}
                identity.data_port = service.data_listener.listen(hosts, self._data_port, spared)
                identity.data_key = service.data_listener.key
        except OSError as error:
            await server.start()
            await _shut_down(server, service)
            kind = errors.AlreadyExistsError if error.errno == errno.EADDRINUSE else errors.InvalidArgumentError
            problem = f"cannot listen on {join_address(self._host, self._data_port)}: {os.strerror(error.errno or 0)}"
            raise kind(f"{problem}. Choose another --data-port", task=self._name) from None
        await server.start()
        exporter = None
        if self._metrics_port is not None:
            try:
                from farhand.worker.monitoring.metrics import Exporter

                exporter = Exporter(service.metrics(), self._host, self._metrics_port)
            except BaseException:
                await _shut_down(server, service)
                raise
            health.metrics_address = exporter.address
        return _Serving(server, service, health, exporter)


def incarnation_of(server: Server) -> str:
    """For a server that has started."""
    assert server._serving is not None
    return server._serving.service.identity.incarnation


def take_injections(server: Server, descriptor: int) -> Control:
    """Has a server that has started obey the control socket that its process was given."""
    assert server._serving is not None
    LOOP.run((control := Control(descriptor, server._serving.service.faults)).start())
    return control


class _Gate(grpc.GenericRpcHandler):
    """Takes every call that lacks the token, whatever its method, and refuses it on its headers alone.

    It answers as a stream because gRPC reads a unary method's whole request before it runs the handler.
    """

    def __init__(self, access: Access) -> None:
        self._access = access

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> grpc.RpcMethodHandler[Any, Any] | None:
        if self._access.admits(handler_call_details.invocation_metadata or ()):
            return None
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(requests: Any, context: Any) -> None:
    await context.abort(grpc.StatusCode.UNAUTHENTICATED, "the token is missing or wrong")


async def _shut_down(server: grpc.aio.Server, service: Service) -> list[threading.Thread]:
    await server.stop(None)
    return service.close()


def _memory_maker(limit: int | None, spill_dir: str | os.PathLike[str] | None) -> Callable[[], Memory]:
    if spill_dir is None:
        return functools.partial(Memory, limit)
    if limit is None:
        raise errors.InvalidArgumentError("a spill folder is for what passes the memory limit. Give a limit too")
    from farhand.worker.storage import spill

    return functools.partial(spill.SpillingMemory, limit, spill.checked_folder(spill_dir))


def _overridden(host: str, port: int, bind: str | None) -> tuple[str, int]:
    if bind is None:
        return host, port
    name, colon, number = bind.rpartition(":")
    if not colon or bind.endswith("]") or (":" in name and not name.endswith("]")):
        return bind.strip("[]"), port
    if not (name and number.isdecimal() and int(number) < 65536):
        raise errors.InvalidArgumentError(
            f"cannot bind {bind!r}: give a host, or a host and port such as 127.0.0.1:7000"
        )
    return name.strip("[]"), int(number)
