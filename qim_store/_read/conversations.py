"""A user's conversation list, and a conversation's members and their read positions.

The projection stores only which conversations a user has, so that a send to a group need not update
each member's list. Their order, previews and unread counts come from `list_snapshot.py`.
"""

from bisect import bisect_right
from itertools import compress, count
from operator import attrgetter, not_

from qim_store._base import checks
from qim_store._base.constants import PAGE_MAX_ITEMS
from qim_store._base.results import ConversationItem, ConversationKind, ConversationPage, MemberPage
from qim_store._formats import cursors, ids, users
from qim_store._formats.records import MessageRecord
from qim_store._read import messages
from qim_store._read.list_snapshot import PREVIEW_KEPT_MAX_BYTES, ListSnapshot, Row
from qim_store._read.naming import Naming
from qim_store._read.news import Mailbox, both
from qim_store._read.reader import Reader, page_limit
from qim_store._read.snapshot import with_current
from qim_store._rules import tallies, views, visibility
from qim_store._rules.list_order import SORT_KEY_BYTES
from qim_store._write import jobs

_GROUP, _DIRECT = ConversationKind.GROUP, ConversationKind.DIRECT
_lacks_body, _preview_of, _item_of = map(attrgetter, ("lacks_body", "preview", "item"))


async def conversations(
    reader: Reader,
    naming: Naming,
    tenant: int,
    user: int,
    device: str,
    limit: int,
    page_token: str | None,
    include_hidden: bool,
) -> ConversationPage:
    scope = cursors.conversations_scope(tenant, user, device.encode())
    box = Mailbox(tenant, user, reader.stores.mailboxes.shard_of(tenant, user))
    below, first_cursor = None, None
    if page_token is None:
        reader.pipeline.health.check_jobs([jobs.FANOUT, jobs.sessions(box.shard)])
    else:
        content = reader.signer.verify("page_token", scope, page_token)
        below, first_cursor = content[:SORT_KEY_BYTES], content[SORT_KEY_BYTES:].decode()

    async def read(snapshot: ListSnapshot) -> tuple[tuple[list[bytes], list[Row]], str]:
        paging = snapshot.page(reader, below, limit, include_hidden)
        if first_cursor is not None:
            return await paging, first_cursor
        signing = reader.pipeline.materializer.cursor_at(tenant, user, device, snapshot.cursor_seq)
        return await both(reader, paging, signing)

    (sort_keys, rows), cursor = await with_current(reader, ListSnapshot, box, read)
    items = await _items(reader, naming, user, rows)
    token = None
    if len(items) < len(sort_keys):
        token = reader.signer.sign(scope, sort_keys[len(items) - 1] + cursor.encode())
    return ConversationPage(items, token, cursor)


async def _items(
    reader: Reader, naming: Naming, user: int, rows: list[Row]
) -> list[ConversationItem]:
    """As many as fit in a page. An item is built once, and then kept with its row."""
    fits = len(rows) * PREVIEW_KEPT_MAX_BYTES <= reader.page_max_body_bytes
    if fits and page_limit.get() is None and not any(map(_lacks_body, rows)):
        previews = list(map(_preview_of, rows))
    else:
        previews = await messages.with_bodies(reader, list(map(_preview_of, rows)))
    items = list(map(_item_of, rows[: len(previews)]))
    if new := list(compress(count(), map(not_, items))):
        built = await naming.outward([_item(rows[at], previews[at], user) for at in new])
        for at, item in zip(new, built, strict=True):
            items[at], row = item, rows[at]
            # A large body is not kept, and a caller may change the dict that it gets as metadata.
            if not row.lacks_body and (row.preview is None or row.preview.metadata is None):
                row.item = item
    return items


def _item(row: Row, preview: MessageRecord | None, user: int) -> ConversationItem:
    access, key = row.access, row.access.conversation
    name, is_group, pair = ids.conversation_id(key), ids.is_group(key), ids.participants(key)
    return ConversationItem(
        name,
        _GROUP if is_group else _DIRECT,
        None if is_group else pair[-1] if pair[0] == user else pair[0],
        ids.group_id_of(key) if is_group else None,
        None if preview is None else views.message(preview, user, name),
        tallies.unread(row.tally),
        row.read_seq,
        row.state,
        access.newest_seq() if access.head.mention_only else None,
    )


async def member_page(
    reader: Reader, key: bytes, limit: int, page_token: str | None, actor: int | None
) -> MemberPage:
    scope, after = cursors.members_scope(key), -1
    if page_token is not None:
        after = int.from_bytes(reader.signer.verify("page_token", scope, page_token))
    everyone = users.unpack(await _members(reader, key, actor))
    start = bisect_right(everyone, after)
    page = everyone[start : start + limit].tolist()
    finished = start + limit >= len(everyone)
    return MemberPage(page, None if finished else reader.signer.sign(scope, page[-1].to_bytes(8)))


async def read_positions(
    reader: Reader, user: int, key: bytes, wanted: list[int] | None
) -> dict[int, int]:
    packed = await _members(reader, key, user)
    if wanted is not None:
        packed = users.intersection(packed, users.pack(*wanted))
    if (count := users.count(packed)) > PAGE_MAX_ITEMS:
        raise checks.too_large("this group", count, PAGE_MAX_ITEMS, "members", "Pass users=.")
    members = users.unpack(packed).tolist()
    positions = await reader.stores.sessions.read_positions([(key, own) for own in members])
    return dict(zip(members, positions, strict=True))


async def _members(reader: Reader, key: bytes, actor: int | None) -> bytes:
    members = await reader.pipeline.rosters.present(key)
    if actor is not None and not users.contains(members, actor):
        raise visibility.not_a_member(actor, key)
    return members
