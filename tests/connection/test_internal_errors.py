"""A bug in one of farhand's own threads is an InternalError at once, and no worker is blamed for it."""

import contextlib

import numpy as np
import pytest

import farhand as fh
from farhand.client.connection.link import Link
from farhand.client.connection.sender import Sender
from farhand.client.pool.driver import Driver
from farhand.cluster.transport.channels import Patience
from farhand.cluster.transport.route import Route
from farhand.worker.sessions.runner import Runner
from farhand.worker.sessions.session import Session
from farhand.worker.transfers import offers

from support import TASK_0, TASK_1, free_ports, wait_until

PATIENCE = 20  # Far below the failure timeout, so that no timeout can stand in for the report.


@pytest.fixture(params=["1", "0"], ids=["local stream", "gRPC"])
def context(request, monkeypatch):
    """Its two workers are in this process, so that their threads can be broken too."""
    monkeypatch.setenv("FARHAND_SHARED_MEMORY", request.param)
    jobs = {"worker": [f"127.0.0.1:{port}" for port in free_ports(2)]}
    with contextlib.ExitStack() as stack:
        for index in range(2):
            stack.enter_context(fh.Server({"cluster": jobs, "task": {"type": "worker", "index": index}}))
        yield stack.enter_context(fh.connect(jobs, failure_timeout=100))


def broken(*arguments, **options):
    raise ZeroDivisionError("planted")


def check_report(x):
    with pytest.raises(fh.errors.InternalError, match=r"a bug in farhand.*ZeroDivisionError: planted") as caught:
        x.numpy(timeout=PATIENCE)
    assert caught.value.task is None


def works():
    with contextlib.suppress(fh.errors.InternalError):
        return fh.ones(2, device=TASK_0).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("owner", "method"),
    [(Sender, "_encode"), (Link, "_absorb"), (Runner, "_bundle"), (Session, "_hand_over")],
    ids=["sender", "link", "executor", "event loop"],
)
def test_a_bug_ends_the_session_and_the_context_goes_on(context, monkeypatch, owner, method):
    x, elsewhere = fh.ones(1 << 18, device=TASK_0), fh.ones(2, device=TASK_1)
    context.sync()
    spared = [other := context._inside.link(TASK_1), other._sender]
    with monkeypatch.context() as patch:
        plain = getattr(owner, method)
        patch.setattr(owner, method, lambda self, *rest: (plain if self in spared else broken)(self, *rest))
        if owner is Session:
            x.to_device(TASK_1)
        check_report(x)
    check_report(x)
    wait_until(works)
    assert context.stats(TASK_0).live_bytes == 0
    assert elsewhere.tolist() == [1, 1]


@pytest.mark.parametrize(("owner", "name"), [(Route, "pull"), (offers, "serve")], ids=["download", "worker's call"])
def test_a_bug_in_a_download_fails_only_that_read(context, monkeypatch, owner, name):
    x = fh.ones(1 << 18, device=TASK_0)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, broken)
        check_report(x)
    np.testing.assert_array_equal(x.numpy(), 1)


def test_a_bug_in_a_copy_fails_only_that_copy(context, monkeypatch):
    x = fh.ones(1 << 18, device=TASK_0)
    with monkeypatch.context() as patch:
        patch.setattr(Route, "pull", broken)
        check_report(fh.sum(x.to_device(TASK_1)))
    assert fh.sum(x.to_device(TASK_1)).item() == x.size


def test_a_bug_in_the_handling_of_faults_ends_every_wait(context, monkeypatch):
    x = fh.ones(2, device=TASK_0)
    context.sync()
    monkeypatch.setattr(Patience, "exhausted", broken)
    link = context._inside.link(TASK_0)
    link.cut()
    link.thread.join(PATIENCE)
    check_report(x)
    with pytest.raises(fh.errors.InternalError, match="planted"):
        fh.ones(2, device=TASK_0)


def test_a_bug_in_the_coordinator_fails_its_waiting_steps(context, monkeypatch):
    coordinator = fh.distribute.Coordinator(context)
    with monkeypatch.context() as patch:
        patch.setattr(fh.distribute.Coordinator, "_workers", broken)
        with pytest.raises(fh.errors.InternalError, match="planted"):
            coordinator.schedule(lambda: 1).result(PATIENCE)
    assert coordinator.schedule(lambda: 2).result(PATIENCE) == 2


def test_a_bug_in_a_pools_thread_ends_the_wait_that_it_was_taking_in(context, monkeypatch):
    pool = context.pool()
    pool.settle()
    monkeypatch.setattr(Driver, "_reach", broken)
    with pytest.raises(fh.errors.InternalError, match="planted"):
        pool.settle(timeout=PATIENCE)
