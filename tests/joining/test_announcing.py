"""Workers take names in a folder, make its secrets and say where they are."""

import ctypes
import errno
import os
import socket
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from containers import container
from joiners import FARHAND, Joiner, Joiners, backdate, plant
from namespaces import hosts

import farhand as fh
from farhand._cli import main
from farhand.cluster.joining.claim import Claim
from farhand.cluster.joining.folder import ABANDONED, Folder
from farhand.cluster.security.access import Access
from farhand.cluster.transport.channels import Dialer

from support import TASK_0, TASK_1, TASK_2, free_ports, refusing_address, run_python, wait_until


@pytest.fixture
def joiners(tmp_path):
    with Joiners(tmp_path / "shared" / "a cluster") as made:
        yield made


@pytest.fixture
def folder(tmp_path):
    (made := Folder(tmp_path / "cluster")).make()
    return made


def claim(folder, index=None):
    return Claim(folder, "worker", index, Dialer(Access(), 1))


def test_ten_workers_at_once_get_ten_names_and_one_set_of_secrets(joiners):
    workers = [joiners.launch(umask=0) for _ in range(10)]
    with fh.connect(joiners.path, min_tasks=10, timeout=110) as ctx:
        assert fh.arange(1000, device=(pool := ctx.pool(split_bytes=0))).sum().item() == 499500
        names = [f"/job:worker/replica:0/task:{index}" for index in range(10)]
        assert sorted(worker.ready().task for worker in workers) == pool.tasks == names
    assert joiners.status() == (0, dict.fromkeys(names, "up"))
    assert {stat.S_IMODE(x.stat().st_mode) for x in joiners.path.parent.rglob("*")} == {0o600, 0o700}
    for worker in workers:
        worker.terminate()
    assert [(worker.wait(30), worker.log) for worker in workers] == [(0, "")] * 10
    assert os.listdir(joiners.path) == ["cluster.pem"]


def test_many_that_clear_the_same_dead_entries_at_once_get_the_lowest_names(folder):
    def join(_):
        start.wait()
        folder.provide_secrets(lambda: os.urandom(1000))
        return claim(folder), folder.secrets.read_bytes()

    with refusing_address() as closed, ThreadPoolExecutor(12) as pool:
        for _ in range(5):
            start = threading.Barrier(12)
            for index in range(8):
                plant(folder.path, f"worker.{index}", closed)
            claims, secrets = zip(*pool.map(join, range(12)), strict=True)
            assert (len({x.task for x in claims}), len(set(secrets))) == (12, 1)
            assert all(x.renew(pytest.fail) for x in claims)
            assert sorted(folder.names()) == sorted(["cluster.pem", *(f"worker.{index}" for index in range(12))])
            for each in claims:
                each.release()
            folder.secrets.unlink()


def test_a_rename_whose_reply_was_lost_still_counts(folder, monkeypatch):
    def rename(source, target):
        os.rename(source, target)
        raise FileNotFoundError(errno.ENOENT, "as NFS says to a repeated request")

    monkeypatch.setattr(Path, "rename", rename)
    assert (claim(folder).task, folder.names()) == (TASK_0, ["worker.0"])


def test_only_proof_or_long_silence_frees_a_name(folder, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 4e9)  # This host's clock has no say.
    with refusing_address() as closed, socket.create_server(("127.0.0.1", 0)) as mute:
        plant(folder.path, "worker.0", f"127.0.0.1:{mute.getsockname()[1]}", age=ABANDONED / 2)
        plant(folder.path, "worker.1", closed, only_on="another host", age=ABANDONED / 2)
        plant(folder.path, "worker.2", "", age=-3600)
        (folder.path / "worker.3").write_text("stray")
        plant(folder.path, "worker.4", closed, only_on="another host", age=2 * ABANDONED)
        plant(folder.path, "worker.5", "", age=2 * ABANDONED)
        plant(folder.path, "ps.0", closed)
        assert [claim(folder).task[-1] for _ in range(3)] == ["4", "5", "6"]
        assert "ps.0" not in folder.names()
        assert claim(folder, 1).task == TASK_1, "a name that is asked for is given once its holder is out of reach"
        with pytest.raises(fh.errors.AlreadyExistsError, match="leave out --task"):
            claim(folder, 0)


def test_an_op_that_holds_the_gil_for_very_long_does_not_cost_its_worker_its_name(joiners, tmp_path):
    def hog():
        (tmp_path / "reached").touch()
        return ctypes.PyDLL(None).pause()

    worker, folder = joiners.start("--allow-code"), Folder(joiners.path)
    with fh.connect(joiners.path):
        held = fh.call(hog, device=TASK_0)  # noqa: F841
        wait_until((tmp_path / "reached").exists)
        backdate(joiners.entries()[TASK_0].path, 2 * ABANDONED)
        assert Claim(folder, "worker", None, Dialer(folder.access(None, None), 3)).task == TASK_1
        worker.end()


def test_workers_that_cannot_dial_each_other_do_not_take_turns_at_one_name(joiners):
    with refusing_address() as one, refusing_address() as other:
        first = joiners.start("--bind", "127.0.0.1:0", advertise=one)
        assert joiners.start("--bind", "127.0.0.1:0", advertise=other).task == TASK_0
        assert (first.ready().task, [entry.address for entry in joiners.entries().values()]) == (TASK_1, [other, one])


def test_a_worker_that_was_killed_while_making_the_secrets_leaves_no_obstacle(joiners):
    code = "import os, sys; from farhand._cli import main; os.link = lambda *_: os._exit(9); main(sys.argv[1:])"
    assert run_python("-c", code, "worker", "--join", joiners.path, "--advertise", "127.0.0.1").returncode == 9
    (draft,) = joiners.path.iterdir()
    backdate(draft, 2 * ABANDONED)
    assert (joiners.start().task, sorted(os.listdir(joiners.path))) == (TASK_0, ["cluster.pem", "worker.0"])


def give_away(path):
    if os.geteuid() != 0:
        pytest.skip("giving a file away needs root")
    os.chown(path, 12345, -1)


@pytest.mark.parametrize(
    ("name", "spoil", "cure"),
    [
        (".", lambda path: path.chmod(0o770), "chmod go-w '"),
        (".", lambda path: path.chmod(0o1707), "chmod go-w '"),
        (".", give_away, "belongs to user 12345"),
        ("cluster.pem", lambda path: path.chmod(0o640), "chmod go= '"),
        ("cluster.pem", give_away, "belongs to user 12345"),
        ("cluster.pem", lambda path: path.write_bytes(path.read_bytes()[:900]), "remove that file"),
    ],
)
def test_a_folder_that_cannot_be_trusted_is_refused_by_all(joiners, name, spoil, cure, capsys):
    Folder(joiners.path).make()
    assert main(["keygen", str(joiners.path / "cluster.pem")]) == 0
    spoil(joiners.path / name)
    assert cure in joiners.refusal()
    for count in (None, 0, 1):
        with pytest.raises((fh.errors.PermissionDeniedError, fh.errors.UnauthenticatedError), match=cure):
            fh.connect(joiners.path, min_tasks=count, timeout=600)
    assert main(["status", str(joiners.path)]) == 1
    assert (cure in capsys.readouterr().err, os.listdir(joiners.path)) == (True, ["cluster.pem"])


def test_an_awaited_folder_is_checked_when_it_comes(tmp_path):
    (tmp_path / "draft").mkdir()
    (tmp_path / "draft").chmod(0o777)
    (timer := threading.Timer(0.3, (tmp_path / "draft").rename, [tmp_path / "late"])).start()
    with pytest.raises(fh.errors.PermissionDeniedError, match="chmod go-w"):
        fh.connect(tmp_path / "late", min_tasks=1, timeout=600)
    timer.join()


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--advertise", "0.0.0.0"], "nobody can dial"),
        (["--advertise", "two words"], "malformed host"),
        (["--job", "client"], "reserved"),
        (["--cluster", "cluster.json"], "not allowed with"),
        (["--plugin", "no_such_plugin"], "no_such_plugin"),
    ],
)
def test_a_worker_that_cannot_start_says_why_and_leaves_no_entry(joiners, options, said):
    assert said in joiners.refusal(*options)
    assert not list(joiners.path.glob("*.0"))


def test_a_file_is_no_folder(joiners):
    joiners.path.parent.mkdir()
    joiners.path.touch()
    assert "not a file's" in joiners.refusal()


def test_a_worker_may_bring_its_own_secrets_name_and_port(joiners, tmp_path, monkeypatch):
    own = tmp_path / "own.pem"
    assert main(["keygen", str(own)]) == 0
    (tmp_path / "token").write_text("sesame")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    worker = joiners.start("--credentials", own, "--token-file", tmp_path / "token", "--task", 2, advertise=address)
    assert (worker.task, worker.address, os.listdir(joiners.path)) == (TASK_2, address, ["worker.2"])
    with pytest.raises(fh.errors.UnauthenticatedError, match="needs TLS credentials"):
        fh.connect(joiners.path)
    monkeypatch.setenv("FARHAND_CREDENTIALS", str(own))
    with pytest.raises(fh.errors.UnauthenticatedError, match="needs a token"):
        fh.connect(joiners.path, min_tasks=1, timeout=600)
    with fh.connect(joiners.path, token="sesame") as ctx:
        assert ctx.is_alive(TASK_2)
    assert main(["keygen", str(joiners.path / "cluster.pem")]) == 0
    assert "has other secrets" in joiners.refusal("--credentials", own)


def use_all(path, expected):
    with fh.connect(path) as ctx:
        x = fh.arange(1 << 18, device=(pool := ctx.pool()))
        assert (fh.flip(x)[::3].sum().item(), pool.tasks) == (sum(range((1 << 18) - 1, -1, -3)), expected)


def test_hosts_reach_each_other_by_their_names_over_tls(joiners, tmp_path):
    def start(place, name, *options):
        named = ["unshare", "--uts", "sh", "-c", 'hostname "$0" && exec "$@"', name]
        worker = Joiner(place.command(*named, *FARHAND, "worker", "--join", joiners.path, *options))
        joiners.callback(worker.close)
        return worker

    with hosts(3) as made, joiners:
        places = [container(host, tmp_path) for host in made]
        (tmp_path / "hosts").write_text(f"{made[0].address} alpha\n{made[1].address} beta.example\n127.0.1.1 gamma\n")
        alpha, beta = start(places[0], "alpha").ready(), start(places[1], "beta.example").ready()
        assert [x.address.partition(":")[0] for x in (alpha, beta)] == ["alpha", "beta.example"]
        listening = subprocess.check_output(made[0].command("ss", "-Hltn"), text=True).splitlines()
        assert listening and all(made[0].address in line for line in listening)
        assert "leads to loopback here" in start(places[2], "gamma").ready().log
        assert start(places[0], "alpha").ready().task.endswith("task:3"), "its own loopback says nothing of gamma's"
        places[0].call(use_all, joiners.path, [TASK_0, TASK_1, "/job:worker/replica:0/task:3"])
        said = subprocess.run(places[0].command(*FARHAND, "status", joiners.path), capture_output=True, text=True)
        assert "loopback of another host. Start it with --advertise" in said.stdout
        assert (unnamed := start(places[2], "delta")).wait(60) == 1
        assert "'delta' does not resolve on this host. Give --advertise" in unnamed.log


def test_an_ipv6_address_may_be_advertised_with_or_without_brackets(joiners):
    with hosts(1) as (host,), joiners:
        if "::1" not in subprocess.check_output(host.command("ip", "address"), text=True):
            pytest.skip("this machine has no IPv6")
        for spelling in ("::1", "[::1]"):
            assert joiners.start(advertise=spelling, on=host).address.startswith("[::1]:")
        host.call(use_all, joiners.path, [TASK_0, TASK_1])
