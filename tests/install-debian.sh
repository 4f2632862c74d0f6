#!/usr/bin/env bash
# Installs the Debian packages that it is given.
set -euo pipefail

if ! command -v apt-get >/dev/null; then
    echo "There is no apt-get here, so install these yourself: $*" >&2
    exit 1
fi
as_root=()
[ "$(id -u)" = 0 ] || as_root=(sudo)
"${as_root[@]}" apt-get update -qq
"${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "$@" >/dev/null
