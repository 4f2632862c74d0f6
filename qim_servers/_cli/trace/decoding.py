"""Turns a file's bytes into numbered lines. Compression and encoding are told by content."""

import codecs
import gzip
import io
import itertools
import zlib
from collections.abc import Iterator

from qim_servers._cli.trace.model import Line, TraceError

LINE_MAX_CHARS = 100_000

_GZIP_MAGIC = b"\x1f\x8b"
_OTHER_FORMATS = {
    b"PK\x03\x04": "a zip archive or a spreadsheet: unpack it, or save it as CSV",
    b"\xd0\xcf\x11\xe0": "an Excel workbook: save it as CSV",
    b"BZh": "compressed with bzip2: unpack it first",
    b"\xfd7zX": "compressed with xz: unpack it first",
    b"\x28\xb5\x2f\xfd": "compressed with zstd: unpack it first",
}


def decode_lines(source: io.BufferedReader) -> Iterator[Line]:
    """Yield every line without its ending. Nothing seeks, so `source` may be a pipe."""
    number = 1
    try:
        with _open_text(source) as text:
            for number in itertools.count(1):
                line = text.readline(LINE_MAX_CHARS + 1)
                if not line:
                    return
                yield _checked(number, line.removesuffix("\n"))
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TraceError(f"the gzip data is damaged or cut short ({error})", number) from error


def _open_text(source: io.BufferedReader) -> io.TextIOWrapper:
    stream: io.BufferedReader | gzip.GzipFile = source
    if source.peek(2).startswith(_GZIP_MAGIC):
        stream = gzip.GzipFile(fileobj=source)
    head = stream.peek(4)[:4]
    for magic, description in _OTHER_FORMATS.items():
        if head.startswith(magic):
            raise TraceError(f"the file is {description}")
    # Ids and times are ASCII: a foreign byte is harmless in a comment, and refused in a value.
    return io.TextIOWrapper(stream, encoding=_encoding(head), errors="replace")


def _encoding(head: bytes) -> str:
    # UTF-32 comes first because its little-endian mark starts with that of UTF-16.
    if head in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head[1::2] == b"\0\0":
        return "utf-16-le"
    if head[::2] == b"\0\0":
        return "utf-16-be"
    return "utf-8"


def _checked(number: int, text: str) -> Line:
    if "\0" in text:
        raise TraceError("found a NUL byte, so this is not a text file", number)
    if len(text) > LINE_MAX_CHARS:
        raise TraceError(f"the line is longer than {LINE_MAX_CHARS:,} characters", number)
    # Files joined with `cat` have byte order marks in the middle, and DOS ends one with Ctrl-Z.
    return Line(number, text.strip("\ufeff\x1a"))
