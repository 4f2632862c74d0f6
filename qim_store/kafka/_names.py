"""Which topic and partition holds each stream."""

from typing import Final

from msgspec import Struct

from qim_store.contracts import OUTBOX

STATE: Final = -2  # the backend's own stream, beside the outbox and the shards


class Names(Struct, frozen=True):
    prefix: str

    @property
    def topics(self) -> tuple[str, str, str]:
        return self.topic(OUTBOX), self.topic(0), self.topic(STATE)

    def topic(self, stream: int) -> str:
        kind = "dispatch" if stream >= 0 else "outbox" if stream == OUTBOX else "state"
        return f"{self.prefix}.{kind}"

    def place(self, stream: int) -> tuple[str, int]:
        return self.topic(stream), max(stream, 0)

    def describe(self, stream: int) -> str:
        return f"partition {stream} of {self.topic(0)}" if stream >= 0 else self.topic(stream)
