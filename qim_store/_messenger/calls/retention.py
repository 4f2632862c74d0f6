"""Retention, holds and erasure. They take no acting user: the application decides who may."""

import asyncio
from collections.abc import AsyncIterator, Callable
from datetime import timedelta
from functools import partial
from typing import Any, cast

from msgspec.structs import replace

from qim_store._messenger.calls.base import Calls
from qim_store._messenger.conversations import keys_of
from qim_store._model import checks, ids, notes, revising, users
from qim_store._model.commands import ChangeMembers, Delete, Hold
from qim_store._model.constants import ID_LIMIT, MIB
from qim_store._model.errors import Unavailable
from qim_store._model.records import (
    ERASURES,
    INBOXES,
    POLICIES,
    Erased,
    Inbox,
    MessageRecord,
    Policy,
)
from qim_store._model.results import Erasure, RetentionPolicy
from qim_store._model.spelling import Id
from qim_store._pipeline.notes import change_note
from qim_store._pipeline.sharing import for_each
from qim_store.contracts import unbroken

_SETTLE_MAX_S = 30
_SCAN_STEP = 1_024
_COMMIT_MAX_MESSAGES = 256
_COMMIT_MAX_BYTES = MIB
_CONVERSATIONS_AT_ONCE = 64


class Retaining(Calls):
    async def retention_policy(self) -> RetentionPolicy:
        policy = await self._change_policy()
        default, custom = (
            timedelta(milliseconds=ms) or None for ms in (policy.default_ms, policy.custom_ms)
        )
        return RetentionPolicy(default, custom, policy.held)

    async def set_retention_policy(
        self, *, default: timedelta | None = None, custom: timedelta | None = None
    ) -> None:
        """How long this tenant's later messages last, as DEFAULT and as TENANT_CUSTOM."""
        await self._change_policy(
            default_ms=0 if default is None else checks.duration_ms("default", default),
            custom_ms=0 if custom is None else checks.duration_ms("custom", custom),
        )

    async def hold(self, *, conversation: str | None = None) -> None:
        """Keep a conversation's messages, or the tenant's, from expiring or being changed.

        It reads all their history. If it fails, call it again.
        """
        await self._set_hold(conversation, held=True)

    async def release_hold(
        self, *, conversation: str | None = None, include_messages: bool = False
    ) -> None:
        """End that hold, and with `include_messages` those of the COMPLIANCE_HOLD class there.

        What was due expires, unless another hold keeps it.
        """
        releasing = checks.flag("include_messages", include_messages)
        await self._set_hold(conversation, held=False, releasing=releasing)

    async def delete_message(self, conversation: str, seq: int) -> None:
        """A moderator's recall, of anyone's message. Repeating it changes nothing."""
        await self._commit(Delete(self._key(conversation), [checks.sequence("seq", seq)]), 0)

    async def erase_user(self, user: Id) -> Erasure:
        """Delete all that a user has sent, take them out of their groups, and empty their mailbox.

        Shut them out first. If it fails, call it again. `purge` then removes the bytes.
        """
        core, tenant = self._core, self._tenant
        core.check_usable()
        user = ids.number("user", user)

        async def stamped(before: Erased) -> Erased:
            return Erased(max(before.at_ms, core.now_ms()))

        # First, so that an import either sees this, or has put its conversation in their list.
        key = notes.erased_key(tenant, user)
        await change_note(core.stores.messages, key, ERASURES, Erased(), stamped)
        await self._settle()  # so that their list has every conversation
        erased = held = 0
        async for keys in keys_of(core, tenant, user, _CONVERSATIONS_AT_ONCE):
            for done in await for_each(partial(self._erase_in, user), keys):
                erased, held = erased + done.erased, held + done.held

        async def emptied(_: Inbox) -> Inbox:
            return Inbox()

        key = notes.inbox_key(tenant, user)
        await change_note(core.stores.messages, key, INBOXES, Inbox(), emptied)
        await self._settle()
        await core.stores.mailboxes.truncate_before(tenant, user, ID_LIMIT - 1)
        return Erasure(erased, held)

    async def purge(self) -> None:
        """On lsm://, rewrite all history without the bodies that are gone. Elsewhere, nothing."""
        self._core.check_usable()
        await self._core.stores.messages.backend.purge()

    async def _settle(self) -> None:
        try:
            async with asyncio.timeout(_SETTLE_MAX_S):
                await self._core.pipeline.settle()
        except TimeoutError:
            raise Unavailable(
                f"delivery has not caught up in {_SETTLE_MAX_S} s; see that a handle with "
                "workers=True or a server is running, and call this again"
            ) from None

    async def _change_policy(self, **changes: Any) -> Policy:
        async def rule(policy: Policy) -> Policy:
            return replace(policy, **changes)

        self._core.check_usable()
        store, key = self._core.stores.messages, notes.policy_key(self._tenant)
        policy = await change_note(store, key, POLICIES, Policy(), rule)
        if changes:
            await self._core.pipeline.outwait_policies()
        return policy

    async def _set_hold(
        self, conversation: str | None, *, held: bool, releasing: bool = False
    ) -> None:
        bring_in_line = partial(self._bring_in_line, releasing=releasing)
        if conversation is not None:
            return await bring_in_line(self._key(conversation), held)
        await self._change_policy(held=held)
        store, token = self._core.stores.messages, None
        with unbroken():
            while True:
                listed, token = await store.list_conversations(token, _SCAN_STEP)
                keys = [key for key in listed if ids.tenant_of(key) == self._tenant]
                keys = [
                    key for key, head in zip(keys, await store.heads(keys), strict=True) if head
                ]
                for start in range(0, len(keys), _CONVERSATIONS_AT_ONCE):
                    await for_each(bring_in_line, keys[start : start + _CONVERSATIONS_AT_ONCE])
                if token is None:
                    return None

    async def _bring_in_line(
        self, key: bytes, held: bool | None = None, *, releasing: bool
    ) -> None:
        await self._commit(Hold(key, held=held), 0)
        async for seqs, size in self._batches(
            key, lambda m: bool(m.expires_ms or m.due_ms or m.held)
        ):
            await self._commit(Hold(key, seqs, releasing=releasing), size)

    async def _erase_in(self, user: int, key: bytes) -> Erasure:
        await self._commit(Hold(key), 0)  # fails an import that planned before the erasure
        if ids.is_group(key):
            await self._commit(ChangeMembers(key, users.pack(user), joining=False), 0)
        erased = held = 0
        async for seqs, _ in self._batches(
            key, lambda m: m.sender == user and not revising.is_erased(m)
        ):
            done = cast(Erasure, await self._commit(Delete(key, seqs, erasing=True), 0))
            erased, held = erased + done.erased, held + done.held
        return Erasure(erased, held)

    async def _batches(
        self, key: bytes, wanted: Callable[[MessageRecord], bool]
    ) -> AsyncIterator[tuple[list[int], int]]:
        """Sequences, a commit's worth at a time, with the size of their bodies."""
        store, after, seqs, size = self._core.stores.messages, 0, list[int](), 0
        (head,) = await store.heads([key])
        before = head.last_message_seq + 1 if head else 0
        while records := await store.scan(key, after, before, _SCAN_STEP, newest_first=False):
            for record in filter(wanted, records):
                seqs.append(record.seq)
                size += record.body_size
                if len(seqs) == _COMMIT_MAX_MESSAGES or size >= _COMMIT_MAX_BYTES:
                    yield seqs, size
                    seqs, size = [], 0
            after = records[-1].seq
            await asyncio.sleep(0)
        if seqs:
            yield seqs, size
