"""Tells a receiver of each message that this writer has committed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qim_servers.hooks import bodies, metrics
from qim_servers.hooks.notices import Notices, Post
from qim_servers.writer.calls import Call
from qim_store import OutcomeUnknown, QimError, SendAck

if TYPE_CHECKING:
    from qim_servers.hooks.receiver import Receiver


class AfterSend:
    def __init__(self, receiver: "Receiver") -> None:
        self.notices = Notices(receiver, _render, metrics.AFTER_SENT, metrics.AFTER_DROPPED)

    def __call__(self, call: Call, answer: SendAck | QimError) -> None:
        if isinstance(answer, OutcomeUnknown):  # if it was committed, its retry is a duplicate
            self.notices.drop(1, "the send's outcome is unknown")
        elif isinstance(answer, SendAck) and not answer.duplicate:
            self.notices.add((call, answer), call.size)


async def _render(batch: Sequence[tuple[Call, SendAck]]) -> Post:
    messages = [
        bodies.committed(ack.message_id, ack.conversation_seq)
        | bodies.sent(bodies.checked_send(call))
        for call, ack in batch
    ]
    return Post(bodies.envelope("messages.sent", {"messages": messages}), len(messages))
