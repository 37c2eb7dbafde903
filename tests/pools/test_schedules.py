"""The recovery state machine, without processes. `make soak` tries 100,000 schedules."""

from unittest.mock import Mock

import pytest

from farhand.client.pool.recovery import rebuild
from farhand.client.pool.recovery.log import Fact, Kind, Step
from farhand.client.pool.recovery.machine import Machine
from farhand.client.pool.recovery.roster import Roster, Status, Task, holders
from farhand.protos.pools import Progress

from schedules.run import World


def play(seeds):
    worlds = list(map(World, seeds))
    for world in worlds:
        world.play()
    return sum(world.recoveries for world in worlds)


def test_every_order_of_events_gives_the_right_values(effort):
    assert play(range(500 * effort)) > 500


def test_tasks_that_give_notice_cost_nothing_in_any_order_of_events(effort):
    worlds = [World(seed, notices=True) for seed in range(300 * effort)]
    for world in worlds:
        world.play()
    assert sum(world.departures for world in worlds if world.is_gentle and not world.tolerate) > 10


def test_a_handover_that_copies_nothing_is_caught(monkeypatch):
    monkeypatch.setattr(Roster, "heirs", lambda self, members: [[] for _ in members])
    with pytest.raises(AssertionError):
        test_tasks_that_give_notice_cost_nothing_in_any_order_of_events(1)


@pytest.mark.parametrize("seed", [13059, 29306, 30970, 39309])
def test_rare_orders_of_events(seed):
    """A failure on one task alone whose step has left the log, and a second loss amid keeps that were cut short."""
    assert play([seed]) > 0


def test_a_replay_that_leaves_out_an_update_is_caught(monkeypatch):
    in_order = rebuild._in_order
    monkeypatch.setattr(
        rebuild,
        "_in_order",
        lambda kept, steps, size: in_order(kept, [x for x in steps if not x.work or not x.work.is_update], size),
    )
    with pytest.raises(AssertionError, match="wrong value"):
        play(range(500))


def test_a_replay_that_forgets_a_failure_is_caught(monkeypatch):
    monkeypatch.setattr(Machine, "hear_failure", lambda *arguments: None)
    with pytest.raises(AssertionError, match=r"had been seen|a failure turned into a value"):
        play(range(2000))


def machine_with_a_gigabyte(guessed_seconds):
    machine = Machine(Mock(), 1)
    machine.observe({0: Task(Status.UP), 1: Task(Status.UP)})
    machine.advance()
    machine.hear_stock(1, {0: (0, {}), 1: (0, {})})
    machine.confirm(machine.window.last_mark, [Progress(0, 0, 0)])
    machine.add(Step("", "sort", 0, [], [Fact(1, 10**9, True, False, "sort", 0)], cost=guessed_seconds))
    return machine


@pytest.mark.parametrize(("seconds", "snapshots"), [(5, 0), (50, 1)])
def test_snapshots_go_by_measured_time_however_wild_the_guess(seconds, snapshots):
    machine = machine_with_a_gigabyte(1000)
    machine.snapshot_if_due()
    assert machine.snapshots == 0
    machine.confirm(machine.mark(), [Progress(seconds, 0, 0)])
    machine.snapshot_if_due()
    assert machine.snapshots == snapshots


@pytest.mark.parametrize(("seconds", "snapshots"), [(5, 0), (50, 1)])
def test_a_view_whose_base_was_dropped_is_as_dear_to_copy_as_any_value(seconds, snapshots):
    machine = machine_with_a_gigabyte(1)
    machine.add(Step("", "transpose", 0, [1], [Fact(2, 10**9, True, False, "transpose", 0)], kind=Kind.CHEAP))
    machine.free(1)
    machine.confirm(machine.mark(), [Progress(seconds, 0, 0)])
    machine.snapshot_if_due()
    assert machine.snapshots == snapshots


def test_a_recovery_names_a_task_that_was_lost_between_two_teams():
    machine = Machine(orders := Mock(), 2)
    for attempt, dead in enumerate(([], [2], [1, 2]), 1):
        machine.observe({serial: Task(Status.DEAD if serial in dead else Status.UP) for serial in range(3)})
        machine.advance()
        if dead != [2]:
            machine.hear_stock(attempt, {serial: (0, {}) for serial in machine.roster.chosen})
            machine.confirm(machine.window.last_mark, [Progress(0, 0, 0)])
    assert list(orders.changed.call_args.args[0].missing) == [2, 1]


@pytest.mark.parametrize("hosts", ["aabb", "abab", "aaab", "aabbcc", "abc", "aaaa", "ab"])
@pytest.mark.parametrize("copies", [1, 2])
def test_second_copies_go_to_other_hosts_where_there_are_any(hosts, copies):
    found = holders(tuple(hosts), copies)
    for rank, ranks in enumerate(found):
        assert len({rank, *ranks}) == min(copies + 1, len(hosts))
        assert len({hosts[other] for other in (rank, *ranks)}) == min(copies + 1, len(set(hosts)))
    if hosts != "aaab":
        loads = [sum(rank in ranks for ranks in found) for rank in range(len(hosts))]
        assert max(loads) - min(loads) <= 2 * (copies - 1)
