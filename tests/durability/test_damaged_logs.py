"""A torn tail is told apart from damage to synced data, wherever that can be done.

The limit: after an unclean stop, the frames that have no whole frame after them, in any log, look
torn if they are damaged or cut off. The store then opens as it was before them.
"""

import struct
from random import Random

import pytest

from qim_store import CursorRebased, direct
from qim_store.lsm import _wal
from qim_store.lsm._directory import Directory
from tests.durability.damage import (
    SETUP,
    WAL_HEADER_BYTES,
    Specimen,
    Verdict,
    closed_store,
    delivered,
    files_in,
    flipped,
    frames,
    image_with,
    killed_store,
)
from tests.durability.disk import SimDisk
from tests.durability.setups import PATH
from tests.durability.simulation import simulate


@pytest.fixture
def store():
    return killed_store()


@pytest.fixture
def last(store):
    """The last log's name and bytes, and where its last frame starts and ends."""
    _, name = store.named(".wal")
    return name, store.files[name], *frames(name, store.files[name])[-1]


def test_any_flipped_byte_before_the_last_frame_is_damage(store, last):
    for name in store.named(".wal"):
        data = store.files[name]
        spans = frames(name, data)[: -1 if name == last[0] else None]
        assert len(spans) > 2
        for start, end in spans:
            body = start + WAL_HEADER_BYTES
            for offset in (*range(start, body), *range(body, end, 7), end - 1):
                assert store.read_back({name: flipped(data, offset)}) is Verdict.REFUSED, offset


def test_an_earlier_log_that_is_cut_short_is_damage(store):
    name, _ = store.named(".wal")
    data = store.files[name]
    for start, end in frames(name, data):
        for length in (start, start + 1, start + WAL_HEADER_BYTES, end - 1):
            assert store.read_back({name: data[:length]}) is Verdict.REFUSED, length


def test_a_missing_log_is_damage(store):
    first, second = store.named(".wal")
    for gone in ([first], [second], [first, second]):
        assert store.read_back(dict.fromkeys(gone)) is Verdict.REFUSED


def test_a_zeroed_missing_or_swapped_frame_is_damage(store, last):
    name, data, _, _ = last
    _, (a, b), (_, c), *_ = frames(name, data)
    assert store.read_back({name: data[:a] + bytes(b - a) + data[b:]}) is Verdict.REFUSED
    assert store.read_back({name: data[:a] + data[b:c] + data[a:b] + data[c:]}) is Verdict.REFUSED
    assert store.read_back({name: data[:b] + bytes(c - b) + data[c:]}) is Verdict.REFUSED


def test_whatever_follows_the_last_frame_is_ignored(store, last):
    name, data, start, end = last
    huge = struct.pack("<4sIQQ", data[:4], 0, 2**64 - 1, 0) + bytes(64)
    older_log = store.files[store.named(".wal")[0]]
    tails = b"", bytes(70_000), Random(0).randbytes(3_000), huge, data[start:end], older_log
    for tail in tails:
        assert store.read_back({name: data[:end] + tail}) is Verdict.UNAFFECTED


def test_an_older_logs_frames_never_replay_even_at_their_own_offsets(store, last):
    name, data, _, _ = last
    start, stale = data[:WAL_HEADER_BYTES], store.files[store.named(".wal")[0]][WAL_HEADER_BYTES:]
    assert delivered(store, {name: start + stale}) == delivered(store, {name: start})


def test_a_last_log_that_was_emptied_or_replaced_is_damage(store, last):
    name, data, _, _ = last
    older_log = store.files[store.named(".wal")[0]]
    for content in b"", data[: WAL_HEADER_BYTES - 1], bytes(len(data)), older_log:
        assert store.read_back({name: content}) is Verdict.REFUSED


def test_a_damaged_last_frame_is_dropped_whole(store, last):
    name, data, start, end = last
    before = Specimen(store.files, store.ledger_before_the_last_frame)
    for offset in (*range(start, start + WAL_HEADER_BYTES), *range(start, end, 23), end - 1):
        assert before.read_back({name: flipped(data, offset)}) is Verdict.UNAFFECTED
        assert before.read_back({name: data[:offset]}) is Verdict.UNAFFECTED


def test_a_last_log_that_is_cut_short_opens_at_the_last_whole_frame(store, last):
    name, data, _, _ = last
    lengths = []
    for start, end in frames(name, data)[1:]:
        state = delivered(store, {name: data[:start]})
        assert state == delivered(store, {name: data[: end - 1]})
        assert state == delivered(store, {name: data[:start] + bytes(len(data) - start)})
        lengths.append(len(state))
    assert lengths == sorted(lengths)
    assert lengths[0] < lengths[-1] < len(delivered(store, {}))


def test_a_cursor_past_a_lost_tail_is_rebased_even_after_new_sends(store, last):
    async def read():
        im = await SETUP.open(store.ledger)
        return (await im.sync(2)).cursor

    async def send_then_resume(cursor):
        im = await SETUP.open(store.ledger)
        for _ in range(3):
            await im.send(1, direct(1, 2), "new")
        await im.settle()
        await im.sync(2, cursor)

    name, data, start, _ = last
    cursor, _ = simulate(SimDisk(image_with(store.files), 1), read())
    with pytest.raises(CursorRebased):
        simulate(
            SimDisk(image_with(store.files | {name: data[:start]}), 2), send_then_resume(cursor)
        )


def test_a_write_after_a_torn_tail_survives_the_next_stop(store, last):
    async def send():
        im = await SETUP.open(store.ledger)
        return await im.send(1, direct(1, 2), "after the tear")

    name, data, start, end = last
    torn = store.files | {name: data[: (start + end) // 2]}
    ack, image = simulate(SimDisk(image_with(torn)), send())
    assert ack.message_id in delivered(Specimen(files_in(image), store.ledger), {})


def test_a_clean_close_leaves_no_log_to_be_in_doubt():
    assert not closed_store().named(".wal")


def test_a_torn_frame_full_of_look_alikes_is_searched_in_one_pass(monkeypatch):
    directory = Directory(SimDisk(image_with({"LOCK": b""})), PATH)
    look_alike = struct.pack("<4sIQQ", _wal._MAGIC, 0, 10_000, 0)
    _wal.WalWriter(directory, 1, 1).commit([look_alike * 2_000], 0)
    torn = files_in(directory.disk.image())["000001.wal"][: len(look_alike) * 2_000]
    bodies, checksum = [], _wal._body_checksum

    def counted(crc, body):
        bodies.append(len(body))
        return checksum(crc, body)

    monkeypatch.setattr(_wal, "_body_checksum", counted)
    directory = Directory(SimDisk(image_with({"000001.wal": torn})), PATH)
    assert not list(_wal.WalReader(directory, 1, 1).groups())
    assert sum(bodies) <= len(torn)
