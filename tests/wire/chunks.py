"""Chunks made by hand, from the protocol's description."""

import struct
import zlib

import lz4.block

from qim_servers._wire.errors import ProtocolViolation
from qim_store import PayloadTooLarge

CHUNK = 64 << 10
COMPRESSED, MORE = 1, 2


def chunk(data=b"", *, magic=0x514D, version=1, flags=0, opcode=3, stream=0, id=1, length=None):
    length = len(data) if length is None else length
    header = struct.pack(">HBBHHII", magic, version, flags, opcode, stream, id, length)
    return header + zlib.crc32(header).to_bytes(4) + data


def _packed(claimed, real):
    block = lz4.block.compress(bytes(real), store_size=False)
    return chunk(claimed.to_bytes(4) + block, flags=COMPRESSED)


def _part(stream=0, **fields):
    return chunk(bytes(CHUNK), flags=MORE, stream=stream, **fields)


BROKEN = {
    "magic": (chunk(magic=0x514E), ProtocolViolation),
    "two bytes of another protocol": (b"\x16\x03", ProtocolViolation),
    "checksum": (chunk()[:19] + bytes([chunk()[19] ^ 1]), ProtocolViolation),
    "version": (chunk(version=2), ProtocolViolation),
    "flags": (chunk(flags=8), ProtocolViolation),
    "stream": (chunk(stream=3), ProtocolViolation),
    "a length of 4 GiB": (chunk(length=2**32 - 1), PayloadTooLarge),
    "a chunk over 64 KiB": (chunk(length=CHUNK + 1), PayloadTooLarge),
    "chunks over 4 MiB": (_part() * 64 + chunk(b"x"), PayloadTooLarge),
    "streams over 4 MiB": ((_part(0) + _part(1)) * 32 + _part(2), PayloadTooLarge),
    "a chunk of another frame": (_part() + chunk(id=2), ProtocolViolation),
    "crumbs": (chunk(b"x", flags=MORE), ProtocolViolation),
    "expands past the limit": (_packed(8 << 20, 8 << 20), PayloadTooLarge),
    "expands past its claim": (_packed(2_000, 8 << 20), ProtocolViolation),
    "expands short of its claim": (_packed(2_000, 1_999), ProtocolViolation),
    "claims nothing": (_packed(0, 8 << 20), ProtocolViolation),
    "not LZ4": (chunk(bytes([0, 0, 1, 0]) + b"\xff" * 9, flags=COMPRESSED), ProtocolViolation),
}
