"""Start or stop the Redis, Cassandra and Kafka that `make services` gives."""

import argparse
import json
import os
import shlex
import shutil
import signal
import subprocess
import time
from contextlib import suppress

from tests.redis_lua.servers import Server
from tests.services.cassandra_node import Cassandra
from tests.services.jars import HOME
from tests.services.kafka_broker import Kafka

_ENV, _STARTED, _RUN = HOME / "env", HOME / "started.json", HOME / "run"
_TUNED = _RUN / "tuned"
_VARIABLES = "QIM_TEST_REDIS_URL", "QIM_TEST_SCYLLA_URL", "QIM_TEST_KAFKA_URL"


def start(*, brief):
    if _ENV.exists() and all(_is_running(*each) for each in _started()):
        if not (brief or _TUNED.exists()):
            raise SystemExit("Untuned services are running; run `make services-stop` first.")
        return
    stop()
    servers = Server(_RUN / "redis"), Cassandra(_RUN / "cassandra", brief=brief)
    redis, cassandra, kafka = servers = *servers, Kafka(_RUN / "kafka", brief=brief)
    try:
        for launch in cassandra.launch, kafka.launch, redis.start:
            launch()
            pids = [server.process.pid for server in servers if server.process]
            _STARTED.write_text(json.dumps([(pid, _birth(pid)) for pid in pids]))
        kafka.wait()
        cassandra.wait()
    except BaseException:
        for server in servers:
            server.stop()
        raise
    if not brief:
        _TUNED.touch()
    urls = (
        f"redis://{redis.address}",
        f"scylla://{cassandra.address}/qim?unsafe_dev=1",
        f"kafka://{kafka.address}/qim?unsafe_dev=1",
    )
    lines = (f"{name}={shlex.quote(url)}\n" for name, url in zip(_VARIABLES, urls, strict=True))
    _ENV.write_text("".join(lines))


def stop():
    """Their data goes with them."""
    for pid, birth in _started():
        if _is_running(pid, birth):
            with suppress(ProcessLookupError):
                os.killpg(pid, signal.SIGKILL)
            while _is_running(pid, birth):
                time.sleep(0.05)
    _STARTED.unlink(missing_ok=True)
    _ENV.unlink(missing_ok=True)
    shutil.rmtree(_RUN, ignore_errors=True)


def _started():
    return json.loads(_STARTED.read_text()) if _STARTED.exists() else []


def _is_running(pid, birth):
    return bool(birth) and _birth(pid) == birth  # the id may be another process's by now


def _birth(pid):
    command, plain = ["ps", "-o", "stat=,lstart=", "-p", str(pid)], {"TZ": "UTC", "LC_ALL": "C"}
    shown = subprocess.run(command, capture_output=True, env=os.environ | plain)
    state, _, birth = shown.stdout.decode().strip().partition(" ")
    return "" if state.startswith("Z") else birth.strip()


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.services", description=__doc__)
    parser.add_argument("action", choices=["start", "stop"])
    parser.add_argument("--tuned", action="store_true", help="for benchmarks: with the full JIT")
    arguments = parser.parse_args()
    if arguments.action == "stop":
        stop()
    else:
        start(brief=not arguments.tuned)
        print(f"{_ENV.read_text()}These are in {os.path.relpath(_ENV)}.")


if __name__ == "__main__":
    main()
