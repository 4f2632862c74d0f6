"""Moves read positions forward, and tells the user's devices."""

from collections.abc import Sequence

from qim_store._model.errors import OutcomeUnknown, QimError
from qim_store._model.records import CommitEvent, Kind, encode
from qim_store._pipeline.id_source import IdSource
from qim_store.contracts import OUTBOX, CommitLog, SessionStore, unbroken

Read = tuple[bytes, int, int]  # conversation, user, seq


class ReadMarker:
    def __init__(self, sessions: SessionStore, log: CommitLog, id_source: IdSource) -> None:
        self._sessions = sessions
        self._log = log
        self._id_source = id_source

    async def mark(self, reads: Sequence[Read]) -> list[None]:
        with unbroken():
            await self._mark(reads)
        return [None] * len(reads)

    async def _mark(self, reads: Sequence[Read]) -> None:
        wanted: dict[tuple[bytes, int], int] = {}
        for conversation, user, seq in reads:
            wanted[conversation, user] = max(seq, wanted.get((conversation, user), 0))
        stored = await self._sessions.read_positions(list(wanted))
        moves = [
            (conversation, user, seq)
            for ((conversation, user), seq), position in zip(wanted.items(), stored, strict=True)
            if seq > position
        ]
        if moves:
            _, next_id = await self._id_source.ready()
            events = [
                encode(CommitEvent(Kind.READ, next_id(), conversation, 0, seq, user))
                for conversation, user, seq in moves
            ]
            # The event goes first, and the projection applies it too. The other way round, a
            # crash would leave a position that no device hears of, even after a retry.
            await self._log.append({OUTBOX: events})
            try:
                await self._log.hand_over(self._sessions)
                await self._sessions.update(reads=moves)
                await self._sessions.barrier()
            except QimError as error:
                raise OutcomeUnknown(
                    "the read position may or may not have moved; repeat the call. "
                    f"The cause: {error}"
                ) from error
