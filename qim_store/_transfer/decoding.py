"""Turns a file's bytes into numbered lines."""

import gzip
import io
import json
import zlib
from collections.abc import Iterator
from itertools import count

from qim_store._model.constants import MIB
from qim_store._transfer.lines import BadLine

LINE_MAX_CHARS = 128 * MIB  # the largest group, with the longest ids, all in escapes

_GZIP_MAGIC = b"\x1f\x8b"


def numbered_lines(source: io.BufferedReader) -> Iterator[tuple[int, str]]:
    """Those that are not blank. Nothing seeks, so `source` may be a pipe."""
    number = 1
    try:
        stream: io.BufferedReader | gzip.GzipFile = source
        if source.peek(2).startswith(_GZIP_MAGIC):
            stream = gzip.GzipFile(fileobj=source)
        encoding = json.detect_encoding(stream.peek(4)[:4])
        # A bad byte is kept for the parser, which knows its line.
        with io.TextIOWrapper(stream, encoding, "surrogateescape") as text:
            for number in count(1):
                if not (line := text.readline(LINE_MAX_CHARS + 1)):
                    return
                if len(line) > LINE_MAX_CHARS:
                    raise BadLine(number, "it is too long; put each record on a line of its own")
                if not line.isspace():
                    yield number, line
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeError) as error:
        raise BadLine(number, f"the file is damaged or cut short from here on ({error})") from None
