"""Requests that the gateway answers itself, from the store."""

from array import array
from collections.abc import Awaitable, Callable, Sized
from functools import partial
from typing import Any, Final

from google.protobuf.message import Message as Payload

from qim_servers._cluster.presence import Directory, Login
from qim_servers._wire import payloads
from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.frames import MAX_FRAME_BYTES
from qim_servers._writer.calls import DONE, Reply
from qim_store import Messenger
from qim_store._messenger.host import Host
from qim_store._model.constants import MEMBERSHIP_BROADCAST_MAX, PAGE_MAX_ITEMS

PAGE_BODY_BYTES: Final = MAX_FRAME_BYTES // 2
# A frame of another stream, of a little over 1 MiB, may be unfinished at the same time.
_PAGE_MAX_BYTES = MAX_FRAME_BYTES * 11 // 16
_PAGE_ITEMS = 1_000

READS: Final[dict[int, type[Payload]]] = {
    pb.PULL_MAILBOX: pb.PullMailbox,
    pb.PULL_HISTORY: pb.PullHistory,
    pb.PULL_SESSION_LIST: pb.PullSessionList,
    pb.PULL_MEMBERS: pb.PullMembers,
    pb.TYPING: pb.Typing,
}

_Page = tuple[Payload, Sized]  # and its items


class Reader:
    def __init__(self, host: Host, directory: Directory) -> None:
        self._host = host
        self._directory = directory
        self._pages: dict[int, tuple[int, int, int, Callable[..., Awaitable[_Page]]]] = {
            pb.PULL_MAILBOX: (pb.MAILBOX_BATCH, 200, _PAGE_ITEMS, self._mailbox),
            pb.PULL_HISTORY: (pb.HISTORY_BATCH, 50, _PAGE_ITEMS, self._history),
            pb.PULL_SESSION_LIST: (pb.SESSION_LIST_BATCH, 50, _PAGE_ITEMS, self._sessions),
            pb.PULL_MEMBERS: (pb.MEMBERS_BATCH, 1_000, PAGE_MAX_ITEMS, self._members),
        }

    async def read(self, login: Login, opcode: int, request: Any) -> Reply:
        im = self._host.messenger.tenant(login.tenant)
        if opcode == pb.TYPING:
            return await self._typing(im, login, request)
        answer, usual, most, page = self._pages[opcode]
        limit = min(request.limit or usual, most)
        return answer, await _fitting(partial(page, im, login, request), limit)

    async def _mailbox(
        self, im: Messenger, login: Login, request: pb.PullMailbox, limit: int
    ) -> _Page:
        page = await im.sync(login.user, request.cursor or None, device=login.device, limit=limit)
        batch = pb.MailboxBatch(cursor=page.cursor, has_more=page.has_more)
        for event in page.events:
            payloads.pack_event(batch.events.add(), event)
        return batch, page.events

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
        batch = pb.HistoryBatch(next=page.next, membership_edges=edges)
        for message in page.messages:
            payloads.pack_message(batch.messages.add(), message)
        return batch, page.messages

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
        return batch, page.items

    async def _members(
        self, im: Messenger, login: Login, request: pb.PullMembers, limit: int
    ) -> _Page:
        page = await im.members(
            request.conversation_id,
            limit=limit,
            page_token=request.page_token or None,
            actor=login.user,
        )
        return pb.MembersBatch(users=list(map(str, page.users)), next=page.next), page.users

    async def _typing(self, im: Messenger, login: Login, request: pb.Typing) -> Reply:
        conversation = request.conversation_id
        page = await im.members(conversation, limit=MEMBERSHIP_BROADCAST_MAX, actor=login.user)
        if page.next is None:
            others = array("Q", page.users)
            others.remove(login.user)
            typing = pb.Typing(conversation_id=conversation, user=str(login.user))
            self._directory.signal(login.tenant, others.tobytes(), typing.SerializeToString())
        return DONE


async def _fitting(page: Callable[[int], Awaitable[_Page]], limit: int) -> bytes:
    """The store bounds a page's messages. Lists of members can still overflow a frame."""
    while True:
        batch, items = await page(limit)
        packed = batch.SerializeToString()
        if len(packed) <= _PAGE_MAX_BYTES or len(items) <= 1:
            return packed
        limit = max(1, len(items) * PAGE_BODY_BYTES // len(packed))
