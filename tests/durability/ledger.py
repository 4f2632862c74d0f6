"""What a store's clients know: what was acknowledged, what they read, and what is in doubt.

A chat has one call under way at a time, or one batch of sends, so its history has one right
answer. Its parts are immutable, so a ledger is cheap to copy at every crash point.
"""

from typing import NamedTuple

from qim_store import EventKind, MessageState, direct, group

USERS = (1, 2, 3, 4)
START_S = 1_800_000_000


class Send(NamedTuple):
    key: str
    sender: int
    body: bytes
    retention_s: int | None


class Revise(NamedTuple):
    user: int
    seq: int
    body: bytes | None  # None for a recall


class Change(NamedTuple):
    users: tuple[int, ...]
    joined: bool


class Read(NamedTuple):
    user: int
    seq: int


class Stored(NamedTuple):
    send: Send
    message_id: str
    seq: int
    sent_s: int
    audience: frozenset[int]
    body: bytes
    state: MessageState = MessageState.NORMAL
    revision: int = 0

    def has_expired(self, now_s):
        return self.send.retention_s is not None and self.sent_s + self.send.retention_s <= now_s

    def view(self, now_s):
        """What `view_of` must give for any copy of it that is read."""
        if self.has_expired(now_s):
            return self.message_id, self.seq, self.send.sender, MessageState.EXPIRED, 0, b""
        return self.message_id, self.seq, self.send.sender, self.state, self.revision, self.body


def view_of(m):
    return m.message_id, m.conversation_seq, m.sender, m.state, m.revision, m.body


class Due(NamedTuple):
    """An event that each of its audience must get once."""

    place: tuple[int, int]
    what: tuple  # as `what_of` gives it
    audience: frozenset[int]
    at_s: int


def what_of(event):
    if event.message is not None:
        return event.kind, event.message.conversation_seq
    if event.kind is EventKind.READ:
        return event.kind, event.read_seq
    return event.kind, event.added, event.removed


class Chat(NamedTuple):
    id: str
    witness: int  # never leaves, and so sees every message
    members: frozenset[int]  # empty until a group is created
    is_group: bool
    shared: bool
    messages: dict[int, Stored]
    read_seqs: dict[int, int]
    events: tuple[Due, ...] = ()
    in_doubt: tuple[Send | Revise | Change | Read, ...] = ()
    glimpsed: tuple = ()  # the last history that was read, which may be ahead of the answers

    @property
    def last_seq(self):
        return max(self.messages, default=0)

    def live(self, now_s):
        return [m for _, m in sorted(self.messages.items()) if not m.has_expired(now_s)]

    def without(self, call):
        return self._replace(in_doubt=tuple(other for other in self.in_doubt if other != call))

    def with_message(self, send, message_id, seq, now_s):
        assert seq not in self.messages, f"{self.id} gave out sequence {seq} twice"
        stored = Stored(send, message_id, seq, now_s, self.members, send.body)
        due = Due((seq, 0), (EventKind.MESSAGE, seq), self.members, now_s)
        events = tuple(sorted((*self.events, due), key=lambda event: event.place))
        return self.without(send)._replace(messages=self.messages | {seq: stored}, events=events)

    def with_call(self, call, now_s):
        match call:
            case Revise(_, seq, body):
                old, recall = self.messages[seq], body is None
                state = MessageState.RECALLED if recall else MessageState.EDITED
                new = old._replace(body=body or b"", state=state, revision=old.revision + 1)
                chat = self._replace(messages=self.messages | {seq: new})
                what = EventKind.RECALL if recall else EventKind.EDIT, seq
                audience = self.members if self.shared else old.audience
            case Change(users, joined):
                audience = self.members.union(users)
                chat = self._replace(members=audience if joined else audience.difference(users))
                what = EventKind.MEMBERSHIP, *((users, ()) if joined else ((), users))
            case Read(user, seq):
                chat = self._replace(read_seqs=self.read_seqs | {user: seq})
                what, audience = (EventKind.READ, seq), frozenset({user})
        due = Due((self.last_seq, 1), what, audience, now_s)
        return chat.without(call)._replace(events=(*self.events, due))


class Feed(NamedTuple):
    """One user's device."""

    cursor: str | None = None
    seen: tuple = ()  # (event id, chat, what) since the start, or since the cursor last expired
    whole: bool = False  # whether that is since the start


def entries_of(events):
    return tuple((event.id, event.conversation_id, what_of(event)) for event in events)


class Ledger:
    def __init__(self, chats=None, feeds=None, now_s=START_S, calls=0):
        self.chats = chats or {chat.id: chat for chat in _new_chats()}
        self.feeds = feeds or dict.fromkeys(USERS, Feed())
        self.now_s = now_s  # stands still while any call is in doubt
        self.calls = calls

    def copy(self):
        return Ledger(dict(self.chats), dict(self.feeds), self.now_s, self.calls)


def _new_chats():
    yield Chat(direct(1, 2), 1, frozenset({1, 2}), False, False, {}, {})
    yield Chat(direct(3, 4), 4, frozenset({3, 4}), False, False, {}, {})
    yield Chat(group(1), 2, frozenset(), True, False, {}, {})
    yield Chat(group(2), 3, frozenset(), True, True, {}, {})
