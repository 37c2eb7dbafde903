"""Health checks, reflection, draining, metrics, logs and `farhand status`."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
import urllib.request

import grpc
import numpy as np
import prometheus_client
import psutil
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

import farhand as fh
from farhand._cli import main
from farhand.cluster.security.access import Access
from farhand.cluster.transport.channels import Dialer
from farhand.errors import AlreadyExistsError, InternalError, InvalidArgumentError, NotFoundError, UnavailableError
from farhand.protos.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse

from support import CLIENT, TASK_0, TASK_1, free_ports, refusing_address, run_python, wait_until

TOKEN = "the-right-token"
CHECK, WATCH = "/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"
REFLECT = [f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo" for version in ("v1", "v1alpha")]
SERVING, NOT_SERVING, SERVICE_UNKNOWN = b"\x08\x01", b"\x08\x02", b"\x08\x03"  # As the standard encodes them.


@pytest.fixture(autouse=True)
def _token_in_the_environment(monkeypatch):
    monkeypatch.setenv("FARHAND_TOKEN", TOKEN)


def server(**options):
    return fh.Server({"cluster": {"worker": ["127.0.0.1:0"]}, "task": {"type": "worker", "index": 0}}, **options)


@pytest.fixture
def worker():
    with server() as started:
        yield started


@pytest.fixture
def context(worker):
    with fh.connect({"worker": [worker.address]}) as opened:
        yield opened


@contextlib.contextmanager
def calling(address, path, *requests, token=TOKEN):
    access = Access(token)
    with Dialer(access, 10).open(address) as channel:
        yield channel.stream_stream(path)(iter(requests), metadata=access.metadata, timeout=20)


def call(address, path, *requests, **options):
    with calling(address, path, *requests, **options) as answers:
        return list(answers)


def scrape(address):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}/metrics", timeout=20) as page:
        return page.read().decode()


@pytest.fixture
def status(tmp_path, capsys):
    def run(addresses, *words):
        (tmp_path / "cluster.json").write_text(json.dumps({"worker": addresses}))
        code = main(["status", str(tmp_path / "cluster.json"), *words])
        out = capsys.readouterr().out
        return code, json.loads(out) if "--json" in words else out

    return run


@pytest.mark.parametrize("path", [CHECK, WATCH, *REFLECT, "/farhand.Monitor/Status", "/farhand.Monitor/Layouts"])
def test_monitoring_calls_need_the_token(worker, path):
    with pytest.raises(grpc.RpcError) as caught:
        call(worker.address, path, b"", token=None)
    assert caught.value.code() == grpc.StatusCode.UNAUTHENTICATED


def test_health_knows_the_server_and_its_one_service(worker):
    assert call(worker.address, CHECK, b"") == call(worker.address, CHECK, b"\n\x0efarhand.Worker") == [SERVING]
    for request, code in ((b"\n\x05other", grpc.StatusCode.NOT_FOUND), (b"\xff", grpc.StatusCode.INVALID_ARGUMENT)):
        with pytest.raises(grpc.RpcError) as caught:
            call(worker.address, CHECK, request)
        assert caught.value.code() == code
    with calling(worker.address, WATCH, b"\n\x05other") as watch:
        assert next(watch) == SERVICE_UNKNOWN


def test_a_draining_worker_says_so_and_serves_only_its_open_contexts(worker, context, status):
    x = fh.ones(2, device=TASK_0)
    stopper = threading.Thread(target=lambda: worker.stop(drain=60))
    with calling(worker.address, WATCH, b"") as watch:
        assert next(watch) == SERVING
        stopper.start()
        assert next(watch) == NOT_SERVING
    assert call(worker.address, CHECK, b"") == [NOT_SERVING]
    code, [task] = status([worker.address], "--json")
    assert (code, task["state"]) == (1, "draining")
    with pytest.raises(UnavailableError, match="draining"):
        fh.connect({"worker": [worker.address]}, timeout=1)
    assert (x + x).numpy().tolist() == [2, 2]
    context.close()
    stopper.join(20)
    assert not stopper.is_alive()


@pytest.mark.parametrize("path", REFLECT)
def test_reflection_describes_every_service_that_it_lists(worker, path):
    def ask(**fields):
        [data] = call(worker.address, path, ServerReflectionRequest(**fields).SerializeToString())
        return ServerReflectionResponse.FromString(data)

    names = [service.name for service in ask(list_services="").list_services_response.service]
    assert {"farhand.Worker", "grpc.health.v1.Health", path.split("/")[1]} <= set(names)
    pool = descriptor_pool.DescriptorPool()
    for name in names:
        [data] = ask(file_containing_symbol=name).file_descriptor_response.file_descriptor_proto
        file = descriptor_pb2.FileDescriptorProto.FromString(data)
        pool.Add(file)
        assert pool.FindServiceByName(name).methods
        assert ask(file_by_filename=file.name).file_descriptor_response.file_descriptor_proto == [data]
    assert ask(file_containing_symbol="farhand.Absent").error_response.error_code == 5


def test_a_counter_rises_by_exactly_the_ops_run_eager_or_traced(context):
    x = fh.ones(3, device=TASK_0)
    assert context.read_metric("farhand_ops_total", TASK_0, op="add") == 0
    for _ in range(7):
        x = x + x
    assert context.read_metric("farhand_ops_total", TASK_0, op="add") == 7
    traced = fh.function(lambda x: fh.tanh(x + x), engine="graph")
    for _ in range(3):
        x = traced(x)
    assert context.read_metric("farhand_ops_total", TASK_0, op="add") == 10
    assert context.read_metric("farhand_ops", TASK_0, op="tanh") == 3
    assert context.read_metric("farhand_ops_total", TASK_0) == context.stats(TASK_0).ops_run


def test_counts_outlive_their_context_and_gauges_do_not(worker, context):
    with fh.connect({"worker": [worker.address]}) as other:
        x = -fh.asarray(np.ones(10), device=TASK_0)
        x.numpy()
        assert other.read_metric("farhand_live_bytes", TASK_0) == 80
        assert other.read_metric("farhand_contexts", TASK_0) == 2
    wait_until(lambda: context.read_metric("farhand_contexts", TASK_0) == 1)
    assert context.read_metric("farhand_live_tensors", TASK_0) == 0
    assert context.read_metric("farhand_ops_total", TASK_0, op="negative") == 1
    for name in ("farhand_sent_bytes_total", "farhand_received_bytes_total"):
        assert context.read_metric(name, TASK_0, transport="grpc") == context.read_metric(name, TASK_0) == 80
    assert context.read_metric("farhand_batch_seconds_bucket", TASK_0, le="+Inf") > 0
    assert context.read_metric("farhand_queued_batches", TASK_0) == 1


def test_a_failure_counts_once_and_its_dependents_do_not(context):
    failed = fh.linalg.inv(fh.zeros((2, 2), device=TASK_0))
    with pytest.raises(np.linalg.LinAlgError):
        (failed + failed).numpy()
    assert context.read_metric("farhand_op_errors_total", TASK_0) == 1
    assert context.read_metric("farhand_ops_total", TASK_0, op="add") == 0


def test_reconnects_are_counted(worker):
    with fh.testing.FaultProxy(worker.address) as proxy, fh.connect({"worker": [proxy.address]}) as context:
        proxy.cut()
        wait_until(lambda: context.read_metric("farhand_reconnects_total", TASK_0) == 1)


def test_a_bad_question_names_the_choices_and_leaves_the_context_usable(context):
    with pytest.raises(NotFoundError, match=r"'ops'.*farhand_ops_total"):
        context.read_metric("ops", TASK_0)
    with pytest.raises(InvalidArgumentError, match=r"'way'.*transport"):
        context.read_metric("farhand_sent_bytes_total", TASK_0, way="grpc")
    with pytest.raises(InvalidArgumentError, match="le="):
        context.read_metric("farhand_batch_seconds_bucket", TASK_0)
    with pytest.raises(InvalidArgumentError, match=r"ctx\.stats"):
        context.read_metric("farhand_ops_total", CLIENT)
    assert context.read_metric("farhand_contexts", TASK_0) == 1


def test_metrics_in_the_default_registry_are_read_too(context):
    from prometheus_client import REGISTRY, Gauge

    gauge = Gauge("plugin_depth", "A plugin's own.", ["shard"])
    try:
        gauge.labels(shard=3).set(1.5)
        assert context.read_metric("plugin_depth", TASK_0, shard=3) == 1.5
        gauge.labels(shard=4).set_function(lambda: 1 / 0)
        with pytest.raises(InternalError, match="ZeroDivisionError"):
            context.read_metric("plugin_depth", TASK_0)
        assert context.read_metric("farhand_contexts", TASK_0) == 1
    finally:
        REGISTRY.unregister(gauge)


def test_the_metrics_port_binds_the_workers_host_and_a_taken_one_is_named():
    with server(metrics_port=0) as worker:
        host, port = worker.metrics_address.split(":")
        assert (host, int(port)) in [tuple(socket.laddr) for socket in psutil.Process().net_connections()]
        assert host == "127.0.0.1" and "farhand_live_tensors 0.0" in scrape(worker.metrics_address)
        with pytest.raises(AlreadyExistsError, match=f"{port}.*--metrics-port"):
            server(metrics_port=int(port)).start()
    with pytest.raises(InvalidArgumentError, match="metrics_port"):
        server(metrics_port=70000)


def test_an_unwatched_worker_does_not_import_the_metrics_library():
    program = "import sys, farhand.worker.serving.server; sys.exit('prometheus_client' in sys.modules)"
    assert run_python("-c", program).returncode == 0


def test_status_shows_each_task_and_fails_if_one_is_down(worker, context, status):
    x = fh.ones(256, device=TASK_0)
    x.numpy()
    with refusing_address() as dead:
        code, table = status([worker.address, dead])
        assert code == 1
        assert re.search(rf"task:0 +up +{worker.address} .* 1 +2.0 KiB +0\n", table)
        assert re.search(rf"task:1 +down +{dead}", table) and "cannot be reached" in table
        code, [task] = status([worker.address, dead], "--json", "--task", "/job:worker/task:0")
    assert (code, task["task"], task["live_bytes"], task["contexts"]) == (0, TASK_0, 2048, 1)


def test_status_tells_a_wrong_task_and_a_wrong_token(worker, status, monkeypatch):
    code, [task] = status({"1": worker.address}, "--json")
    assert (code, task["task"], task["state"]) == (1, TASK_1, "mismatch")
    monkeypatch.setenv("FARHAND_TOKEN", "a-wrong-token")
    code, [task] = status([worker.address], "--json")
    assert (code, task["state"]) == (1, "refused")


def test_status_tells_a_frozen_task_from_one_that_holds_the_gil(status, monkeypatch, tmp_path):
    def hold_the_gil(mark):
        import ctypes

        ctypes.PyDLL(None).system(f"touch {mark}; sleep 3.5".encode())

    with fh.LocalCluster({"worker": 2}, metrics_port=0) as cluster, fh.connect(cluster):
        monkeypatch.setenv("FARHAND_TOKEN", cluster.token)
        addresses = [cluster.address(TASK_0), cluster.address(TASK_1)]
        assert TASK_1 in scrape(status(addresses, "--json")[1][1]["metrics_address"])
        cluster.pause(TASK_1)
        held = fh.call(hold_the_gil, str(tmp_path / "held"), device=TASK_0, keep=True)
        wait_until((tmp_path / "held").exists)
        code, tasks = status(addresses, "--json", "--timeout", "2")
        assert (code, [task["state"] for task in tasks]) == (1, ["busy", "down"])
        cluster.resume(TASK_1)
        del held


def test_the_worker_command_drains_and_logs_under_its_tasks_name():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    config = json.dumps({"cluster": {"worker": [address]}, "task": {"type": "worker", "index": 0}})
    command = [sys.executable, "-m", "farhand", "worker", "--drain", "60", "--log-level", "INFO"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env={**os.environ, "TF_CONFIG": config}, **pipes) as process:
        try:
            process.stdout.readline()
            with fh.connect({"worker": [address]}):
                process.send_signal(signal.SIGTERM)
                wait_until(lambda: call(address, CHECK, b"") == [NOT_SERVING])
                assert fh.ones(1, device=TASK_0).item() == 1
                process.send_signal(signal.SIGTERM)
                assert process.wait(20) == 0
        finally:
            process.kill()
        lines = process.stderr.read().splitlines()
    assert any("draining" in line for line in lines)
    assert all(line.count(f" INFO {TASK_0}: ") == line.count(TASK_0) == 1 for line in lines)


def test_a_scrape_gets_the_metrics_that_it_names_however_late_they_were_registered():
    config = {"cluster": {"worker": ["127.0.0.1:0"]}, "task": {"type": "worker"}}
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with fh.Server(config, metrics_port=0) as server:
        late = prometheus_client.Counter("late", "Registered after the start.")
        try:
            query = "name[]=farhand_live_bytes&name[]=late_total"
            with direct.open(f"http://{server.metrics_address}/metrics?{query}", timeout=20) as page:
                lines = page.read().decode().splitlines()
        finally:
            prometheus_client.REGISTRY.unregister(late)
    assert {line.split()[0] for line in lines if not line.startswith("#")} == {"farhand_live_bytes", "late_total"}
