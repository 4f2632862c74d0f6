"""A temporary SQLite file, which has no name and so can't outlive the process."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager

from qim_store._model.errors import Unavailable

_SETTINGS = "PRAGMA journal_mode = OFF; PRAGMA temp_store = FILE; PRAGMA cache_size = -32768;"


@contextmanager
def scratch(schema: str) -> Iterator[sqlite3.Connection]:
    """Its calls block, so give an export or an import an event loop of its own."""
    try:
        with closing(sqlite3.connect("", isolation_level=None)) as db:
            db.executescript(f"{_SETTINGS} {schema} BEGIN;")
            yield db
    except sqlite3.OperationalError as error:
        raise Unavailable(
            f"the temporary file failed ({error}); set TMPDIR to a directory with room"
        ) from error
