"""The rules of pinning, muting, hiding and marking unread."""

from msgspec.structs import replace

from qim_store._model.records import ChatMarks
from qim_store._model.results import InboxState, Unread
from qim_store._model.visibility import Access

NO_MARKS = ChatMarks()
_PLAIN = InboxState()


def state(marks: ChatMarks, access: Access) -> InboxState:
    if marks is NO_MARKS:
        return _PLAIN
    hidden = marks.hidden_through is not None and _reached(access) <= marks.hidden_through
    return InboxState(marks.pinned, marks.muted, hidden, marks.marked_unread)


def changed(marks: ChatMarks, access: Access, changes: dict[str, bool]) -> ChatMarks:
    """`changes` has fields of InboxState. A hiding that has lapsed is dropped."""
    after = replace(state(marks, access), **changes)
    through = _reached(access) if after.hidden else None
    return ChatMarks(after.pinned, after.muted, after.marked_unread, through)


def may_count(marks: ChatMarks, access: Access, read_seq: int) -> bool:
    """Whether it could add to the badge, without reading a message."""
    own = state(marks, access)
    return not own.hidden and (own.marked_unread or bool(access.unread_spans(read_seq)))


def added(total: Unread, own: InboxState, unread: Unread) -> Unread:
    """A muted conversation adds only its mentions. One marked unread adds one at least."""
    count = 0 if own.muted else max(unread.count, own.marked_unread)
    exact = total.exact and unread.exact
    return Unread(total.count + count, exact, total.mentions + unread.mentions)


def _reached(access: Access) -> int:
    """Rises with each message that the user gets, each join and each leave. It never falls."""
    joined_seq, left_seq = access.while_member[-1]
    return max(joined_seq, access.head.last_message_seq) if access.is_member else left_seq
