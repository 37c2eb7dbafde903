import argparse
import random
from collections import Counter

from chaos.rig import FAULTS
from chaos.run import run

parser = argparse.ArgumentParser(prog="make soak", description="Random programs on real workers, under random faults.")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="the first seed (default: random)")
parser.add_argument("--seeds", type=int, default=12, help="how many seeds, each on a new cluster")
parser.add_argument("--faults", type=int, default=90, help="faults per seed")
args = parser.parse_args()

total = Counter()
for seed in range(args.seed, args.seed + args.seeds):
    total += run(seed, args.faults, direct=seed % 3 == 0)
    print(f"seed {seed} passed", flush=True)
faults = {kind: total[kind] for kind in FAULTS}
print(f"survived {sum(faults.values())} faults: {faults}")
print(
    f"{total['steps']} steps, {total['reads']} reads equal to NumPy's, {total['errors']} errors that a fault explains"
)
