import random
import tracemalloc
import zlib

import lz4.block
import pytest

from fuzz import wire
from qim_servers._wire import frames
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import ProtocolViolation
from qim_store import PayloadTooLarge
from tests.wire.chunks import BROKEN, chunk

KIB, MIB = 1 << 10, 1 << 20
noise = random.Random(1).randbytes


def decoded(data, step=None):
    decoder, step = frames.Decoder(), step or len(data)
    return [f for at in range(0, len(data), step) for f in decoder.feed(data[at : at + step])]


def test_the_documented_example():
    example = "51 4d 01 00 01 01 00 01 00 00 00 07 00 00 00 02 30 0e c0 77 10 32"
    payload = pb.PullMailbox(limit=50).SerializeToString()
    assert frames.encode(pb.PULL_MAILBOX, 7, payload) == (1, [bytes.fromhex(example)])
    assert zlib.crc32(bytes.fromhex(example)[:16]) == 0x300EC077


@pytest.mark.parametrize("size", [0, 1023, 1024, 64 * KIB, 64 * KIB + 1, 4 * MIB])
@pytest.mark.parametrize("make", [bytes, noise], ids=["zeros", "noise"])
def test_payloads_come_back_however_the_stream_is_cut(size, make):
    payload = make(size)
    _, chunks = frames.encode(pb.SEND_MESSAGE, 2**32 - 1, payload)
    assert max(map(len, chunks)) <= 64 * KIB + 20
    assert bool(chunks[0][3] & frames.COMPRESSED) == (make is bytes and size >= 1024)
    for step in None, 1 + size // 1_000:
        assert decoded(b"".join(chunks) * 2, step) == [(pb.SEND_MESSAGE, 2**32 - 1, payload)] * 2


def test_a_payload_over_the_limit_is_not_sent():
    with pytest.raises(PayloadTooLarge):
        frames.encode(pb.SEND_MESSAGE, 1, bytes(4 * MIB + 1))


def test_a_pong_passes_the_rest_of_a_page():
    backlog, page = frames.Backlog(), noise(MIB)
    backlog.add(frames.encode(pb.HISTORY_BATCH, 1, page))
    written = [backlog.take()]
    backlog.add(frames.encode(pb.SEND_ACK, 2, b"ack"))
    backlog.add(frames.encode(pb.PONG, 3, b""))
    written += [backlog.take(), backlog.take()]
    assert decoded(b"".join(written)) == [(pb.PONG, 3, b""), (pb.SEND_ACK, 2, b"ack")]
    written += [backlog.take() for _ in range(backlog.chunks)]
    assert decoded(b"".join(written))[2] == (pb.HISTORY_BATCH, 1, page)
    assert backlog.bytes == 0


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_stream_is_refused_in_bounded_memory(name):
    data, error = BROKEN[name]
    tracemalloc.start()
    try:
        with pytest.raises(error):
            decoded(data, 256 * KIB)
        assert tracemalloc.get_traced_memory()[1] < 6 * MIB
    finally:
        tracemalloc.stop()


def test_every_flipped_bit_of_a_header_is_caught():
    whole = int.from_bytes(chunk())
    for bit in range(160):
        with pytest.raises(ProtocolViolation):
            decoded((whole ^ 1 << bit).to_bytes(20))


def test_another_implementations_choices_are_accepted():
    packed = (5).to_bytes(4) + lz4.block.compress(b"short", store_size=False)
    data = chunk(bytes(KIB), flags=2, stream=2) + chunk(b"x", stream=2) + chunk(packed, flags=5)
    assert [payload for _, _, payload in decoded(data)] == [bytes(KIB) + b"x", b"short"]


def test_mutated_streams():
    """A short run of what `make fuzz` does with guidance."""
    rng, seeds = random.Random(7), list(wire.seeds())
    for _ in range(3_000):
        data = bytearray(rng.choice(seeds))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(min(len(data), rng.choice([20, 80, 10_000])))
            data[at : at + rng.choice([0, 1, 1, 1, 2])] = rng.randbytes(1)
        wire.stream(bytes(data), rng.random() < 0.9)
