"""The rules that a file's records must meet together, checked in the tables of `staging`."""

import sqlite3

from qim_store._model.constants import GROUP_MAX_MEMBERS
from qim_store._transfer.drafts import Draft, decode_chat, decode_item
from qim_store._transfer.lines import BadLine

_MIXED = """
SELECT min(CASE WHEN seq IS NULL THEN line END) FROM items WHERE rank >= 0
GROUP BY chat HAVING count(seq) NOT IN (0, count(*)) LIMIT 1
"""
_READ_BY_MISSING_SEQ = """
SELECT line FROM reads WHERE by_seq AND through > 0 AND (
    SELECT seq IS NULL FROM items WHERE chat = reads.chat AND rank >= 0 LIMIT 1
) LIMIT 1
"""
_PERSONAL = """
SELECT user, line FROM reads WHERE chat = ?1 UNION ALL SELECT user, line FROM marks WHERE chat = ?1
"""


def check(db: sqlite3.Connection) -> None:
    """Raises BadLine."""
    for line, name in db.execute(
        "SELECT line, name FROM chats WHERE is_group AND settings IS NULL"
    ):
        group = decode_chat(name)[1]
        raise BadLine(line, f"no group record has exactly the id {group!a}; add one, with members")
    for (line,) in db.execute(_MIXED):
        raise BadLine(line, "others in this conversation have a seq; give one to all, or to none")
    for (line,) in db.execute(_READ_BY_MISSING_SEQ):
        raise BadLine(line, "this conversation's messages have no seq; give a time, in through")
    for chat, name, is_group in db.execute("SELECT id, name, is_group FROM chats"):
        known = _check_group(db, chat) if is_group else set(decode_chat(name)[1:])
        for user, line in db.execute(_PERSONAL, (chat,)):
            if user not in known:
                raise BadLine(
                    line, f"user {user} was never in this conversation; remove the record"
                )


def _check_group(db: sqlite3.Connection, chat: int) -> set[str]:
    """Returns all who were ever in it."""
    members, ever = set[str](), set[str]()
    query = "SELECT line, item FROM items WHERE chat = ? ORDER BY rank, line"
    for line, packed in db.execute(query, (chat,)):
        item = decode_item(packed)
        if isinstance(item, Draft):
            # Erasure finds a user's messages through their groups, and would miss this one.
            if item.sender is not None and item.sender not in ever:
                raise BadLine(
                    line,
                    f"sender {item.sender} is not in the group at this point; put them in its "
                    "members, or in an earlier membership record",
                )
        elif item.joined:
            members.update(item.users)
            ever.update(item.users)
            if len(members) > GROUP_MAX_MEMBERS:
                raise BadLine(line, f"a group may have {GROUP_MAX_MEMBERS:,} members at most")
        else:
            members.difference_update(item.users)
    return ever
