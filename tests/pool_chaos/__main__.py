"""The long run: `python -m pool_chaos`, and again with FARHAND_SHARED_MEMORY=0."""

import argparse
import logging
import random
from collections import Counter

from pool_chaos.run import run

parser = argparse.ArgumentParser(description="Random programs on pools, under random faults.")
parser.add_argument("--seed", type=int, default=random.randrange(10**4), help="the first seed (default: random)")
parser.add_argument("--seeds", type=int, default=10, help="how many seeds, each on a new cluster")
parser.add_argument("--faults", type=int, default=50, help="faults per seed")
args = parser.parse_args()

logging.getLogger("farhand.client").setLevel(logging.ERROR)
total = Counter()
for seed in range(args.seed, args.seed + args.seeds):
    print(f"seed {seed}", end=" ", flush=True)
    total += run(seed, args.faults)
    print("passed", flush=True)
print(dict(total))
assert total["pool joins"] and total["pool handovers"], "no pool moved blocks to or from a task. Try more faults"
