"""How a webhook fails, and how that is told."""

import logging
from math import inf
from time import monotonic
from typing import Literal

from qim_store import QimError

logger = logging.getLogger("qim_servers")

_QUIET_S = 10.0

Cause = Literal["timeout", "connection", "status", "answer", "overload", "store"]


class HookFailed(Exception):
    """Its message is fit for a log: it quotes no URL, request or response."""

    def __init__(
        self, cause: Cause, message: str, *, may_pass: bool = True, after_2xx: bool = False
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.may_pass = may_pass  # whether trying again could help
        self.after_2xx = after_2xx  # the receiver did answer, but what it said is not known


def unreadable(error: QimError) -> HookFailed:
    why = f"the messages could not be read ({error.code})"
    return HookFailed("store", why, may_pass=error.retryable)


class Complaints:
    """Warnings of one kind. A dead receiver fails every post, so most are only counted."""

    def __init__(self) -> None:
        self._last_s = -inf
        self._unsaid = 0

    def warn(self, message: str, *arguments: object) -> None:
        if monotonic() - self._last_s < _QUIET_S:
            self._unsaid += 1
            return
        more = f" (and {self._unsaid:,} more since the last such line)" if self._unsaid else ""
        self._last_s, self._unsaid = monotonic(), 0
        logger.warning(message + more, *arguments)
