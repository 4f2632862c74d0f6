"""What the engine's tests share."""

import asyncio
import functools
import shutil
import struct
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import lz4.block

from qim_store._native import ffi, lib

TINY = "memtable_size=4KiB&block_size=256&cache_size=8KiB"

_BLOCK = struct.Struct("<4xBxII")  # its format, its stored length and its raw length


def url_of(path, query=""):
    return f"lsm://{quote(str(path))}?{query}"


def engine_of(opened):
    """Of a messenger or a store."""
    store = opened._core.stores.mailboxes if hasattr(opened, "_core") else opened
    return store.backend.engine


def in_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def texts(im, user, cursor=None):
    """Of every message in the user's mailbox, in order."""
    found = []
    while True:
        page = await im.sync(user, cursor, limit=1_000)
        found += [event.message.text for event in page.events if event.kind == "message"]
        cursor = page.cursor
        if not page.has_more:
            return found


def python(code, *arguments):
    """A child process with `URL` as its first argument, and pipes to talk over."""
    prelude = "import asyncio, os, sys, qim_store\nURL = sys.argv[1]\n"
    command = [sys.executable, "-u", "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(command, text=True, **pipes)


def finish(child):
    """Its output, provided that it ended well and quietly."""
    output, errors = child.communicate(timeout=120)
    assert (child.returncode, errors) == (0, "")
    return output


def copy_as_if_killed(store, target):
    shutil.copytree(store, target, ignore=shutil.ignore_patterns("SOCKET"))


def disk_bytes(path):
    total = 0
    for file in path.iterdir():
        try:
            total += file.stat().st_size
        except FileNotFoundError:  # a merge has just removed it
            continue
    return total


def stored_bytes(path):
    """All that a store's files hold, with each block of a run also as it is before compression."""
    parts = []
    for file in filter(Path.is_file, path.iterdir()):
        data = b""
        with suppress(FileNotFoundError):  # a merge has replaced it
            parts.append(data := file.read_bytes())
        at = 0
        while file.suffix == ".run" and at + _BLOCK.size <= len(data):
            form, stored, raw = _BLOCK.unpack_from(data, at)
            body, at = data[at + _BLOCK.size : at + _BLOCK.size + stored], at + _BLOCK.size + stored
            if len(body) < stored:  # it is still being written
                break
            if form == 2:
                inner = ffi.new("uint8_t[]", int.from_bytes(body[:4], "little"))
                assert not lib.qim_huffman_decode(body[4:], stored - 4, inner, len(inner))
                body = ffi.buffer(inner)[:]
            parts.append(body if len(body) == raw else lz4.block.decompress(body, raw))
    return b"".join(parts)
