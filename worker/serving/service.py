"""The gRPC methods of a worker. They run on the event loop, which owns every field unless it says otherwise."""

from __future__ import annotations

import asyncio
import logging
import math
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterable
from typing import TYPE_CHECKING, Any

import grpc
from google.protobuf.message import DecodeError

from farhand.cluster.security.access import Access
from farhand.cluster.transport.channels import BUG, SERVICE, Dialer
from farhand.cluster.transport.interface import GRPC
from farhand.protos import wire
from farhand.protos.errors import Error, InternalError
from farhand.protos.worker_pb2 import Bundle, Command, Identity, Open, PullRequest, Report, Welcome
from farhand.worker.monitoring.counters import Counters, Figures
from farhand.worker.serving.data_listener import DataListener
from farhand.worker.serving.local_listener import LocalListener
from farhand.worker.serving.stream import SessionStream
from farhand.worker.sessions import leases
from farhand.worker.sessions.leases import Verdict
from farhand.worker.sessions.session import Session, Writer
from farhand.worker.storage.memory import total_bytes
from farhand.worker.storage.spare import SPARE
from farhand.worker.storage.store import Store
from farhand.worker.storage.task import Task
from farhand.worker.storage.variables import usage
from farhand.worker.transfers import offers

if TYPE_CHECKING:
    from farhand.worker.monitoring.metrics import Metrics

_log = logging.getLogger("farhand.worker")
Method = Callable[[Any, Any], Awaitable[Any]]


def guarded(method: Method) -> Method:
    async def answer(request: Any, context: Any) -> Any:
        try:
            return await method(request, context)
        except (DecodeError, ValueError) as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"malformed request: {error}"[:500])
        except grpc.aio.InternalError:
            return b""  # A write found that the caller has gone.
        except grpc.aio.BaseError:
            raise
        except Exception as error:  # Left to gRPC, it would look like a lost worker.
            if isinstance(error, MemoryError) and SPARE.spend():  # The caller resumes, as after any break.
                await context.abort(grpc.StatusCode.UNAVAILABLE, "it has run out of memory")
            _log.error("a call has failed: %s", traceback.format_exc())
            await context.abort(grpc.StatusCode.INTERNAL, f"{BUG}{type(error).__name__}: {error}"[:500])

    return answer


class Service:
    def __init__(self, task: Task, identity: Identity, access: Access) -> None:
        self._task, self.identity, self._access = task, identity, access
        # Shared memory cannot move to disk.
        self._listener = LocalListener(lambda key: self._sessions.get(key), is_wanted=not task.memory.spills)
        self.data_listener = DataListener(access, lambda key: self._sessions.get(key))
        identity.local_socket = self._listener.name
        self._leases = leases.Leases()
        self._lock = threading.Lock()  # Other threads read the two fields below for `figures`.
        self._sessions: dict[bytes, Session] = {}
        self._past = Counters()
        self._ending: list[threading.Thread] = []
        self._reconnects = 0
        self.draining = False
        self.faults = task.faults

    @property
    def in_use(self) -> bool:
        return bool(self._sessions)

    @property
    def memory_limit(self) -> int | None:
        return self._task.memory.limit

    def store_of(self, key: bytes) -> Store | None:
        return None if (session := self._sessions.get(key)) is None else session.store

    def begin_drain(self, *, is_announced: bool) -> None:
        """Pools that hear of it move their blocks to other tasks."""
        self.draining = True
        for session in self._sessions.values() if is_announced else ():
            session.announce_drain()

    def handler(self) -> grpc.GenericRpcHandler:
        methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            "Hello": grpc.unary_unary_rpc_method_handler(guarded(self._hello)),
            "Session": grpc.stream_stream_rpc_method_handler(guarded(self._session)),
            "Push": grpc.stream_unary_rpc_method_handler(guarded(self._push)),
            "Pull": grpc.unary_stream_rpc_method_handler(guarded(self._pull)),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def close(self) -> list[threading.Thread]:
        """Ends every session, and returns the threads that may still be running an op."""
        self._listener.close()
        self.data_listener.close()
        for key in list(self._sessions):
            self._end(key)
        self._task.workers.close()
        self._task.shared.clear()
        return self._ending

    async def _hello(self, request: bytes, context: Any) -> bytes:
        return self.identity.SerializeToString()

    async def _session(self, requests: Any, context: Any) -> None:
        if (first := await context.read()) is grpc.aio.EOF:
            return
        opening = wire.split(first, Command)[1].open
        if self.draining and opening.session not in self._sessions and not opening.resume:
            # As for a task that is down, the client redials until a successor answers.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "it is draining, and takes no new contexts")
        welcome = Welcome(identity=self.identity)
        session = self._attach(opening, welcome)
        if session is None:
            await context.write(Report(welcome=welcome).SerializeToString())
            return
        stream, reader = SessionStream(context), None
        writer = session.attach(stream)
        try:
            await context.write(Report(welcome=welcome).SerializeToString())
            if opening.may_use_local_stream:
                if (choice := await context.read()) is grpc.aio.EOF:
                    return
                if wire.split(choice, Command)[1].use_local_stream:
                    await stream.switch_to(session.take_local_stream(opening.attempt))
            reader = asyncio.create_task(self._read_commands(session, writer, stream))
            await writer.run()
            self._end(session.key)
        except asyncio.CancelledError:
            pass  # The client has gone or closed, or a newer stream has fenced this one.
        finally:
            _log.debug("%s: a context's stream has ended", self._task.name)
            writer.attached = False
            if reader is not None:
                reader.cancel()
            stream.close()
            loop = asyncio.get_running_loop()
            if (ends := self._leases.detach(session.key, opening.attempt, loop.time())) is not None:
                loop.call_at(ends, self._expire, ends)

    def _attach(self, opening: Open, welcome: Welcome) -> Session | None:
        if opening.protocol != self.identity.protocol or opening.task != self.identity.task:
            return None
        if not (opening.session and opening.lease > 0 and 0 < opening.failure_timeout < math.inf):
            raise ValueError("a session needs a key, a lease and a failure timeout")
        key = opening.session
        if opening.replaces:
            self._end(opening.replaces)
        verdict = self._leases.attach(key, opening.attempt, opening.lease, resume=opening.resume)
        if verdict is Verdict.NEW:
            queries: dict[str, Callable[..., Any]] = {"stats": self._stats, "metric": self._read_metric}
            session = Session(key, self._task, Dialer(self._access, opening.failure_timeout), queries)
            with self._lock:
                self._sessions[key] = session
            _log.info("%s: a context has opened", self._task.name)
        elif verdict is Verdict.RESUMED:
            self._reconnects += 1
            _log.info("%s: a context has reconnected", self._task.name)
        elif verdict is Verdict.FULL:
            welcome.refusal = f"it already serves {leases.MAX_SESSIONS} contexts, which is the limit"
        if verdict not in (Verdict.NEW, Verdict.RESUMED):
            return None
        welcome.accepted = True
        return self._sessions[key]

    async def _read_commands(self, session: Session, writer: Writer, context: Any) -> None:
        receiving = False  # Only a command that has not been looked at can be taken again.
        try:
            while (data := await context.read()) is not grpc.aio.EOF and writer.attached:
                body, command = wire.split(data, Command)
                if command.close:
                    self._end(session.key)
                    break
                receiving = True
                reply = session.receive(body, command)
                receiving = False
                if reply:
                    await writer.flush()
                del data, body  # Or an idle stream would keep its last chunk.
        except grpc.aio.BaseError:
            pass
        except Exception as error:
            if receiving or not (isinstance(error, MemoryError) and SPARE.spend()):
                session.report(b"", Report(violation=f"{type(error).__name__}: {error}"))
                return
        writer.detach()

    async def _push(self, requests: Any, context: Any) -> bytes:
        while (data := await context.read()) is not grpc.aio.EOF:
            body, bundle = wire.split(data, Bundle)
            if (session := self._sessions.get(bundle.session)) is not None:
                session.deliver(bundle.source, bundle.pin, body, GRPC)
            del session
        return b""

    async def _pull(self, data: bytes, context: Any) -> None:
        request = PullRequest.FromString(data)
        await context.write(b"")
        session = self._sessions.get(request.session)
        if session is None or (items := await session.offer(request.pin)) is None:
            return

        async def send(body: bytes | memoryview) -> None:
            await context.write(wire.frame(body))

        await offers.serve(items, request, self._task, send, send)

    def _expire(self, now: float) -> None:
        for key in self._leases.expire(now):
            _log.info("%s: a client's lease has expired, so its values are freed", self._task.name)
            self._end(key)

    def _end(self, key: bytes) -> None:
        self._leases.release(key)
        with self._lock:
            if (session := self._sessions.pop(key, None)) is None:
                return
            self._past.add(session.counters)
        session.close()
        self.data_listener.hang_up_on(key)
        _log.info("%s: a context has ended", self._task.name)
        self._ending = [*(thread for thread in self._ending if thread.is_alive()), session.runner.thread]

    def _stats(self) -> dict[str, int]:
        figures = self.figures()
        counts = {name: getattr(figures.counters, name) for name in ("ops_run", "bytes_sent", "bytes_received")}
        return {"live_tensors": figures.live_tensors, "live_bytes": figures.live_bytes, **counts}

    def _read_metric(self, name: str, labels: Iterable[tuple[str, str]]) -> float:
        try:
            return self.metrics().read(name, dict(labels))
        except Error:
            raise
        except Exception as error:  # It is not the client's fault, so it must not end the session.
            problem = f"a collector on {self._task.name} raised {type(error).__name__}: {error}"
            raise InternalError(f"{problem}. Fix the plugin that registers it") from None

    def metrics(self) -> Metrics:
        from farhand.worker.monitoring.metrics import Metrics

        return Metrics(self.identity, self.figures)

    def figures(self) -> Figures:
        """For any thread. It takes time in proportion to the number of tensors."""
        counters = Counters()
        with self._lock:
            sessions = list(self._sessions.values())
            for counted in (self._past, *(session.counters for session in sessions)):
                counters.add(counted)
        with self._task.memory.counting:
            held = usage(self._task, (value for session in sessions for value in session.store.contents()))
        backlog = sum(session.backlog for session in sessions)
        copies = total_bytes(array for reserve in tuple(self._task.memory.reserves) for array in reserve.copies())
        return Figures(counters, *held, len(sessions), backlog, self._reconnects, copies, self._task.memory.spilled)
