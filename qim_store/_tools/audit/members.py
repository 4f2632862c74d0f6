"""Checks what is kept for each user of a conversation: their read position, and their name."""

from collections.abc import Sequence
from functools import partial

from msgspec import Struct

from qim_store._formats import ids, notes
from qim_store._formats.notes import IdKind
from qim_store._formats.records import Head
from qim_store._messenger.named_ids.names import note_key
from qim_store._rules import deleting
from qim_store._storage import walking
from qim_store._storage.stores import Stores
from qim_store._tools.audit.rules import Defect, DefectKind, Report

_STEP = 4_096
_RESTORE = "restore the message store from a backup"


class MemberCheck(Struct):
    _stores: Stores
    _report: Report
    _has_names: bool = False  # whether the ids are str or UUID

    async def start(self) -> None:
        self._has_names = await self._is_named()

    async def of_conversation(self, key: bytes, head: Head) -> None:
        """It checks former members too, since they may join again."""
        if not ids.is_group(key):
            await self._of_users(key, head, ids.participants(key))
            return
        await self._check_names(key, head, "group", [ids.group_id_of(key)])
        async for page in walking.pages(
            partial(self._stores.messages.list_transitions, key), _STEP
        ):
            if page:
                await self._of_users(key, head, [user for user, _ in page])

    async def of_note_keys(self, keys: Sequence[bytes]) -> None:
        """Find a store that has names, and yet would be taken to have int ids."""
        if self._has_names or not any(key.startswith(notes.NAME) for key in keys):
            return
        self._has_names = True
        if not await self._is_named():  # read again, as the store may have been empty at first
            why = f"the store has str or UUID ids, but has lost the note that says so; {_RESTORE}"
            self._report.add(Defect(DefectKind.DAMAGE, why))

    async def _is_named(self) -> bool:
        (note,) = await self._stores.messages.notes([notes.ID_TYPE])
        return note not in (None, notes.INT_IDS)

    async def _of_users(self, key: bytes, head: Head, everyone: Sequence[int]) -> None:
        await self._check_names(key, head, "user", everyone)
        seqs = await self._stores.sessions.read_positions([(key, user) for user in everyone])
        if max(seqs) <= head.last_seq:
            return
        # The conversation may have gone on since its head was read.
        last_seq = ((await self._stores.messages.load([key], [])).heads[0] or head).last_seq
        why = f"this user has read beyond the conversation's last sequence, {last_seq}"
        for user, seq in zip(everyone, seqs, strict=True):
            if seq > last_seq:
                self._report.add(Defect(DefectKind.BAD_POSITION, why, None, user, key, seq))

    async def _check_names(
        self, key: bytes, head: Head, kind: IdKind, numbers: Sequence[int]
    ) -> None:
        if not self._has_names or deleting.is_lost(key, head):
            return
        scope = notes.name_scope(ids.tenant_of(key), kind)
        names = await self._stores.messages.notes([note_key(scope, own) for own in numbers])
        why = f"this {kind}'s id is missing; {_RESTORE}"
        for number, name in zip(numbers, names, strict=True):
            if name is None:
                user = number if kind == "user" else None
                self._report.add(Defect(DefectKind.DAMAGE, why, None, user, key))
