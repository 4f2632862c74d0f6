#!/usr/bin/env bash
# Installs the Chromium that the web chat's tests drive: Debian's.
set -euo pipefail

# Ubuntu's package of this name only installs a snap, which can't run in a container.
if command -v apt-get >/dev/null && ! grep -qi ubuntu /etc/os-release; then
    "$(dirname "$0")/install-debian.sh" chromium fonts-liberation
else
    echo "The tests need Chromium or Google Chrome on PATH, or its path in QIM_TEST_CHROMIUM." >&2
    exit 1
fi
