"""Requests that the gateway answers itself, from the store."""

import asyncio
from array import array
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, Final, NamedTuple

from google.protobuf.message import Message as Payload
from msgspec import Struct

from qim_servers._cluster.presence import Directory, Login
from qim_servers._gateway.backlogs import LargePages
from qim_servers._wire import payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.frames import MAX_FRAME_BYTES
from qim_servers._writer.calls import DONE, Answer
from qim_store import Messenger
from qim_store.hosting import Host, PageTooLarge, pages_up_to
from qim_store.hosting.limits import MEMBERSHIP_BROADCAST_MAX, PAGE_MAX_ITEMS

PAGE_BODY_BYTES: Final = MAX_FRAME_BYTES // 2
# A frame of another stream, of a little over 1 MiB, may be unfinished at the same time.
_PAGE_MAX_BYTES = MAX_FRAME_BYTES * 11 // 16
_PAGE_ITEMS = 1_000
_SMALL_PAGE_BYTES = 64 << 10
_SMALL_READS_AT_ONCE = 128
_BYTES_PER_REQUEST = 64 << 10
_TYPING_USERS_PER_REQUEST = 50

READS: Final[dict[int, type[Payload]]] = {
    pb.PULL_MAILBOX: pb.PullMailbox,
    pb.PULL_HISTORY: pb.PullHistory,
    pb.PULL_SESSION_LIST: pb.PullSessionList,
    pb.PULL_MEMBERS: pb.PullMembers,
    pb.TYPING: pb.Typing,
}


class _Page(Struct):
    batch: Payload
    items: int
    has_more: bool


class _Kind(NamedTuple):
    reply: int  # an opcode
    usual_items: int
    max_items: int
    small_items: int  # a page of up to this many, and of few bytes, needs no LargePages slot
    items_per_request: int  # a page of more counts as several requests
    build: Callable[..., Awaitable[_Page]]


class Reader:
    """While there is a slot to spare, a page is built once, at the size that was asked for.

    Otherwise it is first tried as a small page, which needs no slot, and which nearly all are.
    """

    def __init__(self, host: Host, directory: Directory, large_pages: LargePages) -> None:
        self._host = host
        self._directory = directory
        self._large_pages = large_pages
        self._small_reads = asyncio.Semaphore(_SMALL_READS_AT_ONCE)
        self._kinds: dict[int, _Kind] = {
            pb.PULL_MAILBOX: _Kind(pb.MAILBOX_BATCH, 200, _PAGE_ITEMS, 50, 50, self._mailbox),
            pb.PULL_HISTORY: _Kind(pb.HISTORY_BATCH, 50, _PAGE_ITEMS, 50, 50, self._history),
            pb.PULL_SESSION_LIST: _Kind(
                pb.SESSION_LIST_BATCH, 50, _PAGE_ITEMS, 50, 10, self._sessions
            ),
            pb.PULL_MEMBERS: _Kind(
                pb.MEMBERS_BATCH, 1_000, PAGE_MAX_ITEMS, 1_000, 500, self._members
            ),
        }

    async def read(self, login: Login, opcode: int, request: Any, answer: Answer) -> float:
        """Answers the request, and returns how many requests it counts as."""
        im = self._host.messenger.tenant(login.tenant)
        if opcode == pb.TYPING:
            async with self._small_reads:
                told = await self._typing(im, login, request)
            answer(*DONE)
            return told / _TYPING_USERS_PER_REQUEST
        kind = self._kinds[opcode]
        build = partial(kind.build, im, login, request)
        limit = min(request.limit or kind.usual_items, kind.max_items)
        if self._large_pages.take_spare_slot():
            try:
                return _answer(kind, *await _fitting(build, limit), answer)
            finally:
                self._large_pages.release()
        if (cost := await self._answer_if_small(kind, build, limit, answer)) is not None:
            return cost
        async with self._large_pages.slot():
            return _answer(kind, *await _fitting(build, limit), answer)

    async def _answer_if_small(
        self, kind: _Kind, build: Callable[[int], Awaitable[_Page]], limit: int, answer: Answer
    ) -> float | None:
        async with self._small_reads:
            try:
                with pages_up_to(_SMALL_PAGE_BYTES):
                    page = await build(min(limit, kind.small_items))
            except PageTooLarge:
                return None
        # When memory is short, a short page now is better than a full one later.
        if page.has_more and limit > kind.small_items and self._large_pages.has_room:
            return None
        return _answer(kind, page.batch.SerializeToString(), page.items, answer)

    async def _mailbox(
        self, im: Messenger, login: Login, request: pb.PullMailbox, limit: int
    ) -> _Page:
        page = await im.sync(login.user, request.cursor or None, device=login.device, limit=limit)
        batch = pb.MailboxBatch(cursor=page.cursor, has_more=page.has_more)
        add, user = batch.events.add, login.user
        for event in page.events:
            payloads.pack_event(add(), event)
        if leaves := [n for n, event in enumerate(page.events) if user in event.removed]:
            names = [(login.tenant, page.events[n].conversation_id) for n in leaves]
            for n, group in zip(leaves, await self._host.groups(names), strict=True):
                batch.events[n].shared_history = group.shared_history
        return _Page(batch, len(page.events), page.has_more)

    async def _history(
        self, im: Messenger, login: Login, request: pb.PullHistory, limit: int
    ) -> _Page:
        conversation = request.conversation_id
        page = await im.history(
            login.user,
            conversation,
            before=request.before if request.HasField("before") else None,
            after=request.after if request.HasField("after") else None,
            limit=limit,
        )
        edges = await self._host.membership_edges(login.tenant, login.user, conversation)
        (group,) = await self._host.groups([(login.tenant, conversation)])
        batch = pb.HistoryBatch(
            next=page.next, membership_edges=edges, mention_only=group.mention_only
        )
        for message in page.messages:
            payloads.pack_message(batch.messages.add(), message)
        return _Page(batch, len(page.messages), page.next is not None)

    async def _sessions(
        self, im: Messenger, login: Login, request: pb.PullSessionList, limit: int
    ) -> _Page:
        page = await im.conversations(
            login.user,
            device=login.device,
            limit=limit,
            page_token=request.page_token or None,
            include_hidden=True,
        )
        batch = pb.SessionListBatch(next=page.next, cursor=page.cursor)
        for item in page.items:
            payloads.pack_session(batch.sessions.add(), item)
        return _Page(batch, len(page.items), page.next is not None)

    async def _members(
        self, im: Messenger, login: Login, request: pb.PullMembers, limit: int
    ) -> _Page:
        page = await im.members(
            request.conversation_id,
            limit=limit,
            page_token=request.page_token or None,
            actor=login.user,
        )
        batch = pb.MembersBatch(users=list(map(str, page.users)), next=page.next)
        return _Page(batch, len(page.users), page.next is not None)

    async def _typing(self, im: Messenger, login: Login, request: pb.Typing) -> int:
        """Returns how many members it had to read."""
        conversation = request.conversation_id
        page = await im.members(conversation, limit=MEMBERSHIP_BROADCAST_MAX, actor=login.user)
        if page.next is None:
            others = array("Q", page.users)
            others.remove(login.user)
            typing = pb.Typing(conversation_id=conversation, user=str(login.user))
            self._directory.send_typing(login.tenant, others.tobytes(), typing.SerializeToString())
        return len(page.users)


def _answer(kind: _Kind, packed: bytes, items: int, answer: Answer) -> float:
    answer(kind.reply, packed)
    return max(items / kind.items_per_request, len(packed) / _BYTES_PER_REQUEST)


async def _fitting(page: Callable[[int], Awaitable[_Page]], limit: int) -> tuple[bytes, int]:
    """The store bounds a page's messages. Lists of members can still overflow a frame."""
    while True:
        built = await page(limit)
        packed, items = built.batch.SerializeToString(), built.items
        if len(packed) <= _PAGE_MAX_BYTES or items <= 1:
            return packed, items
        limit = max(1, items * PAGE_BODY_BYTES // len(packed))
