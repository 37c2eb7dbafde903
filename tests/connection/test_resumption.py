"""A broken connection to a living task loses nothing and repeats nothing, for as long as the lease lasts."""

import random
import time

import numpy as np
import pytest

import farhand as fh
from farhand.cluster.transport.channels import Dialer
from farhand.errors import StaleHandleError, UnavailableError

from faults import FAILURE_TIMEOUT, MIB, Background, Gate, Valve, connect, gated_cluster, ramp, within
from support import MM, TASK_0, TASK_1, M, wait_until

LARGE = ramp(48 * MIB)


@pytest.fixture(scope="module", params=["1", "0"], ids=["data port", "grpc"])
def workers(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FARHAND_DIRECT_TCP", request.param)
        with gated_cluster(2) as cluster:
            yield cluster


@pytest.fixture
def proxy(workers):
    with Valve(workers.address(TASK_0)) as valve:
        yield valve


@pytest.fixture
def proxied(workers, proxy):
    """A context in which everyone reaches task 0 through the proxy."""
    with connect(workers, {TASK_0: proxy}, failure_timeout=10) as ctx:
        yield ctx


class PeerLink:
    """A proxy for each task, since a small value is pushed to its destination and any other pulled from its source."""

    def __init__(self, proxies):
        self.proxies = proxies

    @property
    def passed(self):
        return sum(proxy.passed for proxy in self.proxies.values())

    def each(self, fault):
        for proxy in self.proxies.values():
            fault(proxy)


@pytest.fixture
def peer_link(workers, monkeypatch):
    """Proxies that only the workers use: the context names them, but this process dials past them."""
    with Valve(workers.address(TASK_0)) as first, Valve(workers.address(TASK_1)) as second:
        real, direct = Dialer.open, {first.address: workers.address(TASK_0), second.address: workers.address(TASK_1)}
        monkeypatch.setattr(Dialer, "open", lambda self, to, **options: real(self, direct.get(to, to), **options))
        yield PeerLink({TASK_0: first, TASK_1: second})


def test_ten_thousand_updates_each_apply_once_through_random_cuts(proxied, proxy):
    chance = random.Random(0)
    total = fh.Variable(0, device=TASK_0)
    cuts, readings = set(chance.sample(range(10_000), 40)), {}
    for step in range(10_000):
        total.assign_add(1)
        if step in cuts:
            # Cutting only once bytes have moved gives each new connection something to lose.
            readings[step + 1], passed = total.read(), proxy.passed
            wait_until(lambda passed=passed: proxy.passed > passed + 500)
            proxy.cut()
    assert total.item() == 10_000
    assert {count: int(value) for count, value in fh.fetch(readings).items()} == {count: count for count in readings}


def test_an_update_that_ran_but_was_never_acknowledged_is_not_repeated(workers, proxy, tmp_path):
    with connect(workers) as watcher, Gate(tmp_path) as gate:
        seen = fh.Variable(0, device=TASK_0, shared_name="unacknowledged")
        with connect(workers, {TASK_0: proxy}, failure_timeout=60):
            total = fh.Variable(0, device=TASK_0, shared_name="unacknowledged")
            one, passed = gate.hold(fh.asarray(1, device=TASK_0)), proxy.passed
            total.assign_add(one)
            wait = Background(total.item).blocked()
            wait_until(lambda: proxy.passed > passed + 40)
            proxy.blackhole()
            gate.open()
            wait_until(lambda: seen.item() == 1)
            proxy.cut()
            proxy.heal()
            assert wait.result() == 1
            assert total.item() == 1
        seen.destroy()
        watcher.sync()


@pytest.mark.parametrize("transfer", ["upload", "fetch", "copy"])
def test_a_large_transfer_gets_through_a_link_that_never_stays_up_for_all_of_it(proxied, proxy, transfer):
    source = fh.arange(LARGE.size, device=TASK_0)
    move = {
        "upload": lambda: bool(fh.all(fh.asarray(LARGE, device=TASK_0) == source)),
        "fetch": lambda: np.array_equal(source.numpy(), LARGE),
        "copy": lambda: np.array_equal(source.to_device(TASK_1).numpy(), LARGE),
    }[transfer]
    proxy.shut_after(LARGE.nbytes // 3)
    wait, cuts = Background(move), 0
    while wait_until(lambda: proxy.shut.is_set() or not wait.is_alive()) and wait.is_alive():
        proxy.cut()
        cuts += 1
        assert cuts < 30, "it makes no progress"
        proxy.shut_after(LARGE.nbytes // 3)
        proxy.heal()
    proxy.heal()
    assert wait.result()
    assert cuts >= 2


@pytest.mark.parametrize("size", [1, 40_000], ids=["pushed", "pulled"])
def test_copies_each_arrive_once_through_random_cuts_of_the_peer_link(workers, peer_link, size):
    chance = random.Random(size)
    with connect(workers, peer_link.proxies, failure_timeout=10) as ctx:
        ones, total = fh.ones(size, device=TASK_0), fh.Variable(np.zeros(size), device=TASK_1)
        for first in range(0, 200, 20):
            passed = peer_link.passed
            for step in range(first, first + 20):
                total.assign_add((ones * step).to_device(TASK_1))
            mark, deadline = passed + chance.randrange(1, 20 * ones.size * 8), time.monotonic() + 20
            while peer_link.passed < mark:  # Polled closely, or the copies would all be through.
                assert time.monotonic() < deadline
                time.sleep(0.0002)
            peer_link.each(Valve.cut)
        ctx.sync()
        assert np.array_equal(total.numpy(), np.full(size, sum(range(200))))


def test_a_silent_peer_link_fails_its_copies_in_time_and_nothing_else(workers, peer_link):
    with connect(workers, peer_link.proxies) as ctx:
        x, large = fh.asarray(M, device=TASK_0), fh.arange(MIB, device=TASK_0)
        assert (x @ x).to_device(TASK_1).tolist() == MM
        peer_link.each(Valve.blackhole)
        with within(FAILURE_TIMEOUT):
            copies = [tensor.to_device(TASK_1) for tensor in (x, large, *(x + step for step in range(8)))]
            for copy in copies:
                with pytest.raises(UnavailableError) as raised:
                    (copy + 1).numpy()
                assert TASK_0 in str(raised.value) and TASK_1 in str(raised.value)
        assert ctx.is_alive(TASK_0) and ctx.is_alive(TASK_1)
        assert (x @ x).tolist() == (fh.asarray(M, device=TASK_1) @ M).tolist() == MM
        peer_link.each(Valve.heal)
        assert (x.to_device(TASK_1) @ M).tolist() == MM
        assert np.array_equal(large.to_device(TASK_1).numpy(), np.arange(MIB))


def test_a_slow_link_is_not_a_fault(proxied, proxy):
    x = fh.asarray(M, device=TASK_0)
    proxy.delay(0.2)
    start = time.monotonic()
    assert (x @ x).tolist() == MM
    assert time.monotonic() - start >= 0.4
    proxy.heal()


def test_a_task_that_is_cut_off_is_reported_in_time_and_resumes_once_the_link_heals(workers, proxy):
    with connect(workers, {TASK_0: proxy}) as ctx:
        x, total = fh.asarray(M, device=TASK_0), fh.Variable(0, device=TASK_0)
        ctx.sync()
        proxy.blackhole()
        product = x @ x
        total.assign_add(1)
        with within(FAILURE_TIMEOUT), pytest.raises(UnavailableError, match=TASK_0):
            product.numpy()
        proxy.heal()
        wait_until(lambda: ctx.is_alive(TASK_0))
        assert (product.tolist(), total.item()) == (MM, 1)


def test_an_expired_lease_makes_handles_stale_says_so_and_replays_nothing(workers, proxy):
    with connect(workers) as watcher:
        seen = fh.Variable(0, device=TASK_0, shared_name="leased")
        before = watcher.stats(TASK_0).live_bytes
        with connect(workers, {TASK_0: proxy}, lease=0.3) as ctx:
            kept, lost = fh.asarray(M, device=TASK_1), fh.ones(MIB, device=TASK_0)
            total = fh.Variable(0, device=TASK_0, shared_name="leased")
            total.assign_add(1)
            ctx.sync()
            assert watcher.stats(TASK_0).live_bytes >= 8 * MIB

            proxy.blackhole()
            total.assign_add(100)
            proxy.cut()
            wait_until(lambda: watcher.stats(TASK_0).live_bytes <= before)
            proxy.heal()
            wait_until(lambda: ctx.is_alive(TASK_0))

            with pytest.raises(StaleHandleError, match=r"lease .*expired.*outcome is unknown"):
                ctx.sync()
            for use in (lost.numpy, total.numpy):
                with pytest.raises(StaleHandleError, match=r"lease .*expired") as raised:
                    use()
                assert "restarted" not in str(raised.value)
            assert (kept.to_device(TASK_0) @ M).tolist() == MM
            assert fh.Variable(0, device=TASK_0, shared_name="leased").item() == 1
        seen.destroy()
