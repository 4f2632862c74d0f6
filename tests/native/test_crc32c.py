import random
from collections.abc import Iterator

import pytest

from qim_store._native import ffi, lib, simd

DATA = random.Random(1).randbytes(2_500)  # several rounds of the three-stripe loop


@pytest.fixture(autouse=True, params=simd.available())
def every_instruction_set(request: pytest.FixtureRequest) -> Iterator[None]:
    with simd.forced(request.param):
        yield


def crc32c(data: bytes | memoryview, crc: int = 0) -> int:
    return int(lib.qim_crc32c(crc, ffi.from_buffer("uint8_t[]", data), len(data)))


def bitwise_crc_of_each_prefix(data: memoryview) -> Iterator[int]:
    state = 0xFFFFFFFF
    for byte in data:
        state ^= byte
        for _ in range(8):
            state = state >> 1 ^ (0x82F63B78 if state & 1 else 0)
        yield state ^ 0xFFFFFFFF


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        pytest.param(b"", 0, id="empty"),
        pytest.param(b"123456789", 0xE3069283, id="check value"),
        pytest.param(bytes(32), 0x8A9136AA, id="RFC 3720 zeros"),
        pytest.param(b"\xff" * 32, 0x62A8AB43, id="RFC 3720 ones"),
        pytest.param(bytes(range(32)), 0x46DD794E, id="RFC 3720 ascending"),
    ],
)
def test_known_vectors(data: bytes, expected: int) -> None:
    assert crc32c(data) == expected


@pytest.mark.parametrize("misalignment", range(8))
def test_every_length_matches_the_bitwise_definition(misalignment: int) -> None:
    data = memoryview(DATA)[misalignment:]
    for length, expected in enumerate(bitwise_crc_of_each_prefix(data), start=1):
        assert crc32c(data[:length]) == expected


def test_chains_at_any_cut() -> None:
    chained = {crc32c(DATA[cut:], crc32c(DATA[:cut])) for cut in range(len(DATA) + 1)}
    assert chained == {crc32c(DATA)}
