import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

import farhand as fh
from farhand.cluster.launch import cores, local
from farhand.cluster.specs.address import split_address

from support import PS, TASK_0, TASK_1, TASK_2, run_python, wait_until


def listens(address):
    with socket.socket() as probe:
        return probe.connect_ex(split_address(address)) == 0


def runs(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def script(body):
    """A program that owns two workers and prints their process ids."""
    return f"""
import os, sys, time
import farhand as fh
cluster = fh.LocalCluster({{"worker": 2}})
print(cluster.pid({TASK_0!r}), cluster.pid({TASK_1!r}), flush=True)
{body}
"""


@pytest.fixture
def pair():
    with fh.LocalCluster({"worker": 2}) as cluster:
        yield cluster


def test_workers_listen_on_loopback_until_the_cluster_closes():
    with fh.LocalCluster({"ps": 1, "worker": 1}) as cluster:
        addresses = [cluster.address(PS), cluster.address("/job:worker/task:0")]
        assert cluster.spec == fh.ClusterSpec({"ps": addresses[:1], "worker": addresses[1:]})
        assert all(address.startswith("127.0.0.1:") and listens(address) for address in addresses)
        assert addresses[0] in repr(cluster)
        assert cluster.token not in repr(cluster) + " ".join(psutil.Process(cluster.pid(PS)).cmdline())
        cluster.pause(PS)
    assert not any(psutil.pid_exists(cluster.pid(task)) for task in (PS, TASK_0))
    cluster.close()
    with pytest.raises(fh.errors.FailedPreconditionError, match="closed"):
        cluster.add("worker")


def test_add_remove_and_replace(pair):
    removed = pair.pid(TASK_1)
    pair.remove(TASK_1)
    assert not runs(removed)
    with pytest.raises(fh.errors.InvalidArgumentError, match="Its tasks are: 0"):
        pair.address(TASK_1)
    assert [pair.add("worker"), pair.add("ps")] == [TASK_2, PS]
    pid, address = pair.pid(TASK_0), pair.address(TASK_0)
    pair.replace(TASK_0)
    assert not runs(pid)
    assert pair.address(TASK_0) != address
    assert all(listens(pair.address(task)) for task in (PS, TASK_0, TASK_2))


@pytest.mark.parametrize("is_crash", [False, True])
def test_nothing_else_gets_a_killed_workers_port_by_chance(is_crash):
    with fh.LocalCluster({"worker": 1}) as cluster, socket.socket() as other:
        host, port = cluster.address(TASK_0).split(":")
        if is_crash:
            os.kill(cluster.pid(TASK_0), signal.SIGKILL)
            wait_until(lambda: local.ended_tasks(cluster))
        else:
            cluster.kill(TASK_0)
        assert not listens(cluster.address(TASK_0))
        with pytest.raises(OSError, match="in use"):
            other.bind((host, int(port)))
        cluster.close()
        other.bind((host, int(port)))


def test_the_processes_that_a_worker_started_end_with_it(pair):
    def fork():
        if not (pid := os.fork()):  # It has the worker's listening sockets.
            signal.pause()
        return pid

    with fh.connect(pair):
        children = [psutil.Process(int(fh.call(fork, device=task))) for task in (TASK_0, TASK_1)]
    try:
        pair.restart(TASK_0)
        assert [runs(child.pid) for child in children] == [False, True]
        pair.close()
        wait_until(lambda: not runs(children[1].pid))
    finally:
        for child in filter(psutil.Process.is_running, children):
            child.kill()


def test_a_function_may_fork_children_and_terminate_them(pair):
    def exit_codes():
        forks = multiprocessing.get_context("fork")
        children = [forks.Process(target=target) for target in (signal.pause, int) * 10]
        for child, is_endless in zip(children, (True, False) * 10, strict=True):
            child.start()
            if is_endless:
                child.terminate()
            child.join()
        return [child.exitcode for child in children]

    with fh.connect(pair):
        assert fh.call(exit_codes, device=TASK_0).numpy(timeout=60).tolist() == [-signal.SIGTERM, 0] * 10
        assert (fh.ones(2, device=TASK_0).tolist(), local.ended_tasks(pair)) == ([1, 1], {})


def test_restart_keeps_the_port_of_a_live_paused_or_killed_worker(pair):
    spec = pair.spec
    for prepare in (pair.resume, pair.pause, pair.kill):
        pid = pair.pid(TASK_0)
        prepare(TASK_0)
        pair.restart(TASK_0)
        assert not runs(pid)
        assert pair.spec == spec
        assert listens(pair.address(TASK_0))


def test_pause_resume_and_kill_have_taken_effect_when_they_return(pair):
    process = psutil.Process(pair.pid(TASK_0))
    for _ in range(20):
        pair.pause(TASK_0)
        pair.pause(TASK_0)
        assert process.status() == psutil.STATUS_STOPPED
        pair.resume(TASK_0)
        assert process.status() != psutil.STATUS_STOPPED
    pair.kill(TASK_0)
    assert not process.is_running()
    pair.kill(TASK_0)
    with pytest.raises(fh.errors.FailedPreconditionError, match="Restart or replace"):
        pair.pause(TASK_0)


def test_a_worker_that_cannot_start_gives_its_own_reason(pair):
    pair.kill(TASK_0)
    host, port = split_address(pair.address(TASK_0))
    with socket.create_server((host, port)), pytest.raises(fh.errors.Error, match=f"could not start.*{port}"):
        pair.restart(TASK_0)
    pair.restart(TASK_0)


def test_workers_that_crash_on_import_are_reported(tmp_path, monkeypatch, capfd):
    (tmp_path / "grpc.py").write_text("raise SystemExit('no gRPC here')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    with pytest.raises(fh.errors.InternalError, match="exited with code 1 before it was ready"):
        fh.LocalCluster({"worker": 2})
    assert "no gRPC here" in capfd.readouterr().err


def test_followers_hear_of_each_change_while_a_departing_process_still_runs(pair):
    heard = []

    def follow(event, task):
        heard.append((event, task, sorted(pair.spec.to_dict()["worker"]), runs(first[task]) if task in first else None))

    first = {task: pair.pid(task) for task in (TASK_0, TASK_1)}
    local.follow(pair, follow)
    pair.add("worker")
    pair.remove(TASK_1)
    pair.pause(TASK_0)
    pair.resume(TASK_0)
    pair.replace("/job:worker/task:0")
    pair.kill(TASK_2)
    pair.restart(TASK_2)
    local.unfollow(pair, follow)
    pair.kill(TASK_2)
    assert heard == [
        ("add", TASK_2, [0, 1, 2], None),
        ("remove", TASK_1, [0, 2], True),
        ("resume", TASK_0, [0, 2], True),
        ("replace", TASK_0, [0, 2], True),
        ("kill", TASK_2, [0, 2], None),
        ("restart", TASK_2, [0, 2], None),
    ]


def test_a_follower_that_raises_stops_neither_the_change_nor_the_others(pair):
    heard, pid = [], pair.pid(TASK_1)
    local.follow(pair, lambda event, task: 1 / 0)
    local.follow(pair, lambda event, task: heard.append(event))
    with pytest.raises(ZeroDivisionError):
        pair.remove(TASK_1)
    assert heard == ["remove"]
    assert not runs(pid)


@pytest.mark.parametrize(
    ("jobs", "options", "cause"),
    [
        (2, {}, '{"worker": 2}'),
        ({"worker": -1}, {}, "job 'worker'"),
        ({"worker": ["localhost:7000"]}, {}, "whole number"),
        ({"client": 1}, {}, "reserved"),
        ({"worker": 1}, {"thread": 1}, "'thread' is not a worker option.*threads"),
        ({"worker": 1}, {"threads": 0}, "threads: "),
        ({"worker": 1}, {"memory_limit": "lots"}, "memory_limit: .*2GiB"),
    ],
)
def test_bad_arguments_are_refused(jobs, options, cause):
    with pytest.raises(fh.errors.InvalidArgumentError, match=cause):
        fh.LocalCluster(jobs, **options)


@pytest.mark.parametrize(
    ("environment", "options", "expected"),
    [({}, {}, 1), ({"OMP_NUM_THREADS": "2"}, {}, 2), ({"OPENBLAS_NUM_THREADS": "2"}, {"threads": 1}, 1)],
)
def test_workers_split_the_cores_unless_the_user_has_set_a_number(
    tmp_path, monkeypatch, environment, options, expected
):
    if cores.usable_cores() < 2:
        pytest.skip("needs two cores")
    # Python imports this in each worker, which then answers SIGUSR1 with the size of its BLAS pool.
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, signal, threadpoolctl
def report(*_):
    os.symlink(str([pool["num_threads"] for pool in threadpoolctl.threadpool_info()]), {str(tmp_path / "pools")!r})
signal.signal(signal.SIGUSR1, report)
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(cores, "usable_cores", lambda: 3)
    for variable in cores.THREAD_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    for variable, value in environment.items():
        monkeypatch.setenv(variable, value)
    with fh.LocalCluster({"worker": 2}, **options) as cluster:
        os.kill(cluster.pid(TASK_0), signal.SIGUSR1)
        wait_until((tmp_path / "pools").is_symlink)
    if (pools := os.readlink(tmp_path / "pools")) == "[]":
        pytest.skip("this NumPy's BLAS does not report its pool")
    assert pools == f"[{expected}]"


def test_each_worker_gets_an_equal_share_and_at_least_one_thread(monkeypatch):
    monkeypatch.setattr(cores, "usable_cores", lambda: 16)
    for variable in cores.THREAD_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    assert [cores.fair_share(workers) for workers in (1, 3, 20)] == [16, 5, 1]


def test_workers_outlive_the_thread_that_started_them():
    made = []
    thread = threading.Thread(target=lambda: made.append(fh.LocalCluster({"worker": 1})))
    thread.start()
    thread.join()
    with made[0] as cluster:
        wait_until(lambda: thread.native_id not in [each.id for each in psutil.Process().threads()])
        cluster.add("worker")
        assert listens(cluster.address(TASK_0))


def test_modules_in_the_working_folder_do_not_reach_the_workers(tmp_path, monkeypatch):
    for name in ("numpy", "random", "farhand"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit(7)")
    monkeypatch.chdir(tmp_path)
    with fh.LocalCluster({"worker": 1}) as cluster:
        assert listens(cluster.address(TASK_0))


def test_an_unclosed_cluster_ends_quietly_with_a_script_from_stdin():
    result = run_python("-X", "dev", "-", input=script(f"cluster.pause({TASK_1!r}); sys.exit(3)"))
    assert (result.returncode, result.stderr) == (3, "")
    assert [runs(int(pid)) for pid in result.stdout.split()] == [False, False]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a stopped orphan")
def test_running_and_paused_workers_end_when_their_parent_is_killed():
    code = script(f"cluster.pause({TASK_1!r}); print(flush=True); time.sleep(100)")
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        pids = [int(pid) for pid in parent.stdout.readline().split()]
        parent.stdout.readline()
        parent.kill()
    assert len(pids) == 2
    wait_until(lambda: not any(map(runs, pids)), timeout=5)


def test_ctrl_c_to_the_process_group_spares_the_workers():
    body = """
import signal
from farhand.cluster.launch.local import ended_tasks
signal.signal(2, signal.default_int_handler)  # A shell starts background jobs with it ignored.
try:
    os.killpg(0, 2)
    time.sleep(100)
except KeyboardInterrupt:
    cluster.add("worker")
    from farhand.cluster.launch.local import ended_tasks
print(ended_tasks(cluster))
"""
    result = run_python("-c", script(body), start_new_session=True)
    assert result.stdout.splitlines()[1:] == ["{}"], result.stderr


def test_a_forked_child_cannot_disturb_the_workers():
    body = f"""
from farhand.cluster.launch.local import ended_tasks
if os.fork() == 0:
    try:
        cluster.kill({TASK_0!r})
    except fh.errors.FailedPreconditionError:
        print("refused")
    cluster._repr_html_()
    ended_tasks(cluster)
    cluster.close()
    del cluster
    sys.exit()
os.wait()
cluster.add("worker")
print(ended_tasks(cluster))
"""
    result = run_python("-c", script(body))
    assert result.stdout.splitlines()[1:] == ["refused", "{}"], result.stderr


def test_the_client_loads_while_the_workers_start_and_neither_loads_what_only_pools_need():
    program = """
import sys, farhand as fh
def loaded(*names):
    return sorted({name for name in names for module in sys.modules if module.startswith("farhand." + name)})
with fh.LocalCluster({"worker": 1}) as cluster:
    print(loaded("client.context", "client.pool"))
    with fh.connect(cluster):
        (fh.ones(2, device="/job:worker") + 1).numpy()
        print(loaded("client.pool", "client.tracing"))
        unwanted = lambda: sum(name.startswith(("farhand.worker.pool.jobs", "farhand.client")) for name in sys.modules)
        print(fh.call(unwanted, device="/job:worker").item())
"""
    done = run_python("-c", program)
    assert done.stdout.splitlines() == ["['client.context']", "[]", "0"], done.stderr
