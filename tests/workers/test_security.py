"""Tokens and mutual TLS: who is let in, and what the rest are told."""

import contextlib
import dataclasses
import json
import os
import ssl
import stat
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime, timedelta

import grpc
import numpy as np
import psutil
import pytest

import farhand as fh
from farhand._cli import main
from farhand._cli.keygen import make_bundle
from farhand.cluster.security.access import Access
from farhand.cluster.security.credentials import Credentials
from farhand.cluster.transport.channels import Dialer
from farhand.cluster.transport.interface import Endpoint
from farhand.cluster.transport.route import Route
from farhand.errors import FailedPreconditionError, InvalidArgumentError, UnauthenticatedError, UnavailableError
from farhand.protos import wire, worker_pb2

from support import MM, TASK_0, TASK_1, M, free_ports, refusing_address, run_python, wait_until

TOKEN = "the-right-token"
METHODS = [method for service in worker_pb2.DESCRIPTOR.services_by_name.values() for method in service.methods]


@pytest.fixture(scope="module", autouse=True)
def _no_secrets_in_the_environment():
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("FARHAND_TOKEN", raising=False)
        patch.delenv("FARHAND_CREDENTIALS", raising=False)
        yield


def keygen(path):
    assert main(["keygen", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def ours(tmp_path_factory):
    return keygen(tmp_path_factory.mktemp("keys") / "ours.pem")


@pytest.fixture(scope="module")
def theirs(tmp_path_factory):
    return keygen(tmp_path_factory.mktemp("keys") / "theirs.pem")


@pytest.fixture(scope="module")
def tls_cluster(ours):
    with fh.LocalCluster({"worker": 2}, credentials=ours) as cluster:
        yield cluster


def server(address="127.0.0.1:0", **options):
    return fh.Server({"cluster": {"worker": [address]}, "task": {"type": "worker", "index": 0}}, **options)


def square(cluster, **options):
    with fh.connect(cluster, **{"timeout": 20, **options}):
        x = fh.asarray(M, device=TASK_0)
        return (x @ x).numpy().tolist()


def valid_between(first_day, last_day):
    now = datetime.now(UTC)
    return make_bundle(now + timedelta(days=first_day), now + timedelta(days=last_day))


def status_of(path, address, access, requests=(b"",)):
    """How a call ends. On the wire every kind of method is a stream, and an empty message is valid for each."""
    with Dialer(access, 10).open(address) as channel:
        call = channel.stream_stream(path)(iter(requests), metadata=access.metadata, timeout=20)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        return call.code()


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
def test_every_rpc_needs_the_token_and_a_trusted_certificate(method, ours, theirs):
    good, foreign = Credentials.load(ours), Credentials.load(theirs)
    # These trust the worker, so that any refusal is the worker's.
    untrusted = dataclasses.replace(foreign, authority=good.authority)
    anonymous = dataclasses.replace(good, certificate=None, key=None)
    with server(token=TOKEN, credentials=ours) as secure, server(token=TOKEN) as plain:
        for worker, credentials in ((secure, good), (plain, None)):
            for token in (None, "a-wrong-token", TOKEN[:-1], TOKEN + "x"):
                code = status_of(path_of(method), worker.address, Access(token, credentials))
                assert code == grpc.StatusCode.UNAUTHENTICATED
            assert status_of(path_of(method), worker.address, Access(TOKEN, credentials)) == grpc.StatusCode.OK
        for credentials in (untrusted, anonymous, foreign, None):
            code = status_of(path_of(method), secure.address, Access(TOKEN, credentials))
            assert code == grpc.StatusCode.UNAVAILABLE


@pytest.mark.parametrize("path", [*map(path_of, METHODS), "/farhand.Worker/Unknown"])
def test_a_call_without_the_token_is_refused_before_any_message_is_read(path):
    answered = threading.Event()

    def held_back():
        answered.wait()
        yield b""

    with server(token=TOKEN) as worker:
        try:
            assert status_of(path, worker.address, Access(), held_back()) == grpc.StatusCode.UNAUTHENTICATED
        finally:
            answered.set()


def test_large_requests_without_the_token_are_not_buffered(tls_cluster, ours):
    def peak():
        with open(f"/proc/{tls_cluster.pid(TASK_0)}/status") as status:
            return next(int(line.split()[1]) * wire.KIB for line in status if line.startswith("VmHWM"))

    before, request = peak(), bytes(wire.MAX_MESSAGE_BYTES)
    for method in METHODS:
        code = status_of(path_of(method), tls_cluster.address(TASK_0), Access(None, Credentials.load(ours)), [request])
        assert code == grpc.StatusCode.UNAUTHENTICATED
    assert peak() - before < len(request) / 2


def test_uploads_pushes_pulls_and_fetches_go_over_tls(tls_cluster):
    large = np.arange(1_000_000)
    with fh.connect(tls_cluster) as ctx:
        assert fh.asarray(M, device=TASK_0).to_device(TASK_1).numpy().tolist() == M.tolist()
        assert np.array_equal(fh.asarray(large, device=TASK_0).to_device(TASK_1).numpy(), large)
        assert ctx.is_alive(TASK_1)


def test_a_peer_that_pulls_with_other_credentials_is_told_why(tls_cluster, theirs):
    dialer = Dialer(Access(tls_cluster.token, Credentials.load(theirs)), 10)
    with (
        contextlib.closing(Route(dialer, Endpoint(TASK_0, tls_cluster.address(TASK_0), b"session"))) as source,
        pytest.raises(UnauthenticatedError, match="do not trust"),
    ):
        source.pull(1)


def test_credentials_hold_under_any_name_or_port(ours):
    with server(credentials=ours) as worker, fh.testing.FaultProxy(worker.address) as proxy:
        for address in (worker.address.replace("127.0.0.1", "localhost"), proxy.address):
            assert square({"worker": [address]}, credentials=ours) == MM


def test_a_local_cluster_keeps_its_credentials_when_the_surroundings_change(ours, theirs, monkeypatch, tmp_path):
    monkeypatch.chdir(ours.parent)
    monkeypatch.setenv("FARHAND_CREDENTIALS", ours.name)
    with fh.LocalCluster({"worker": 1}) as cluster:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("FARHAND_CREDENTIALS", str(theirs))
        cluster.restart(TASK_0)
        assert square(cluster) == MM
        assert square(cluster.spec, token=cluster.token, credentials=cluster.credentials) == MM
        with pytest.raises(UnauthenticatedError, match=r"theirs\.pem"):
            square(cluster.spec, token=cluster.token)


@pytest.mark.parametrize(
    ("worker_has", "client_has", "message"),
    [
        ("ours", "theirs", "theirs.pem do not trust.*same file"),
        ("ours", None, "needs TLS credentials.*credentials="),
        (None, "ours", "does not use TLS.*--credentials"),
    ],
)
def test_a_disagreement_over_tls_ends_connect_at_once(worker_has, client_has, message, ours, theirs):
    files = {"ours": ours, "theirs": theirs, None: None}
    with server(credentials=files[worker_has]) as worker:
        began = time.monotonic()
        with pytest.raises(UnauthenticatedError, match=message) as caught:
            fh.connect({"worker": [worker.address]}, credentials=files[client_has])
        assert time.monotonic() - began < 5
        assert caught.value.task == TASK_0 and worker.address in str(caught.value)


def test_a_certificate_that_expires_in_service_is_named_as_expired(tmp_path):
    path, now = tmp_path / "brief.pem", datetime.now(UTC)
    path.write_bytes(make_bundle(now - timedelta(days=1), now + timedelta(seconds=3)))
    dialer = Dialer(Access(None, Credentials.load(path)), 10)
    with server(credentials=path) as worker:
        wait_until(lambda: datetime.now(UTC) > now + timedelta(seconds=4))
        with pytest.raises(grpc.RpcError) as caught:
            dialer.hello(worker.address, 10)
        assert "has expired" in str(dialer.explain(caught.value, TASK_0, worker.address))


@pytest.mark.parametrize("tls", [False, True])
def test_a_network_fault_is_not_taken_for_a_refusal(tls, ours):
    options = {"credentials": ours if tls else None, "timeout": 0.4, "failure_timeout": 1}
    with refusing_address() as dead, fh.testing.FaultProxy(dead) as closing, fh.testing.FaultProxy(dead) as silent:
        silent.blackhole()
        for address in (dead, closing.address, silent.address):
            with pytest.raises(UnavailableError):
                fh.connect({"worker": [address]}, **options)


def test_a_cut_tls_connection_resumes(ours):
    with (
        server(credentials=ours) as worker,
        fh.testing.FaultProxy(worker.address) as proxy,
        fh.connect({"worker": [proxy.address]}, credentials=ours),
    ):
        total = fh.Variable(0, device=TASK_0)
        for count in range(1, 6):
            total.assign_add(1)
            proxy.cut()
            assert total.numpy() == count


def test_refusals_print_nothing_and_only_keygen_loads_cryptography(ours, theirs):
    program = """
import contextlib, importlib.metadata, sys
if tuple(map(int, importlib.metadata.version("grpcio").split(".")[:2])) >= (1, 86):
    import grpc  # Earlier releases fix their log level on import, so farhand has to come first.
import farhand as fh

ours, theirs = sys.argv[1:]
for worker_has, client_has in ((ours, theirs), (ours, None), (None, ours)):
    with fh.Server({"cluster": {"w": ["127.0.0.1:0"]}, "task": {"type": "w"}}, credentials=worker_has) as server:
        with contextlib.suppress(fh.errors.UnauthenticatedError):
            fh.connect({"w": [server.address]}, credentials=client_has)
assert "cryptography" not in sys.modules
"""
    environment = {name: value for name, value in os.environ.items() if name != "GRPC_VERBOSITY"}
    done = run_python("-c", program, ours, theirs, env=environment)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


BAD_FILES = {
    "empty": (lambda good, other: b"", "truncated"),
    "truncated": (lambda good, other: (good.certificate + good.authority + good.key)[:-40], "truncated"),
    "not PEM": (lambda good, other: bytes(range(256)), "some other file"),
    "a line lost": (
        lambda good, other: good.certificate + good.authority[:93] + good.authority[158:] + good.key,
        "damaged",
    ),
    "another key": (lambda good, other: good.certificate + good.authority + other.key, "damaged.*mismatch"),
    "another authority": (lambda good, other: good.certificate + other.authority + good.key, "damaged.*issuer"),
    "expired": (lambda good, other: valid_between(-2, -1), "has expired.*keygen"),
    "from the future": (lambda good, other: valid_between(1, 2), "not valid yet.*clock"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_by_name_before_anything_starts(case, ours, theirs, tmp_path):
    content, message = BAD_FILES[case]
    path = tmp_path / "bad.pem"
    path.write_bytes(content(Credentials.load(ours), Credentials.load(theirs)))
    with refusing_address() as address:
        for use in (fh.connect, lambda _, **options: server(**options), lambda _, **o: fh.LocalCluster({"w": 1}, **o)):
            with pytest.raises(UnauthenticatedError, match=f"bad.pem .*{message}"):
                use({"worker": [address]}, credentials=path)


def test_a_file_that_cannot_be_read_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    for name, message in {"absent": "does not exist", "pipe": "not a plain file", "loop": "cannot be read"}.items():
        with pytest.raises(UnauthenticatedError, match=f"{name} .*{message}"):
            server(credentials=tmp_path / name)


def test_a_file_survives_windows_line_ends_and_notes(ours, tmp_path):
    edited = tmp_path / "edited.pem"
    edited.write_bytes((b"Staging cluster\n" + ours.read_bytes()).replace(b"\n", b"\r\n"))
    with server(credentials=ours) as worker:
        assert square({"worker": [worker.address]}, credentials=edited) == MM


def test_content_given_in_place_of_a_path_is_not_quoted(ours):
    for value in (ours.read_text(), ours.read_bytes(), ours.read_text().replace("\n", " "), "", True):
        with pytest.raises(InvalidArgumentError, match="must be the path") as caught:
            server(credentials=value)
        assert "BEGIN" not in str(caught.value)


def test_secrets_stay_out_of_arguments_reprs_and_logs(tls_cluster, ours, caplog):
    caplog.set_level("DEBUG")
    with pytest.raises(UnauthenticatedError, match="token is wrong") as caught:
        fh.connect(tls_cluster, token="a-wrong-token")
    with fh.connect(tls_cluster) as ctx:
        worker = server(token=tls_cluster.token, credentials=ours)
        arguments = psutil.Process(tls_cluster.pid(TASK_0)).cmdline()
        shown = repr([tls_cluster, ctx, ctx._inside.dialer, worker, arguments, caught.value, caplog.text])
    for secret in (tls_cluster.token, "a-wrong-token", Credentials.load(ours).key.decode().splitlines()[1]):
        assert secret not in shown


@pytest.mark.parametrize("host", ["0.0.0.0", "[::]", "192.0.2.1", "node-a.invalid"])
def test_beyond_loopback_a_worker_needs_credentials_or_insecure(host, ours):
    # None of these is started, so nothing is bound or looked up.
    for options in ({"address": f"{host}:7000"}, {"bind": host}):
        with pytest.raises(FailedPreconditionError, match=r"--credentials.*--insecure"):
            server(**options, token=TOKEN)
        server(**options, credentials=ours)
        server(**options, insecure=True)


def test_keygen_writes_a_private_file_without_the_authoritys_key(tmp_path, capsys):
    mask = os.umask(0)
    try:
        path = keygen(tmp_path / "new.pem")
    finally:
        os.umask(mask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    assert path.read_text().count("BEGIN PRIVATE KEY") == 1
    assert "BEGIN" not in capsys.readouterr().out
    trusted = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusted.load_verify_locations(path)
    assert trusted.cert_store_stats() == {"x509": 2, "x509_ca": 1, "crl": 0}


def test_keygen_never_overwrites_or_follows_a_link(tmp_path, capsys):
    (tmp_path / "old.pem").write_text("precious")
    (tmp_path / "link.pem").symlink_to("elsewhere.pem")
    for name, message in {"old.pem": "exists already", "link.pem": "exists already", "no/x": "cannot write"}.items():
        assert main(["keygen", str(tmp_path / name)]) == 1
        assert message in capsys.readouterr().err
    assert (tmp_path / "old.pem").read_text() == "precious"
    assert not (tmp_path / "elsewhere.pem").exists()


@pytest.mark.parametrize("words", ["worker --cluster c.json --job worker --task 0", "up worker=1 --out c.json"])
def test_the_commands_take_credentials(words, ours, tmp_path):
    cluster_file = tmp_path / "c.json"
    cluster_file.write_text(json.dumps({"worker": [f"127.0.0.1:{free_ports(1)[0]}"]}))
    command = [sys.executable, "-m", "farhand", *words.split(), "--credentials", ours]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert "is ready" in process.stdout.readline()
            assert square(cluster_file, credentials=ours) == MM
            with pytest.raises(UnauthenticatedError, match="needs TLS"):
                square(cluster_file)
        finally:
            process.terminate()


def test_a_cluster_file_may_name_the_credentials(ours, theirs, tmp_path, monkeypatch):
    (tmp_path / "beside.pem").write_bytes(ours.read_bytes())
    file = tmp_path / "cluster.json"
    file.write_text(json.dumps({"worker": [f"127.0.0.1:{free_ports(1)[0]}"], "credentials_file": "beside.pem"}))
    monkeypatch.setenv("FARHAND_CREDENTIALS", str(theirs))
    own = {"cluster": json.loads(file.read_text()), "task": {"type": "worker"}}
    own["cluster"]["credentials_file"] = str(ours)
    with fh.Server(own):
        assert square(file) == MM
        assert main(["status", str(file)]) == 0
        with pytest.raises(UnauthenticatedError, match="do not trust"):
            fh.connect(file, credentials=theirs)
