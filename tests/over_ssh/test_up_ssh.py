"""`farhand up --ssh` against real sshds on three hosts. `make test-ssh` runs these."""

import contextlib
import json
import re
import shlex
import shutil
import signal
import stat
import subprocess
import sys

import pytest
from lab import built, changed

from farhand.cluster.launch.cores import usable_cores

from support import ROOT, TASK_0, TASK_1, TASK_2, wait_until

# It evaluates each line that it reads, so that one context lasts through the faults.
PROGRAM = """
import hashlib, os, socket, sys, time
import numpy as np
import farhand as fh

ctx = fh.connect("cluster.json")
pool = ctx.pool()
data = np.random.default_rng(0).normal(54, 3, (100_000, 8))
x = fh.asarray(data, device=pool)

def bits():
    found = fh.sort((x - x.mean(axis=0)) / x.std(axis=0), axis=0).numpy()
    np.testing.assert_allclose(found, np.sort((data - data.mean(axis=0)) / data.std(axis=0), axis=0), atol=1e-9)
    return hashlib.sha256(found.tobytes()).hexdigest()

def holders(recoveries=0):
    deadline = time.monotonic() + 40
    while (pool.stats().recoveries < recoveries or len(pool.tasks) < 3) and time.monotonic() < deadline:
        time.sleep(0.02)
    pool.settle(40)
    return len({task for task, _, _ in x.debug_info().blocks})

for line in sys.stdin:
    print(eval(line), flush=True)
"""


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with built(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


@pytest.fixture(autouse=True)
def _test_leaks_nothing():
    """Some tests start an sshd that lasts as long as the module. `Lab.up` checks for everything else."""


@contextlib.contextmanager
def program(lab):
    with lab.start(sys.executable, "-c", PROGRAM) as process:

        def ask(expression):
            print(expression, file=process.stdin, flush=True)
            answer = process.stdout.readline()
            assert answer, process.stderr.read()
            return answer.strip()

        try:
            yield ask
        finally:
            process.kill()


def run(lab, *words):
    with lab.start(sys.executable, *words) as process:
        out, err = process.communicate(timeout=90)
    return process.returncode, out + err


def hosts_of(lab, job="worker"):
    addresses = json.loads((lab.desk.home / "cluster.json").read_text())["cluster"][job]
    return [address.rpartition(":")[0] for address in addresses]


def refused(lab, *words):
    """What a run says that must fail, and leave nothing."""
    for file in lab.desk.home.glob("cluster.json*"):
        file.unlink()
    with lab.up(*words) as up:
        assert up.end() == 1, up.log
    assert up.out == [] and list(lab.desk.home.glob("cluster.json*")) == []
    return up.log


def test_the_readmes_command_and_line_run_its_program(lab):
    readme = (ROOT / "README.md").read_text()
    [command] = re.findall(r"^farhand up (--ssh .*)", readme, re.M)
    [line] = re.findall(r"`(with fh.connect.*?)`", readme)
    code, changes = re.subn(r"^with .*", line, re.findall(r"```python\n(.*?)```", readme, re.S)[0], flags=re.M)
    with lab.up(*shlex.split(command, comments=True)) as up:
        assert up.ready() and changes == 1
        assert run(lab, "-c", code) == (0, "54.0\n")


def test_a_pool_keeps_its_bits_through_a_kill_a_dropped_connection_and_a_reboot(lab):
    with lab.up("--ssh", "a,b,c") as up, program(up.ready() and lab) as ask:
        assert hosts_of(lab) == [server.address for server in lab.servers]
        address = json.loads((lab.desk.home / "cluster.json").read_text())["cluster"]["worker"]
        bits = ask("bits()")
        assert ask("holders()") == "3"

        [worker] = lab.b.running("worker")
        worker.kill()
        assert ask("bits()") == bits
        up.says(f"farhand: {TASK_1} on b was ended by signal 9")
        up.says(f"{TASK_1} on b is back at {address[1]}")
        assert (ask("holders(1)"), ask("bits()")) == ("3", bits)

        [ssh] = lab.desk.running("b")
        ssh.kill()
        up.says("farhand: b lost its ssh connection")
        up.says(f"{TASK_1} on b is back at {address[1]}", 2)
        assert (ask("holders(2)"), ask("bits()")) == ("3", bits)

        lab.b.power_off()
        try:
            up.says("farhand: b cannot be reached over ssh")
            assert ask("bits()") == bits
        finally:
            lab.b.serve_ssh(2222)
        up.says(f"{TASK_1} on b is back at {address[1]}", 3)
        assert (ask("holders(3)"), ask("bits()")) == ("3", bits)
        assert [len(server.running("worker")) for server in lab.servers] == [1, 1, 1]
        assert "Welcome" not in up.log and "quota" not in up.log


def test_it_uses_tls_and_no_secret_is_in_a_command_line_environment_log_or_hosts_file(lab):
    home = lab.desk.home
    with lab.up("--ssh", "a,b,c", "--log-level", "debug") as up:
        up.ready()
        for server, task in zip(lab.servers, (TASK_0, TASK_1, TASK_2), strict=True):
            assert re.search(rf"^\[{server.name}\] .* INFO {task}: serving at {server.address}:", up.log, re.M)
        assert {stat.S_IMODE(file.stat().st_mode) for file in home.glob("cluster.json*")} == {0o600}
        assert run(lab, "-m", "farhand", "status", "cluster.json")[0] == 0
        plain = json.loads((home / "cluster.json").read_text())
        del plain["credentials_file"]
        (home / "plain.json").write_text(json.dumps(plain))
        assert run(lab, "-m", "farhand", "status", "plain.json")[1].count("needs TLS credentials") == 3

        key = (home / "cluster.json.pem").read_text().partition("PRIVATE KEY-----")[2].split()[1]
        secrets = [key, (home / "cluster.json.token").read_text().strip()]
        processes = [process for machine in lab.machines for process in machine.processes()]
        shown = [up.log, *up.out, *(str((process.words, process.environ())) for process in processes)]
        files = [file for server in lab.servers for file in server.home.parent.rglob("*") if file.is_file()]
        shown += [file.read_text(errors="replace") for file in files]
        assert len(processes) > 10 and not any(secret in text for secret in secrets for text in shown)
        for server in lab.servers:
            [worker] = server.running("worker")
            paths = [word.partition("=")[2] for word in worker.words if word.startswith(("--token", "--credentials"))]
            links = [ROOT.joinpath(path.replace("self", str(worker.pid))).readlink() for path in paths]
            assert len(links) == 2 and all(re.match(r"/(memfd:|dev/shm/).* \(deleted\)", str(link)) for link in links)
        assert up.end(signal.SIGINT) == 0
        assert [server.running("worker") for server in lab.servers] == [[], [], []]
    assert list(home.glob("cluster.json*")) == []


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_leaves_nothing_not_even_a_frozen_worker(lab, number, usual_signals):
    with lab.up("--ssh", "c") as up:
        up.ready()
        [worker] = lab.c.running("worker")
        worker.suspend()
        assert up.end(number) == (-9 if number == signal.SIGKILL else 0)
    assert (lab.desk.home / "cluster.json").exists() == (number == signal.SIGKILL)


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_killed_agent_is_replaced_at_once_although_its_worker_had_a_subprocess(lab, is_detached):
    start = f"lambda: __import__('os').system('{'setsid ' * is_detached}sleep 600 &')"
    with lab.up("--ssh", "a", "--allow-code", "--timeout", "600") as up, program(up.ready() and lab) as ask:
        assert ask(f"int(fh.call({start}, device={TASK_0!r}))") == "0"
        [child] = wait_until(lambda: [each for each in lab.a.running("600") if each.words[0] == "sleep"])
        lab.a.running("_agent")[0].kill()
        up.says("is back at")
        if is_detached:
            child.kill()
        lab.await_quiet([lab.a], "sleep")


def test_ctrl_c_during_the_start_leaves_nothing(lab):
    with lab.up("--ssh", "a,b") as up:
        wait_until(lambda: lab.a.running("worker"), timeout=60)
        assert up.end(signal.SIGINT) == 0


def test_workers_end_when_the_launcher_falls_silent_and_return_with_it(lab):
    with lab.up("--ssh", "a,b", "--timeout", "4") as up:
        up.ready()
        with lab.unplugged(lab.desk):
            lab.await_quiet(lab.servers, "farhand")
            up.says("has not been heard for 4 s", 2)
        up.says("is back at", 2)
        assert run(lab, "-m", "farhand", "status", "cluster.json")[0] == 0
        up.end(signal.SIGTERM)
        lab.await_quiet(lab.servers, "farhand")
        for server in lab.servers:  # An sshd may still be waiting to hear that its client has gone.
            server.kill_all()


def test_a_flood_of_logs_an_unread_terminal_and_a_held_gil_do_not_pass_for_silence(lab):
    code = """
import ctypes, farhand as fh

def noisy():
    for line in range(60_000):
        print(line, "x" * 100)
    print("y" * 300_000)
    return ctypes.PyDLL(None).sleep(5)

with fh.connect("cluster.json"):
    print(int(fh.call(noisy, device="/job:worker/task:0")))
"""
    words = ("up", "--ssh", "a", "--allow-code", "--timeout", "4", "--out", "cluster.json")
    with lab.start(sys.executable, "-m", "farhand", *words) as up:
        try:
            assert "ready" in up.stdout.readline()
            workers = lab.a.running("worker")
            assert run(lab, "-c", code) == (0, "0\n")
            assert lab.a.running("worker") == workers
        finally:
            up.terminate()
        assert up.wait(30) == 0
        assert f"[a] 0 {'x' * 100}\n" in up.stderr.read()
    lab.await_quiet(lab.machines)


def test_options_and_odd_paths_reach_workers_that_share_their_hosts_cores(lab):
    odd = "my data; $(touch hit) 'x\" -"
    (lab.a.home / odd).mkdir()
    (lab.desk.home / "hosts").write_bytes(f"\ufeff# The lab\r\n\r\nlab@{lab.a.address}  slots = 2 # big\r\n".encode())
    options = ["--data-dir", f"~/{odd}", "--allow-code", "--memory-limit", "1GiB", "--port", "7000"]
    with lab.up("--hostfile", "hosts", *options, "--metrics-port", "9100") as up, program(up.ready() and lab) as ask:
        cluster = json.loads((lab.desk.home / "cluster.json").read_text())["cluster"]
        assert cluster == {"worker": [f"{lab.a.address}:7000", f"{lab.a.address}:7002"]}
        ask("fh.save('x.npy', x), ctx.sync()")
        assert [file.name for file in (lab.a.home / odd).iterdir()] == ["x.npy"]
        assert not list(lab.a.root.rglob("hit"))
        workers = lab.a.running("worker")
        assert all(f"--threads={max(1, usable_cores() // 2)}" in worker.words for worker in workers)
        sockets = subprocess.run(lab.a.host.command("ss", "-Hltn"), capture_output=True, text=True, check=True).stdout
        assert {*re.findall(rf"{lab.a.address}\]?:(\d{{4}})", sockets)} >= {
            "7000",
            "7001",
            "7002",
            "7003",
            "9100",
            "9101",
        }


def test_a_worker_that_cannot_start_again_is_tried_less_and_less_often(lab):
    (folder := lab.a.home / "fleeting").mkdir()
    with lab.up("ps=1", "--ssh", "a", "--data-dir", "fleeting") as up:
        assert up.ready() and hosts_of(lab, "ps") == [lab.a.address]
        folder.rmdir()
        lab.a.running("worker")[0].kill()
        up.says("'fleeting' does not exist", 2)
        folder.mkdir()
        up.says("is back at")
        assert re.findall(r"again in (\S+) s", up.log)[:3] == ["0.25", "0.5", "1"]


def test_a_host_that_ssh_reaches_on_a_network_of_its_own_is_dialled_where_its_peers_reach_it(lab):
    with (
        changed(lab.desk, "address", "198.51.100.1/24", "dev", "eth0"),
        changed(lab.a, "address", "198.51.100.2/24", "dev", "eth0"),
    ):
        lab.a.serve_ssh(2300, address="198.51.100.2")
        tunnel = "ssh://lab@127.0.0.1:2222"  # As seen from b, so that ssh arrives on its loopback.
        (lab.desk.home / "config").write_text("Host 127.0.0.1\n ProxyJump b\nHost *\n Include config\n")
        with lab.up("--ssh", f"ssh://lab@198.51.100.2:2300,{tunnel}", "--ssh-command", "ssh -F config") as up:
            assert up.ready() and hosts_of(lab) == [lab.a.address, lab.b.address]


def test_a_host_behind_a_translated_address_is_dialled_there(lab):
    private = "198.51.100.9"
    with changed(lab.a, "address", private, "dev", "lo"), changed(lab.b, "route", private, "via", lab.a.address):
        lab.a.serve_ssh(2302, address=private)
        forwards = [f"-L{lab.b.address}:{port}:{private}:{port}" for port in (2302, 7000, 7001)]
        keys = lab.desk.home / ".ssh"
        login = ["-F", "none", "-i", keys / "id_ed25519", f"-oUserKnownHostsFile={keys}/known_hosts", "-p2222"]
        gateway = lab.b.command("ssh", *login, *forwards, "lab@127.0.0.1", "echo; echo open; cat")
        with subprocess.Popen(gateway, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as relay:
            assert b"open\n" in iter(relay.stdout.readline, b"")
            with lab.up("--ssh", f"ssh://lab@{lab.b.address}:2302", "--port", "7000") as up:
                assert up.ready() and hosts_of(lab) == [lab.b.address]
                assert f"--bind={private}:7000" in lab.a.running("worker")[0].words
                assert run(lab, "-m", "farhand", "status", "cluster.json")[0] == 0
                relay.terminate()


def test_ipv6(lab):
    with (
        changed(lab.desk, "address", "2001:db8::1/64", "dev", "eth0", "nodad"),
        changed(lab.a, "address", "2001:db8::2/64", "dev", "eth0", "nodad"),
    ):
        lab.a.serve_ssh(2301, address="[2001:db8::2]")
        with lab.up("--ssh", "ssh://lab@[2001:db8::2]:2301") as up:
            assert up.ready() and hosts_of(lab) == ["[2001:db8::2]"]
            assert run(lab, "-m", "farhand", "status", "cluster.json")[0] == 0


def test_a_master_connection_is_used_if_it_is_there_and_none_is_left(lab):
    (lab.desk.home / "sharing").write_text(
        "ControlMaster auto\nControlPersist yes\nControlPath master\nInclude config\n"
    )
    with lab.up("--ssh", "a", "--ssh-command", "ssh -F sharing") as up:
        up.ready()
    with lab.start("ssh", "-F", "sharing", "-o", "ControlPersist=no", "-N", "a") as master:
        try:
            wait_until((lab.desk.home / "master").exists)
            with lab.up("--ssh", "a", "--ssh-command", "ssh -F sharing -o PubkeyAuthentication=no") as up:
                assert up.ready().end(signal.SIGINT) == 0
                lab.await_quiet([lab.a], "farhand")
                master.terminate()
        finally:
            master.kill()


def test_hosts_that_ssh_cannot_enter_are_each_named_with_their_cure(lab):
    log = refused(lab, "--ssh", f"a,nowhere.invalid,192.0.2.99,stranger@{lab.c.address},{lab.b.address}:2")
    assert re.search(r"^farhand: nowhere.invalid is a name that ssh cannot resolve .* Check its spelling", log, re.M)
    assert re.search(r"^farhand: 192.0.2.99 cannot be reached over ssh .*'ssh 192.0.2.99 true'", log, re.M)
    assert re.search(rf"^farhand: stranger@{lab.c.address} refuses your ssh key .* ssh-copy-id", log, re.M)
    assert re.search(rf"^farhand: {lab.b.address} cannot be reached over ssh .*Connection refused", log, re.M)
    assert len(log.splitlines()) == 5


def test_an_unknown_host_key_is_not_accepted_for_the_user(lab):
    log = refused(lab, "--ssh", "a", "--ssh-command", "ssh -o UserKnownHostsFile=/dev/null")
    assert "a has a host key that ssh does not know" in log and "once, and accept it" in log


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="only a virtual environment can be hidden from a host")
def test_a_host_without_farhand_is_named(lab):
    assert re.search("farhand: bare lacks farhand .* pip.* --remote-python", refused(lab, "--ssh", "a,bare"))


@pytest.mark.parametrize(
    ("script", "problem"),
    [
        (None, "has no program ~/my env/farhand"),
        ("echo \"farhand: argument COMMAND: invalid choice: '_agent'\" >&2; exit 2", "has an older farhand"),
        ("echo \"ModuleNotFoundError: No module named 'google'\" >&2; exit 1", "cannot run farhand .*'google'"),
        (
            f"exec {shlex.quote(sys.executable)} -c 'import sys, farhand.protos.wire as w, farhand._cli as c; "
            'w.PROTOCOL_VERSION = 99; c.main()\' "$@"',
            r"has farhand \S+, with protocol 99.* Install the same version",
        ),
    ],
    ids=["absent", "older", "broken", "other protocol"],
)
def test_a_farhand_that_does_not_fit_is_named(lab, script, problem):
    shutil.rmtree(lab.a.home / "my env", ignore_errors=True)
    if script:
        install(lab.a.home / "my env" / "farhand", script)
    assert re.search(f"farhand: a {problem}", refused(lab, "--ssh", "a", "--remote-python", "~/my env/farhand"))


def install(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


@pytest.mark.skipif(sys.prefix == sys.base_prefix, reason="only a virtual environment can be hidden from a host")
@pytest.mark.parametrize("folder", ["my env", ".hidden"])
def test_farhand_is_sought_in_the_usual_places_and_on_an_interactive_shells_path(lab, folder):
    uncover = f'umount -n {shlex.quote(sys.prefix)} && exec {shlex.quote(sys.executable)} -m farhand "$@"'
    install(lab.c.home / folder / "bin" / "farhand", f'exec unshare --mount sh -c {shlex.quote(uncover)} sh "$@"')
    try:
        with lab.up("--ssh", "bare") as up:
            up.ready()
    finally:
        shutil.rmtree(lab.c.home / folder)


def test_a_port_that_the_desk_or_a_peer_cannot_reach_is_named(lab):
    with (
        changed(lab.a, "rule", "to", lab.desk.address, "ipproto", "tcp", "sport", "7000-7001", "blackhole"),
        changed(lab.c, "rule", "to", lab.b.address, "ipproto", "tcp", "dport", "7000-7001", "prohibit"),
    ):
        log = refused(lab, "--ssh", "a,b,c", "--port", "7000")
    assert f"farhand: a answers ssh, but this machine cannot reach {lab.a.address}:7000 (no answer). " in log
    assert f"farhand: b answers ssh, but c cannot reach {lab.b.address}:7000" in log
    assert "firewall" in log and "because of a, b." in log


def test_a_closed_data_port_is_only_a_warning(lab):
    closed = changed(lab.desk, "rule", "ipproto", "tcp", "dport", "7001", "prohibit")
    with closed, lab.up("--ssh", f"a address={lab.a.address}", "--port", "7000") as up:
        assert "a has its data port closed" in up.ready().log


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        (["--data-dir", "only-on-a"], f"b could not start {TASK_1}: the data folder 'only-on-a' does not exist"),
        (["--cpus", "9999"], "a refuses --cpus: this process may not use CPU 9999"),
        (["--port", "2222"], "b cannot listen: port 2222 is already in use. Stop what holds it"),
        (["--ssh", "c:1000"], "too few for 1000 workers. Ask for fewer, or write ssh://c:1000"),
    ],
    ids=["data folder", "cpus", "port", "slots"],
)
def test_what_one_host_refuses_stops_them_all(lab, words, problem):
    (lab.a.home / "only-on-a").mkdir(exist_ok=True)
    assert problem in refused(lab, "--ssh", "a,b", *words)


def test_two_names_of_one_host_cannot_share_a_port(lab):
    log = refused(lab, "--ssh", f"a,lab@{lab.a.address}", "--port", "7000")
    assert re.search(r"cannot listen at \S+:700\d: address already in use. .*choose another --port", log), log
