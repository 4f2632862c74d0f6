"""The error tree, divided by what the caller should do next.

QimError
├── InvalidArgument ── PayloadTooLarge     fix the call
├── PermissionDenied, NotFound, Conflict   fix the call
├── CursorInvalid                          fix the call
├── CursorExpired ── CursorRebased         rebuild the client's cache
├── Unavailable                            nothing was written: try again later
│   └── LaneNotReady, Overloaded, Fenced, ClockUnsafe, ReadinessFailed
├── OutcomeUnknown                         may have been written: repeat the same call
├── CorruptEntry                           restore from a backup
└── StoreLocked, StoreClosed, ConfigError  fix the set-up
"""

from typing import ClassVar, TypeVar
from uuid import UUID

from qim_store._base.id_types import QuotedId


class QimError(Exception):
    """The root of every error that qim-store raises."""

    code: ClassVar[str] = "INTERNAL"
    retryable: ClassVar[bool] = False
    _parts: tuple[str | QuotedId, ...] = ()  # the pieces of its text, if that quotes ids


E = TypeVar("E", bound=QimError)


def quoting(kind: type[E], *parts: str | QuotedId) -> E:
    """Make an error whose text quotes ids, which a store with str or UUID ids then translates."""
    error = kind("".join(part if isinstance(part, str) else str(part.value) for part in parts))
    error._parts = parts
    return error


class InvalidArgument(QimError):
    """An argument has the wrong type or is out of range. Nothing was written."""

    code = "INVALID_ARGUMENT"


class PayloadTooLarge(InvalidArgument):
    """A body, group, list or page is over its limit. Nothing was written."""

    code = "PAYLOAD_TOO_LARGE"


class PermissionDenied(QimError):
    """The acting user is not a member, or not the author."""

    code = "PERMISSION_DENIED"


class NotFound(QimError):
    """No such group, message or dispatch."""

    code = "NOT_FOUND"


class Conflict(QimError):
    """The call contradicts what is stored."""

    code = "CONFLICT"


class CursorInvalid(QimError):
    """A cursor or page token is damaged, forged, or was issued for something else."""

    code = "CURSOR_INVALID"


class CursorExpired(QimError):
    """Entries after the cursor are gone.

    `resume_cursor` is the oldest kept position. A MailboxStore, which knows no cursors, gives
    it as `resume_seq`.
    """

    code = "CURSOR_EXPIRED"

    def __init__(
        self, message: str = "", *, resume_cursor: str | None = None, resume_seq: int | None = None
    ) -> None:
        super().__init__(message)
        self.resume_cursor = resume_cursor
        self.resume_seq = resume_seq


class CursorRebased(CursorExpired):
    """Storage was wiped, restored or rolled back behind the cursor."""

    code = "CURSOR_REBASED"


class Unavailable(QimError):
    """The call could not be served now, and wrote nothing."""

    code = "UNAVAILABLE"
    retryable = True


class LaneNotReady(Unavailable):
    """The user's lane is still replaying its log."""

    code = "LANE_NOT_READY"


class Overloaded(Unavailable):
    """A bounded queue is full."""

    code = "OVERLOADED"


class Fenced(Unavailable):
    """Another owner has claimed the shard."""

    code = "FENCED"


class ClockUnsafe(Unavailable):
    """The clock has gone back too far to issue ids."""

    code = "CLOCK_UNSAFE"


class ReadinessFailed(Unavailable):
    """The store can't prove that carrying on would skip nothing."""

    code = "READINESS_FAILED"


class OutcomeUnknown(QimError):
    """A write may or may not have happened. Repeat a send with `client_message_id`."""

    code = "OUTCOME_UNKNOWN"
    retryable = True

    def __init__(
        self, message: str = "", *, client_message_id: str | bytes | UUID | None = None
    ) -> None:
        super().__init__(message)
        self.client_message_id = client_message_id


class CorruptEntry(QimError):
    """Stored data is damaged or missing."""

    code = "CORRUPT_ENTRY"


class StoreLocked(QimError):
    """Another handle has the store open, and one of the two needs it alone."""

    code = "STORE_LOCKED"


class StoreClosed(QimError):
    """The handle was closed."""

    code = "STORE_CLOSED"


class ConfigError(QimError):
    """A URL or an option is wrong, or doesn't match the stored data."""

    code = "CONFIG_ERROR"


class PageTooLarge(Exception):
    """Ends a server's read that is over the limit of `pages_up_to`. No application meets it."""
