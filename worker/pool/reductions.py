"""Ops that combine blocks. The order in which they do depends on the blocks alone, and not on who holds them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from farhand.ops.extended import missing, missing_summaries
from farhand.ops.extended.missing_summaries import Summary, squared, wide
from farhand.ops.layouts import Cuts
from farhand.ops.rules import many_axes
from farhand.worker.fusion import tiling
from farhand.worker.fusion.node import Kind, Node
from farhand.worker.fusion.tiling import Tile
from farhand.worker.pool import butterfly
from farhand.worker.pool.blockwise import Reader, reader
from farhand.worker.pool.fused import stages
from farhand.worker.pool.jobs import Job, Owed, algorithm
from farhand.worker.pool.part import Part, cut, resized
from farhand.worker.pool.team import Team

Combine = Callable[[Any, Any], Any]
_Targets = Sequence[tuple[NDArray[Any], int, int]]  # For each block, where its result goes, and its start and stop.
_NARROW = 64  # NumPy is slow to add rows that are shorter than this, so then so many are laid side by side.
_COMBINERS: dict[str, np.ufunc] = {
    "min": np.minimum,
    "max": np.maximum,
    "all": np.logical_and,
    "any": np.logical_or,
    "prod": np.multiply,
}


class Tree:
    """A binary tree over the blocks' numbers, filled from the left. None stands for blocks that are all empty."""

    def __init__(self, combine: Combine) -> None:
        self._combine = combine
        self.nodes: list[tuple[int, int, Any]] = []  # First block, count of blocks, and value.

    def add(self, first: int, count: int, value: Any) -> None:
        nodes = self.nodes
        while nodes and nodes[-1][1] == count and nodes[-1][0] % (2 * count) == 0:
            first, _, left = nodes.pop()
            count, value = 2 * count, self._joined(left, value)
        nodes.append((first, count, value))

    def total(self) -> Any:
        value = None
        for _, _, left in reversed(self.nodes):
            value = self._joined(left, value)
        return value

    def _joined(self, left: Any, right: Any) -> Any:
        return right if left is None else left if right is None else self._combine(left, right)


def own_nodes(team: Team, cuts: Cuts, leaf: Callable[[int, int], Any], combine: Combine, nbytes: int) -> list[Any]:
    """The values of the largest subtrees within this task's blocks, for an operand of so many bytes."""
    tree = Tree(combine)
    leaves = team.each(leaf, team.own_blocks(cuts), alone=nbytes < tiling.RUN_BYTES)
    for block in team.blocks:
        tree.add(block, 1, next(leaves) if cuts[block] < cuts[block + 1] else None)
    return [value for _, _, value in tree.nodes if value is not None]


def summed_nodes(team: Team, terms: NDArray[Any]) -> list[Summary]:
    """`own_nodes` for a sum with a term for each of this task's blocks, a level of the tree at a time."""
    nodes: list[Summary] = []
    for first, count in _subtrees(team.blocks.start, team.blocks.stop):
        level = terms[first - team.blocks.start :][:count]
        while len(level) > 1:
            level = level[::2] + level[1::2]
        nodes.append((level[0],))
    return nodes


def root(team: Team, cuts: Cuts, nodes: Sequence[Sequence[Any]], combine: Combine) -> Any:
    """The value of the whole tree, from each task's `own_nodes`."""
    return _tree_of(team, cuts, [(range(rank, rank + 1), values) for rank, values in enumerate(nodes)], combine).total()


def _tree_of(team: Team, cuts: Cuts, runs: Iterable[tuple[range, Iterable[Any]]], combine: Combine) -> Tree:
    """From adjacent runs of ranks, each with the values of its largest subtrees that have rows."""
    tree = Tree(combine)
    for ranks, given in runs:
        values = iter(given)
        for first, count in _subtrees(team.firsts[ranks.start], team.firsts[ranks.stop]):
            tree.add(first, count, next(values) if cuts[first] < cuts[first + count] else None)
    return tree


@functools.lru_cache(maxsize=1024)
def _subtrees(first: int, end: int) -> tuple[tuple[int, int], ...]:
    """The first block and the count of blocks of each of the largest subtrees in that range."""
    if first == end:
        return ()
    count = min(first & -first or end, 1 << (end - first).bit_length() - 1)
    return (first, count), *_subtrees(first + count, end)


def combined(
    job: Job, cuts: Cuts, leaf: Callable[[int, int], Summary], combine: Combine, finish: Callable[..., Any]
) -> Any:
    """The op's result, from a summary of each block: some arrays that have the result's shape, or no axes.

    A task gets only the rows of the summaries that it needs for its own rows of the result. Some block must have rows.
    """
    nbytes = 0 if job.op.plugin else max([getattr(x, "nbytes", 0) for x in job.operands])
    return from_nodes(job, cuts, own_nodes(job.team, cuts, leaf, combine, nbytes), combine, finish)


def from_nodes(job: Job, cuts: Cuts, nodes: list[Summary], combine: Combine, finish: Callable[..., Any]) -> Any:
    """The same, from this task's `own_nodes`."""
    team, result, axis = job.team, job.result, job.plan.results[0]
    flat = [np.asarray(array) for node in nodes for array in node]

    def summaries(ranks: range, arrays: Summary) -> list[Summary]:
        subtrees = _subtrees(team.firsts[ranks.start], team.firsts[ranks.stop])
        count = sum(cuts[a] < cuts[a + n] for a, n in subtrees)
        width = len(arrays) // max(1, count)
        return [arrays[at * width : (at + 1) * width] for at in range(count)]

    def merged(heard: butterfly.Heard) -> Tree:
        return _tree_of(team, cuts, [(ranks, summaries(ranks, arrays)) for ranks, arrays in heard], combine)

    def merged_nodes(heard: butterfly.Heard) -> Summary:
        return [np.asarray(x) for _, _, node in merged(heard).nodes if node is not None for x in node]

    if axis is None:
        received = butterfly.spread(team, flat, merged_nodes)
    else:
        spans = team.spans(out := team.default_cuts(result.shape[axis]))
        rows = team.all_to_all([[cut(x, axis, *span) if x.ndim else x for x in flat] for span in spans])
        received = [(range(rank, rank + 1), arrays) for rank, arrays in enumerate(rows)]
    del flat

    def total() -> NDArray[Any]:
        return np.asarray(finish(*merged(received).total())).astype(result.dtype, copy=False)

    if axis is None:
        return team.agreed(total)[0]
    return Part(result.shape, result.dtype, axis, out, [(spans[team.rank][0], team.keep(total()))])


def pairwise(function: np.ufunc) -> Combine:
    return lambda left, right: (function(left[0], right[0]),)


class _Blocks:
    """The fold of a reduction. It gets a tree of granules for each block that has rows."""

    def __init__(self, first: int, combine: Combine) -> None:
        self._first, self._combine = first, combine
        self.restart()

    def restart(self) -> None:
        self._tree, self._next = Tree(self._combine), self._first

    def add(self, found: list[Any]) -> None:
        for block, granules in found:
            self._reach(block)
            self._tree.add(block, 1, granules.total())
            self._next = block + 1

    def nodes(self, end: int) -> list[Summary]:
        """As `own_nodes` gives them."""
        self._reach(end)
        nodes, self._tree.nodes = self._tree.nodes, []
        return [value for _, _, value in nodes if value is not None]

    def _reach(self, block: int) -> None:
        for empty in range(self._next, block):
            self._tree.add(empty, 1, None)


def _in_tiles(
    job: Job, summarize: Callable[[Any, int], Summary], combine: Combine, finish: Callable[..., Any], least: int = 32
) -> Owed:
    """`combined`, for `summarize(rows, first row's number)` on the one operand. What it sets aside stays small.

    With fewer than `least` rows, combining two summaries would cost about as much as making them.
    """
    team, [x], known = job.team, job.operands, job.call.operands[0]
    cuts, axis, order = x.cuts, x.axis, tiling.order_of(known)
    rows, fold = stages.granule(known, axis, least), _Blocks(team.blocks.start, combine)
    blocks = {cuts[block]: block for block in team.blocks}  # The last to begin at a row is the one that has it.

    def kernel(tile: Tile, found: list[Any], array: NDArray[Any]) -> None:
        for start, stop in tiling.granules(tile.lengths, rows):
            if (at := tile.start + start) in blocks:
                found.append((blocks[at], Tree(combine)))
            block, tree = found[-1]
            tree.add((at - cuts[block]) // rows, 1, summarize(tiling.packed(cut(array, axis, start, stop), order), at))

    sink = Node(Kind.SINK, kernel, [x.operand], team.own_cuts(cuts), granule=rows, fold=fold)
    return Owed(sink, lambda: from_nodes(job, cuts, fold.nodes(team.blocks.stop), combine, finish))


@algorithm("reduce")
def _reduce(job: Job) -> Any:
    [x], name, attrs = job.operands, job.op.name, job.attrs
    if not x.size:
        return job.op.compute(np, np.empty(x.shape, x.dtype), **attrs)
    axes = many_axes(attrs["axis"], x.ndim)
    counts_flags = name == "sum" and x.dtype.kind == "b" and job.result.dtype.kind in "iu" and x.shape[-1] >= _NARROW
    if name.startswith(("nan", "arg")) or (name == "prod" and job.result.dtype.kind == "f") or counts_flags:
        return _by_summaries(job, x, axes)
    count, options = math.prod([x.shape[axis] for axis in axes]), {"axis": axes, "keepdims": attrs["keepdims"]}
    if name in ("var", "std"):
        return _spread(job, count, options)
    if name in ("sum", "prod", "mean"):
        options["dtype"] = wide(job.result.dtype)
    ufunc = _COMBINERS.get(name, np.add)
    function: Any = np.count_nonzero if name == "count_nonzero" else ufunc.reduce
    finish = (lambda total: total / np.float64(count)) if name == "mean" else np.asarray
    is_narrow = x.ndim == 2 and axes == (0,) and 1 < x.shape[1] < _NARROW and name not in ("count_nonzero", "prod")

    def summarize(rows: NDArray[Any], _: int) -> Summary:
        if is_narrow and not len(rows) % _NARROW and rows.flags.c_contiguous:
            rows = function(rows.reshape(-1, _NARROW, x.shape[1]), 0, options.get("dtype"))
        return (function(rows, **options),)

    return _in_tiles(job, summarize, pairwise(ufunc), finish, least=4)


def _spread(job: Job, count: int, options: dict[str, Any]) -> Any:
    """From counts, means and sums of squared deviations, since raw squares would cancel.

    A mean is kept as a rough one and the rest. Far from zero, its rounding would otherwise show in the gaps.
    """
    dtype = wide(np.result_type(job.operands[0].dtype, job.result.dtype))

    def moments(rows: NDArray[Any], _: int) -> Summary:
        total = np.add.reduce(rows, options["axis"], dtype, keepdims=True)
        n = rows.size // total.size
        deviations = rows - (rough := total / n)
        rest = np.add.reduce(deviations, **options) / n
        squares = np.maximum(np.add.reduce(squared(deviations), **options) - squared(rest) * n, 0)
        return np.asarray(n), rough.reshape(rest.shape), rest, squares

    def combine(left: Summary, right: Summary) -> Summary:
        m, n, gap = int(left[0]), int(right[0]), (right[1] - left[1]) + (right[2] - left[2])
        squares = left[3] + right[3] + squared(gap) * (m * n / (m + n))
        return np.asarray(m + n), left[1], left[2] + gap * (n / (m + n)), squares

    def finish(*summary: Any) -> Any:
        variance = summary[3] / summary[3].dtype.type(max(count - job.attrs["correction"], 0))
        return np.sqrt(variance) if job.op.name == "std" else variance

    return _in_tiles(job, moments, combine, finish)


def _by_summaries(job: Job, x: Part, axes: tuple[int, ...]) -> Any:
    name, result, split, ndim = job.op.name, job.result, x.axis, x.ndim
    task = missing_summaries.Task(name, x.shape, axes, x.dtype, result.dtype, job.attrs.get("correction", 0))
    reducer = missing_summaries.reducer_of(task)

    def summarize(rows: NDArray[Any], start: int) -> Summary:
        corner = resized((0,) * ndim, split, start)
        if rows.nbytes <= missing_summaries.TILE_BYTES:
            found = reducer.summarize(rows, axes, corner)
        else:
            found = missing_summaries.folded(rows, axes, reducer, corner, lambda *summary: summary)
        return [array.reshape(result.shape) for array in found]

    return _in_tiles(job, summarize, reducer.combine, reducer.finish)


def passed_on(team: Team, advance: Callable[[Summary], Summary]) -> None:
    """Each task in turn makes the next one's carry from its own. The first task's is empty."""
    carry: Summary = []
    for rank in range(team.size):
        letters: dict[int, Summary] = {rank: []} if team.rank == rank + 1 else {}
        if team.rank == rank:
            carry = advance(carry)
            letters = {rank + 1: carry} if rank + 1 < team.size else {}
        carry = team.swap(letters).get(rank, carry)


def _each_then_carry(ufunc: np.ufunc, team: Team, read: Reader, axis: int, blocks: _Targets) -> None:
    for out, start, stop in blocks:
        missing.accumulate(ufunc, read(start, stop), axis, out)
    carries = []

    def advance(carry: Summary) -> Summary:
        # Only the last rows are carried at first, so that the next task need not wait for the rest.
        for out, start, stop in blocks:
            carries.append(carry)
            last = cut(out, axis, stop - start - 1, stop - start)
            carry = [ufunc(carry[0], last) if carry else last.copy()]
        return carry

    passed_on(team, advance)
    for (out, _, _), before in zip(blocks, carries, strict=True):
        if before:
            ufunc(before[0], out, out=out)


def _one_after_another(ufunc: np.ufunc, team: Team, read: Reader, axis: int, blocks: _Targets) -> None:
    def advance(carry: Summary) -> Summary:
        for out, start, stop in blocks:
            rows = np.concatenate([*carry, read(start, stop)], axis, dtype=out.dtype, casting="unsafe")
            rows = ufunc.accumulate(np.ascontiguousarray(rows), axis, out.dtype)
            out[...] = cut(rows, axis, len(carry), rows.shape[axis])
            carry = [cut(out, axis, stop - start - 1, stop - start)]
        return carry

    passed_on(team, advance)


def scanned(job: Job, ufunc: np.ufunc, *, in_order: bool) -> Part:
    """`ufunc.accumulate` along the split axis. Unless `in_order` is true, each block starts by itself."""
    team, [x], result = job.team, job.operands, job.result
    axis, (start, stop) = x.axis, team.span(x.cuts)
    rows = team.empty(resized(result.shape, axis, stop - start), result.dtype)
    blocks = [(cut(rows, axis, a - start, b - start), a, b) for a, b in team.own_blocks(x.cuts)]
    plain = reader(x, job.call.operands[0])

    def filled(start: int, stop: int) -> NDArray[Any]:
        return missing_summaries.without_nans(plain(start, stop), ufunc is np.multiply)

    running = _one_after_another if in_order else _each_then_carry
    running(ufunc, team, filled if "nan" in job.op.name else plain, axis, blocks)
    if not job.attrs.get("include_initial"):
        return Part(result.shape, result.dtype, axis, x.cuts, [(start, rows)])
    cuts = (0, *(at + 1 for at in x.cuts[1:]))
    first = [(0, np.full(resized(result.shape, axis, 1), ufunc.identity, result.dtype))] * (0 in team.blocks)
    return Part(result.shape, result.dtype, axis, cuts, [*first, (start + 1, rows)])


@algorithm("scan")
def _scan(job: Job) -> Any:
    # A block's own product may overflow where the running one does not.
    is_sum = job.op.name.endswith("sum")
    return scanned(job, np.add if is_sum else np.multiply, in_order=not is_sum)
