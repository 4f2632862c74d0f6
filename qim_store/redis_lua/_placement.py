"""Which instance holds what.

Data is placed in *units*: a mailbox shard (with its log and its users' sessions), a commit
bucket, the outbox, and the registry. A unit's name starts each of its keys. It lives on the
instance whose id wins a rendezvous hash, so adding an instance moves only what that one wins.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache

from blake3 import blake3
from msgspec.structs import astuple

from qim_store.contracts.toolkit import MAILBOX_SHARD_COUNT_MAX, Codec, Record, first_choice

REGISTRY_UNIT = b"r"
OUTBOX_UNIT = b"o"
SHARD_UNITS = [b"s%d" % shard for shard in range(MAILBOX_SHARD_COUNT_MAX)]
COMMIT_BUCKET_COUNT = 256  # one for each value of a hash's first byte
BUCKET_UNITS = [b"b%03d" % bucket for bucket in range(COMMIT_BUCKET_COUNT)]

# 64 shards are too few to even out by chance. With this salt, each of up to eight instances is
# within a quarter of its fair share.
_SALT = b"#20590"

# More than one conversation, log or instance averages in a millisecond.
_BOUND_PER_MS = 64
_BOUND_LEAST_STEP = 1 << 20
_BOUND_MAX = 1 << 47


class Phase(IntEnum):
    JOINING = 0  # blank instances may be taken in, since none holds data under this layout yet
    MOVING = 1
    READY = 2


class Layout(Record, frozen=True, tag=2):
    """Every instance keeps a copy. Its format version is that of all the keys."""

    identity: bytes
    created_ms: int
    shards: int
    generation: int  # rises with each rebalance
    phase: Phase
    instances: tuple[int, ...]  # their ids, ascending
    homes: tuple[int, ...]  # an instance id for each of `units(shards)`
    earlier_instances: tuple[int, ...] = ()  # those of the generation before

    def home_of_units(self) -> dict[bytes, int]:
        return dict(zip(units(self.shards), self.homes, strict=True))

    def channel_root(self, root: bytes) -> bytes:
        # Unlike keys, channels are shared by all of a server's databases.
        return b"%s%s/" % (root, self.identity[:4].hex().encode())

    def handles_channel(self, root: bytes) -> bytes:
        """Every open handle listens here, so that they can be counted."""
        return self.channel_root(root) + b"handles"

    def up_to_date_channel(self, root: bytes) -> bytes:
        """Handles that know this format listen here too, which tells them from older ones."""
        return self.handles_channel(root) + b"/2"

    def next_lower_bound(self, lower_bound: int, now_ms: int) -> int:
        """A number above every sequence and log offset that an instance may have lost.

        New ones start above it. It is derived from the clock, since a counter could have been lost
        too. For sequences it is added to the `base` of admit.lua, which may be too large for an
        offset.
        """
        by_clock = min((now_ms - self.created_ms) * _BOUND_PER_MS, _BOUND_MAX)
        return max(lower_bound, by_clock) + _BOUND_LEAST_STEP


class FirstLayout(Layout, frozen=True, tag=1):
    """Format 1, which version 0.1 may be using too. It has no inline writes."""


_LAYOUTS, _FIRST_LAYOUTS = Codec(Layout), Codec(FirstLayout)


def is_first_format(stored: bytes) -> bool:
    return stored[1:2] == b"\1"


def decode_layout(stored: bytes) -> Layout:
    """It comes in the present format, since only one of the instances may have been raised."""
    if is_first_format(stored):
        return Layout(*astuple(_FIRST_LAYOUTS.one(stored)))
    return _LAYOUTS.one(stored)


def units(shards: int) -> list[bytes]:
    return [REGISTRY_UNIT, OUTBOX_UNIT, *BUCKET_UNITS, *SHARD_UNITS[:shards]]


def homes(shards: int, instances: Sequence[int]) -> tuple[int, ...]:
    return tuple(_winner(unit, instances) for unit in units(shards))


def _winner(unit: bytes, instances: Sequence[int]) -> int:
    candidates = {b"%s@%d" % (unit, instance): instance for instance in instances}
    return candidates[first_choice(_SALT, candidates)]


@lru_cache(maxsize=4_096)  # a batch's load and its write need the same ones
def unit_of(name: bytes) -> bytes:
    """The commit bucket of a conversation, a note or a sender's key."""
    return BUCKET_UNITS[blake3(name).digest(1)[0]]
