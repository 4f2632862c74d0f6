#!/usr/bin/env bash
# Installs PostgreSQL and PgBouncer for the tests: Debian's, or else conda-forge's.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)

if command -v apt-get >/dev/null; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    # Without this setting, the package would also create a cluster and start it.
    "${as_root[@]}" mkdir -p /etc/postgresql-common/createcluster.d
    setting=/etc/postgresql-common/createcluster.d/qim-store.conf
    trap '"${as_root[@]}" rm -f "$setting"' EXIT
    echo "create_main_cluster = false" | "${as_root[@]}" tee "$setting" >/dev/null
    "$root/tests/install-debian.sh" postgresql pgbouncer
elif command -v micromamba >/dev/null; then
    micromamba create -y -q -p "$root/.venv/postgres" -c conda-forge postgresql pgbouncer
    ln -sf "$root"/.venv/postgres/bin/{initdb,pgbouncer} "$root/.venv/bin/"
else
    echo "The tests need initdb and pgbouncer on PATH. On macOS: brew install postgresql pgbouncer" >&2
    exit 1
fi
