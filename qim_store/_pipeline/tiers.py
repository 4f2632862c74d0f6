"""A MessageStore with an archive behind it, read as one.

The hot tier is always read first. A message leaves it only once the archive has that revision, so
one that moves between the two reads is found by the second.
"""

from collections.abc import Sequence

from qim_store.contracts import (
    Commit,
    CommitEvent,
    Head,
    Loaded,
    MessageArchive,
    MessageRecord,
    MessageStore,
    Transition,
)


class TieredMessages(MessageStore):
    def __init__(self, hot: MessageStore, archive: MessageArchive) -> None:
        super().__init__(hot.backend)
        self.hot = hot
        self.archive = archive

    async def get(
        self, refs: Sequence[tuple[bytes, int]], *, bodies: bool = False, latest: bool = False
    ) -> Sequence[MessageRecord | None]:
        found = list(await self.hot.get(refs, bodies=bodies, latest=latest))
        # A writer asks both: a hot tier that was rolled back must not give a revision out again.
        if asked := [at for at, record in enumerate(found) if latest or record is None]:
            archived = await self.archive.get([refs[at] for at in asked], bodies=bodies)
            for at, record in zip(asked, archived, strict=True):
                if record is not None:
                    found[at] = _later(found[at], record)
        return found

    async def scan(
        self, conversation: bytes, after: int, before: int, limit: int, *, newest_first: bool
    ) -> Sequence[MessageRecord]:
        hot = await self.hot.scan(conversation, after, before, limit, newest_first=newest_first)
        if hot and len(hot) == limit:  # nothing beyond its last can be in the answer
            after, before = (hot[-1].seq - 1, before) if newest_first else (after, hot[-1].seq + 1)
        if len(hot) >= before - after - 1:
            return hot
        found = {record.seq: record for record in hot}
        for record in await self.archive.scan(
            conversation, after, before, limit, newest_first=newest_first
        ):
            found[record.seq] = _later(found.get(record.seq), record)
        return [found[seq] for seq in sorted(found, reverse=newest_first)[:limit]]

    async def load(self, conversations: Sequence[bytes], claim_keys: Sequence[bytes]) -> Loaded:
        return await self.hot.load(conversations, claim_keys)

    async def commit(self, commits: Sequence[Commit], now_ms: int) -> Sequence[bool]:
        return await self.hot.commit(commits, now_ms)

    async def confirm(self, events: Sequence[CommitEvent]) -> None:
        await self.hot.confirm(events)

    async def unpublished(self, limit: int) -> Sequence[CommitEvent]:
        return await self.hot.unpublished(limit)

    async def heads(self, conversations: Sequence[bytes]) -> Sequence[Head | None]:
        return await self.hot.heads(conversations)

    async def transitions(
        self, pairs: Sequence[tuple[bytes, int]], *, latest: bool = False
    ) -> Sequence[Sequence[Transition]]:
        return await self.hot.transitions(pairs, latest=latest)

    async def members_at(self, conversation: bytes, version: int) -> bytes:
        return await self.hot.members_at(conversation, version)


def _later(hot: MessageRecord | None, archived: MessageRecord) -> MessageRecord:
    return archived if hot is None or archived.revision > hot.revision else hot
