import argparse
import sys

from hardening.census_fuzz import compare

parser = argparse.ArgumentParser()
parser.add_argument("framework", choices=("numpy", "torch", "jax", "tensorflow"))
parser.add_argument("--first-seed", type=int, default=1)
parser.add_argument("--seeds", type=int, default=20)
parser.add_argument("--steps", type=int, default=2000)
options = parser.parse_args()

failed = False
for seed in range(options.first_seed, options.first_seed + options.seeds):
    result = compare(options.framework, seed, options.steps)
    print(f"seed {seed}: {result}", flush=True)
    failed |= bool(result["differences"] or result["faults"])
sys.exit(failed)
