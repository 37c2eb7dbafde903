"""`farhand demo`: plain NumPy code on a pool, a worker killed on the way, and the same bits as an undisturbed run."""

from __future__ import annotations

import argparse
import contextlib
import itertools
import logging
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import farhand as fh
from farhand._cli.cells import DECIMALS
from farhand._cli.table import Table, read_table

_WORKERS = 3
_STEPS = 10
_WEIGHTS_SHOWN = 20


def _fit(rows: Any, steps: int) -> Iterator[tuple[int, Any, Any]]:
    """Least squares in plain NumPy, with no recovery code. Yields the rows seen, the weights and the overall error.

    Each step folds the next batch, by QR, into one triangle that stands for all the rows so far. Unlike the normal
    equations or gradient descent, this needs no tuning and loses no accuracy on badly scaled columns.
    """
    triangle = rows[:0]
    for start, stop in itertools.pairwise(len(rows) * step // steps for step in range(steps + 1)):
        triangle = np.linalg.qr(np.concatenate([triangle, rows[start:stop]])).R
        # The triangle has the rows' singular values. With NumPy's cut-off for those, collinear columns get its answer.
        cutoff = np.finfo(float).eps * max(stop, rows.shape[1] - 1)
        weights = np.linalg.lstsq(triangle[:, :-1], triangle[:, -1], rcond=float(cutoff))[0]
        yield stop, weights, np.sqrt(np.mean((rows[:, :-1] @ weights - rows[:, -1]) ** 2))


def _say(text: str = "") -> None:
    # A column's name may have letters that the terminal's encoding lacks.
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        help="a .npy or CSV table of numbers, last column the target (default: scikit-learn's diabetes data)",
    )
    parser.add_argument("--decimal", choices=DECIMALS, help="the CSV's decimal mark, where it is not evident")


def run(args: argparse.Namespace) -> int:
    source, table = (str(args.file), read_table(args.file, decimal=args.decimal)) if args.file else _example()
    *features, target = table.names
    _say(f"Data: {source}")
    for sentence in table.left_out:
        _say(sentence)
    _say(f"Target: {target}. Features: {len(features)}, and an intercept. Rows: {len(table.values)}.")
    rows = np.column_stack([np.ones(len(table.values)), table.values])

    undisturbed, disturbed = _fit_twice(rows)
    if disturbed.tobytes() != undisturbed.tobytes():
        print("farhand: the run that lost a worker differs from the undisturbed one. That is a bug", file=sys.stderr)
        return 1
    _say("\nEvery step's weights and error have the same bits as in the undisturbed run.")

    weights = disturbed[-1, :-1]
    names = ["intercept", *features][:_WEIGHTS_SHOWN]
    _say("\nWeights:")
    for name, weight in zip(names, weights, strict=False):
        _say(f"  {name:<{max(map(len, names))}}  {weight: .10g}")
    if len(weights) > len(names):
        _say(f"  ... and {len(weights) - len(names)} more")
    expected, _, rank, _ = np.linalg.lstsq(rows[:, :-1], rows[:, -1])
    if rank < len(weights):
        _say(f"The {len(weights)} columns have rank {rank}: many weights fit equally well, and these are the smallest.")
    difference = np.abs(weights - expected).max() / (np.abs(expected).max() or 1)
    _say(f"\nRelative difference from numpy.linalg.lstsq in this process: {difference:.1e}")
    return 0


def _example() -> tuple[str, Table]:
    try:
        from sklearn.datasets import load_diabetes
    except ImportError:
        rng = np.random.default_rng(0)
        features = rng.normal(size=(1000, 5))
        target = 10 + features @ np.arange(1, 6) + rng.normal(size=1000)
        source = "generated at random (install farhand's `demo` extra for a real data set)"
        return source, Table(["x1", "x2", "x3", "x4", "x5", "y"], np.column_stack([features, target]))
    diabetes = load_diabetes(scaled=False)
    source = "the diabetes study of Efron, Hastie, Johnstone and Tibshirani (2004), from scikit-learn"
    return source, Table([*diabetes.feature_names, "progression"], np.column_stack([diabetes.data, diabetes.target]))


def _fit_twice(rows: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Each step's weights and error, as one row: of an undisturbed run, and of one that loses a worker."""
    with fh.LocalCluster({"worker": _WORKERS}) as cluster, fh.connect(cluster) as ctx, _warnings_said():
        pool = ctx.pool(gather_bytes=4 * rows.nbytes)  # A batch that is wider than tall is factored in one place.
        _say(f"\nFirst run, undisturbed: NumPy code on a pool of {_WORKERS} workers")
        undisturbed = _run(rows, pool, cluster, victim=None)
        _say("\nSecond run: the same code, and a worker is killed on the way")
        disturbed = _run(rows, pool, cluster, victim=pool.tasks[1])
        stats = pool.stats()
        _say(f"Recoveries: {stats.recoveries}. Ops replayed: {stats.ops_replayed}. Workers left: {len(pool.tasks)}.")
    return undisturbed, disturbed


def _run(rows: NDArray[np.float64], pool: fh.Pool, cluster: fh.LocalCluster, victim: str | None) -> NDArray[np.float64]:
    table = fh.resplit(fh.asarray(rows, device=pool), 0)  # A small table would otherwise be whole on every worker.
    shares: Counter[str] = Counter()
    for task, start, stop in table.debug_info().blocks:
        shares[task] += stop - start
    for task, share in shares.items():
        _say(f"{task} (pid {cluster.pid(task)}) holds {share} rows")

    steps, results = min(_STEPS, len(rows)), []
    for step, (seen, weights, error) in enumerate(_fit(table, steps), 1):
        results.append(np.append(weights.numpy(), error.item()))
        count = f"{seen:>{len(str(len(rows)))}}"
        _say(f"step {step:>2}/{steps}  fitted to {count} rows  RMS error on all rows {results[-1][-1]:.6g}")
        if victim is not None and step == steps // 2:
            _say(f"Killing {victim} (pid {cluster.pid(victim)})")
            cluster.kill(victim)
    return np.array(results)


@contextlib.contextmanager
def _warnings_said() -> Iterator[None]:
    """The pool's own account of a recovery belongs in the story, on standard output."""
    logger, handler = logging.getLogger("farhand.client"), logging.StreamHandler(sys.stdout)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
