#!/usr/bin/env bash
# Installs the redis-server that the tests start: Debian's, or else conda-forge's, into .venv.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if command -v apt-get >/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    # redis-server would also set up a service.
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq redis-tools >/dev/null
    # The one program is the server or the checker, by the name that it is run under.
    ln -sf "$(command -v redis-check-rdb)" "$root/.venv/bin/redis-server"
elif command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$root/.venv/redis" -c conda-forge redis-server
    ln -sf "$root/.venv/redis/bin/redis-server" "$root/.venv/bin/redis-server"
else
    echo "The tests need redis-server 7.0 or later on PATH. On macOS: brew install redis" >&2
    exit 1
fi
