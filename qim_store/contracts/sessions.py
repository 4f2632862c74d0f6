"""The SessionStore contract: each user's conversations and read positions."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from qim_store.contracts.backend import Store


class SessionStore(Store, ABC):
    """Everything here only grows, so repeated, late or stale writes are harmless."""

    @abstractmethod
    async def update(
        self,
        *,
        joins: Sequence[tuple[bytes, bytes]] = (),
        reads: Sequence[tuple[bytes, int, int]] = (),
        checkpoint: tuple[int, int] | None = None,
    ) -> None:
        """Apply all three, the checkpoint last.

        `joins` are (conversation, packed users), and add it to each one's set. `reads` are
        (conversation, user, seq), and raise a read position. `checkpoint` is (shard, the next
        log offset to project), and raises that.

        After `OutcomeUnknown` or cancellation any part may be stored, but the checkpoint only with
        all the rest.
        """

    @abstractmethod
    async def checkpoint(self, shard: int) -> int:
        """The next log offset to project: 0 at first."""

    @abstractmethod
    async def conversations(
        self, tenant: int, user: int, after: bytes | None, limit: int
    ) -> Sequence[bytes]:
        """Keys from the user's set, ascending. Fewer than `limit` means that there are no more."""

    @abstractmethod
    async def read_positions(self, pairs: Sequence[tuple[bytes, int]]) -> Sequence[int]:
        """By (conversation, user): 0 where there is none."""
