"""Check fit_ml and fit_map on simulated problems against an independent solver: python benchmarks/stress.py"""

import argparse
import collections
import re
import sys
from pathlib import Path

import jax

sys.path.append(str(Path(__file__).resolve().parent.parent / "tests"))

from sweep.problems import draw, structures
from sweep.verdicts import Verdict, judge


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the likelihoods and priors")
    parser.add_argument("--seed", type=int, default=6)
    parser.add_argument("--each", type=int, default=42, help="problems of each structure")
    options, counts = parser.parse_args(), collections.Counter()
    for number, structure in enumerate(structures(options.seed)):
        if not re.search(options.pattern, f"{structure.likelihood} {structure.prior}"):
            continue
        for index in range(options.each):
            verdict, grounds = judge(draw(structure, seed := (options.seed, number, index)))
            counts[verdict] += 1
            if verdict not in (Verdict.RIGHT, Verdict.RIGHTLY_FLAGGED):
                print(verdict.name, tuple(structure), seed, grounds[:150], flush=True)
        jax.clear_caches()  # Hundreds of compiled programs in one process can exhaust the kernel's memory maps.
    print(f"\n| outcome | of {counts.total():,} problems |\n| --- | --- |")
    for verdict in Verdict:
        print(f"| {verdict.value} | {counts[verdict]:,} |")
    sys.exit(counts[Verdict.WRONG] + counts[Verdict.CRASH] > 0)


if __name__ == "__main__":
    main()
