"""The long crash run: python -m tests.durability.torture --points 50000 [--seed N] [--jobs 2]"""

import argparse
import sys
import time
from collections import Counter, deque
from concurrent.futures import ProcessPoolExecutor
from itertools import count

from tests.durability.crash import PHASES, CrashFailure, Explorer


def _explore(seed):
    explorer = Explorer(seed).explore()
    return seed, explorer.phases, explorer.stops


def _results(first_seed, jobs):
    """In the order of their seeds, so that the totals don't depend on the number of jobs."""
    seeds = count(first_seed)
    if jobs == 1:
        yield from map(_explore, seeds)
    with ProcessPoolExecutor(jobs) as pool:
        running = deque(pool.submit(_explore, next(seeds)) for _ in range(jobs))
        for seed in seeds:
            yield running.popleft().result()
            running.append(pool.submit(_explore, seed))


def _torture(points, first_seed, jobs):
    phases, stops, started = Counter(), Counter(), time.monotonic()
    for seed, more_phases, more_stops in _results(first_seed, jobs):
        phases += more_phases
        stops += more_stops
        rate = phases.total() / (time.monotonic() - started)
        print(f"seed {seed}: {phases.total():,} of {points:,} points, {rate:.0f}/s", flush=True)
        if phases.total() >= points:
            break
    print(
        f"\n{phases.total():,} crash points from seeds {first_seed} to {seed} in "
        f"{time.monotonic() - started:.0f} s: nothing lost, repeated or invented"
    )
    for name in PHASES:
        print(f"{phases[name]:>9,}  in {name}")
    print()
    for name, number in stops.most_common():
        print(f"{number:>9,}  {name}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description="Cut the LSM engine's power, and check it.")
    parser.add_argument("--points", type=int, default=50_000, help="at least this many")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--route", help="repeat one crash of --seed, as a failure names it")
    options = parser.parse_args(arguments)
    if options.jobs < 1 or options.points < 1:
        parser.error("--jobs and --points must be at least 1")
    if not __debug__:
        parser.error("the checks are assertions, so python -O would check nothing")
    if options.route is not None:
        Explorer(options.seed).repeat(tuple(filter(None, options.route.split("/"))))
        print("it passes")
        return 0
    try:
        _torture(options.points, options.seed, options.jobs)
    except CrashFailure as failure:
        print(f"FAILED: {failure}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
