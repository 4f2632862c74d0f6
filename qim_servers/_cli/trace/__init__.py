"""Reads traces: text files of `sender recipient time` lines, as people have them."""

from qim_servers._cli.trace.model import Row, Trace, TraceError
from qim_servers._cli.trace.reader import read_trace

__all__ = ["Row", "Trace", "TraceError", "read_trace"]
