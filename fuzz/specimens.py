"""Uses a real store for a moment, and keeps what it wrote."""

import asyncio
import tempfile
from contextlib import suppress
from pathlib import Path

import msgspec

import qim_store
from qim_store.lsm import _manifest
from qim_store.lsm._directory import MANIFEST, Directory, run_name
from qim_store.lsm._os_disk import OsDisk
from qim_store.lsm._wal import WalReader


class Specimens(msgspec.Struct):
    manifests: list[bytes] = []
    groups: list[bytes] = []  # of logged operations
    trees: list[list[bytes]] = []  # each tree's runs, newest first


def collect():
    found = Specimens()
    with tempfile.TemporaryDirectory() as path:
        directory = Directory(OsDisk(), path)
        for visit in range(2):
            asyncio.run(_chat(directory, visit, found))
            found.manifests.append(directory.read(MANIFEST))
        for infos in _manifest.read(directory).trees:
            found.trees.append([Path(path, run_name(info.number)).read_bytes() for info in infos])
    return found


def operations(group):
    """A group's operations follow one another, with no count before them."""
    for count in range(len(group) + 1):
        with suppress(msgspec.DecodeError):
            return msgspec.msgpack.decode(b"\xdd" + count.to_bytes(4) + group)
    raise ValueError("a logged group is not MessagePack")


def binaries(value):
    """Every binary string in a decoded value, and in those of them that are MessagePack too."""
    if isinstance(value, list):
        for item in value:
            yield from binaries(item)
    elif isinstance(value, bytes):
        yield value
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield from binaries(msgspec.msgpack.decode(value))


async def _chat(directory, visit, found):
    async with qim_store.open(f"lsm://{directory.path}?block_size=128", shards=1) as im:
        room = await im.create_group(visit + 1, [1, 2, 3])
        for conversation in (qim_store.direct(1, 2), room):
            first = await im.send(1, conversation, "hello " * 8, mentions=[2])
            second = await im.send(2, conversation, b"\0\1", reply_to=first.conversation_seq)
            await im.edit(1, conversation, first.conversation_seq, "hullo")
            await im.recall(2, conversation, second.conversation_seq)
            await im.mark_read(1, conversation, second.conversation_seq)
        await im.add_members(room, [4])
        await im.remove_members(room, [3])
        await im.settle()
        manifest = _manifest.read(directory)
        found.groups += map(bytes, WalReader(directory, manifest.salt, manifest.wal).groups())
