import os

import pytest

from qim_store._write.jobs import attendee, cut_off, note_of, share_of

JOBS = ["fanout", *(f"{kind}/{n}" for kind in ("mailbox", "sessions") for n in range(64))]


def shares(owners):
    return [share_of(owner, owners, JOBS) for owner in owners]


def test_each_job_has_one_owner_and_a_newcomer_moves_only_its_own_share():
    owners = [bytes([n]) * 16 for n in range(3)]
    before, after = shares(owners[:2]), shares(owners)
    assert sorted(job for share in after for job in share) == sorted(JOBS)
    assert all(after)
    assert all(set(now) <= set(then) for now, then in zip(after, before, strict=False))


def test_owners_that_name_a_kind_get_all_of_it_and_nothing_else():
    servers = [attendee(bytes([n]) * 16, ["mailbox"]) for n in b"|,"]
    listing = attendee(os.urandom(16), [], b"fanout|note")
    first, second, listed, handle = shares([*servers, listing, os.urandom(16)])
    assert first
    assert second
    assert sorted(first + second) == sorted(job for job in JOBS if job.startswith("mailbox"))
    assert handle == [job for job in JOBS if not job.startswith("mailbox")]
    assert (listed, note_of(listing)) == ([], b"fanout|note")


@pytest.mark.parametrize("kinds", [None, ["sessions", "mailbox", "fanout"]])
def test_an_owner_that_is_cut_off_loses_only_those_kinds_and_only_to_one_that_is_not(kinds):
    owners = [bytes([n]) * 16 for n in b"!+|"]
    owners = [attendee(owner, kinds) for owner in owners] if kinds else owners
    mailboxes = {job for job in JOBS if job.startswith("mailbox")}
    for lost in 1, 2, 3:
        names = [cut_off(owner, ["mailbox"]) for owner in owners[:lost]] + owners[lost:]
        after = [set(share_of(owner, names, JOBS)) for owner in owners]
        assert [own - mailboxes for own in after] == [set(s) - mailboxes for s in shares(owners)]
        assert set().union(*after[lost:] or after) >= mailboxes
        for own in after[:lost]:
            assert own & mailboxes == (mailboxes if lost == len(owners) else set())
        assert not any(map(note_of, names))
