"""The release runs this, to hold a store open: `python old_handle.py URL DIRECTORY [LOG]`.

It sends, writes its process id to `pid`, and waits for the file `go`. It then sends again, and
writes the names of the errors that it met to `errors`.
"""

import os
import sys
import time
from pathlib import Path

import qim_store


def main(url, directory, log=None):
    if url.startswith("scylla"):
        import cassandra.cluster  # noqa: F401  (content.py says why)
    errors = []
    with qim_store.open_blocking(url, log=log, shards=2) as im:
        im.send(1, qim_store.direct(1, 2), "old")
        im.settle()
        (directory / "pid.new").write_text(str(os.getpid()))
        (directory / "pid.new").rename(directory / "pid")
        deadline = time.monotonic() + 120
        while not (directory / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        for call in lambda: im.send(1, qim_store.direct(1, 2), "old again"), lambda: im.sync(2):
            try:
                call()
            except qim_store.QimError as error:
                errors.append(type(error).__name__)
    (directory / "errors").write_text(" ".join(errors))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])
