"""The object that `open` returns. Each call checks its arguments, then hands the work on.

Writes become commands (`_rules`), which the pipeline commits (`_write`). Reads go to `_read`.
"""

import asyncio
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterable, Mapping
from datetime import timedelta
from os import PathLike
from typing import Any, Literal, Self, cast

from qim_store._base import checks
from qim_store._base.constants import PAGE_MAX_ITEMS
from qim_store._base.errors import InvalidArgument, QimError, Unavailable
from qim_store._base.id_types import (
    Conversation,
    ConversationId,
    GroupId,
    Members,
    Mentions,
    SeqByUser,
    UserId,
)
from qim_store._base.results import (
    ClientMessageId,
    ConversationPage,
    Erasure,
    HistoryPage,
    InboxState,
    MemberPage,
    Message,
    Purge,
    RetentionClass,
    RetentionPolicy,
    SendAck,
    Stats,
    SyncPage,
    Unread,
)
from qim_store._formats import ids
from qim_store._formats.records import MessageRecord
from qim_store._messenger.core import Core
from qim_store._messenger.sending import BulkSender
from qim_store._read import changes, conversations, messages, sync, unread
from qim_store._read.naming import NUMBERS, Naming
from qim_store._rules import groups, views
from qim_store._rules.revising import Delete, Edit, Recall
from qim_store._rules.sending import Outgoing, acknowledgement, mention_list, prepare_send
from qim_store._storage.membership import access_of
from qim_store._storage.notes import policy_of
from qim_store._write import compliance, lags
from qim_store._write.batcher import BATCH_MAX_ITEMS
from qim_store._write.materializer import MailboxPullRequest
from qim_store._write.personal import PersonalWrite
from qim_store.contracts import unbroken

_LISTEN_WAIT_S = 60

OnLoop = Callable[[Callable[[], Coroutine[Any, Any, Any]]], Any]  # runs a call, and waits for it


class Messenger:
    """A chat store, scoped to one tenant. Get one from `qim_store.open`.

    Calls may overlap freely on the loop that opened it. A cancelled write may still take
    effect, so give a send a `client_message_id` if you mean to retry it.
    """

    _bulk_sender = BulkSender
    _send_step = BATCH_MAX_ITEMS

    def __init__(self, core: Core, tenant: int = 0, not_after_ms: int = 0) -> None:
        self._core = core
        self._tenant = tenant
        self._not_after_ms = not_after_ms  # a server's deadline for edits and changes of members

    # Sending and revising

    async def send(
        self,
        sender: UserId | None,
        conversation: Conversation,
        body: str | bytes,
        *,
        client_message_id: ClientMessageId | None = None,
        type: str = "text",
        mentions: Mentions = (),
        reply_to: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        counts_as_unread: bool = True,
        retention: timedelta | RetentionClass | None = None,
    ) -> SendAck:
        """Store a message. Once this returns, every present member will get it, once."""
        core = self._core
        core.check_usable()
        to_key = ids.parse_conversation if conversation.__class__ is str else ids.conversation_key
        key = core.new_key() if client_message_id is None else client_message_id
        send = prepare_send(
            to_key(self._tenant, conversation),
            sender,
            body,
            key,
            type,
            mentions,
            reply_to,
            metadata,
            counts_as_unread,
            retention,
        )
        outcome = await core.pipeline.commit(send, send.size)
        return acknowledgement(conversation, key, outcome, core.durability)

    async def send_many(self, messages: Iterable[Outgoing]) -> list[SendAck | QimError]:
        """Answers in input order, and keeps that order within a conversation. Not atomic."""
        self._core.check_usable()
        return await self._bulk_sender(self._core, self._tenant).send(messages, self._send_step)

    async def edit(
        self,
        user: UserId,
        conversation: Conversation,
        seq: int,
        body: str | bytes,
        *,
        if_revision: int | None = None,
        mentions: Mentions | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Message:
        """Replace the body of one's own message, and its mentions or metadata if they are given.

        `if_revision` guards against a lost update.
        """
        user, key = self._acting(user, conversation)
        data = checks.body(body)
        revision = None if if_revision is None else checks.sequence("if_revision", if_revision)
        edit = Edit(
            key,
            user,
            checks.sequence("seq", seq),
            body=data,
            is_text=isinstance(body, str),
            if_revision=revision,
            mentions=None if mentions is None else mention_list(mentions),
            metadata=None if metadata is None else checks.metadata(metadata),
            not_after_ms=self._not_after_ms,
        )
        record = cast(MessageRecord, await self._core.pipeline.commit(edit, len(edit.body)))
        return views.message(record, user, ids.conversation_id(key))

    async def recall(self, user: UserId, conversation: Conversation, seq: int) -> None:
        """Take back one's own message, leaving a tombstone. Repeating it changes nothing."""
        user, key = self._acting(user, conversation)
        await self._core.pipeline.commit(Recall(key, user, checks.sequence("seq", seq)))

    # Reading

    async def sync(
        self,
        user: UserId,
        cursor: str | None = None,
        *,
        device: str = "default",
        limit: int = 200,
        wait: float = 0,
    ) -> SyncPage:
        """The user's events after `cursor`, waiting up to `wait` seconds if there are none."""
        tenant, user, limit = self._tenant, self._user(user), checks.page_limit("limit", limit)
        request = MailboxPullRequest((tenant, user), tenant, user, device, cursor, limit)
        wait_s = checks.seconds("wait", wait)
        return await sync.sync(self._core.reader, self._naming, request, wait_s)

    async def listen(
        self, user: UserId, cursor: str | None = None, *, device: str = "default"
    ) -> AsyncGenerator[SyncPage, None]:
        """Pages of events as they come, never an empty one. Closing raises StoreClosed."""
        while True:
            page = await self._next_page(user, cursor, device)
            cursor = page.cursor
            yield page

    async def changes(
        self, cursor: str | None = None, *, limit: int = 200, wait: float = 0
    ) -> SyncPage:
        """All that the tenant has committed after `cursor`. An event may come again."""
        self._core.check_usable()
        limit, wait_s = checks.page_limit("limit", limit), checks.seconds("wait", wait)
        page = await changes.changes(self._core.reader, self._tenant, cursor, limit, wait_s)
        # If another handle has given the store str or UUID ids, don't return their numbers.
        await self._core.names.check_type()
        return page

    async def history(
        self,
        user: UserId,
        conversation: Conversation,
        *,
        before: int | None = None,
        after: int | None = None,
        limit: int = 50,
    ) -> HistoryPage:
        """A page of messages, oldest first. It pages forward if `after` is given, else back."""
        user, key = self._acting(user, conversation)
        return await messages.history(
            self._core.reader,
            self._naming(),
            user,
            key,
            before=None if before is None else checks.identifier("before", before),
            after=None if after is None else checks.identifier("after", after),
            limit=checks.page_limit("limit", limit),
        )

    async def get_messages(
        self, user: UserId, conversation: Conversation, seqs: Iterable[int]
    ) -> list[Message | None]:
        """In the order asked for. None where the user sees no message with that sequence."""
        user, key = self._acting(user, conversation)
        wanted = checks.sequence_list(seqs)
        return await messages.by_seq(self._core.reader, self._naming(), user, key, wanted)

    async def conversations(
        self,
        user: UserId,
        *,
        device: str = "default",
        limit: int = 50,
        page_token: str | None = None,
        include_hidden: bool = False,
    ) -> ConversationPage:
        """The user's conversations, pinned and then newest first, and a cursor to sync on from."""
        user = self._user(user)
        checks.label("device", device)
        checks.page_limit("limit", limit)
        checks.flag("include_hidden", include_hidden)
        return await conversations.conversations(
            self._core.reader,
            self._naming(),
            self._tenant,
            user,
            device,
            limit,
            page_token,
            include_hidden,
        )

    # Unread counts and inbox state

    async def unread(self, user: UserId, conversation: Conversation) -> Unread:
        """What the user has yet to read there. The count is exact to 200."""
        user, key = self._acting(user, conversation)
        _, count = await unread.read_state(self._core.reader, user, key)
        return count

    async def unread_total(self, user: UserId) -> Unread:
        """For the badge. Hidden conversations add nothing, and muted ones only mentions."""
        user = self._user(user)
        return await unread.badge(self._core.reader, self._tenant, user)

    async def mark_read(self, user: UserId, conversation: Conversation, seq: int) -> None:
        """Move the read position forward to `seq`, or to the newest message if that is lower.

        It also ends `marked_unread`.
        """
        user, key = self._acting(user, conversation)
        checks.identifier("seq", seq)
        pipeline = self._core.pipeline
        with pipeline.call_order.join([(key, user)]) as place:
            access = await access_of(pipeline.stores.messages, user, key)
            await place.wait()
        await pipeline.personal.submit(
            PersonalWrite(user, access, {}, min(seq, access.newest_seq()))
        )

    async def read_positions(
        self, user: UserId, conversation: Conversation, *, users: Members | None = None
    ) -> SeqByUser:
        """For receipts: how far each present member has read, or those of them among `users`."""
        user, key = self._acting(user, conversation)
        wanted = None if users is None else checks.user_list("users", users, PAGE_MAX_ITEMS)
        return await conversations.read_positions(self._core.reader, user, key, wanted)

    async def update_inbox(
        self,
        user: UserId,
        conversation: Conversation,
        *,
        pinned: bool | None = None,
        muted: bool | None = None,
        hidden: bool | None = None,
        marked_unread: bool | None = None,
    ) -> InboxState:
        """Set those that are given, and tell the user's devices. A new message ends `hidden`."""
        (user, key), core = self._acting(user, conversation), self._core
        given = {"pinned": pinned, "muted": muted, "hidden": hidden, "marked_unread": marked_unread}
        changes = {name: checks.flag(name, on) for name, on in given.items() if on is not None}
        if not changes:
            return await unread.inbox_state(core.reader, user, key)
        with core.pipeline.call_order.join([(key, user)]) as place:
            access = await access_of(core.stores.messages, user, key)
            with unbroken():  # this may be the first write that stores these ids
                await core.name_guard.before_own_write(key, user)
            await place.wait()
        state = await core.pipeline.personal.submit(PersonalWrite(user, access, changes))
        return cast(InboxState, state)

    # Groups

    async def create_group(
        self,
        group_id: GroupId,
        members: Members,
        *,
        history: Literal["joined", "shared"] = "joined",
        delivery: Literal["all", "mention_only"] = "all",
        actor: UserId | None = None,
    ) -> ConversationId:
        """With "joined", members see what was sent while they were in; with "shared", all.

        With "mention_only", a message reaches only the mailboxes of its sender and those that it
        mentions. An `actor` becomes a member, and the group's owner.
        """
        conversation = ids.group(ids.number("group_id", group_id))
        command = groups.prepare_group(
            self._key(conversation), members, history=history, delivery=delivery, actor=actor
        )
        await self._core.pipeline.commit(command, len(command.users))
        return conversation

    async def add_members(
        self, conversation: Conversation, users: Members, *, actor: UserId | None = None
    ) -> None:
        """An `actor` must be a member."""
        await self._change_members(conversation, users, actor, joining=True)

    async def remove_members(
        self, conversation: Conversation, users: Members, *, actor: UserId | None = None
    ) -> None:
        """An `actor` may leave, and may remove others only as the owner, while a member."""
        await self._change_members(conversation, users, actor, joining=False)

    async def members(
        self,
        conversation: Conversation,
        *,
        limit: int = 1000,
        page_token: str | None = None,
        actor: UserId | None = None,
    ) -> MemberPage:
        """The present members, ascending if ids are ints. An `actor` must be one of them."""
        key, limit = self._key(conversation), checks.page_limit("limit", limit)
        actor = groups.checked_actor(actor)
        return await conversations.member_page(self._core.reader, key, limit, page_token, actor)

    # Retention and erasure. These take no acting user: the application decides who may call them.

    async def retention_policy(self) -> RetentionPolicy:
        """This tenant's policy, and whether the whole tenant is under a hold."""
        self._core.check_usable()
        return views.policy(await policy_of(self._core.stores.messages, self._tenant))

    async def set_retention_policy(
        self, *, default: timedelta | None = None, custom: timedelta | None = None
    ) -> None:
        """How long this tenant's later messages last, as DEFAULT and as TENANT_CUSTOM."""
        default_ms = 0 if default is None else checks.duration_ms("default", default)
        custom_ms = 0 if custom is None else checks.duration_ms("custom", custom)
        await self._core.prepare_to_write_notes()
        await compliance.change_policy(
            self._core.pipeline, self._tenant, default_ms=default_ms, custom_ms=custom_ms
        )

    async def hold(self, *, conversation: Conversation | None = None) -> None:
        """Keep a conversation's messages, or the tenant's, from expiring or being changed.

        It reads all their history. If it fails, call it again.
        """
        await self._set_hold(conversation, held=True, releasing=False)
        compliance.warn_if_clock_jumped(self._core.pipeline)

    async def release_hold(
        self, *, conversation: Conversation | None = None, include_messages: bool = False
    ) -> None:
        """End that hold, and with `include_messages` those of the COMPLIANCE_HOLD class there.

        What was due expires, unless another hold keeps it.
        """
        releasing = checks.flag("include_messages", include_messages)
        await self._set_hold(conversation, held=False, releasing=releasing)

    async def delete_message(self, conversation: Conversation, seq: int) -> None:
        """A moderator's recall, of anyone's message. Repeating it changes nothing."""
        delete = Delete(self._key(conversation), checks.sequence("seq", seq))
        await self._core.pipeline.commit(delete)

    async def erase_user(self, user: UserId) -> Erasure:
        """Delete a user's messages and keys, their memberships, their list and their mailbox.

        Shut them out first. If it fails, call it again. `purge` then removes the bytes.
        """
        user = self._user(user)
        await self._core.prepare_to_write_notes()
        erasure = await compliance.erase_user(self._core.pipeline, self._tenant, user)
        self._core.reader.snapshots.drop_messages()
        return erasure

    async def purge(self) -> Purge:
        """Delete all that has expired, and take what is deleted out of the store's files.

        It trusts the clock, even just after a jump. The result says what may remain.
        """
        self._core.check_usable()
        self._core.reader.snapshots.drop_messages()
        return await compliance.purge(self._core.pipeline)

    # The handle

    def tenant(self, tenant_id: int) -> Self:
        """The same store, scoped to another tenant. Closing either closes both."""
        view = type(self)(self._core, checks.identifier("tenant", tenant_id))
        self._core.views.add(view)
        return view

    async def settle(self, *, timeout: float | None = None) -> None:
        """Wait until every read reflects all that this handle has had acknowledged."""
        self._core.check_usable()
        pipeline = self._core.pipeline
        timeout_s = None if timeout is None else checks.seconds("timeout", timeout)
        try:
            async with asyncio.timeout(timeout_s):
                await pipeline.settle()
                await pipeline.health.check_nothing_set_aside(self._tenant)
        except TimeoutError:
            message = f"delivery is still under way after {timeout} s"
            if not pipeline.has_workers:
                message += (
                    "; this handle has workers=False, and it may be that no handle is "
                    "delivering. Keep one open with workers=True."
                )
            raise Unavailable(message) from None

    async def stats(self) -> Stats:
        """The stages' timings and lags, and what must be zero. They cover every tenant."""
        self._core.check_usable()
        return await lags.with_lags(self._core.pipeline.stats(), self._core.stores)

    async def backup(self, path: str | PathLike[str]) -> None:
        """Copy the whole store, every tenant of it, into a new directory. Writes may go on."""
        self._core.check_usable()
        await self._core.backup(checks.directory("path", path))

    async def close(self) -> None:
        """Finish the writes under way and release the store. Delivery resumes at the next open."""
        await self._core.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _survives_fork(self) -> bool:
        return self._core.survives_fork

    def _call_from_thread(
        self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any], on_loop: OnLoop
    ) -> Any:
        """For a blocking handle, in a thread that may block. A guest has a shorter way."""
        return on_loop(lambda: getattr(self, name)(*args, **kwargs))

    def _naming(self) -> Naming:
        return NUMBERS

    def _key(self, conversation: str) -> bytes:
        self._core.check_usable()
        return ids.conversation_key(self._tenant, conversation)

    def _user(self, user: object) -> int:
        self._core.check_usable()
        return ids.number("user", user)

    def _acting(self, user: object, conversation: str) -> tuple[int, bytes]:
        key = self._key(conversation)
        return ids.number("user", user), key

    async def _next_page(self, user: UserId, cursor: str | None, device: str) -> SyncPage:
        return await sync.next_page(
            lambda after: self.sync(user, after, device=device, wait=_LISTEN_WAIT_S), cursor
        )

    async def _change_members(
        self, conversation: str, users: object, actor: object, *, joining: bool
    ) -> None:
        if not ids.is_group(key := self._key(conversation)):
            raise InvalidArgument("a direct chat's members can't change; create a group")
        packed, by = groups.member_set("users", users), groups.checked_actor(actor)
        command = groups.ChangeMembers(key, packed, by, joining, self._not_after_ms)
        await self._core.pipeline.commit(command, len(packed))

    async def _set_hold(self, conversation: str | None, *, held: bool, releasing: bool) -> None:
        if conversation is None:
            await self._core.prepare_to_write_notes()
            await compliance.hold_tenant(self._core.pipeline, self._tenant, held, releasing)
        else:
            key = self._key(conversation)
            await compliance.hold_conversation(self._core.pipeline, key, held, releasing)
