"""The dashboard's server and its figures. `make test-browser` tests the page."""

import asyncio
import contextlib
import http.client
import json
import logging
import re
import signal
import socket
import subprocess
import sys
import threading
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import psutil
import pytest
from joiners import Joiners

import farhand as fh
from farhand._dashboard import board, program, server
from farhand.client.context import state_of
from farhand.client.events import journal
from farhand.cluster.security.access import Access
from farhand.cluster.transport.channels import Dialer
from farhand.protos import wire
from farhand.protos.worker_pb2 import Report
from farhand.worker.sessions.session import Session
from farhand.worker.storage.task import Task

from faults import Background, connect
from support import TASK_0, TASK_1, TASK_2, here, run_python, wait_until


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(board, "PERIOD", 0.1)
    monkeypatch.setattr(program, "_COUNT_EVERY", 0.1)
    monkeypatch.setattr(program, "_COUNT_SHARE", 0.5)


def get(url, path="/", *, query=None, method="GET", **headers):
    parts = urlsplit(url)
    with contextlib.closing(http.client.HTTPConnection(parts.netloc, timeout=10)) as connection:
        connection.request(method, f"{path}?{parts.query if query is None else query}", headers=headers)
        response = connection.getresponse()
        return response.status, response.headers, response.read()


def seen(url, condition):
    """The first state of which it holds."""

    def look():
        state = json.loads(get(url, "/state")[2])
        return "tasks" in state and condition(state) and state

    return wait_until(look, timeout=30)


def states(state):
    return [task["state"] for task in state["tasks"]]


def kinds(state):
    return [event["kind"] for event in state["events"]]


def test_it_listens_on_loopback_until_the_context_closes(shared_cluster):
    with fh.connect(shared_cluster) as ctx:
        url = ctx.dashboard()
        port = urlsplit(url).port
        assert ctx.dashboard() == ctx.dashboard(port=port) == url
        assert [x.laddr.ip for x in psutil.Process().net_connections() if x.status == "LISTEN"] == ["127.0.0.1"]
        idle = socket.create_connection(("127.0.0.1", port), timeout=10)
        assert get(url)[0] == 200
    with idle:
        assert idle.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        get(url)
    with pytest.raises(fh.errors.FailedPreconditionError, match="closed"):
        ctx.dashboard()
    with fh.connect(shared_cluster) as ctx:
        assert urlsplit(again := ctx.dashboard(port=port)).port == port
        assert (get(again)[0], get(url)[0]) == (200, 403)


def test_a_bad_or_taken_port_is_named(ctx):
    for port in (-1, 65536, "80", 1.5, True, None):
        with pytest.raises(fh.errors.InvalidArgumentError, match="port must be"):
            ctx.dashboard(port=port)
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(fh.errors.AlreadyExistsError, match="another"):
        ctx.dashboard(port=taken.getsockname()[1])
    assert seen(ctx.dashboard(), lambda state: states(state) == ["up"] * 4)


def test_every_path_needs_the_secret_which_is_its_own_and_in_no_log(ctx, shared_cluster, caplog, capfd):
    caplog.set_level(logging.DEBUG)
    secret = (url := ctx.dashboard()).partition("token=")[2]
    assert len(secret) >= 32
    for path in ("/", "/state", "/d3.js", "/page.js", "/page.css"):
        status, _, body = get(url, path)
        assert status == 200 and shared_cluster.token.encode() not in body
        for query in ("", "token=", f"token={secret[:-1]}", f"token={secret}x", "token=%C3%A9%FF", f"x={secret}"):
            status, _, body = get(url, path, query=query)
            assert status == 403 and secret[:-1].encode() not in body
    assert get(url, query=f"token={shared_cluster.token}")[0] == 403
    assert secret not in caplog.text + "".join(capfd.readouterr())


def test_only_loopbacks_names_reading_and_its_own_files_are_served(ctx):
    url = ctx.dashboard()
    for host in ("localhost:9000", "LOCALHOST", "[::1]:1", "127.0.0.1"):
        assert get(url, Host=host)[0] == 200
    for host in ("example.test", "localhost.example.test", "127.0.0.1.example.test:80", "x@localhost", ""):
        assert get(url, Host=host)[0] == 403
    assert {get(url, "/state", method=method)[0] for method in ("POST", "PUT", "DELETE", "PATCH", "OPTIONS")} == {405}
    assert get(url, method="HEAD")[::2] == (200, b"")
    assert {get(url, path)[0] for path in ("/server.py", "/../__init__.py", "/%2e%2e/errors.py", "/state/")} == {404}


def test_the_page_names_only_its_own_files_under_a_strict_policy(ctx):
    _, headers, page = get(url := ctx.dashboard())
    policy = headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy and not re.search(r"unsafe|\*|http", policy)
    assert (headers["Referrer-Policy"], headers["Cache-Control"]) == ("no-referrer", "no-store")
    links = [link for link in re.findall(r'(?:src|href)="([^"]*)"', page.decode()) if link != "data:,"]
    assert len(links) == 5
    for path, query in (link.split("?") for link in links):
        assert get(url, f"/{path}", query=query)[0] == 200


def test_idle_and_garbled_connections_shut_nobody_out(ctx, capfd):
    address = "127.0.0.1", urlsplit(url := ctx.dashboard()).port
    with contextlib.ExitStack() as stack:
        idle = [stack.enter_context(socket.create_connection(address, 10)) for _ in range(server.MAX_CONNECTIONS + 1)]
        assert idle[0].recv(1) == b""
        for connection, data in zip(idle[-3:], (b"\x16\x03\xff\r\n", b"GET /\r\n\r\n", b"a b c d\r\n"), strict=True):
            connection.sendall(data)
            assert b"<html" not in connection.recv(4096)
        assert get(url)[0] == 200
    assert capfd.readouterr().err == ""


def test_queued_work_and_its_line_are_seen_while_a_task_is_held(workers, gate):
    with connect(workers) as ctx:
        held = gate.hold(fh.ones(3, device=TASK_0))
        for _ in range(20):
            held = held + 1
        url = ctx.dashboard()
        state = seen(url, lambda state: state["program"]["seconds"] >= 0.5)
        work = state["program"]
        assert work["left"] >= 20 and work["done"] < 0.5 and state["history"]["queued"][-1] == work["left"]
        assert [line["code"][:22] for line in work["running"] + work["lines"][:1]] == ["result = apply(op, ten"] * 2
        assert [task.get("line") for task in state["tasks"]] == [work["running"][0]["line"], None]
        gate.open()
        ctx.sync()
        seen(url, lambda state: state["program"]["left"] == 0 and not state["program"]["running"])


def test_a_tasks_last_word_on_its_line_leaves_even_if_it_meets_an_answer():
    async def reports():
        session = Session(b"key", Task(TASK_0), Dialer(Access(None), 10), {})
        try:
            session.attach(mock.Mock(write=(write := mock.AsyncMock())))
            session._was_busy = True
            session._publish(b"answers", Report(done=1))
            session._beat()
            session.writer._writing = False
            await session.writer.flush()
        finally:
            session.close()
        return [wire.split(call.args[0], Report)[1] for call in write.call_args_list]

    assert [report.activity.site for report in asyncio.run(reports()) if report.HasField("activity")] == [0]


def test_tensors_blocks_and_gathers(ctx):
    pool = ctx.pool(blocks=6, split_bytes=1000)
    x, made = fh.asarray(np.ones((600, 2)), device=pool), here()
    many = [fh.ones(10, device=TASK_0) for _ in range(50)]
    gathered = [np.asarray(x) for _ in range(2)] and here()
    view = x[:5]
    pool.settle()
    state = seen(ctx.dashboard(), lambda state: (found := state["program"]["tensors"]) and found["rows"][0]["spread"])
    tensors, (shown,), (gather,) = (state["program"][name] for name in ("tensors", "pools", "gathers"))
    assert [(row["count"], row["shape"], row["bytes"]) for row in tensors["rows"]] == [
        (1, [600, 2], 9600),
        (50, [10], 4000),
    ]
    assert (tensors["count"], tensors["bytes"], tensors["views"]) == (51, 13600, 1)
    assert tensors["rows"][0]["path"] == f"{__file__}:{made}" and "fh.asarray(np.ones" in tensors["rows"][0]["code"]
    assert tensors["rows"][0]["spread"] == [[task, 200] for task in (TASK_0, TASK_1, TASK_2)]
    assert (shown["state"], shown["spread"]) == ("protected", [[task, 2] for task in (TASK_0, TASK_1, TASK_2)])
    assert (gather["op"], gather["count"], gather["bytes"]) == ("np.asarray", 2, 19200)
    assert gather["path"] == f"{__file__}:{gathered}"
    del many, view


def test_a_freeze_a_kill_a_restart_a_join_and_a_removal_are_told(cluster, cluster_ctx):
    pool, url = cluster_ctx.pool(split_bytes=0), cluster_ctx.dashboard()
    x = fh.asarray(np.ones(640), device=pool) + 1
    pool.settle()
    seen(url, lambda state: states(state) == ["up"] * 3)
    cluster.pause(TASK_2)
    state = seen(url, lambda state: states(state)[2] in ("silent", "down"))
    assert state["age"] < 2 and TASK_2 in state["tasks"][2]["problem"] and states(state)[:2] == ["up"] * 2
    cluster.kill(TASK_2)
    state = seen(url, lambda state: {"down", "recovered"} <= set(kinds(state)))
    assert kinds(state) == ["down", "recovered"]
    assert [task for task, _ in state["program"]["pools"][0]["spread"]] == [TASK_0, TASK_1]
    cluster.restart(TASK_2)
    seen(url, lambda state: {"restarted", "moved"} <= set(kinds(state)) and states(state) == ["up"] * 3)
    cluster.add("worker")
    seen(url, lambda state: "joined" in kinds(state) and states(state) == ["up"] * 4)
    cluster.remove(TASK_0)
    state = seen(url, lambda state: "left" in kinds(state) and len(state["tasks"]) == 3)
    assert state["program"]["pools"][0]["recoveries"] == 1 and x.sum().item() == 1280


def test_spilling_and_a_pool_of_one_task(tmp_path):
    with (
        fh.LocalCluster({"worker": 1}, memory_limit="32MiB", spill_dir=tmp_path) as cluster,
        fh.connect(cluster) as ctx,
    ):
        seen(url := ctx.dashboard(), lambda state: states(state) == ["up"])
        kept = [fh.full(1 << 20, float(n), device=ctx.pool()) + 1 for n in range(6)]
        ctx.sync()
        state = seen(url, lambda state: "spilled" in kinds(state) and state["tasks"][0]["held"] >= len(kept) << 23)
        assert state["tasks"][0]["limit"] == 32 << 20 and state["tasks"][0]["spilled"] >= 16 << 20
        assert state["program"]["pools"][0]["state"] == "exposed"


def test_asking_a_full_task_for_its_figures_gets_no_op_refused():
    with fh.LocalCluster({"worker": 1}, memory_limit="16MiB") as cluster, fh.connect(cluster) as ctx:
        one, stop = fh.ones(2, device=TASK_0), threading.Event()
        many = [one + 1 for _ in range(10_000)]  # So that counting takes longer than a thread's turn.

        def ask():
            while not stop.is_set():
                status = state_of(ctx).dialer.status(cluster.address(TASK_0), 20)
            return status

        asker = Background(ask)
        try:
            for device in [TASK_0, ctx.pool(tolerate=0, blocks=1)] * 8:
                x = None
                x = fh.ones(1 << 20, device=device)
                for count in (2, 3):
                    x += 1
                    x[1] = 0
                    assert x[0].item() == count
                x = None
                ctx.sync()
        finally:
            stop.set()
        assert asker.result().live_tensors > len(many)


def test_what_is_remembered_is_bounded(ctx, monkeypatch):
    book = journal.Journal()
    for site in range(1, 2 * journal.MAX_SITES + 1):
        book.note("down", "")
        book.note_time(site, 1)
        book.note_gather("sort", site, 1)
    assert (len(book.events), len(book.seconds), len(book.gathers)) == (
        journal.MAX_EVENTS,
        *[journal.MAX_SITES + 1] * 2,
    )
    assert sum(book.seconds.values()) == 2 * journal.MAX_SITES
    monkeypatch.setattr(board, "HISTORY_SECONDS", 0.5)
    first = seen(url := ctx.dashboard(), bool)["time"]
    assert seen(url, lambda state: state["time"] > first + 1)["history"]["time"][0] > first


def test_the_command_shows_a_cluster_without_a_context(shared_cluster, tmp_path):
    jobs = shared_cluster.spec.to_dict()
    (tmp_path / "token").write_text(shared_cluster.token)
    (tmp_path / "cluster.json").write_text(json.dumps({"worker": jobs["worker"], "other": jobs["ps"]}))
    command = [sys.executable, "-m", "farhand", "dashboard", "cluster.json", "--token-file", "token"]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            state = seen(process.stdout.readline().strip(), lambda state: state["tasks"][-1]["cpu"] is not None)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=20) == ("", "") and process.returncode == 0
    assert (state["title"], state["program"], states(state)) == ("cluster.json", None, ["mismatch", "up", "up", "up"])


def test_the_command_follows_a_folder_from_before_its_first_worker_and_secrets(tmp_path):
    (folder := tmp_path / "workers").mkdir(0o700)
    command = [sys.executable, "-m", "farhand", "dashboard", folder]
    with Joiners(folder) as joiners, subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            seen(url := process.stdout.readline().strip(), lambda state: state["tasks"] == [])
            worker = joiners.start()
            seen(url, lambda state: states(state) == ["up"])
            worker.end()
            state = seen(url, lambda state: "has ended" in (state["tasks"][0]["problem"] or ""))
            assert (states(state), kinds(state)) == (["down"], ["joined", "down"])
        finally:
            process.terminate()


def test_the_command_names_a_missing_file(tmp_path):
    done = run_python("-m", "farhand", "dashboard", "absent.json", cwd=tmp_path)
    assert (done.returncode, done.stdout) == (1, "") and "absent.json" in done.stderr and "Traceback" not in done.stderr


def test_nothing_of_it_is_imported_unasked_and_a_program_may_end_with_it_open():
    code = """if True:
        import sys, farhand as fh, farhand._cli.worker
        ctx = fh.connect(fh.LocalCluster({"worker": 1}))
        loaded = lambda: sorted({"farhand._dashboard", "xstatic"} & set(sys.modules))
        print(fh.ones(2, device=ctx.pool()).sum().item(), loaded(), bool(ctx.dashboard()), loaded())
    """
    done = run_python("-c", code)
    assert (done.stdout, done.stderr) == ("2.0 [] True ['farhand._dashboard', 'xstatic']\n", "")
