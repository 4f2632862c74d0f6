#!/usr/bin/env bash
# Installs the Chromium that the web chat's tests drive: Debian's.
set -euo pipefail

# Ubuntu's package of this name only installs a snap, which can't run in a container.
if command -v apt-get >/dev/null && ! grep -qi ubuntu /etc/os-release; then
    as_root=()
    [ "$(id -u)" = 0 ] || as_root=(sudo)
    "${as_root[@]}" apt-get update -qq
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get install -y -qq --no-install-recommends chromium fonts-liberation >/dev/null
else
    echo "The tests need Chromium or Google Chrome on PATH, or its path in QIM_TEST_CHROMIUM." >&2
    exit 1
fi
