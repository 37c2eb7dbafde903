"""What `farhand up --ssh` decides before it dials anything. tests/over_ssh has the rest."""

import subprocess
import sys

import pytest

from farhand._cli import main
from farhand.cluster.launch.ssh.fleet import Backoff
from farhand.cluster.launch.ssh.hosts import Host, assign, parse_hosts, read_hostfile
from farhand.cluster.launch.ssh.login import Login
from farhand.errors import InvalidArgumentError

from support import PS, TASK_0, TASK_1, TASK_2, TASK_3

LAB = [Host("a", slots=2), Host("b")]


@pytest.mark.parametrize(
    "content",
    [
        b"a slots=2\nb\n",
        b"a:2\nb:1",
        b"a\nb\na\n",
        b"a 2\nb 1\n",
        b"a,2\nb,\n",
        b"a max-slots=2\rb cpu=1 max_slots=8\r",
        b"\xef\xbb\xbf# Our lab's two\r\n\r\n  a\tSLOTS = 2   # don't add c\r\nb#small\r\n\x1a",
        "a\xa0slots=2\r\nb\r\n".encode("utf-16"),
        "# Salle d'\xe9t\xe9\na slots=2\nb\n".encode("cp1252"),
    ],
)
def test_a_hostfile_as_people_write_it(content, tmp_path):
    (tmp_path / "hosts").write_bytes(content)
    assert read_hostfile(str(tmp_path / "hosts")) == LAB


@pytest.mark.parametrize(
    ("text", "host"),
    [
        ("lab@a.example:3", Host("a.example", "lab", slots=3)),
        ("ssh://lab@a:2222", Host("a", "lab", 2222)),
        ("a user=lab port=2222 slots=2", Host("a", "lab", 2222, 2)),
        ("lab@realm@a", Host("a", "lab@realm")),
        ("2001:db8::2", Host("2001:db8::2")),
        ("[2001:db8::2]:4", Host("2001:db8::2", slots=4)),
        ("a:2 ifhn=192.0.2.7", Host("a", slots=2, address="192.0.2.7")),
        ("a python='~/my env'", Host("a", python="~/my env")),
    ],
)
def test_the_ways_to_name_a_host(text, host):
    assert parse_hosts(f" {text} ,") == [host]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("-l@a", "is not a host"),
        ("a;b", "is not a host"),
        ("$(b)", "is not a host"),
        ("node[1-4]", "is not a host"),
        ("4", "is not a host"),
        ("a user=-x", "not a user's name"),
        ("a b", "one to a line"),
        ("a,b", "one to a line"),
        ("a slot=2", "'slot' is not a setting"),
        ("a slots=0", "from 1 to 1024"),
        ("a slots=two", "from 1 to 1024"),
        ("a:2 slots=3", "one value for slots"),
        ("a:2222", "ssh://HOST:PORT"),
        ("a address=b:7000", "with no port"),
        ("a python='x", "quote"),
    ],
)
def test_a_bad_line_is_named(line, problem, tmp_path):
    (tmp_path / "hosts").write_text(f"# Hosts\nc\n{line}\n")
    with pytest.raises(InvalidArgumentError, match=f"hosts: line 3: .*{problem}"):
        read_hostfile(str(tmp_path / "hosts"))


def test_tasks_fill_the_slots_or_are_dealt_out_over_them():
    a, b = LAB
    assert assign(LAB, {}) == {a: [TASK_0, TASK_1], b: [TASK_2]}
    assert assign(LAB, {"worker": 1}) == {a: [TASK_0]}
    assert assign(LAB, {"ps": 1, "worker": 4}) == {a: [PS, TASK_1, TASK_2], b: [TASK_0, TASK_3]}


def test_pauses_double_up_to_a_limit_and_begin_anew_after_a_steady_run():
    now = [0]
    backoff = Backoff(lambda: now[0])
    assert [backoff.failed() for _ in range(8)] == [0.25, 0.5, 1, 2, 4, 8, 15, 15]
    now[0] += 100  # Time spent failing does not count.
    assert backoff.failed() == 15
    backoff.succeeded()
    now[0] += 100
    assert backoff.failed() == 0.25


def test_the_remote_pythons_path_stays_text(tmp_path):
    name = 'it\'s {a} $(touch hit) `touch hit`; "python"'
    (tmp_path / name).write_text("#!/bin/sh\necho 'it ran'\n")
    (tmp_path / name).chmod(0o755)
    login = Login(["ssh"], f"~/{name}", 30)
    environment = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
    done = subprocess.run("sh", input=login.script(Host("a")), cwd=tmp_path, env=environment, capture_output=True)
    assert f"{name}: it ran" in login.explain(Host("a"), done.stdout.decode().splitlines(), [])
    assert not (tmp_path / "hit").exists()


def test_the_agent_does_without_numpy():
    code = "import sys, farhand._cli as c; c.main(['_agent', '--version']); assert 'numpy' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("words", "problem"),
    [
        ([], "--ssh or --hostfile"),
        (["worker=1", "--port", "7000"], "--port needs --ssh"),
        (["worker=1", "--cpus", "many"], "--cpus"),
        (["--ssh", ","], "no hosts"),
        (["--ssh=-oProxyCommand=x"], "is not a host"),
        (["--ssh", "a", "b"], "between commas"),
        (["--ssh", "a python=x,a python=y"], "different settings"),
        (["--hostfile", "absent"], "hostfile absent does not exist"),
        (["--ssh", "a", "client=1"], "reserved"),
        (["--ssh", "a", "worker=99999999999"], "Ask for fewer"),
        (["--ssh", "a:2", "--port", "65533"], "needs 4 ports"),
        (["--ssh", "a", "--timeout", "0"], "at least 1"),
        (["--ssh", "a", "--ssh-command", "./absent"], "no program ./absent"),
        (["--ssh", "a", "--memory-limit", "lots"], "--memory-limit"),
        (["--ssh", "a", "--credentials", "absent"], "credentials file absent"),
    ],
)
def test_bad_usage_gets_one_line(words, problem, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("farhand._cli.up.outlive_warnings", lambda: None)
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(["up", "--out", "c.json", *(["--ssh-command", "false"] if "--ssh" in words else []), *words]))
    [line] = capsys.readouterr().err.splitlines()
    assert problem in line


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["c.pem"], ["--ssh", "a", "--out", "c"]),
        (["c.pem", "c.token"], ["--ssh", "a", "--out", "c", "--credentials", "./c.pem"]),
        (["c.pem"], ["--ssh", "a", "--out", "c.pem", "--credentials", "c.pem"]),
        (["hosts"], ["--hostfile", "hosts", "--out", "hosts"]),
    ],
)
def test_the_users_own_files_are_not_written_over(files, words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("farhand._cli.up.outlive_warnings", lambda: None)
    for name in files:
        main(["keygen", name]) if name.endswith(".pem") else (tmp_path / name).write_text("a\n")
    assert main(["up", "--ssh-command", "false", *words]) == 1
    assert f"would replace {files[0]}, and remove it at the end. Give --out another name" in capsys.readouterr().err


@pytest.mark.parametrize("text", [r"a user=CAMPUS\me", r"a user='CAMPUS\me'"])
def test_a_domains_backslash_stays_in_a_users_name(text):
    assert parse_hosts(text) == [Host("a", r"CAMPUS\me")]
