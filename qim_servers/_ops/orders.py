"""What an administrator can ask of a process. An order and its answer travel as JSON."""

from typing import Literal

from msgspec import Struct


class _Order(Struct, tag=True, frozen=True, forbid_unknown_fields=True):
    pass


class Processes(_Order, frozen=True):
    """Those that are listed, the one that is asked first; and those that lately were."""


class Health(_Order, frozen=True):
    """Of the one that is asked."""


class Progress(_Order, frozen=True):
    """The store's leases and lags."""


class CreateGroup(_Order, frozen=True):
    tenant: int
    group: int
    users: list[int]
    history: Literal["joined", "shared"]


class ChangeGroup(_Order, frozen=True):
    tenant: int
    group: int
    users: list[int]
    joining: bool


class Members(_Order, frozen=True):
    tenant: int
    group: int
    page_token: str | None


class Kick(_Order, frozen=True):
    """From the gateway that is asked."""

    tenant: int
    user: int
    device: str | None
    reason: Literal["ADMIN", "BANNED", "TOKEN_REVOKED"]


class Mailbox(_Order, frozen=True):
    tenant: int
    user: int
    after: int | None
    limit: int


class Where(_Order, frozen=True):
    tenant: int
    conversation: str | None
    seq: int | None
    message_id: str | None
    sender: int | None
    client_message_id: str | None
    user: int | None


Order = Processes | Health | Progress | CreateGroup | ChangeGroup | Members | Kick | Mailbox | Where
