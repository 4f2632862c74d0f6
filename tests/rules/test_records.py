"""Stores hold these bytes. If a test here fails, the change needs a new format version.

Fields are given by name and with distinct values, so that reordering them fails too. Short ids
keep the bytes readable: `c4 01 63` is b"c".
"""

from collections.abc import Callable

import msgspec
import pytest
from msgspec.structs import replace

from qim_store import CorruptEntry
from qim_store._formats import commit_notes, files, followers, keyrings, notes, records, snapshots
from qim_store._formats import migration_history as moves
from qim_store._formats.records import Codec, KeyType, Kind, Record, State, encode
from qim_store._rules import clock
from qim_store._rules.retention import StoredOptions
from qim_store._storage.tiers import ArchivePoint
from qim_store._write.health import Stop, StoppedJobs
from qim_store._write.set_aside import Damage, SetAsideList, SetAsideLists
from qim_store._write.trimming import Marks, ProgressMark
from qim_store.contracts.shard_state import Progress, ShardState
from qim_store.lsm._arrivals import StepsBack
from qim_store.lsm._log import _LogEpoch, _LogRow, _StreamState
from qim_store.lsm._scrubber import _Debt
from qim_store.lsm._unpublished import _Batch
from qim_store.redis_lua._placement import FirstLayout, Layout, Phase
from qim_store.redis_lua._shard_codec import Arrival, Bucket, _StoredState, _Unfinished
from qim_store.scylla import (
    _conversations,
    _entries,
    _groups,
    _layout,
    _ledger,
    _recovery,
    _registry,
    _shard,
)

EVENT = records.CommitEvent(
    kind=Kind.MEMBERSHIP,
    event_id=b"e",
    conversation=b"c",
    version=4,
    seq=5,
    actor=6,
    audience_version=7,
    created_ms=8,
    expires_ms=9,
    message_id=b"m",
    previous_membership_version=10,
    joined=True,
    changed=b"u",
)
EVENT_HEX = "9e 01 03 c40165 c40163 04 05 06 07 08 09 c4016d 0a c3 c40175"

BUCKET = Bucket(number=2, seq_high=3, opened_ms=4, retention_ms=5, expires_ms=6)
BUCKET_HEX = "96 01 02 03 04 05 06"
CQL_BUCKET = _entries.Bucket(number=2, after_seq=3, opened_ms=4, retention_ms=5)
CQL_BUCKET_HEX = "95 01 02 03 04 05"
PROGRESS, PROGRESS_HEX = Progress(b"d", 2, 3), "95 01 c40164 02 03 90"
BEGUN = _shard.Begun(progress=PROGRESS, bucket=CQL_BUCKET, arrived_ms=6)
BEGUN_HEX = f"94 01 {PROGRESS_HEX} {CQL_BUCKET_HEX} 06"
INTENT = _conversations.Intent(
    name=b"n", messages=[], parts=2, claims={}, transition=None, transition_users=b"u"
)
INTENT_HEX = "97 01 c4016e 90 02 80 c0 c40175"
TALLY = snapshots.Tally(
    version=2,
    read_seq=3,
    reached_seq=4,
    count=5,
    exact=False,
    mentions=6,
    scanned=7,
    deepest=8,
    skipped=9,
    from_ms=10,
    until_ms=11,
    is_held=True,
    hidden_id=b"h",
)
TALLY_HEX = "9e 01 02 03 04 05 c2 06 07 08 09 0a 0b c3 c40168"

GOLDEN = [
    (
        moves.Migration(source=b"s", seq_floor=5, token=b"t", finished=True, sealed_for="u"),
        "9601 c40173 05 c40174 c3 a175",
    ),
    (followers.Place(cursor="c", saved_ms=2), "93 01 a163 02"),
    (
        followers.Followers(places={"n": followers.Place("c", 2)}, seen_ms=3),
        "93 01 81 a16e 9301a16302 03",
    ),
    (clock.ExpiryMark(id_ms=2, wall_ms=3), "93 01 02 03"),
    (clock.IdLead(id_ms=2, from_ms=3), "93 01 02 03"),
    (
        clock.ClockState(
            boot=b"b",
            trusted_ms=2,
            trusted_uptime_ms=3,
            wall_ms=4,
            wall_uptime_ms=5,
            held_since_uptime_ms=6,
            gap_is_unknown=True,
            marks=(clock.ExpiryMark(7, 8),),
            lead=clock.IdLead(9, 10),
        ),
        "9a 01 c40162 02 03 04 05 06 c3 91 93010708 9301090a",
    ),
    (StoredOptions(values={"a": 2, "b": None}), "92 01 82 a161 02 a162 c0"),
    (Stop(is_damage=True, reason="r"), "93 01 c3 a172"),
    (StoppedJobs(jobs={"j": Stop(True, "r")}), "92 01 81 a16a 9301c3a172"),
    (Damage(offset=2, reason="r"), "93 01 02 a172"),
    (
        SetAsideList(lease_epoch=3, conversations={b"c": Damage(2, "r")}),
        "93 01 03 81 c40163 930102a172",
    ),
    (
        SetAsideLists(3, {b"c": Damage(2, "r")}, others={1: SetAsideList(lease_epoch=4)}),
        "94 01 03 81 c40163 930102a172 81 01 93 01 04 80",
    ),
    (StepsBack(steps=[(2, 3)]), "92 01 91 920203"),
    (_Debt(since_ms=2, generations={3: 4}), "93 01 02 81 03 04"),
    (
        records.InboxChange(previous_event_id=b"e", marks=records.ChatMarks(muted=True)),
        "93 01 c40165 9501c2c3c2c0",
    ),
    (records.Cleared(through_seq=2), "92 01 02"),
    (
        moves.PastMigration(old_shards=4, live_epoch=3, token=b"t", old_partitions=2),
        "9501 04 03 c40174 02",
    ),
    (
        moves.PastMigrations(migrations=(moves.PastMigration(4, 3, b"t"),)),
        "9201 91 9501 04 03 c40174 01",
    ),
    (
        moves.OldStream(
            first=1,
            end=9,
            log_epochs=((0, b"t"),),
            shard_epochs=((1, 2),),
            copied_ranges=((1, 0, 8),),
        ),
        "9601 01 09 919200c40174 91920102 9193010008",
    ),
    (records.Imported(revision=2, counts_as_unread=True), "93 01 02 c3"),
    (records.LoginLimits(2, 3, {"d": 4}), "94 01 02 03 81 a164 04"),
    (records.LoginChanges(((b"i", 2, "u"),)), "92 01 91 93 c40169 02 a175"),
    (records.Policy(default_ms=2, custom_ms=3, held=True), "94 01 02 03 c3"),
    (
        records.Inbox(
            marks={b"c": records.ChatMarks(pinned=True, hidden_through=2)},
            last_event_id=b"e",
            erased=True,
        ),
        "94 01 81 c40163 95 01 c3 c2 c2 02 c40165 c3",
    ),
    (records.ChatMarks(muted=True), "95 01 c2 c3 c2 c0"),
    (ArchivePoint(batches=2, offset=3, token=b"t"), "94 01 02 03 c40174"),
    (Marks(marks=[ProgressMark(2, [3])]), "92 01 91 93 01 02 9103"),
    (CQL_BUCKET, CQL_BUCKET_HEX),
    (BEGUN, BEGUN_HEX),
    (
        _shard.ShardRow(state=ShardState(packed_watermarks=b""), bucket=None, begun={b"i": BEGUN}),
        f"95 01 9a 01 00 c400 01 c400 ff 90 00 00 00 c0 81 c40169 {BEGUN_HEX} c2",
    ),
    (_shard.Filed(bucket=4, progress={b"i": PROGRESS}), f"93 01 04 81 c40169 {PROGRESS_HEX}"),
    (
        _ledger.Taken(bucket=2, through_seq=3, dispatch_ids=[b"i"], filing=b"f"),
        "95 01 02 03 91 c40169 c40166",
    ),
    (INTENT, INTENT_HEX),
    (_conversations.Staged(messages=[]), "92 01 90"),
    (
        _conversations.FirstConversation(head=None, unpublished=[EVENT], intent=INTENT),
        f"94 01 c0 91 {EVENT_HEX} {INTENT_HEX}",
    ),
    (
        _conversations.Conversation(
            published_below=3, head=None, unpublished=[EVENT], intent=None, needs_witness=True
        ),
        f"96 02 03 c0 91 {EVENT_HEX} c0 c3",
    ),
    (_groups.Roster(version=2, members=b"u"), "93 01 02 c40175"),
    (
        _recovery.Marker(slot=b"s", written_us=2, conversations=[b"c"], staged={b"n": 3}),
        "95 01 c40173 02 91c40163 81c4016e03",
    ),
    (_registry.Leases(epoch=2, held={"n": (b"o", 3, 4)}), "93 01 02 81 a16e 93 c4016f 03 04"),
    (_registry.FencedLeases(2, {"n": (b"o", 3, 4)}), "93 02 02 81 a16e 93 c4016f 03 04"),
    (_layout.FirstLayout(identity=b"i", shards=2, datacenter="d"), "94 01 c40169 02 a164"),
    (_layout.Layout(b"i", 2, "d", began_in_format_1=False), "95 02 c40169 02 a164 c2"),
    (
        records.MessageRecord(
            conversation=b"c",
            seq=3,
            message_id=b"m",
            sender=2**63 - 1,
            client_key=b"k",
            client_key_type=KeyType.BYTES,
            type="t",
            created_ms=1_700_000_000_000,
            expires_ms=4,
            membership_version=5,
            counts_as_unread=True,
            mentions=(6, 7),
            reply_to=None,
            metadata=b"{}",
            is_text=False,
            body_size=8,
            body=b"b",
            state=State.EDITED,
            revision=9,
            edited_ms=10,
            held=True,
            due_ms=11,
            rewrites=12,
            imported=records.Imported(revision=13, counts_as_unread=True),
            lifetime=records.Lifetime.CUSTOM,
            touches=14,
            has_extras=True,
            streaming=False,
            attachments=b"a",
        ),
        "dc001e 01 c40163 03 c4016d cf7fffffffffffffff c4016b 01 a174 cf0000018bcfe56800 04 05"
        "c3 920607 c0 c4027b7d c2 08 c40162 02 09 0a c3 0b 0c 93 01 0d c3 02 0e c3 c2 c40161",
    ),
    (files.Attached(id=b"i", name="n", content_type="t", size=2), "95 01 c40169 a16e a174 02"),
    (
        files.Attachments(files=(files.Attached(b"i", "n", "t", 2),)),
        "92 01 91 95 01 c40169 a16e a174 02",
    ),
    (files.Description(name="n", content_type="t", secret=b"s"), "94 01 a16e a174 c40173"),
    (files.Use(conversation=b"c", seq=2, version=3, expires_ms=4), "95 01 c40163 02 03 04"),
    (
        files.StoredFile(
            size=3,
            description=b"d",
            state=files.FileState.CLOSED,
            kept_until_ms=4,
            due_ms=5,
            uses=(files.Use(b"c", 6, 7, 8),),
        ),
        "97 01 03 c40164 02 04 05 91 95 01 c40163 06 07 08",
    ),
    (
        files.FileBucket(
            serial=2, files={b"i": files.StoredFile(3, b"d", files.FileState.READY, 4, 5)}
        ),
        "93 01 02 81 c40169 97 01 03 c40164 01 04 05 90",
    ),
    (files.BucketSum(serial=2, charged_bytes=3, due_ms=4), "94 01 02 03 04"),
    (files.FileSums(buckets={5: files.BucketSum(2, 3, 4)}), "92 01 81 05 94 01 02 03 04"),
    (files.Uploaders(owners=b"o"), "92 01 c4016f"),
    (keyrings.StoredKey(id=b"i", secret=b"s", is_retired=True), "95 01 c40169 c40173 c3 c2"),
    (keyrings.Keyring(keys=(keyrings.StoredKey(b"i", b""),)), "92 01 91 95 01 c40169 c400 c2 c2"),
    (keyrings.KeptKeys(users=b"u"), "92 01 c40175"),
    (keyrings.KeyStoreState(token=b"t", erasures=2), "93 01 c40174 02"),
    (keyrings.KeysSeen(erasures=2), "92 01 02"),
    (
        records.Head(
            version=2,
            last_seq=3,
            last_message_seq=4,
            activity=b"a",
            membership_version=5,
            member_count=6,
            shared_history=True,
            origin=b"o",
            owner=7,
            mention_only=True,
            imported_changes=((8, 9),),
            importing=True,
            merging_after=10,
            frozen=True,
            blocked_by=b"b",
            is_deleted=False,
            deleted_seq=11,
            erased_seq=12,
            info=b"i",
            admins=b"d",
            only_admins_add=True,
            has_bans=False,
            first_settings=b"s",
            creator=(13,),
            last_hide=(14, b"h"),
            last_held_seq=15,
            retimed_seq=16,
            streams=((17, 18),),
            deleted_ms=19,
        ),
        "dc001f 01 02 03 04 c40161 05 06 c3 c4016f 07 c3 c2 91 920809 c3 0a"
        "c3 c40162 c2 0b 0c c40169 c40164 c3 c2 c40173 910d 920ec40168 0f 10 91921112 13",
    ),
    (
        records.Viewer(blocks_token=b"b", hides_token=b"h", blocked_counts={2: 3}),
        "94 01 c40162 c40168 810203",
    ),
    (records.Blocked(serial=2, users=b"u"), "93 01 02 c40175"),
    (records.Unfinished(due_ms={b"c": 2}), "92 01 81c4016302"),
    (
        commit_notes.Extras(
            reactions={"k": 2},
            reactor_buckets=3,
            reply_count=4,
            reply_expiry_ms=5,
            thread_pages=(6,),
        ),
        "96 01 81a16b02 03 04 05 9106",
    ),
    (commit_notes.Reactors(by_key={"k": b"u"}), "92 01 81a16bc40175"),
    (commit_notes.ThreadPage(expiries={2: 3}, gone=(4,)), "93 01 810203 9104"),
    (commit_notes.StreamState(size=2, pieces=3, tail=b"t"), "94 01 02 03 c40174"),
    (commit_notes.StreamPiece(text=b"t"), "92 01 c40174"),
    (commit_notes.Hidden(event_id=b"e", cleared_seq=2, runs=(3, 4)), "94 01 c40165 02 920304"),
    (commit_notes.Banned(users=b"u"), "92 01 c40175"),
    (commit_notes.NoteWrites(values={b"k": b"v"}), "92 01 81c4016bc40176"),
    (records.Erased(at_ms=2), "92 01 02"),
    (
        records.Claim(
            conversation=b"c",
            fingerprint=b"f",
            message_id=b"m",
            seq=2,
            expires_ms=3,
            details=b"d",
            token=4,
        ),
        "98 01 c40163 c40166 c4016d 02 03 c40164 04",
    ),
    (records.Transition(seq=2, joined=True, activity=b"a"), "94 01 02 c3 c40161"),
    (EVENT, EVENT_HEX),
    (
        records.GroupDispatch(
            dispatch_id=b"i",
            digest=b"d",
            target_shard=2,
            fencing_epoch=3,
            tenant_id=4,
            recipients=b"r",
            payload=b"p",
            projected=True,
            source=(5, b"t", 6),
        ),
        "9a 01 c40169 c40164 02 03 04 c40172 c40170 c3 93 05 c40174 06",
    ),
    (records.ClockWindow(end_ms=3, wall_ms=2), "93 01 03 02"),
    (
        Progress(digest=b"d", mailbox_seq=2, observed_seq=3, pending=((4, 7, (5, 6)),)),
        "95 01 c40164 02 03 91 93 04 07 920506",
    ),
    (
        ShardState(
            fencing_epoch=2,
            nonce=b"n",
            shard_epoch=3,
            packed_watermarks=b"w",
            begun_offset=-1,
            unpassed=((4, b"i", 2**64 - 1),),
            forgotten_seq=5,
            arrived_ms=6,
            expired_seq=7,
        ),
        "9a 01 02 c4016e 03 c40177 ff 91 93 04 c40169 cfffffffffffffffff 05 06 07",
    ),
    (ProgressMark(at_ms=2, log_offsets=[3, 4]), "93 01 02 920304"),
    (_LogRow(offset=2, records=[b"r"]), "93 01 02 91c40172"),
    (_LogEpoch(offset=2, token=b"t"), "93 01 02 c40174"),
    (_StreamState(first=2, checkpoint=3), "93 01 02 03"),
    (_Batch(number=2, events=[EVENT]), "93 01 02 91" + EVENT_HEX),
    (
        Layout(b"i", 3, 4, 5, Phase.READY, (6,), (7,), (8,)),
        "99 02 c40169 03 04 05 02 9106 9107 9108",
    ),
    (
        FirstLayout(
            identity=b"i",
            created_ms=3,
            shards=4,
            generation=5,
            phase=Phase.READY,
            instances=(6,),
            homes=(7,),
            earlier_instances=(8,),
        ),
        "99 01 c40169 03 04 05 02 9106 9107 9108",
    ),
    (
        snapshots.Root(
            origin=b"o",
            position=2,
            cursor="c",
            outbox_ends=[3],
            outbox_tokens=[b"t"],
            size=4,
            has_groups=True,
            watched={b"w": 5},
            digests=[b"d"],
            body=b"b",
        ),
        "9b 01 c4016f 02 a163 9103 91c40174 04 c3 81c4017705 91c40164 c40162",
    ),
    (TALLY, TALLY_HEX),
    (snapshots.Gap(after=2, before=3, size=4, from_ms=5), "95 01 02 03 04 05"),
    (snapshots.Place(activity=b"a", reached_seq=2), "93 01 c40161 02"),
    (
        snapshots.ListBody(
            lowest=[b"l"],
            places={b"p": snapshots.Place(b"a", 2)},
            tallies={b"t": TALLY},
            gaps={b"g": snapshots.Gap(2, 3, 4, 5)},
        ),
        f"95 01 91c4016c 81c40170 9301c4016102 81c40174 {TALLY_HEX} 81c40167 950102030405",
    ),
    (
        snapshots.BadgeBody(tallies={b"t": TALLY}, uncounted=[b"u"]),
        f"93 01 81c40174 {TALLY_HEX} 91c40175",
    ),
    (BUCKET, BUCKET_HEX),
    (Arrival(bucket=BUCKET, arrived_ms=7), f"93 01 {BUCKET_HEX} 07"),
    (
        _Unfinished(pending=((8, 9, (10,)),), arrival=Arrival(BUCKET, 7)),
        f"93 01 91 93 08 09 910a 93 01 {BUCKET_HEX} 07",
    ),
    (
        _StoredState(state=ShardState(packed_watermarks=b""), bucket=BUCKET),
        f"93 01 9a 01 00 c400 01 c400 ff 90 00 00 00 {BUCKET_HEX}",
    ),
]

# The records that have gained fields, as 0.1.0 stored them, and those fields' defaults.
RELEASED = [
    (
        _shard.ShardRow,
        f"94 01 9a 01 00 c400 01 c400 ff 90 00 00 00 c0 81 c40169 {BEGUN_HEX}",
        {"ledger_is_whole": False},
    ),
    (moves.PastMigration, "9401 04 03 c40174", {"old_partitions": 1}),
    (records.GroupDispatch, "99 01 c40169 c40164 02 03 04 c40172 c40170 c3", {"source": None}),
    (moves.Migration, "9501 c40173 05 c40174 c3", {"sealed_for": ""}),
    (records.Inbox, "92 01 81 c40163 95 01 c3 c2 c2 02", {"last_event_id": b"", "erased": False}),
    (
        records.Head,
        "9e 01 02 03 04 c40161 05 06 c3 c4016f 07 c3 c2 91 920809 c3",
        {name: getattr(records.Head(), name) for name in records.Head.__struct_fields__[13:]},
    ),
    (
        records.MessageRecord,
        "dc0019 01 c40163 03 c4016d cf7fffffffffffffff c4016b 01 a174 cf0000018bcfe56800 04 05"
        "c3 920607 c0 c4027b7d c2 08 c40162 02 09 0a c3 0b 0c 93 01 0d c3",
        {"lifetime": records.Lifetime.UNKNOWN, "touches": 0, "has_extras": False}
        | {"attachments": None},
    ),
    (records.Claim, "96 01 c40163 c40166 c4016d 02 03", {"details": None, "token": 0}),
]

every_record = pytest.mark.parametrize(
    ("record", "stored"),
    [pytest.param(item, bytes.fromhex(text), id=type(item).__name__) for item, text in GOLDEN],
)


def readers(kind: type[Record]) -> list[Callable[[bytes], Record | None]]:
    codec = Codec(kind)
    return [codec.one, lambda row: codec.many([row])[0], lambda row: codec.optional([None, row])[1]]


def test_every_kind_of_record_has_golden_bytes() -> None:
    other_versions = FirstLayout, _registry.FencedLeases, SetAsideLists
    assert {type(record) for record, _ in GOLDEN} == {*Record.__subclasses__(), *other_versions}


@every_record
def test_golden_bytes(record: Record, stored: bytes) -> None:
    assert encode(record).hex() == stored.hex()
    for read in readers(type(record)):
        assert read(stored) == record


def test_the_keys_of_notes_and_the_buckets_of_users() -> None:
    assert notes.commit_key(notes.THREAD, b"c", 1, 2).hex() == "5463" + f"{1:016x}{2:016x}"
    assert notes.blocked_key(1, 2, 3).hex() == "6b" + f"{1:016x}{2:016x}03"
    assert [notes.bucket_of(user, 64) for user in (0, 1, 2, 64, 2**63 - 1)] == [0, 39, 15, 35, 56]


def test_the_numbers_of_stored_enums() -> None:
    assert Kind.__members__ == {
        "MESSAGE": 0,
        "EDIT": 1,
        "RECALL": 2,
        "MEMBERSHIP": 3,
        "READ": 4,
        "INBOX": 5,
        "HOLD": 6,
        "NOTES": 7,
        "REACTION": 8,
        "STREAM": 9,
        "RECEIPT": 10,
        "SETTINGS": 11,
        "ROLE": 12,
        "BLOCK": 13,
        "HIDE": 14,
        "CLEAR": 15,
        "DELETION": 16,
        "RETENTION": 17,
    }
    assert records.Lifetime.__members__ == {"UNKNOWN": 0, "DEFAULT": 1, "CUSTOM": 2, "OWN": 3}
    assert State.__members__ == {"NORMAL": 0, "RECALLED": 1, "EDITED": 2, "DELETED": 3}
    assert KeyType.__members__ == {"STR": 0, "BYTES": 1, "UUID": 2}
    assert Phase.__members__ == {"JOINING": 0, "MOVING": 1, "READY": 2}


@every_record
@pytest.mark.parametrize("version", [b"\x00", b"\x02", b"\xc0", b"\xa11"], ids=bytes.hex)
def test_an_unknown_version_is_refused(record: Record, stored: bytes, version: bytes) -> None:
    other = stored.replace(b"\x01", version, 1)
    for read in readers(type(record)):
        with pytest.raises(CorruptEntry, match=f"{type(record).__name__}.*newer") as caught:
            read(other)
        assert caught.value.__cause__ is not None


@every_record
def test_a_record_cut_short_or_run_on_is_refused(record: Record, stored: bytes) -> None:
    for damaged in [*(stored[:size] for size in range(len(stored))), stored + b"\0"]:
        for read in readers(type(record)):
            with pytest.raises(CorruptEntry):
                read(damaged)


@pytest.mark.parametrize(("kind", "stored", "defaults"), RELEASED)
def test_a_released_record_gets_defaults_for_the_fields_added_since(kind, stored, defaults):
    (record,) = (record for record, _ in GOLDEN if type(record) is kind)
    for read in readers(kind):
        assert read(bytes.fromhex(stored)) == replace(record, **defaults)


@every_record
def test_a_later_versions_fields_survive_a_rewrite(record, stored):
    later = [*msgspec.msgpack.decode(stored), "new", [b"x", {7: None}]]
    first = record.__struct_fields__[0]
    for read in readers(type(record)):
        found = read(encode(later))
        assert isinstance(found, type(record))
        assert encode(replace(found, **{first: getattr(record, first)})) == encode(later)


def test_a_later_versions_fields_survive_inside_another_record():
    marks = [1, True, False, False, None, "snoozed"]
    inbox = records.INBOXES.one(encode([1, {b"c": marks}]))
    muted = replace(inbox, marks={b"c": replace(inbox.marks[b"c"], muted=True)})
    assert msgspec.msgpack.decode(encode(muted))[1] == {
        b"c": [1, True, True, False, None, "snoozed"]
    }


def test_an_unknown_kind_of_event_is_refused() -> None:
    with pytest.raises(CorruptEntry):
        records.EVENTS.one(bytes.fromhex(EVENT_HEX.replace("01 03", "01 7f", 1)))
