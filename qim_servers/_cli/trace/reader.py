"""Sorts a trace's lines into comments, a header and messages."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

from qim_servers._cli.trace.decoding import decode_lines
from qim_servers._cli.trace.fields import delimiter_of, split_exactly
from qim_servers._cli.trace.layout import Layout, header_layout, named_layout
from qim_servers._cli.trace.model import Line, Row, Trace, TraceError, excerpt
from qim_servers._cli.trace.values import check_time, parse_id

_TITLE_MAX_LINES = 10

_BLANK = re.compile(r'(?:[\s,;|]|"")*')  # a spreadsheet's empty row keeps its delimiters
# A row whose first cell is a spreadsheet error, such as #REF!, must not vanish as a comment.
_COMMENT = re.compile(r'\s*"?(?:#(?!N/A\b|[A-Z/0]+[!?]"?[,;\t]|#{3,}[,;\t]\d)|%|//)')
_TRAILING_COMMENT = re.compile(r"\s#.*")
_TWO_NUMBERS = re.compile(r"""(?:^|[\s,;|"])\d+["\s,;|]+\d""")


def read_trace(path: Path) -> Trace:
    """Read all of `path`, or raise TraceError at the first line that isn't understood."""
    with path.open("rb") as source:
        lines = (line for line in decode_lines(source) if not _BLANK.fullmatch(line.text))
        return _parse(lines)


def _parse(lines: Iterator[Line]) -> Trace:
    commented_header = None
    for first in lines:
        if not _COMMENT.match(first.text):
            break
        # numpy and SNAP put the header in a comment, sometimes after a label such as "Columns:".
        names = first.text.rpartition(":")[2].lstrip("#%/ \t")
        commented_header = named_layout(names) or commented_header
    else:
        return Trace([], [])

    rest = (line for line in lines if not _COMMENT.match(line.text))
    head = [first, *islice(rest, _TITLE_MAX_LINES)]
    titles = _count_titles(head)
    notes = [f"line {n}: skipped {excerpt(text)}, above the header" for n, text in head[:titles]]
    top, below = head[titles], chain(head[titles + 1 :], rest)
    try:
        layout = header_layout(top.text)
    except ValueError as error:
        raise TraceError(str(error), top.number) from error
    if layout is None:
        layout = Layout(delimiter_of(top.text))
        if commented_header and _fits(top, commented_header):
            layout = commented_header
        return Trace(_rows(chain([top], below), layout), notes)

    # Files that were joined repeat their header.
    rows = _rows((line for line in below if line.text != top.text), layout)
    if layout.assumed:
        if not rows:
            raise TraceError(f"{excerpt(top.text)} is not `sender recipient time`", top.number)
        notes.append(
            f"line {top.number}: took {excerpt(top.text)} for a header, and its unknown names "
            f"for {', '.join(layout.assumed)}"
        )
    return Trace(rows, notes)


def _count_titles(head: list[Line]) -> int:
    """Count the lines above an unmistakable header, unless one of them might be a message."""
    for index, line in enumerate(head):
        if named_layout(line.text):
            return index
        if _TWO_NUMBERS.search(line.text):
            break
    return 0


def _fits(line: Line, layout: Layout) -> bool:
    """A comment that has more words than the file has columns is prose, not a header."""
    try:
        split_exactly(_TRAILING_COMMENT.sub("", line.text), layout.delimiter, layout.width)
    except ValueError:
        return False
    return True


def _rows(lines: Iterable[Line], layout: Layout) -> list[Row]:
    rows = []
    for line in lines:
        try:
            rows.append(_row(line, layout))
        except ValueError as error:
            raise TraceError(str(error), line.number) from error
    return rows


def _row(line: Line, layout: Layout) -> Row:
    # In a wider file a # may belong to a column of text.
    text = _TRAILING_COMMENT.sub("", line.text) if layout.width == 3 else line.text
    try:
        fields = split_exactly(text, layout.delimiter, layout.width)
    except ValueError as error:
        raise ValueError(
            f"{error} in {excerpt(text)}: a line is `sender recipient time`, "
            "unless a header names other columns"
        ) from error
    return Row(
        line.number,
        parse_id("sender", fields[layout.sender]),
        parse_id("recipient", fields[layout.recipient]),
        check_time(" ".join(fields[column] for column in layout.time)),
    )
