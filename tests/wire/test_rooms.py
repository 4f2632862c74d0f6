import pytest

from qim_servers._wire import qim_pb2 as pb
from qim_servers._writer.rooms import Rooms
from qim_store import PayloadTooLarge


def say(rooms, room, text="x", tenant=0):
    return pb.RoomBatch.FromString(rooms.append(tenant, 1, pb.RoomSend(room=room, text=text), 5))


def kept(rooms, room, **seen):
    batch = pb.RoomBatch.FromString(rooms.recent(0, pb.RoomJoin(room=room, **seen)))
    return [message.room_seq for message in batch.messages]


def test_a_room_keeps_its_last_256():
    rooms = Rooms()
    (epoch,) = {say(rooms, "r").room_epoch for _ in range(300)}
    ring = list(range(45, 301))
    for after, expected in (0, ring), (44, ring), (45, ring[1:]), (300, []), (2**64 - 1, []):
        assert kept(rooms, "r", room_epoch=epoch, after_seq=after) == expected
    assert kept(rooms, "r", room_epoch=epoch + 1, after_seq=300) == ring


def test_the_idlest_room_makes_way_and_starts_afresh():
    rooms = Rooms(max_bytes=16_000)
    idle, busy = say(rooms, "idle"), say(rooms, "busy")
    for name in "abc":
        say(rooms, name, "x" * 4_000)
        assert say(rooms, "busy").room_epoch == busy.room_epoch
    again = say(rooms, "idle")
    assert (again.room_epoch != idle.room_epoch, again.messages[0].room_seq) == (True, 1)


def test_neither_joins_nor_a_greedy_tenant_push_a_room_out():
    rooms = Rooms(max_bytes=16_000)
    say(rooms, "quiet")
    for name in map(str, range(100)):
        kept(rooms, name)
        say(rooms, name, "x" * 4_000, tenant=1)
    assert kept(rooms, "quiet") == [1]


def test_a_large_message_is_refused_and_takes_no_number():
    rooms = Rooms()
    with pytest.raises(PayloadTooLarge):
        say(rooms, "r", "é" * 2_049)
    assert say(rooms, "r", "é" * 2_048).messages[0].room_seq == 1
