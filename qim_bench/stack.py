"""How much load does `qim serve` hold beside a bare echo server, and what does idling cost?

    python -m qim_bench.stack [--only stack|json|echo|idle] [--against DIRECTORY] [--smoke] [--json]

Each trial has a fresh server. docs/guides/loadgen.md has the method. Linux only, as it reads /proc.
"""

import argparse
import asyncio
import gc
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path
from time import monotonic
from typing import Any

import uvloop

from qim_bench.bench.report import hardware
from qim_bench.loadgen import launch
from qim_bench.loadgen.plan import Load, Plan, Protocol
from qim_bench.loadgen.target import USERS_AT_ONCE, Spawned, Target, cpu_meter, spawn, spawn_stack
from qim_bench.loadgen.timing import Latencies, pace, rare_collections
from qim_servers._net.channel import Channel
from qim_servers._net.dialing import Caller, Endpoint, dial
from qim_servers._wire import qim_pb2 as pb
from qim_store._runtime.tasks import for_each
from qim_store._tools.reporting import EXIT_CHECK_FAILED

P99_LIMIT_MS = 200
RATE_HELD = 0.97  # a last answer may come a little after the end
PRECISION = 1.04
WAIT_S = 5
WARM_UP = 100  # connections, so that what the first logins load isn't charged to the rest
NEVER_RIGHT = ("duplicated", "reordered", "corrupted", "unexpected")
PARTS = ["stack", "json", "echo", "idle"]
# By its key in the JSON: the two searches whose rates it divides.
RATIOS = {
    "ratio": ("stack", "echo"),
    "ratio_to_other": ("stack", "other"),
    "json_ratio": ("json", "stack"),
}

FULL = {"connections": 1_000, "seconds": 10, "trials": 8, "idle": 10_000}
FULL |= {"stack_from": 2_000, "json_from": 2_000, "echo_from": 20_000}
SMOKE = {"connections": 40, "seconds": 1, "trials": 2, "idle": 200}
SMOKE |= {"stack_from": 100, "json_from": 50, "echo_from": 1_000}

Result = dict[str, Any]


class Echo(Channel):
    __slots__ = ()
    frame_received = Channel.send


async def serve_echo() -> None:
    """The baseline sends each frame back. It prints its port as `qim serve --json` does."""
    server = await asyncio.get_running_loop().create_server(Echo, "127.0.0.1", 0, backlog=1_024)
    gc.disable()
    print(json.dumps({"url": f"qim://127.0.0.1:{server.sockets[0].getsockname()[1]}"}), flush=True)
    await server.serve_forever()


def echo_trial(load: Load) -> Result:
    """Measure a fresh echo server. The fields mean what those of `qim loadgen --json` do."""
    plan = Plan(load)
    program = "import uvloop, qim_bench.stack as stack; uvloop.run(stack.serve_echo())"
    with spawn(["-c", program]) as server:
        return uvloop.run(measure_echo(plan, Endpoint.parse(server.urls["url"]), server.pid))


async def measure_echo(plan: Plan, endpoint: Endpoint, pid: int) -> Result:
    load, due_s, senders = plan.load, plan.due_s, plan.senders
    payload = pb.SendMessage(
        conversation_id=plan.conversation(0), client_message_id=plan.key(0), text=plan.body(0)
    ).SerializeToString()
    round_trips, lateness = Latencies(), Latencies()
    record, opcode = round_trips.add, pb.SEND_MESSAGE
    started = last_s = 0.0

    class Client(Channel):
        __slots__ = ()

        def frame_received(self, _opcode: int, number: int, _payload: bytes) -> None:
            nonlocal last_s
            last_s = monotonic() - started
            record(last_s - due_s[number])

    def fire(number: int) -> None:
        clients[senders[number]].send(opcode, number, payload)

    clients: Sequence[Channel] = [Client() for _ in range(load.connections)]
    try:
        await for_each(lambda client: dial(endpoint, client), clients, at_once=USERS_AT_ONCE)
        with rare_collections():
            cpu_used, started = cpu_meter(pid), monotonic()
            await pace(due_s, started, fire, lateness)
            deadline = monotonic() + load.wait_s
            while len(round_trips) < load.messages and monotonic() < deadline:
                await asyncio.sleep(0.01)
            cpu_seconds = cpu_used()
    finally:
        for client in clients:
            if client.is_open:
                client.abort()
    return {
        "ok": len(round_trips) == load.messages,
        "rate": load.rate,
        "achieved_rate": round(len(round_trips) / max(load.seconds, last_s), 1),
        "acked": len(round_trips),
        "delivery_ms": round_trips.percentiles_ms(),
        "late_ms": lateness.percentiles_ms(),
        "cpu_seconds": {side: used or 0 for side, used in cpu_seconds.items()},
    }


def holds(trial: Result) -> bool:
    return bool(
        trial["ok"]
        and trial["achieved_rate"] >= RATE_HELD * trial["rate"]
        and trial["delivery_ms"]["p99"] < P99_LIMIT_MS
    )


def search(name: str, attempt: Callable[[int], Result], rate: int, most: int) -> Iterator[Result]:
    """Doubles or halves until the limit is between two rates, then bisects by ratio.

    Yields what it has found after each trial, so that searches can take turns.
    """
    trials, best, failed_at = [], None, None
    for _ in range(most):
        trial = attempt(rate)
        trial["holds"] = holds(trial)
        trial["cpu_us_per_message"] = {
            side: round(1e6 * used / max(1, trial["acked"]), 1)
            for side, used in trial["cpu_seconds"].items()
        }
        trials.append(trial)
        print(f"{name}: {describe(trial)}", file=sys.stderr)
        if trial["holds"]:
            best = trial
        else:
            failed_at = rate
        highest = 0 if best is None else best["rate"]
        yield {"rate": highest, "failed_at": failed_at, "best": best, "trials": trials}
        if best is None:
            rate = max(1, rate // 2)
        elif failed_at is None:
            rate *= 2
        elif failed_at > PRECISION * best["rate"]:
            rate = round(math.sqrt(best["rate"] * failed_at))
        else:
            break


def describe(trial: Result) -> str:
    cost = trial["cpu_us_per_message"]
    cores = {side: us * trial["achieved_rate"] / 1e6 for side, us in cost.items()}
    faults = (*NEVER_RIGHT, "lost", "failed", "unanswered", "unchecked")
    return (
        f"{trial['rate']:,}/s {'holds' if trial['holds'] else 'fails'}, "
        f"achieved {trial['achieved_rate']:,.0f}/s, P99 {trial['delivery_ms']['p99']} ms "
        f"(generator {trial['late_ms']['p99']} ms late); CPU per message: "
        + ", ".join(f"{side} {cost[side]} us ({cores[side]:.2f} cores)" for side in cost)
        + "".join(f"; {trial[fault]:,} {fault}" for fault in faults if trial.get(fault))
    )


def resident_bytes(pid: int) -> int:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


async def idle_cost(server: Spawned, url: str, count: int) -> Result:
    target = Target([Endpoint.parse(url)], 1, server.secret)
    callers = [Caller(lambda _opcode, _payload: None) for _ in range(WARM_UP + count)]

    async def log_in(user: int) -> None:
        await target.log_in(user, callers[user])
        await asyncio.wait_for(callers[user].request(pb.PULL_MAILBOX, b""), 60)

    try:
        sizes = []
        for users in range(WARM_UP), range(WARM_UP, len(callers)):
            await for_each(log_in, users, at_once=USERS_AT_ONCE)
            await asyncio.sleep(1)
            sizes.append(resident_bytes(server.pid))
        if not all(caller.is_open for caller in callers):
            raise ConnectionError("the server dropped idle connections")
    finally:
        for caller in callers:
            if caller.is_open:
                caller.abort()
    return {
        "connections": count,
        "kib_each": round((sizes[1] - sizes[0]) / count / 1024, 2),
        "resident_mib": [round(size / 2**20, 1) for size in sizes],
    }


def measure(options: argparse.Namespace) -> Result:
    def load(rate: int, protocol: Protocol = Protocol.BINARY) -> Load:
        return Load(options.connections, rate, options.seconds, wait_s=WAIT_S, protocol=protocol)

    def on_stack(
        rate: int, protocol: Protocol = Protocol.BINARY, installed: Path | None = None
    ) -> Result:
        return launch.spawned(load(rate, protocol), options.store, options.log, 1, installed)

    parts = options.only or PARTS
    launch.allow_open_files(max(options.connections, WARM_UP + options.idle * ("idle" in parts)))
    found: Result = {"hardware": hardware()}
    found |= {"connections": options.connections, "seconds": options.seconds}
    attempts: dict[str, tuple[Callable[[int], Result], int]] = {}
    if "stack" in parts:
        attempts["stack"] = on_stack, options.stack_from
        if options.against is not None:
            attempts["other"] = partial(on_stack, installed=options.against), options.stack_from
    if "json" in parts:
        attempts["json"] = partial(on_stack, protocol=Protocol.JSON), options.json_from
    if "echo" in parts:
        attempts["echo"] = lambda rate: echo_trial(load(rate)), options.echo_from
    # The searches take turns, so that a drift in the machine's speed falls on them all.
    searches = (search(name, *attempt, options.trials) for name, attempt in attempts.items())
    for steps in zip_longest(*searches):
        found |= {name: step for name, step in zip(attempts, steps, strict=True) if step}
    for key, (name, baseline) in RATIOS.items():
        if name in found and baseline in found and found[baseline]["rate"]:
            found[key] = round(found[name]["rate"] / found[baseline]["rate"], 3)
    if "idle" in parts:
        found["idle"] = {}
        for name, key in ("tcp", "url"), ("websocket", "websocket"):
            with spawn_stack(options.store, options.log) as server:
                found["idle"][name] = uvloop.run(idle_cost(server, server.urls[key], options.idle))
    return found


def show(found: Result) -> None:
    for name in "stack", "other", "json", "echo":
        if (part := found.get(name)) is not None:
            best = "no rate held" if part["best"] is None else describe(part["best"])
            print(f"{name}: {best}{'' if part['failed_at'] else '; no trial failed'}")
    for key, (name, baseline) in RATIOS.items():
        if key in found:
            print(f"{name} / {baseline}: {found[key]}x")
    for name, cost in found.get("idle", {}).items():
        print(f"idle {name}: {cost['kib_each']} KiB each, at {cost['connections']:,} connections")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=PARTS, action="append")
    parser.add_argument("--smoke", action="store_true", help="small defaults, to see that it runs")
    parser.add_argument("--json", action="store_true", help="print every trial as JSON")
    parser.add_argument("--store", metavar="URL", help="as for qim loadgen --spawn")
    parser.add_argument("--log", metavar="URL", help="as for qim loadgen --spawn")
    parser.add_argument(
        "--against",
        metavar="DIRECTORY",
        type=Path,
        help="another version, as pip --target installs it",
    )
    for name, value in FULL.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=positive, help=f"default {value:,}")
    parser.set_defaults(**(SMOKE if parser.parse_args().smoke else FULL))
    options = parser.parse_args()
    if options.connections < 2:
        parser.error("--connections must be 2 or more")
    if options.against is not None and not (options.against / "qim_servers").is_dir():
        parser.error(f"--against: {options.against} has no qim_servers package")
    found = measure(options)
    if options.json:
        print(json.dumps(found))
    else:
        show(found)
    # Overload makes messages late, which looks like loss. It causes none of these faults.
    trials = [own for name in ("stack", "json") if name in found for own in found[name]["trials"]]
    is_wrong = any(trial[fault] for trial in trials for fault in NEVER_RIGHT)
    return EXIT_CHECK_FAILED if is_wrong else 0


if __name__ == "__main__":
    launch.run_script(main)
