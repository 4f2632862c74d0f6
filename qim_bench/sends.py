"""How fast are concurrent sends on Cassandra and Kafka, beside another version?

    python -m qim_bench.sends --store URL --log URL [--against DIRECTORY] [--rounds 3] [--json]

The workloads are those of `qim bench --workload send-direct,send-group --scale 0.05`. Each trial
has a new store and a process of its own, and the versions take turns.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from qim_bench import sends_trial
from qim_bench.bench import scratch
from qim_bench.bench.report import hardware
from qim_bench.loadgen import launch
from qim_bench.stack import positive
from qim_store._tools.reporting import CommandError
from qim_store.contracts import StoreUrl

Result = dict[str, Any]

_THIS = Path(__file__).parents[1]


def trial(workload: str, code: Path, store: StoreUrl, options: argparse.Namespace) -> Result:
    """`store` is a scratch keyspace, in which the trial gets a prefix of its own."""
    own = StoreUrl(store.scheme, store.location, {**store.options, "prefix": os.urandom(8).hex()})
    with scratch.store(StoreUrl.parse(options.log)) as log:
        job = {"workload": workload, "scale": options.scale, "log": log.url}
        job["store"] = f"{own.scheme}://{own.location}{scratch.query(own)}"
        child = subprocess.run(
            [sys.executable, "-P", sends_trial.__file__],
            input=json.dumps(job).encode(),  # so that no process list shows a password
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": str(code)},
            check=False,
        )
    if child.returncode:
        raise CommandError(f"the trial of {workload} sends on {code} failed")
    result: Result = json.loads(child.stdout)
    if not Path(result.pop("code")).is_relative_to(code):
        raise CommandError(f"the trial did not import qim_store from {code}")
    return result


def trials(options: argparse.Namespace) -> Iterator[tuple[str, str, Result]]:
    """Round 0 is not reported. It warms the servers up, on each version's own statements."""
    versions = [("this", _THIS)] + [("other", path.resolve()) for path in options.against]
    with scratch.store(StoreUrl.parse(options.store)) as keyspace:
        store = StoreUrl.parse(str(keyspace.url))
        for round_ in range(options.cold, options.rounds + 1):
            for workload in options.only or sends_trial.WORKLOADS:
                for name, code in versions[:: -1 if round_ % 2 else 1]:
                    result = trial(workload, code, store, options)
                    print(f"round {round_}, {workload}, {name}: {said(result)}", file=sys.stderr)
                    if round_:
                        yield workload, name, result


def said(result: Result) -> str:
    return (
        f"{result['rate']:,.0f} sends a second; for each, {result['conditional_writes']:.2f} "
        f"conditional writes and {result['cpu_ms']:.2f} ms of the client's CPU"
    )


def measure(options: argparse.Namespace) -> Result:
    rounds: dict[str, dict[str, list[Result]]] = {}
    for workload, name, result in trials(options):
        rounds.setdefault(workload, {}).setdefault(name, []).append(result)
    found: Result = {}
    for workload, by_version in rounds.items():
        found[workload] = medians = {
            name: {key: statistics.median(one[key] for one in own) for key in own[0]}
            for name, own in by_version.items()
        }
        if "other" in medians:
            found[workload]["ratio"] = medians["this"]["rate"] / medians["other"]["rate"]
    return {"hardware": hardware(), "medians": found, "rounds": rounds}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--store", metavar="URL", required=True, help="a scylla:// URL")
    parser.add_argument("--log", metavar="URL", required=True)
    parser.add_argument(
        "--against",
        metavar="DIRECTORY",
        type=Path,
        nargs=1,
        default=[],
        help="another version, as pip --target installs it",
    )
    parser.add_argument("--only", choices=sends_trial.WORKLOADS, action="append")
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of sends")
    parser.add_argument("--cold", action="store_true", help="leave out the round that warms up")
    parser.add_argument("--json", action="store_true", help="print every trial as JSON")
    options = parser.parse_args()
    if not options.store.startswith("scylla://"):
        parser.error("--store must be a scylla:// URL")
    for path in options.against:
        if not (path / "qim_store").is_dir():
            parser.error(f"--against: {path} has no qim_store package")
    found = measure(options)
    if options.json:
        print(json.dumps(found))
        return 0
    for workload, medians in found["medians"].items():
        for name, own in medians.items():
            print(f"{workload}, {name}: {f'{own:.2f}x' if name == 'ratio' else said(own)}")
    return 0


if __name__ == "__main__":
    launch.run_script(main)
