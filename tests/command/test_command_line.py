import contextlib
import json
import os
import signal
import socket
import stat
import subprocess
import sys

import psutil
import pytest

import farhand as fh
from farhand._cli import main
from farhand._cli.cluster_file import published

from support import MM, PS, TASK_0, TASK_1, M, free_ports, run_python, wait_until


@pytest.fixture(autouse=True)
def _plain_surroundings(monkeypatch, tmp_path):
    monkeypatch.delenv("TF_CONFIG", raising=False)
    monkeypatch.delenv("FARHAND_TOKEN", raising=False)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def address(tmp_path):
    """A free address, which cluster.json gives to worker 0."""
    address = f"127.0.0.1:{free_ports(1)[0]}"
    (tmp_path / "cluster.json").write_text(json.dumps({"worker": [address]}))
    return address


WORKER = ("worker", "--cluster", "cluster.json", "--job", "worker", "--task", "0")


@contextlib.contextmanager
def running(*words):
    """The command's process, with the line that it prints when ready as `.ready`."""
    command = [sys.executable, "-m", "farhand", *words]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            process.ready = process.stdout.readline()
            assert process.ready, process.stderr.read()
            yield process
        finally:
            process.kill()


def stop(process, number=signal.SIGTERM):
    process.send_signal(number)
    return process.wait(timeout=10), process.stdout.read(), process.stderr.read()


def square(cluster, **options):
    with fh.connect(cluster, timeout=20, **options):
        x = fh.asarray(M, device=TASK_0)
        return (x @ x).numpy().tolist()


def test_version_and_help(capsys):
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith("farhand 0.")
    assert main([]) == 2
    assert "worker" in capsys.readouterr().err


def test_ctrl_c_exits_quietly(monkeypatch, capsys):
    monkeypatch.setattr("farhand._cli.up.run", lambda args: signal.default_int_handler(signal.SIGINT, None))
    assert main(["up", "worker=1", "--out", "cluster.json"]) == 130
    assert capsys.readouterr() == ("", "")


def test_the_worker_command_loads_numpy_only_once_it_runs():
    assert run_python("-c", "import sys, farhand._cli.worker; sys.exit('numpy' in sys.modules)").returncode == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["wroker"], "invalid choice"),
        (["worker"], "--cluster FILE"),
        (["worker", "--cluster", "absent.json"], "absent.json does not exist"),
        (["worker", "--cluster", "cluster.json"], "--job JOB --task N"),
        ([*WORKER, "--task", "5"], "cluster.json: task 5 is out of range"),
        ([*WORKER, "--job", "ps"], "no job 'ps'"),
        ([*WORKER, "--threads", "0"], "--threads"),
        ([*WORKER, "--memory-limit", "lots"], "--memory-limit"),
        ([*WORKER, "--token-file", "absent"], "token file absent"),
        (["up", "worker", "--out", "c.json"], "worker=2"),
        (["up", "client=1", "--out", "c.json"], "reserved"),
        (["up", "ps=1", "ps=2", "--out", "c.json"], "twice"),
        (["up", "worker=1", "--out", "absent/c.json"], "absent does not exist"),
    ],
)
def test_bad_input_gets_one_line(address, words, cause):
    result = run_python("-m", "farhand", *words)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_worker_prints_one_line_serves_and_stops_cleanly(address, number):
    with running(*WORKER) as worker:
        assert worker.ready == f"{TASK_0} is ready at {address}\n"
        assert square("cluster.json") == MM
        assert stop(worker, number) == (0, "", "")


def test_sigterm_does_not_wait_for_a_running_op(address):
    with running(*WORKER, "--threads", "1") as worker, fh.connect("cluster.json"):
        process = psutil.Process(worker.pid)
        idle = process.cpu_times().user
        x = fh.zeros((3000, 3000), device=TASK_0)
        for _ in range(200):
            x = x @ x
        wait_until(lambda: process.cpu_times().user > idle + 0.3)
        assert stop(worker) == (0, "", "")


def test_a_second_worker_on_a_port_fails_and_names_it(address):
    with running(*WORKER):
        result = run_python("-m", "farhand", *WORKER)
    assert result.returncode != 0
    [line] = result.stderr.splitlines()
    assert address.partition(":")[2] in line


def test_fifty_starts_and_stops_on_one_port_leak_nothing(address):
    def cycle():
        server = fh.Server({"cluster": {"worker": [address]}, "task": {"type": "worker", "index": 0}})
        server.start()
        server.stop()

    cycle()
    descriptors = psutil.Process().num_fds()
    for _ in range(50):
        cycle()
    wait_until(lambda: psutil.Process().num_fds() <= descriptors)


def test_a_server_def_or_tf_config_names_the_task(address, tmp_path, monkeypatch):
    server = fh.protos.ServerDef(cluster=fh.ClusterSpec({"ps": [address]}).to_proto(), job_name="ps")
    (tmp_path / "server.pb").write_bytes(server.SerializeToString())
    with running("worker", "--server-def", "server.pb") as worker:
        assert worker.ready == f"{PS} is ready at {address}\n"
    config = {"cluster": {"worker": {"1": address}}, "task": {"type": "worker", "index": 1}}
    monkeypatch.setenv("TF_CONFIG", json.dumps(config))
    with running("worker") as worker:
        assert worker.ready == f"{TASK_1} is ready at {address}\n"


def test_the_bound_address_may_differ_from_the_advertised_one(address):
    with running(*WORKER, "--bind", "127.0.0.1:0") as worker:
        assert square({"worker": [worker.ready.split()[-1]]}) == MM


def test_ipv6(tmp_path):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    (tmp_path / "cluster.json").write_text(json.dumps({"worker": [f"[::1]:{free_ports(1, '::1')[0]}"]}))
    with running(*WORKER):
        assert square("cluster.json") == MM


@pytest.mark.parametrize("winner", ["flag", "environment", "cluster-file"])
def test_the_token_comes_from_the_flag_then_the_environment_then_the_cluster_file(
    address, tmp_path, monkeypatch, winner
):
    (tmp_path / "cluster.json").write_text(json.dumps({"worker": [address], "token_file": "key"}))
    (tmp_path / "key").write_text("cluster-file\n")
    (tmp_path / "other").write_text("flag\n")
    if winner != "cluster-file":
        monkeypatch.setenv("FARHAND_TOKEN", "environment")
    with running(*WORKER, *(["--token-file", "other"] if winner == "flag" else [])):
        assert square({"worker": [address]}, token=winner) == MM
        with pytest.raises(fh.errors.UnauthenticatedError):
            square({"worker": [address]}, token="wrong")


@pytest.mark.parametrize(
    ("name", "number"), [("c.json", signal.SIGINT), ("c.toml", signal.SIGTERM), ("c", signal.SIGHUP)]
)
def test_up_writes_a_file_that_connect_reads_and_cleans_up(tmp_path, name, number):
    if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        number = signal.SIGTERM
    with running("up", "ps=1", "worker=1", "--out", name) as up:
        workers = psutil.Process(up.pid).children()
        assert len(workers) == 2
        assert stat.S_IMODE(os.stat(f"{name}.token").st_mode) == 0o600
        assert square(tmp_path / name) == MM
        assert stop(up, number) == (0, "", "")
    assert not any(worker.is_running() for worker in workers)
    assert not list(tmp_path.iterdir())


def test_a_cluster_that_ends_leaves_the_files_of_its_successor_although_they_share_credentials(tmp_path):
    out, spec = tmp_path / "cluster.json", fh.ClusterSpec({"worker": ["127.0.0.1:7000"]})
    with contextlib.ExitStack() as first:
        first.enter_context(published(out, spec, "one", "the same"))
        with published(out, spec, "two", "the same"):
            first.close()
            assert sorted(os.listdir(tmp_path)) == ["cluster.json", "cluster.json.pem", "cluster.json.token"]
    assert os.listdir(tmp_path) == []


def test_up_reports_a_lost_worker_and_ends_with_the_last():
    with running("up", "worker=1", "--out", "c.json") as up:
        psutil.Process(up.pid).children()[0].kill()
        assert up.wait(timeout=20) == 1
        assert up.stderr.read() == f"farhand: {TASK_0} was ended by signal 9.\n"
