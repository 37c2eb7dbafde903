"""Arrays over a worker's data port, and over gRPC whenever that port fails them."""

import contextlib
import os
import socket
import ssl
import threading
import weakref
from unittest import mock

import numpy as np
import psutil
import pytest

import farhand as fh
from farhand._cli import main
from farhand.client.connection import session as client_session
from farhand.cluster.security.access import Access
from farhand.cluster.transport import data_port, staging, tcp_socket
from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.tcp_socket import ThreadConnection, finish
from farhand.protos import wire
from farhand.protos.instructions import Send
from farhand.protos.worker_pb2 import PullRequest

from faults import MIB, Background, Valve, choose_transport, connect, gated_cluster, ramp
from support import TASK_0, TASK_1, free_ports, refusing_address, wait_until

LARGE = ramp(48 * MIB)
TIMEOUT = 30
# Each moves LARGE once through the data port of TASK_0, and says whether it came whole.
WAYS = {
    "upload": lambda: bool(fh.all(fh.asarray(LARGE, device=TASK_0) == fh.arange(LARGE.size, device=TASK_0))),
    "fetch": lambda: np.array_equal(fh.arange(LARGE.size, device=TASK_0).numpy(), LARGE),
    "copy": lambda: bool(
        fh.all(fh.arange(LARGE.size, device=TASK_0).to_device(TASK_1) == fh.arange(LARGE.size, device=TASK_1))
    ),
}
EVERY_WAY = pytest.mark.parametrize("way", WAYS)


@pytest.fixture(scope="module", params=["plain", "tls"])
def pair(request, tmp_path_factory):
    credentials = tmp_path_factory.mktemp("keys") / "cluster.pem" if request.param == "tls" else None
    assert credentials is None or main(["keygen", str(credentials)]) == 0
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARHAND_SHARED_MEMORY", "0")
        with gated_cluster(2, credentials=credentials) as cluster:
            yield cluster


def session_of(context, task=TASK_0):
    return context._inside.link(task).session


def by_tcp(context, way):
    name = "farhand_received_bytes_total" if way == "upload" else "farhand_sent_bytes_total"
    return context.read_metric(name, TASK_0, transport="tcp")


@pytest.fixture
def reroute(pair, monkeypatch):
    """Gives a context in which the client and the peers find TASK_0's data port at some address, and gRPC as it is."""
    with contextlib.ExitStack() as stack:
        with fh.connect(pair) as context:
            real, plain = session_of(context).endpoint.data_address, client_session.alongside

        def start(address, **options):
            own = pair.address(TASK_0)
            monkeypatch.setattr(client_session, "alongside", lambda at, leg: address if at == own else plain(at, leg))
            return stack.enter_context(fh.connect(pair, **options))

        start.valve = stack.enter_context(Valve(real))
        yield start


@EVERY_WAY
def test_large_arrays_take_the_data_port(pair, way):
    with fh.connect(pair) as context:
        before = by_tcp(context, way)
        assert WAYS[way]()
        assert by_tcp(context, way) - before == LARGE.nbytes


@pytest.mark.parametrize(
    "shape", [lambda x: x.T, lambda x: x[::-1, ::2], lambda x: x > 5, lambda x: x[:, :, None][:, 1:], lambda x: x[:0]]
)
def test_any_layout_and_byte_order_arrives_whole(pair, shape):
    data = np.arange(1500 * 700).reshape(1500, 700)
    with fh.connect(pair):
        for given in (data, data.astype(">i8"), np.asfortranarray(data)):
            moved = shape(fh.asarray(given, device=TASK_0)).to_device(TASK_1)
            np.testing.assert_array_equal(moved.numpy(), shape(data), strict=True)


@EVERY_WAY
def test_it_resumes_on_the_data_port_after_each_cut(reroute, way):
    valve = reroute.valve
    reroute(valve.address, failure_timeout=600)
    valve.shut_after(LARGE.nbytes // 4)
    wait, cuts = Background(WAYS[way]), 0
    while wait_until(lambda: valve.shut.is_set() or not wait.is_alive()) and wait.is_alive():
        valve.cut()
        cuts += 1
        valve.shut_after(LARGE.nbytes // 4)
        valve.heal()
    assert wait.result()
    assert 3 <= cuts < 12 and valve.passed >= LARGE.nbytes


@EVERY_WAY
def test_grpc_carries_the_rest_when_the_port_falls_silent(reroute, way):
    context = reroute(reroute.valve.address, failure_timeout=4)
    before = by_tcp(context, way)
    reroute.valve.shut_after(LARGE.nbytes // 4)
    assert Background(WAYS[way]).result(TIMEOUT)
    assert reroute.valve.shut.is_set()
    assert by_tcp(context, way) > before and reroute.valve.passed < LARGE.nbytes


@pytest.mark.parametrize("then", ["cut", "silence"])
def test_a_view_resumes_in_the_middle_of_one_of_its_pieces(reroute, then):
    valve, whole = reroute.valve, LARGE[: 6000 * 1001].reshape(6000, 1001)
    reroute(valve.address, failure_timeout=4)
    view = fh.reshape(fh.arange(whole.size, device=TASK_0), whole.shape)[:, :-2]
    valve.shut_after(5 * MIB)
    wait = Background(view.numpy)
    assert valve.shut.wait(TIMEOUT)
    if then == "cut":
        valve.cut()
        valve.heal()
    assert np.array_equal(wait.result(TIMEOUT), whole[:, :-2])


def test_an_upload_that_waits_its_turn_outlasts_any_number_of_changes_of_transport(monkeypatch, gate):
    choose_transport(monkeypatch, "data port")
    monkeypatch.setattr(data_port, "_SHORT_REST", 0)
    with gated_cluster(1, memory_limit="1GiB") as cluster, fh.connect(cluster, failure_timeout=100) as context:
        session, data = session_of(context), ramp(4 * wire.WINDOW_CHUNKS * wire.CHUNK_BYTES)
        outbox = session.route.outbox
        gate.hold(fh.ones(1, device=TASK_0))  # Under a limit, the worker takes no chunk until this has ended.
        uploads = []
        for given in (data, *[data[:MIB]] * 3):
            uploads.append(fh.asarray(given, device=TASK_0))
            carrier = wait_until(lambda: outbox.carrier)
            wait_until(lambda carrier=carrier: carrier._delivered >= 0)
            while outbox.carrier is carrier:  # It gives up at the first connection that got nothing through.
                attempt = carrier._attempt
                carrier.hang_up()
                wait_until(lambda carrier=carrier, attempt=attempt: not outbox.carrier or carrier._attempt > attempt)
            wait_until(
                lambda: session.gone or (outbox._chunks.all_taken and len(outbox._chunks.kept) == wire.WINDOW_CHUNKS)
            )
            assert not session.gone
        gate.open()
        assert all(np.array_equal(x.numpy(timeout=TIMEOUT), data[: x.size]) for x in uploads)


def test_a_receiver_that_freezes_does_not_keep_the_senders_memory(monkeypatch):
    def fits():
        with contextlib.suppress(fh.errors.ResourceExhaustedError):
            return fh.arange(12 * MIB, device=TASK_0)[1].item()

    choose_transport(monkeypatch, "data port")
    with fh.LocalCluster({"worker": 2}, memory_limit=150 * MIB) as cluster, connect(cluster) as context:
        fault = cluster.inject(TASK_1, "pause", during="transfer")
        copy = fh.arange(12 * MIB, device=TASK_0).to_device(TASK_1)
        assert fault.wait(TIMEOUT)
        context.update_cluster({"worker": [cluster.address(TASK_0)]})
        del copy
        wait_until(fits)


def test_a_receiver_that_has_been_hung_up_on_for_not_reading_resumes(pair):
    def pulls():
        port = int(session_of(context).endpoint.data_address.rpartition(":")[2])
        links = psutil.Process(pair.pid(TASK_0)).net_connections()
        return [link for link in links if link.laddr.port == port and link.status == psutil.CONN_ESTABLISHED]

    with fh.connect(pair, failure_timeout=2) as context:
        fault = pair.inject(TASK_1, "pause", during="transfer")
        copy = fh.arange(LARGE.size, device=TASK_0).to_device(TASK_1)
        assert fault.wait(TIMEOUT)
        try:
            wait_until(lambda: not pulls())
        finally:
            pair.resume(TASK_1)
        wait_until(lambda: context.is_alive(TASK_1))
        assert np.array_equal(copy.numpy(timeout=TIMEOUT), LARGE)


@EVERY_WAY
def test_a_closed_port_is_passed_over(reroute, way):
    with refusing_address() as address:
        context = reroute(address)
        before = by_tcp(context, way)
        assert WAYS[way]()
        assert by_tcp(context, way) == before


@pytest.mark.parametrize("way", ["upload", "fetch"])
def test_a_port_that_is_closed_is_not_dialled_again(reroute, monkeypatch, way):
    dials, plain = [], ThreadConnection.connect
    monkeypatch.setattr(ThreadConnection, "connect", lambda self, to: (dials.append(to), plain(self, to))[1])
    with refusing_address() as address:
        reroute(address)
        assert all(WAYS[way]() for _ in range(3))
    assert len(dials) == 1


@EVERY_WAY
def test_a_port_that_never_answers_is_passed_over(reroute, way):
    reroute.valve.blackhole()
    reroute(reroute.valve.address, failure_timeout=4)
    assert Background(WAYS[way]).result(TIMEOUT)


@EVERY_WAY
def test_another_workers_port_is_passed_over(pair, reroute, way):
    with fh.connect(pair) as context:
        other = session_of(context, TASK_1).endpoint.data_address
    reroute(other)
    assert WAYS[way]()


def test_small_copies_arrive_whether_the_port_is_open_or_closed(pair, reroute):
    def pushed(context, transport):
        before = context.read_metric("farhand_received_bytes_total", TASK_0, transport=transport)
        return wait_until(
            lambda: (
                fh.arange(3, device=TASK_1).to_device(TASK_0).tolist() == [0, 1, 2]
                and context.read_metric("farhand_received_bytes_total", TASK_0, transport=transport) > before
            )
        )

    assert pushed(reroute(reroute.valve.address), "tcp")
    with refusing_address() as address:
        assert pushed(reroute(address), "grpc")


def test_a_sender_that_is_slow_is_no_reason_to_leave_the_port(pair, gate):
    with fh.connect(pair, failure_timeout=4) as context:
        before = by_tcp(context, "copy")
        copy = gate.hold(fh.arange(MIB, device=TASK_0)).to_device(TASK_1)
        with pytest.raises(fh.errors.DeadlineExceededError):
            copy.numpy(timeout=1.5)
        gate.open()
        assert np.array_equal(copy.numpy(), np.arange(MIB))
        assert by_tcp(context, "copy") - before == 8 * MIB


@pytest.mark.parametrize("way", ["upload", "fetch"])
def test_tls_gives_way_to_grpc_where_the_gil_is_hard_to_get(pair, monkeypatch, way):
    monkeypatch.setattr(tcp_socket, "_MAX_SLOW_RECORDS", -1)
    data_port._reputation.cache_clear()
    with fh.connect(pair) as context:
        before = by_tcp(context, way)
        assert WAYS[way]()
        is_secure = context._inside.dialer.access.credentials is not None
        assert (by_tcp(context, way) - before < LARGE.nbytes) == is_secure
    data_port._reputation.cache_clear()


def test_only_a_member_who_names_a_session_gets_an_answer(pair, monkeypatch, tmp_path):
    def answer(access, endpoint):
        connection = finish(data_port.DataPort(Dialer(access, 100), endpoint).dial(ThreadConnection, data_port.PULLS))
        with contextlib.closing(connection):
            request = PullRequest(pin=pin).SerializeToString()
            finish(connection.write(data_port.COUNT.pack(len(request)) + request))
            return finish(connection.read(1))

    with fh.connect(pair) as context:
        access, session = context._inside.dialer.access, session_of(context)
        x, endpoint = fh.ones(4, device=TASK_0), session.endpoint
        session.submit(Send(pin := 1 << 40, [x.__value__.id], 0))
        context.sync()
        assert answer(access, endpoint)
        strangers = [
            (Access("wrong", access.credentials), endpoint),
            (Access(None, access.credentials), endpoint),
            (access, endpoint._replace(data_key=bytes(16))),
            (access, endpoint._replace(session=bytes(16))),
        ]
        if access.credentials is not None:
            assert main(["keygen", str(tmp_path / "other.pem")]) == 0
            other = Access.resolve(access.token, None, tmp_path / "other.pem")
            other.credentials.contexts[0].load_verify_locations(cadata=access.credentials.authority.decode())
            strangers += [(Access(access.token), endpoint), (other, endpoint)]
        # So that it is the worker that refuses, these callers take any proof of its own.
        monkeypatch.setattr(data_port.hmac, "compare_digest", lambda a, b: True)
        for stranger in strangers:
            with pytest.raises((ConnectionError, ssl.SSLError)):
                answer(*stranger)
        assert answer(access, endpoint)


def listening(pid):
    return {link.laddr for link in psutil.Process(pid).net_connections() if link.status == psutil.CONN_LISTEN}


def server_def(port):
    return {"cluster": {"worker": [f"127.0.0.1:{port}"]}, "task": {"type": "worker", "index": 0}}


def test_its_port_can_be_fixed_and_is_on_the_workers_own_host():
    first, second, third = free_ports(3)
    before = listening(None)
    with fh.Server(server_def(first), data_port=second):
        assert {(host.removeprefix("::ffff:"), port) for host, port in listening(None) - before} == {
            ("127.0.0.1", first),
            ("127.0.0.1", second),
        }
        with pytest.raises(fh.errors.AlreadyExistsError, match=f"{second}.*--data-port"):
            fh.Server(server_def(third), data_port=second).start()
    assert listening(None) == before
    with pytest.raises(fh.errors.InvalidArgumentError, match="data_port"):
        fh.Server(server_def(first), data_port=-1)


def test_it_can_be_turned_off(monkeypatch):
    monkeypatch.setenv("FARHAND_SHARED_MEMORY", "0")
    monkeypatch.setenv("FARHAND_DIRECT_TCP", "0")
    with fh.LocalCluster({"worker": 2}) as cluster, fh.connect(cluster) as context:
        assert all(move() for move in WAYS.values())
        assert len(listening(cluster.pid(TASK_0))) == 1
        assert by_tcp(context, "upload") == by_tcp(context, "fetch") == 0


def test_a_closed_context_leaves_no_connection(pair):
    def open_sockets():
        links = (link for task in (TASK_0, TASK_1) for link in psutil.Process(pair.pid(task)).net_connections())
        return {(link.laddr, link.raddr) for link in links if link.status != psutil.CONN_LISTEN}

    with fh.connect(pair):
        assert all(move() for move in WAYS.values())
        assert open_sockets()
    wait_until(lambda: not open_sockets())


def test_copies_that_queue_are_asked_for_ahead(reroute, gate):
    context = reroute(reroute.valve.address, failure_timeout=600)
    parts = [fh.arange(n, n + MIB // 8, device=TASK_0) for n in range(30)]
    first = gate.hold(parts[0]).to_device(TASK_1)
    copies = [part.to_device(TASK_1) for part in parts[1:]]
    assert fh.ones(1, device=TASK_1).item() == 1  # So that task has heard of them all.
    seen, plain = [], reroute.valve._pass_on

    async def pass_on(sink, data):
        if sink.getpeername()[1] == reroute.valve._target[1]:
            seen.append(data)
        await plain(sink, data)

    reroute.valve._pass_on = pass_on
    gate.open()
    context.sync()
    assert len(seen) < len(copies) // 2
    assert [x[0].item() for x in (first, *copies)] == list(range(30))


def test_copies_that_were_asked_for_ahead_and_then_cancelled_leave_nothing(reroute, pair):
    context, valve = reroute(reroute.valve.address, failure_timeout=600), reroute.valve
    valve.shut_after(20 * MIB)
    copies = [fh.arange(n, n + MIB, device=TASK_0).to_device(TASK_1) for n in range(12)]
    assert valve.shut.wait(TIMEOUT)
    assert fh.ones(1, device=TASK_1).item() == 1
    context.cancel()
    with pytest.raises(fh.errors.CancelledError):
        copies[-1].numpy(timeout=TIMEOUT)
    valve.heal()
    del copies
    assert WAYS["copy"]()
    wait_until(lambda: not context.stats(TASK_0).live_bytes)


@pytest.mark.parametrize("has_threads", [True, False])
def test_a_copy_that_is_staged_in_stripes_is_whole_and_private(monkeypatch, has_threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2}, raising=False)
    if not has_threads:
        monkeypatch.setattr(threading.Thread, "start", mock.Mock(side_effect=RuntimeError))
    data = np.arange(2503 * 2999, dtype=">i8").reshape(2503, 2999).T
    copy = staging.copied(data, np.dtype(np.int64))
    assert np.array_equal(copy, data) and copy.flags.f_contiguous and not np.shares_memory(copy, data)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this machine has no IPv6")
def test_it_binds_an_ipv4_address_that_is_written_as_ipv6():
    [port] = free_ports(1)
    before = listening(None)
    with fh.Server(server_def(port), bind="[::ffff:127.0.0.1]"):
        assert len(listening(None) - before) == 2


def test_an_uploads_copy_is_used_again_only_once_nothing_holds_it():
    view = staging.copied(LARGE, LARGE.dtype)[1:]
    assert not np.shares_memory(staging.allocate(LARGE.shape, LARGE.dtype), view)
    address = staging.copied(LARGE, LARGE.dtype).ctypes.data
    decoy = np.empty_like(LARGE)  # It would take the place of a copy that had been freed.
    assert decoy.ctypes.data != address == staging.allocate(LARGE.shape, LARGE.dtype).ctypes.data
    copy = staging.copied(LARGE, LARGE.dtype)
    kept = weakref.ref(copy if copy.base is None else copy.base)
    del copy
    wait_until(lambda: kept() is None)
