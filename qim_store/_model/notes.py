"""The keys of a MessageStore's notes. Each starts with its kind, then its tenant."""

from typing import Final

POLICY: Final = b"p"
INBOX: Final = b"i"  # user


def policy_key(tenant: int) -> bytes:
    return POLICY + tenant.to_bytes(8)


def inbox_key(tenant: int, user: int) -> bytes:
    return INBOX + tenant.to_bytes(8) + user.to_bytes(8)
