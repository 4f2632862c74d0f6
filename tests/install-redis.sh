#!/usr/bin/env bash
# Installs the redis-server that the tests start: Debian's, or else conda-forge's, into .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if command -v apt-get >/dev/null; then
    "$root/tests/install-debian.sh" redis-tools  # redis-server would also set up a service
    # The one program is the server or the checker, by the name that it is run under.
    ln -sf "$(command -v redis-check-rdb)" "$root/.venv/bin/redis-server"
elif command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$root/.venv/redis" -c conda-forge redis-server
    ln -sf "$root/.venv/redis/bin/redis-server" "$root/.venv/bin/redis-server"
else
    echo "The tests need redis-server 7.0 or later on PATH. On macOS: brew install redis" >&2
    exit 1
fi
