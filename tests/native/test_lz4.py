import random

import lz4.block  # type: ignore[import-untyped]
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qim_store._native import ffi, lib

GUARD = b"\xa5" * 32


def compress(raw: bytes) -> bytes:
    bound = lib.qim_lz4_bound(len(raw))
    out = bytearray(bound) + GUARD
    size = lib.qim_lz4_compress(raw, len(raw), ffi.from_buffer("uint8_t[]", out))
    assert out[bound:] == GUARD
    return bytes(out[:size])


def decompress(block: bytes, raw_len: int) -> bytes | None:
    out = bytearray(raw_len) + GUARD
    status = lib.qim_lz4_decompress(block, len(block), ffi.from_buffer("uint8_t[]", out), raw_len)
    assert out[raw_len:] == GUARD
    return None if status else bytes(out[:raw_len])


def check_both_ways(raw: bytes) -> None:
    block = compress(raw)
    assert decompress(block, len(raw)) == raw
    assert lz4.block.decompress(block, uncompressed_size=len(raw)) == raw
    for mode in ("default", "high_compression"):
        assert decompress(lz4.block.compress(raw, mode=mode, store_size=False), len(raw)) == raw


def chatter(size: int) -> bytes:
    rng = random.Random(size)
    words = [rng.randbytes(rng.randint(2, 24)) for _ in range(100)]
    return b"".join(rng.choices(words, k=size // 2))[:size]


@settings(deadline=None)
@given(st.lists(st.tuples(st.binary(max_size=40), st.integers(1, 30))))
def test_runs_of_patterns(runs: list[tuple[bytes, int]]) -> None:
    check_both_ways(b"".join(pattern * repeats for pattern, repeats in runs))


@pytest.mark.parametrize("period", [1, 2, 3, 7, 8, 9, 15, 16, 17, 270, 600])
def test_every_short_length(period: int) -> None:
    raw = random.Random(period).randbytes(period) * 600
    for length in range(600):
        check_both_ways(raw[:length])


@pytest.mark.parametrize("size", [4_096, 16_384, 65_537, 3 << 20])
def test_large_inputs(size: int) -> None:
    for raw in (chatter(size), bytes(size), random.Random(size).randbytes(size)):
        check_both_ways(raw)


@pytest.mark.parametrize("distance", [65_535, 65_536, 65_537])
def test_a_repeat_at_the_edge_of_the_window(distance: int) -> None:
    phrase = random.Random(0).randbytes(64)
    check_both_ways(phrase.ljust(distance, b"\0") + phrase)


@pytest.mark.parametrize("size", [4_096, 16_384, 1 << 20])
def test_compresses_about_as_well_as_the_lz4_package(size: int) -> None:
    raw = chatter(size)
    assert len(compress(raw)) < 1.1 * len(lz4.block.compress(raw, store_size=False))


def test_a_block_written_by_hand() -> None:
    assert decompress(b"\x14a\x01\x00\x50bcdef", 14) == b"aaaaaaaaabcdef"


@pytest.mark.parametrize(
    ("block", "raw_len"),
    [
        pytest.param(b"", 0, id="no token"),
        pytest.param(b"\x14a\x00\x00\x50bcdef", 14, id="distance of zero"),
        pytest.param(b"\x14a\x02\x00\x50bcdef", 14, id="distance before the start"),
        pytest.param(b"\x19a\x01\x00", 14, id="ends in a match"),
        pytest.param(b"\x15a\x01\x00\x40cdef", 14, id="match ends too late"),
        pytest.param(b"\x10a\x01\x00\x50bcdef", 10, id="match starts too late"),
        pytest.param(b"\x14a\x01\x00\x50bcdef\x00", 14, id="trailing byte"),
        pytest.param(b"\xf0" + b"\xff" * 999, 100, id="endless literal length"),
        pytest.param(b"\x1fa\x01\x00" + b"\xff" * 999, 100, id="endless match length"),
    ],
)
def test_malformed_blocks_are_refused(block: bytes, raw_len: int) -> None:
    assert decompress(block, raw_len) is None


def test_only_the_whole_block_and_the_exact_size_are_accepted() -> None:
    block = compress(chatter(1_000))
    assert all(decompress(block[:cut], 1_000) is None for cut in range(len(block)))
    assert [size for size in range(1_100) if decompress(block, size) is not None] == [1_000]


def test_a_damaged_block_is_refused_or_read_as_the_lz4_package_reads_it() -> None:
    rng = random.Random(0)
    block = compress(chatter(1_000))
    for _ in range(5_000):
        damaged = bytearray(block)
        damaged[rng.randrange(len(block))] = rng.randrange(256)
        if (raw := decompress(bytes(damaged), 1_000)) is not None:
            assert raw == lz4.block.decompress(damaged, uncompressed_size=1_000)
