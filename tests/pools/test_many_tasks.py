"""What it costs for many tasks to talk, in rounds and in letters."""

import gc
import math
import threading
import weakref

import numpy as np
import pytest
from pools import thread_team
from pools.thread_team import Crew, Split, perform, same_bits

import farhand as fh
from farhand.cluster.transport.route import Route
from farhand.ops.layouts import Options
from farhand.worker.pool import layout, team
from farhand.worker.storage.memory import owner
from farhand.worker.transfers.mail import Mail
from farhand.worker.transfers.pulls import Pulls

from faults import MIB, choose_transport
from support import free_ports, wait_until

MOST = 70
SUMS = {
    "sum": {"axis": (0,), "keepdims": False, "dtype": None},
    "var": {"axis": None, "keepdims": False, "correction": 0},
    "argmax": {"axis": 0, "keepdims": False},
}


@pytest.fixture
def crew():
    with Crew(MOST) as crew:
        yield crew


@pytest.mark.parametrize("name", SUMS)
@pytest.mark.parametrize(("blocks", "rows"), [(64, 1000), (100, 1000), (37, 1000), (64, 11)])
def test_a_sum_has_the_same_bits_on_any_number_of_tasks(crew, name, blocks, rows):
    random = np.random.default_rng(0)
    data = (random.normal(size=(rows, 3)) * 10.0 ** random.integers(-3, 4, (rows, 3))).astype(np.float32)
    cuts = (0, *sorted(random.integers(0, rows + 1, blocks - 1).tolist()), rows)
    first, *others = (
        perform(crew, size, Options(blocks, 1 << 20, 0), name, [Split(data, 0, cuts)], SUMS[name])[1][0].array
        for size in (1, 2, 3, 4, 5, 7, 15, 16, 17, 33, 64, 65, MOST)
    )
    assert all(same_bits(first, other) for other in others)


@pytest.mark.parametrize("size", [2, 4, 5, 16, 17, 64, MOST])
def test_a_sum_takes_rounds_and_letters_by_the_logarithm_of_the_tasks(crew, monkeypatch, size):
    letters, plain = {rank: [] for rank in range(size)}, thread_team.Post.exchange

    def exchange(post, given, into=None):
        letters[post.rank].append(len(given))
        return plain(post, given)

    monkeypatch.setattr(thread_team.Post, "exchange", exchange)
    _, [total] = perform(crew, size, Options(128, 1 << 20, 0), "sum", [Split(np.ones((256, 2)), 0)], SUMS["sum"])
    assert total.array.tolist() == [256, 256]
    assert {len(rounds) for rounds in letters.values()} == {math.ceil(math.log2(size) / 2)}
    assert max(max(rounds) for rounds in letters.values()) <= 6


@pytest.fixture
def pool(monkeypatch):
    """Three workers in this process, as if on three hosts."""
    choose_transport(monkeypatch, "data port")
    jobs = {"worker": [f"127.0.0.1:{port}" for port in free_ports(3)]}
    servers = [fh.Server({"cluster": jobs, "task": {"type": "worker", "index": index}}) for index in range(3)]
    with servers[0], servers[1], servers[2], fh.connect(jobs, failure_timeout=100) as context:
        yield context.pool(blocks=3, tolerate=0)


def square(pool, side):
    return fh.reshape(fh.arange(side * side, device=pool), (side, side))


def test_large_letters_from_several_peers_are_pulled_at_once(pool, monkeypatch):
    x, everyone, plain = square(pool, 1500), threading.Barrier(6, timeout=20), Route.pull
    x[0, 0].item()

    def pull(*arguments, **options):
        everyone.wait()
        return plain(*arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Route, "pull", pull)
        turned = fh.resplit(x, 1)
        turned[0, 0].item()
    np.testing.assert_array_equal(turned.numpy(), np.arange(1500**2).reshape(1500, 1500))


def test_one_large_letter_that_cannot_be_had_fails_the_op_and_no_later_one(pool, monkeypatch):
    x, plain, refusals = square(pool, 1500), Route.pull, [MemoryError("planted")]
    x[0, 0].item()

    def pull(*arguments, **options):
        if threading.current_thread().name == "farhand-letter" and refusals:
            raise refusals.pop()
        return plain(*arguments, **options)

    monkeypatch.setattr(Route, "pull", pull)
    with pytest.raises(MemoryError, match="planted"):
        fh.resplit(x, 1).numpy(timeout=30)
    np.testing.assert_array_equal(fh.resplit(x, 1).numpy(timeout=30), np.arange(1500**2).reshape(1500, 1500))


@pytest.mark.parametrize("step", ["wait", "dial", "pull"])
def test_an_exchange_that_fails_lets_go_of_its_arrays_without_the_collector(pool, monkeypatch, step):
    monkeypatch.setattr(team, "ROUND_BYTES", MIB)
    x, results, everyone = square(pool, 1500), [], threading.Barrier(3, timeout=20)
    x[0, 0].item()

    def empty(*arguments, plain=team.Team.empty):
        results.append(weakref.ref(result := plain(*arguments)))
        everyone.wait()
        return result

    def refusal(*arguments):
        return fh.errors.ResourceExhaustedError("planted") if len(results) == 3 else None

    def pull(*arguments, **options):
        raise refusal()

    monkeypatch.setattr(team.Team, "empty", empty)
    if step == "wait":
        monkeypatch.setattr(Mail, "deliver", lambda *given, plain=Mail.deliver: len(results) == 3 or plain(*given))
        monkeypatch.setattr(Pulls, "obstacle", refusal)
    elif step == "dial":
        monkeypatch.setattr(Pulls, "_refusal", refusal)
    else:
        monkeypatch.setattr(Route, "pull", pull)
    gc.disable()
    try:
        with pytest.raises(MemoryError, match="planted"):
            fh.resplit(x, 1).numpy(timeout=30)
        wait_until(lambda: not any(result() is not None for result in results))
    finally:
        gc.enable()


def test_edge_rows_of_middling_size_are_pushed(pool, monkeypatch):
    x, pulls, plain = fh.ones((6, MIB // 16), device=pool), [], Route.pull
    x[0, 0].item()
    monkeypatch.setattr(Route, "pull", lambda *given, **options: (pulls.append(given), plain(*given, **options))[1])
    assert fh.sum(x[1:] + x[:-1]).item() == 10 * MIB // 16
    assert not pulls


TURNS = {
    "rows to columns": (lambda x: x, 1),
    "a transpose": (lambda x: x.T, 0),
    "uneven and reversed": (lambda x: x[1300:200:-1, ::-1], 1),
    "a task without rows": (lambda x: x[:900], 1),
    "short pieces": (lambda x: x[1:] - x[:-1], 1),
    "three axes": (lambda x: x.reshape(1500, 30, 50), 2),
    "other axes out of order": (lambda x: x.reshape(1500, 30, 50).swapaxes(1, 2), 1),
    "one column each": (lambda x: x.reshape(-1, 3), 1),
    "a task without columns": (lambda x: x.reshape(-1, 2), 1),
}


@pytest.mark.parametrize(("view", "axis"), TURNS.values(), ids=TURNS)
def test_a_change_of_axis_between_hosts_gives_the_same_values(pool, monkeypatch, view, axis):
    monkeypatch.setattr(team, "ROUND_BYTES", MIB)
    turned = fh.resplit(view(square(pool, 1500)), axis)
    np.testing.assert_array_equal(turned.numpy(), view(np.arange(1500**2).reshape(1500, 1500)))


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x.T])
def test_between_hosts_it_is_one_round_that_is_read_into_place(pool, monkeypatch, view):
    monkeypatch.setattr(team, "ROUND_BYTES", MIB)
    x, pulled, plain = view(square(pool, 1500)), [], Route.pull
    x[0, 0].item()

    def pull(*arguments, **options):
        delivery = plain(*arguments, **options)
        pulled.append({owner(item).nbytes for item in delivery.items})
        return delivery

    monkeypatch.setattr(Route, "pull", pull)
    fh.resplit(x, 1 - x.debug_info().axis)[0, 0].item()
    assert pulled == [{x.size * 8 // 3}] * 6


def test_strips_that_are_read_into_the_wrong_place_are_put_right(pool, monkeypatch):
    monkeypatch.setattr(team, "ROUND_BYTES", MIB)
    monkeypatch.setattr(layout, "_other_way", lambda team, x: layout._streamed)
    turned = fh.resplit(square(pool, 1500).reshape(1500, 30, 50).swapaxes(1, 2), 1)
    np.testing.assert_array_equal(turned.numpy(), np.arange(1500**2).reshape(1500, 30, 50).swapaxes(1, 2))
