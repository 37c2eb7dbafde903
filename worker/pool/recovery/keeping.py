"""Moves values between a team's stores and its shelves."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops import layouts
from farhand.ops.dtypes import detached
from farhand.protos import encoding, forms, pools
from farhand.protos.errors import Failure, ResourceExhaustedError, TaskLostError
from farhand.protos.instructions import Keep
from farhand.protos.pools import BROKEN, Holding
from farhand.worker.pool.part import Part, Piece, cut
from farhand.worker.pool.recovery import frozen
from farhand.worker.pool.recovery.frozen import Frozen
from farhand.worker.pool.recovery.shelf import Entry, Item, Rows, Shelf
from farhand.worker.pool.team import Team
from farhand.worker.storage import variables

Letter = tuple[Any, Sequence[NDArray[Any]]]  # Plain data, and arrays.
_DROPPED = Failure(
    "StaleHandleError", "the pool lost a task, and had dropped this value's second copy for lack of memory"
)


def salvage(team: Team, shelf: Shelf, keep: int, handles: Sequence[int], heals: bool) -> None:
    """Shelves this task's share of each value that the loss of a task has not touched."""
    for handle in handles:
        with contextlib.suppress(MemoryError):
            value = team.store.get(handle)
            entry = _entry(team, value)
            if BROKEN not in entry.frozen.failures and (heals or _is_sound(value, entry.frozen)):
                entry.firm = True
                shelf.put((keep, handle), entry)


def _is_sound(value: Any, held: Frozen) -> bool:
    """For a team that does not break, in which a loss fails ops."""
    if type(value) is variables.Handle and value.cell.ended.startswith(variables.HALF_UPDATED):
        return False
    return not any(isinstance(failure.error(), TaskLostError) for failure in held.failures)


def keep(team: Team, shelf: Shelf, order: Keep) -> None:
    """Nobody returns before every task has its copies. It raises on all if one has no room for them."""
    entries = [_entry(team, team.store.get(handle)) for handle in order.handles]
    lots = pools.lots(order.holders) if order.is_handover else [[rank] for rank in range(team.size)]
    for handle, entry in zip(order.handles, entries, strict=True):
        if order.is_handover:
            entry.rows = _dealt(entry, entry.rows[team.rank], lots[team.rank])
            entry.size, entry.firm = sum(map(len, lots)), True
        shelf.put((order.keep, handle), entry)
    # For each rank, the lot that each of its holders gets.
    gifts = [dict(zip(theirs, itertools.cycle(own))) for theirs, own in zip(order.holders, lots, strict=True)]
    parcels = {lot: _parcel(entries, lot) for lot in lots[team.rank]}
    sizes = {lot: encoding.nbytes(arrays) for lot, (_, arrays) in parcels.items()}
    failed = [(index, x.frozen.details) for index, x in enumerate(entries) if x.frozen.needs == pools.FAILURE]
    is_split = any(entry.frozen.needs == pools.EVERY_RANK for entry in entries)
    heard = _tell_all(team, (failed, is_split, list(sizes.values()), team.memory.room))
    for index, failure in reversed([pair for theirs in heard for pair in theirs[0]]):
        shelf.put((order.keep, order.handles[index]), _entry(team, failure))
    team.store.task.faults.during("snapshot")
    if not any(theirs[1] for theirs in heard):
        return
    incoming = [0] * team.size
    for holders, theirs in zip(order.holders, heard, strict=True):
        for holder, nbytes in zip(holders, itertools.cycle(theirs[2])):
            incoming[holder] += nbytes
    rooms = [theirs[3] for theirs in heard]
    if order.is_handover:  # Unlike second copies, these rows are the program's own.
        if incoming[team.rank]:
            team.memory.shed_for(incoming[team.rank])
        rooms = _tell_all(team, team.memory.room)
    if any(nbytes > max(room, 0) for nbytes, room in zip(incoming, rooms, strict=True)):
        raise ResourceExhaustedError("a task has no room for second copies")
    givers = [rank for rank, holders in enumerate(order.holders) if team.rank in holders]
    letters: dict[int, Letter] = dict.fromkeys(givers, ((), ()))
    letters |= {holder: parcels[lot] for holder, lot in gifts[team.rank].items()}
    received = _swap(team, letters)
    for rank in givers:
        copies: list[Rows] = [[] for _ in entries]
        for (index, leaf, start), array in zip(*received[rank], strict=True):
            copies[index].append((leaf, (start, team.keep(array))))
        for entry, copy in zip(entries, copies, strict=True):
            entry.rows[gifts[rank][team.rank]] = copy
    team.all_gather(())


def _dealt(entry: Entry, rows: Rows, lots: Sequence[int]) -> dict[int, Rows]:
    """An equal run of each piece for every lot."""
    dealt: dict[int, Rows] = {lot: [] for lot in lots}
    for leaf, (start, array) in rows:
        axis = entry.frozen.leaves[leaf].axis
        runs = itertools.pairwise(layouts.even_cuts(length := array.shape[axis], len(lots)))
        for lot, (first, last) in zip(lots, runs, strict=True):
            if first < last:
                run = array if last - first == length else cut(array, axis, first, last)
                dealt[lot].append((leaf, (start + first, run)))
    return dealt


def _parcel(entries: Sequence[Entry], lot: int) -> Letter:
    rows = [(index, *row) for index, entry in enumerate(entries) for row in entry.rows[lot]]
    return [(index, leaf, start) for index, leaf, (start, _) in rows], [array for _, _, (_, array) in rows]


def restore(team: Team, shelf: Shelf, items: Sequence[Item]) -> None:
    entries = [shelf.get(item) for item in items]
    heard = _tell_all(team, [entry and tuple(entry.holding) for entry in entries])
    stocks = [[theirs[index] and Holding(*theirs[index]) for theirs in heard] for index in range(len(items))]
    letters: dict[int, tuple[list[Any], list[NDArray[Any]]]] = {rank: ([], []) for rank in range(team.size)}
    for index, (entry, stock) in enumerate(zip(entries, stocks, strict=True)):
        if entry is not None and pools.suffices(stock):
            _offer(team, index, entry, stock, letters)
    values = [None if entry is None else entry.frozen for entry in entries]
    pieces: dict[tuple[int, int], list[Piece]] = {}
    for notes, given in _swap(team, letters).values():
        arrays = iter(given)
        for index, leaf, detail in notes:
            if leaf is None:
                values[index] = frozen.described(detail[0], [next(arrays) for _ in range(detail[1])])
            else:
                pieces.setdefault((index, leaf), []).append((detail, next(arrays)))
    for index, ((_, handle), value, entry) in enumerate(zip(items, values, entries, strict=True)):
        if pools.suffices(stocks[index]):
            kind, details, leaves = (
                value if value and (value.needs != pools.FIRST_RANK or not team.rank) else frozen.NO_OBJECT
            )
            leaves = [_placed(team, x, pieces.pop((index, leaf), [])) for leaf, x in enumerate(leaves)]
            team.store.put(handle, frozen.thaw(Frozen(kind, details, leaves), team.owner))
        else:
            team.store.put(handle, _DROPPED)
        if entry is not None:
            entry.firm = False


def _offer(team: Team, index: int, entry: Entry, stock: Sequence[Holding | None], letters: Mapping[int, Any]) -> None:
    """Adds to the letters what this task has to give of one value. Every task works out the same givers."""
    holders = {rank: holding for rank, holding in enumerate(stock) if holding is not None}
    failed = [rank for rank, holding in holders.items() if holding.needs == pools.FAILURE]
    if team.rank == min(failed or holders) and entry.frozen.needs != pools.FIRST_RANK:
        description, wholes = frozen.describe(entry.frozen)
        for rank in range(team.size):
            if failed or rank not in holders:
                letters[rank][0].append((index, None, (description, len(wholes))))
                letters[rank][1].extend(wholes)
    for old, rows in () if failed else entry.rows.items():
        having = [rank for rank, holding in holders.items() if old in holding.ranks]
        for leaf, (start, array) in rows:
            part = entry.frozen.leaves[leaf]
            for rank, span in enumerate(team.spans(part.cuts)):
                common = layouts.overlap(span, (start, start + array.shape[part.axis]))
                if common and team.rank == (rank if rank in having else having[0]):
                    is_all = common[1] - common[0] == array.shape[part.axis]
                    letters[rank][0].append((index, leaf, common[0]))
                    letters[rank][1].append(
                        array if is_all else cut(array, part.axis, common[0] - start, common[1] - start)
                    )


def _placed(team: Team, leaf: Any, pieces: list[Piece]) -> Any:
    if type(leaf) is not Part:
        return team.memory.track(leaf)

    def own(array: NDArray[Any]) -> NDArray[Any]:
        return team.keep(detached(array) if team.memory.can_take(forms.stored_bytes(array)) else array)

    pieces.sort(key=lambda piece: piece[0])
    return Part(leaf.shape, leaf.dtype, leaf.axis, leaf.cuts, [(start, own(array)) for start, array in pieces])


def _entry(team: Team, value: Any) -> Entry:
    held = frozen.freeze(value)
    rows = [(leaf, piece) for leaf, x in enumerate(held.leaves) if type(x) is Part for piece in x.pieces]
    return Entry(held, team.size, {team.rank: rows})


def _swap(team: Team, letters: Mapping[int, Letter]) -> dict[int, Letter]:
    sent = {rank: [np.frombuffer(encoding.pack(notes), np.uint8), *arrays] for rank, (notes, arrays) in letters.items()}
    return {rank: (encoding.unpack(arrays[0].data), arrays[1:]) for rank, arrays in team.swap(sent).items()}


def _tell_all(team: Team, notes: Any) -> list[Any]:
    heard = _swap(team, dict.fromkeys(range(team.size), (notes, ())))
    return [heard[rank][0] for rank in range(team.size)]
