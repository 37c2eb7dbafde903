"""The long run: `python -m schedules --count 100000`."""

import argparse
import sys

from schedules.run import World

parser = argparse.ArgumentParser(description="Tries the recovery state machine on seeded schedules.")
parser.add_argument("--seed", type=int, default=0, help="the first schedule's")
parser.add_argument("--count", type=int, default=100_000)
args = parser.parse_args()

failed = recoveries = 0
for seed in range(args.seed, args.seed + args.count):
    world = World(seed, notices=seed % 2 == 1)
    try:
        world.play()
    except Exception as error:
        failed += 1
        print(f"seed {seed}: {type(error).__name__}: {error}", flush=True)
    recoveries += world.recoveries
print(f"{args.count:,} schedules, {recoveries:,} recoveries, {failed:,} failed")
sys.exit(failed > 0)
