"""Passes a tensor through every task of a cluster, and with --pool-sizes keeps a pool at work while you scale it."""

import argparse
import sys
import time

import numpy as np

import farhand as fh

PATIENCE = 300  # Seconds, for a scheduler to start or stop workers.

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("cluster", nargs="?", help="a cluster file or the workers' folder (default: the environment's)")
parser.add_argument("--min-tasks", type=int, metavar="N", help="begin once so many tasks have answered")
parser.add_argument("--pool-sizes", type=int, nargs="+", metavar="N", help="wait for the pool to have each in turn")
args = parser.parse_args()

with fh.connect(args.cluster, timeout=PATIENCE, min_tasks=args.min_tasks) as ctx:
    devices = [device for device in ctx.devices("CPU:0") if device.job != "client"]
    visits = fh.zeros(())
    for device in devices:
        visits = visits.to_device(device) + 1
    assert visits.item() == len(devices)
    print(f"A tensor passed through all {len(devices)} tasks.", flush=True)

    if args.pool_sizes:
        pool = ctx.pool(tolerate=0)  # With no second copies, only a handover can keep the tensor.
        expected = np.arange(1 << 18)
        x = fh.asarray(expected, device=pool)
        for size in args.pool_sizes:
            print(f"Waiting for the pool to have {size} tasks. It has {len(pool.tasks)}.", flush=True)
            deadline, has_size = time.monotonic() + PATIENCE, False
            while not has_size:
                if time.monotonic() > deadline:
                    sys.exit(f"The pool still has {len(pool.tasks)} tasks after {PATIENCE} s.")
                time.sleep(0.2)
                has_size = len(pool.tasks) == size
                x, expected = fh.flip(x) + 1, np.flip(expected) + 1
                assert np.array_equal(x.numpy(), expected)
        assert pool.stats().recoveries == 0
        print("The pool followed, and nothing was lost or replayed.")
