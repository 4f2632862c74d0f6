"""The public calls. Each checks its arguments, then hands over to a stage or a reader."""

import asyncio
from bisect import bisect_right
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import suppress
from datetime import timedelta
from itertools import islice
from os import PathLike
from time import monotonic
from typing import Any, Literal, Self, cast

from qim_store._messenger import conversations, messages, sync
from qim_store._messenger.core import Core
from qim_store._model import checks, cursors, ids, users, views, visibility
from qim_store._model.commands import (
    ChangeMembers,
    Command,
    CreateGroup,
    Outgoing,
    Revise,
    Send,
    in_doubt,
    prepare_send,
)
from qim_store._model.constants import SEND_MANY_MAX
from qim_store._model.errors import (
    InvalidArgument,
    LaneNotReady,
    OutcomeUnknown,
    PayloadTooLarge,
    QimError,
    Unavailable,
)
from qim_store._model.ids import ConversationId, MessageId
from qim_store._model.planner import Outcome, Sent
from qim_store._model.records import MessageRecord
from qim_store._model.results import (
    ClientMessageId,
    ConversationPage,
    HistoryPage,
    MemberPage,
    Message,
    SendAck,
    SyncPage,
    Unread,
)
from qim_store._model.stats import Stats
from qim_store._pipeline.batcher import BATCH_MAX_BYTES, BATCH_MAX_ITEMS
from qim_store._pipeline.lags import with_lags
from qim_store._pipeline.materializer import MailboxPullRequest

_LISTEN_WAIT_S = 60
_TURN_S = 0.01  # of checking messages, before other tasks get a turn


class Messenger:
    """A chat store, scoped to one tenant. Get one from `qim_store.open`.

    Calls may overlap freely on the loop that opened it. A cancelled write may still take
    effect, so give a send a `client_message_id` if you mean to retry it.
    """

    def __init__(self, core: Core, tenant: int = 0, not_after_ms: int = 0) -> None:
        self._core = core
        self._not_after_ms = not_after_ms
        self._tenant = tenant

    def tenant(self, tenant_id: int) -> "Messenger":
        """The same store, scoped to another tenant. Closing either closes both."""
        return Messenger(self._core, checks.identifier("tenant", tenant_id))

    async def send(
        self,
        sender: int | None,
        conversation: str,
        body: str | bytes,
        *,
        client_message_id: ClientMessageId | None = None,
        type: str = "text",
        mentions: Iterable[int] = (),
        reply_to: int | None = None,
        metadata: Mapping[str, Any] | None = None,
        counts_as_unread: bool = True,
        retention: timedelta | None = None,
    ) -> SendAck:
        """Store a message. Once this returns, every present member will get it, once."""
        core = self._core
        core.check_usable()
        message = Outgoing(
            sender,
            conversation,
            body,
            client_message_id=client_message_id,
            type=type,
            mentions=mentions,
            reply_to=reply_to,
            metadata=metadata,
            counts_as_unread=counts_as_unread,
            retention=retention,
        )
        key = core.new_client_message_id() if client_message_id is None else client_message_id
        command = prepare_send(self._tenant, message, key)
        try:
            (outcome,) = await core.pipeline.commands.submit((command,), command.size)
        except OutcomeUnknown as error:  # closing cut the batch short
            outcome = in_doubt(command, error)
        if isinstance(outcome, QimError):
            raise outcome
        return self._ack(message, command, outcome)

    async def send_many(self, messages: Iterable[Outgoing]) -> list[SendAck | QimError]:
        """Answers in input order, and keeps that order within a conversation. Not atomic."""
        self._core.check_usable()
        if not checks.holds_items(messages) or isinstance(messages, Mapping):
            raise checks.wrong_type("messages", "a list of qim_store.Outgoing", messages)
        waiting = list(islice(messages, SEND_MANY_MAX + 1))
        if len(waiting) > SEND_MANY_MAX:
            raise PayloadTooLarge(f"send_many takes up to {SEND_MANY_MAX:,} messages; split them")
        answers: list[SendAck | QimError] = []
        while len(answers) < len(waiting):
            answers += await self._send_some(waiting[len(answers) : len(answers) + BATCH_MAX_ITEMS])
        return answers

    async def edit(
        self,
        user: int,
        conversation: str,
        seq: int,
        body: str | bytes,
        *,
        if_revision: int | None = None,
    ) -> Message:
        """Replace the body of one's own message. `if_revision` guards against a lost update."""
        key, data = self._acting(user, conversation), checks.body(body)
        if if_revision is not None:
            checks.sequence("if_revision", if_revision)
        checks.sequence("seq", seq)
        command = Revise(
            key, user, seq, data, isinstance(body, str), if_revision, self._not_after_ms
        )
        record = cast(MessageRecord, await self._commit(command, len(data)))
        return views.message(record, user, ids.conversation_id(key))

    async def recall(self, user: int, conversation: str, seq: int) -> None:
        """Take back one's own message, leaving a tombstone. Repeating it changes nothing."""
        key = self._acting(user, conversation)
        await self._commit(Revise(key, user, checks.sequence("seq", seq)), 0)

    async def settle(self, *, timeout: float | None = None) -> None:
        """Wait until every read reflects all that this handle has had acknowledged."""
        self._core.check_usable()
        timeout_s = None if timeout is None else checks.seconds("timeout", timeout)
        try:
            async with asyncio.timeout(timeout_s):
                await self._core.pipeline.settle()
        except TimeoutError:
            raise Unavailable(f"delivery is still under way after {timeout} s") from None

    async def sync(
        self,
        user: int,
        cursor: str | None = None,
        *,
        device: str = "default",
        limit: int = 200,
        wait: float = 0,
    ) -> SyncPage:
        """The user's events after `cursor`, waiting up to `wait` seconds if there are none."""
        self._core.check_usable()
        tenant, user = self._tenant, checks.identifier("user", user)
        limit = checks.page_limit("limit", limit)
        request = MailboxPullRequest((tenant, user), tenant, user, device, cursor, limit)
        return await sync.sync(self._core, request, checks.seconds("wait", wait))

    async def listen(
        self, user: int, cursor: str | None = None, *, device: str = "default"
    ) -> AsyncGenerator[SyncPage, None]:
        """Pages of events as they come, never an empty one. Closing raises StoreClosed."""
        while True:
            page = await self._next_page(user, cursor, device)
            cursor = page.cursor
            yield page

    async def history(
        self,
        user: int,
        conversation: str,
        *,
        before: int | None = None,
        after: int | None = None,
        limit: int = 50,
    ) -> HistoryPage:
        """A page of messages, oldest first. It pages forward if `after` is given, else back."""
        key, core = self._acting(user, conversation), self._core
        before = None if before is None else checks.identifier("before", before)
        after = None if after is None else checks.identifier("after", after)
        checks.page_limit("limit", limit)
        access = await messages.access_of(core.stores.messages, user, key)
        return await messages.history(core, user, access, before=before, after=after, limit=limit)

    async def conversations(
        self, user: int, *, device: str = "default", limit: int = 50, page_token: str | None = None
    ) -> ConversationPage:
        """The user's conversations, newest activity first, and a cursor to sync on from."""
        self._core.check_usable()
        checks.identifier("user", user)
        checks.label("device", device)
        checks.page_limit("limit", limit)
        return await conversations.conversations(
            self._core, self._tenant, user, device, limit, page_token
        )

    async def unread(self, user: int, conversation: str) -> Unread:
        _, unread = await messages.read_state(self._core, user, self._acting(user, conversation))
        return unread

    async def mark_read(self, user: int, conversation: str, seq: int) -> None:
        """Move the read position forward to `seq`, or to the newest message if that is lower."""
        key = self._acting(user, conversation)
        checks.identifier("seq", seq)
        access = await messages.access_of(self._core.stores.messages, user, key)
        await self._core.pipeline.reads.submit([(key, user, min(seq, access.newest_seq()))], 0)

    async def create_group(
        self,
        group_id: int,
        members: Iterable[int],
        *,
        history: Literal["joined", "shared"] = "joined",
        actor: int | None = None,
    ) -> ConversationId:
        """With "joined", members see what was sent while they were in; with "shared", all.

        An `actor` becomes a member, and the group's owner.
        """
        conversation = ids.group(group_id)
        key = self._group(conversation)
        if not isinstance(history, str) or history not in ("joined", "shared"):
            raise InvalidArgument('history must be "joined" or "shared"')
        packed = checks.member_set("members", members)
        if actor is not None:
            packed = users.union(packed, users.pack(checks.identifier("actor", actor)))
        await self._commit(CreateGroup(key, packed, history == "shared", actor), len(packed))
        return conversation

    async def add_members(
        self, conversation: str, users: Iterable[int], *, actor: int | None = None
    ) -> None:
        """An `actor` must be a member."""
        await self._change_members(conversation, users, actor, joining=True)

    async def remove_members(
        self, conversation: str, users: Iterable[int], *, actor: int | None = None
    ) -> None:
        """An `actor` may leave, and may remove others only as the owner, while a member."""
        await self._change_members(conversation, users, actor, joining=False)

    async def members(
        self,
        conversation: str,
        *,
        limit: int = 1000,
        page_token: str | None = None,
        actor: int | None = None,
    ) -> MemberPage:
        """The present members, ascending. An `actor` must be one of them."""
        core, key = self._core, self._key(conversation)
        checks.page_limit("limit", limit)
        scope, after = cursors.members_scope(key), -1
        if page_token is not None:
            after = int.from_bytes(core.signer.unseal("page_token", scope, page_token))
        roster = ids.packed_participants(key)
        if ids.is_group(key):
            (head,) = await core.stores.messages.heads([key])
            if head is None:
                raise visibility.no_such_group(key)
            roster = await core.pipeline.rosters.at(key, head.membership_version)
        if actor is not None and not users.contains(roster, checks.identifier("actor", actor)):
            raise visibility.not_a_member(actor, key)
        everyone = users.unpack(roster)
        start = bisect_right(everyone, after)
        page = everyone[start : start + limit].tolist()
        finished = start + limit >= len(everyone)
        return MemberPage(page, None if finished else core.signer.seal(scope, page[-1].to_bytes(8)))

    async def stats(self) -> Stats:
        """The stages' timings and lags, and what must be zero. They cover every tenant."""
        self._core.check_usable()
        return await with_lags(self._core.pipeline.stats(), self._core.stores)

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

    def _key(self, conversation: str) -> bytes:
        self._core.check_usable()
        return ids.conversation_key(self._tenant, conversation)

    def _acting(self, user: int, conversation: str) -> bytes:
        key = self._key(conversation)
        checks.identifier("user", user)
        return key

    def _group(self, conversation: str) -> bytes:
        key = self._key(conversation)
        if not ids.is_group(key):
            raise InvalidArgument("a direct chat's members can't change; create a group")
        return key

    async def _change_members(
        self, conversation: str, users: Iterable[int], actor: int | None, *, joining: bool
    ) -> None:
        key, packed = self._group(conversation), checks.member_set("users", users)
        if actor is not None:
            checks.identifier("actor", actor)
        command = ChangeMembers(key, packed, joining, actor, self._not_after_ms)
        await self._commit(command, len(packed))

    async def _next_page(self, user: int, cursor: str | None, device: str) -> SyncPage:
        while True:
            with suppress(LaneNotReady):
                page = await self.sync(user, cursor, device=device, wait=_LISTEN_WAIT_S)
                if page.events:
                    return page
                cursor = page.cursor

    def _prepare(self, message: Outgoing) -> Send:
        key = message.client_message_id
        if key is None:
            key = self._core.new_client_message_id()
        return prepare_send(self._tenant, message, key)

    async def _commit(self, command: Command, size: int) -> Outcome:
        try:
            (outcome,) = await self._core.pipeline.commands.submit((command,), size)
        except OutcomeUnknown as error:  # closing cut the batch short
            outcome = in_doubt(command, error)
        if isinstance(outcome, QimError):
            raise outcome
        return outcome

    def _ack(self, message: Outgoing, command: Send, outcome: Outcome) -> SendAck:
        assert isinstance(outcome, Sent)
        return SendAck(
            MessageId(outcome.message_id.hex()),
            ConversationId(message.conversation),
            outcome.seq,
            command.client_message_id,
            outcome.duplicate,
            self._core.durability,
        )

    async def _send_some(self, messages: list[Outgoing]) -> list[SendAck | QimError]:
        """Answers for as many of the first as make one batch."""
        prepared: list[Send | QimError] = []
        size, turn_ends = 0, monotonic() + _TURN_S
        for message in messages:
            if monotonic() >= turn_ends:
                await asyncio.sleep(0)
                turn_ends = monotonic() + _TURN_S
            try:
                if not isinstance(message, Outgoing):
                    raise checks.wrong_type("each message", "a qim_store.Outgoing", message)
                prepared.append(command := self._prepare(message))
                size += command.size
            except QimError as error:
                prepared.append(error.with_traceback(None))  # or each would keep its frames
            if size >= BATCH_MAX_BYTES:
                break
        commands = [command for command in prepared if isinstance(command, Send)]
        try:
            if not commands:
                await asyncio.sleep(0)
            batcher = self._core.pipeline.commands
            outcomes = iter(await batcher.submit(commands, size) if commands else ())
        except OutcomeUnknown as error:
            outcomes = iter([in_doubt(command, error) for command in commands])
        except QimError as error:
            outcomes = iter([error] * len(commands))
        answers: list[SendAck | QimError] = []
        for message, entry in zip(messages, prepared, strict=False):
            if isinstance(entry, QimError):
                answers.append(entry)
            elif isinstance(outcome := next(outcomes), QimError):
                answers.append(outcome)
            else:
                answers.append(self._ack(message, entry, outcome))
        return answers
