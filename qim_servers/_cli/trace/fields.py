"""Splits one line into fields. A ValueError says why it can't be done."""

import csv
import re

SPACES = " "  # as a delimiter: any run of white space

# A semicolon outranks a comma, which such files use for decimals.
_DELIMITERS = (";", ",", "\t", "|", SPACES)
_SPACED_ISO_TIME = re.compile(
    r"(?<!\S)\d{4}-\d\d-\d\d\s+\d\d:\d\d\S*(?:\s+(?:Z|UTC|GMT|[+-]\d\d(?::?\d\d)?)(?!\S))?"
)


def delimiter_of(text: str) -> str:
    """The first delimiter that makes three fields of `text`, or else the first that it has."""
    present = [delimiter for delimiter in _DELIMITERS if delimiter in text]
    for delimiter in present:
        try:
            if len(trimmed(split(text, delimiter))) >= 3:
                return delimiter
        except ValueError:
            continue
    return present[0] if present else SPACES


def split(text: str, delimiter: str) -> list[str]:
    if '"' not in text:
        fields = text.split(None if delimiter == SPACES else delimiter)
    else:
        if delimiter == SPACES:
            text = " ".join(text.split())
        else:
            text = re.sub(rf'" +(?={re.escape(delimiter)}|$)', '"', text)
        try:
            reader = csv.reader([text], delimiter=delimiter, skipinitialspace=True, strict=True)
            fields = next(reader)
        except csv.Error as error:
            raise ValueError("a quote is misplaced, or not closed on this line") from error
    return [field.strip() for field in fields]


def split_exactly(text: str, delimiter: str, width: int) -> list[str]:
    """Split into `width` fields. Lines that were added by hand may have their own delimiter."""
    # Only a wider file can have a column of free text, with stray delimiters in it.
    if width == 3 or delimiter not in text:
        delimiter = delimiter_of(text)
    fields = split(text, delimiter)
    if len(trimmed(fields)) <= width <= len(fields):
        return fields[:width]
    if delimiter in (SPACES, "\t"):
        # Perhaps tabs align the columns, or a space inside a time was taken for a delimiter.
        loose = split(_SPACED_ISO_TIME.sub(r'"\g<0>"', text), SPACES)
        if len(loose) == width:
            return loose
    raise ValueError(f"expected {width} fields but found {len(trimmed(fields))}")


def trimmed(fields: list[str]) -> list[str]:
    """Drop the empty fields that spreadsheets pad a row with."""
    end = len(fields)
    while end and not fields[end - 1]:
        end -= 1
    return fields[:end]
