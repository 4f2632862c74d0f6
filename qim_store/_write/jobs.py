"""The pipeline's background jobs: their names, and how handles share them out.

Each job runs in one handle at a time, under a lease that has the job's name.
"""

from collections.abc import Iterable, Sequence
from itertools import chain

from qim_store._base.constants import OUTBOX_PARTITIONS_MAX
from qim_store._formats.routing import first_choice, partition_name, ranked

IDENTITY_BYTES = 16
FANOUT, HOUSEKEEPING, ARCHIVER = "fanout", "housekeeping", "archiver"
KINDS = frozenset({FANOUT, HOUSEKEEPING, ARCHIVER, "mailbox", "sessions"})


def of_outbox(kind: str, partitions: int) -> list[str]:
    """The fanout or archiver job of each outbox partition."""
    return [partition_name(kind, partition) for partition in range(partitions)]


def mailbox(shard: int) -> str:
    return f"mailbox/{shard}"


def sessions(shard: int) -> str:
    return f"sessions/{shard}"


def possible(shards: int) -> list[str]:
    """The name of every job that some handle of the store could run."""
    per_shard = (name(shard) for name in (mailbox, sessions) for shard in range(shards))
    readers = (of_outbox(kind, OUTBOX_PARTITIONS_MAX) for kind in (FANOUT, ARCHIVER))
    return [HOUSEKEEPING, *chain(*readers), *per_shard]


def attendee(identity: bytes, kinds: Iterable[str], note: bytes = b"") -> bytes:
    """The name under which a process announces that it runs only these kinds of job.

    An owner whose name is a bare identity runs any kind. `note` is data for other processes.
    """
    return identity + ",".join(kinds).encode() + b"|" + note


def note_of(owner: bytes) -> bytes:
    return owner[IDENTITY_BYTES:].partition(b"|")[2]


def kind_of(job: str) -> str:
    return job.partition("/")[0]


def cut_off(owner: bytes, kinds: Iterable[str]) -> bytes:
    """The name that `owner` announces in place of its own while it can't do these kinds of job.

    Version 0.1.0 reads it as one unknown kind, and so counts on the owner for nothing.
    """
    if not (lost := "+".join(sorted(kinds))):
        return owner
    own = "+".join(filter(None, _kinds_of(owner)))
    return owner[:IDENTITY_BYTES] + f"{own}!{lost}|".encode()


def _kinds_of(owner: bytes) -> list[str]:
    return owner[IDENTITY_BYTES:].partition(b"|")[0].decode().split(",")


def _announced(name: bytes) -> tuple[bytes, list[str]]:
    """The owner and the kinds that `cut_off` was given."""
    own, mark, lost = _kinds_of(name)[0].partition("!")
    if not mark:
        return name, []
    identity = name[:IDENTITY_BYTES]
    return attendee(identity, own.split("+")) if own else identity, lost.split("+")


def share_of(owner: bytes, owners: Sequence[bytes], jobs: Iterable[str]) -> list[str]:
    """The jobs that `owner` should run, chosen by rendezvous hashing among the live `owners`.

    Owners that name a kind of job get all jobs of that kind. That keeps delivery in the servers,
    which push it to clients, when plain handles are open too.

    An owner that is cut off doesn't count for the kinds that it has lost. A job for which nobody
    counts is in every share, so whoever has its lease keeps it.
    """
    if len(owners) < 2:
        return list(jobs)
    general: dict[str, list[bytes]] = {}
    special: dict[str, list[bytes]] = {}
    for rival, lost in map(_announced, owners):
        is_general = len(rival) <= IDENTITY_BYTES
        for kind in KINDS if is_general else _kinds_of(rival):
            if kind not in lost:
                (general if is_general else special).setdefault(kind, []).append(rival)
    runners = general | special
    return [job for job in jobs if owner == _runner(job, runners.get(kind_of(job), [owner]))]


def _runner(job: str, owners: Sequence[bytes]) -> bytes:
    kind, _, number = job.partition("/")
    if kind not in (FANOUT, ARCHIVER):
        return first_choice(job.encode(), owners)
    # The partitions are too few for hashing to spread them evenly, so they are dealt out in turn.
    return ranked(kind.encode(), owners)[int(number or 0) % len(owners)]
