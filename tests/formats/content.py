"""Everything that a fixture store holds, read through the public calls."""

from datetime import timedelta

import qim_store

NOW = 1_800_000_000.0
OPTIONS = {"mailbox_max_entries": 25, "mailbox_retention": timedelta(days=1)}
# Servers expire data by the real clock, and a fixture must outlast it.
AGES = timedelta(days=100_000)
LASTING_OPTIONS = OPTIONS | {"mailbox_retention": AGES, "dedup_window": AGES}
TENANTS = (0, 2**63 - 1)
USERS = (1, 2, 3, 4, 2**63 - 1)


async def read_everything(im, cursors, retries):
    await im.settle()
    found = {"retries": [], "cursors": []}
    for tenant in TENANTS:
        for user in USERS:
            view = im.tenant(tenant)
            listed = (await view.conversations(user)).items
            found[f"{tenant} {user}"] = {
                "events": [event.to_dict() for event in (await view.sync(user)).events],
                "conversations": [item.to_dict() for item in listed],
                "histories": [
                    (await view.history(user, item.conversation_id, limit=999)).to_dict()
                    for item in listed
                ],
                "members": [(await view.members(item.conversation_id)).users for item in listed],
            }
    for user, cursor in cursors:
        try:
            found["cursors"].append([event.id for event in (await im.sync(user, cursor)).events])
        except qim_store.CursorExpired as error:
            found["cursors"].append(error.code)
    for sender, conversation, body, key in retries:
        ack = await im.send(sender, conversation, body, client_message_id=key)
        found["retries"].append(ack.to_dict())
    return found


def as_of(expected, found):
    """`found`, without the fields that results have gained since `expected` was written."""
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return list(map(as_of, expected, found))
    if isinstance(expected, dict) and isinstance(found, dict):
        names = found.keys() & expected.keys() if "conversation_id" in found else found
        return {name: as_of(expected.get(name), found[name]) for name in names}
    return found
