"""The CommitLog contract: the outbox's partitions, and one dispatch stream for each shard."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Final

from msgspec import Struct

from qim_store._base import checks
from qim_store._base.constants import OUTBOX_PARTITIONS_MAX
from qim_store._base.errors import ConfigError, ReadinessFailed
from qim_store._runtime.tasks import for_each
from qim_store.contracts.backend import Store
from qim_store.contracts.registry import ShardRegistry

# The outbox's first partition. Partition `p` is the stream `OUTBOX - p`, and the other streams are
# numbered as their shards are.
OUTBOX: Final = -1


class LogSlice(Struct, frozen=True):
    """Records in order. Offsets start from 0 and rise, but may have gaps."""

    offsets: Sequence[int]
    records: Sequence[bytes]


class LogBounds(Struct, frozen=True):
    first: int  # nothing below this is kept
    end: int  # the next record's offset is this or higher
    checkpoint: int  # what `save_checkpoint` last raised it to: 0 at first

    def check(self, stream: int, offset: int) -> None:
        if not self.first <= offset <= self.end:
            name = "the outbox" if stream < 0 else f"shard {stream}'s log"
            raise ReadinessFailed(
                f"a consumer is at offset {offset}, but {name} holds {self.first} to {self.end}; "
                "one of the two was wiped or restored alone. Restore them together, or run "
                "`qim repair`."
            )


class CommitLog(Store, ABC):
    """Ordered streams of records, which connect the stages of a send.

    Reads also show records that are not durable yet, so that several stages can share one sync. A
    consumer must therefore call `hand_over` before another backend stores anything that it read.
    """

    replay_window_ms = 0  # how long to keep consumed records, for a store that must replay them
    # A power of two, which is fixed when the log is created. The inline step needs it to be 1.
    outbox_partitions = 1

    @property
    def outbox_streams(self) -> range:
        """The stream of each of the outbox's partitions."""
        return range(OUTBOX, OUTBOX - self.outbox_partitions, -1)

    @abstractmethod
    async def append(self, records: Mapping[int, Sequence[bytes]]) -> None:
        """Add records to streams, in order.

        After a failure or cancellation, a prefix of each may be there. Repeating the call adds
        those again, so consumers must recognize duplicates.
        """

    @abstractmethod
    async def read(self, stream: int, offset: int, limit: int) -> LogSlice:
        """Wait for a record at or above `offset`, then return from 1 to `limit` of them.

        Raises ReadinessFailed for an offset outside the bounds.
        """

    async def read_undelivered(self, stream: int, offset: int, limit: int) -> LogSlice:
        """`read`, for fanout and the shards' workers, who must not see an inline write's records.

        The log of a backend with an InlineStore overrides it, to start at the stream's checkpoint
        whenever that is above `offset`. It must look at the checkpoint and the records at one
        moment, and need not wake for an inline write.
        """
        return await self.read(stream, offset, limit)

    @abstractmethod
    async def bounds(self, stream: int) -> LogBounds:
        """What the stream holds now, and its checkpoint."""

    async def bounds_reaching(self, stream: int, offset: int) -> LogBounds:
        """`bounds`, to judge a stored position by. If they end before `offset`, the stream does.

        `bounds` alone may be the answer of a replica that was left behind. `stretch_token` makes
        sure before it denies an offset, and later bounds hold each offset that it has confirmed.
        """
        bounds = await self.bounds(stream)
        if offset > bounds.end and await self.stretch_token(stream, offset - 1) is not None:
            return await self.bounds(stream)
        return bounds

    async def outbox_bounds(self) -> list[LogBounds]:
        """The bounds of each of the outbox's partitions."""
        return await for_each(self.bounds, self.outbox_streams)

    @abstractmethod
    async def save_checkpoint(self, stream: int, offset: int) -> None:
        """Raise the stream's stored checkpoint. Fanout keeps its place in the outbox this way."""

    @abstractmethod
    async def trim(self, stream: int, before: int) -> None:
        """Let records below `before` go. Offsets are never used again."""

    @abstractmethod
    async def stretch_token(self, stream: int, offset: int) -> bytes | None:
        """The 8-byte token of the log epoch that holds `offset`, or None beyond the stream's end.

        A new log epoch, with a random token, starts whenever the log may have lost its tail. So an
        offset keeps its token for ever, even once it is trimmed, unless it is rolled back.
        """

    async def durable_end(self, stream: int, offset: int) -> int:
        """Wait until the records below `offset` are durable, and return it.

        A log that can't make them durable for now may instead return where its durable ones end.
        """
        await self.barrier()
        return offset

    async def bind(self, owner: bytes) -> bytes:
        """Bind the log to a message store's identity, unless it is bound. Returns the bound one.

        By default the binding is kept in the backend's registry, if it has one.
        """
        for store in self.backend.stores:
            if isinstance(store, ShardRegistry):
                return await store.fix_fact("messages", owner)
        return owner


def check_stream(stream: object, shards: int, outbox_partitions: int = 1) -> int:
    """Raise InvalidArgument unless this is a partition of the outbox, or the number of a shard."""
    return checks.integer("stream", stream, -outbox_partitions, shards - 1)


def check_outbox_partitions(count: int, name: str = "outbox_partitions") -> int:
    if not 1 <= count <= OUTBOX_PARTITIONS_MAX or count & (count - 1):
        raise ConfigError(
            f"{name} must be a power of two up to {OUTBOX_PARTITIONS_MAX}, not {count}"
        )
    return count
