"""`send_many`: checks and submits many messages, one batch at a time."""

import asyncio
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from itertools import islice
from time import monotonic

from qim_store._base import checks
from qim_store._base.constants import SEND_MANY_MAX
from qim_store._base.errors import PayloadTooLarge, QimError
from qim_store._base.results import ClientMessageId, SendAck
from qim_store._formats import ids
from qim_store._messenger.core import Core
from qim_store._rules.commands import Send
from qim_store._rules.sending import Outgoing, acknowledgement, prepare_outgoing
from qim_store._write.batcher import BATCH_MAX_BYTES

_YIELD_EVERY_S = 0.01  # how long it checks messages before it lets other tasks run


def message_list(messages: Iterable[Outgoing]) -> list[Outgoing]:
    if not checks.holds_items(messages) or isinstance(messages, Mapping):
        raise checks.wrong_type("messages", "a list of qim_store.Outgoing", messages)
    found = list(islice(messages, SEND_MANY_MAX + 1))
    if len(found) > SEND_MANY_MAX:
        raise PayloadTooLarge(f"send_many takes up to {SEND_MANY_MAX:,} messages; split them")
    return found


class BulkSender:
    def __init__(self, core: Core, tenant: int) -> None:
        self._core = core
        self._tenant = tenant

    async def send(self, messages: Iterable[Outgoing], step_size: int) -> list[SendAck | QimError]:
        waiting = message_list(messages)
        answers: list[SendAck | QimError] = []
        names = {
            m.conversation
            for m in waiting
            if isinstance(m, Outgoing) and isinstance(m.conversation, str)
        }
        with self._core.pipeline.call_order.join(self._order_keys(names)) as place:

            def before_submitting(count: int) -> None:
                if len(answers) + count == len(waiting):
                    place.leave()

            await place.wait()
            while len(answers) < len(waiting):
                step = waiting[len(answers) : len(answers) + step_size]
                answers += await self._send_some(step, before_submitting)
        return answers

    def _order_keys(self, conversations: Iterable[str]) -> Collection[Hashable]:
        """The keys under which the CallOrder knows these conversations."""
        keys = []
        for conversation in conversations:
            try:
                keys.append(ids.parse_conversation(self._tenant, conversation))
            except QimError:
                continue  # its messages get this error as their answers
        return keys

    async def _send_some(
        self, messages: list[Outgoing], before_submitting: Callable[[int], None]
    ) -> list[SendAck | QimError]:
        """Send as many as fit in one batch. `before_submitting` is told how many that is."""
        prepared: list[Send | QimError] = []
        keys: list[ClientMessageId] = []  # of the commands
        size, yield_at = 0, monotonic() + _YIELD_EVERY_S
        for message in messages:
            if monotonic() >= yield_at:
                await asyncio.sleep(0)
                yield_at = monotonic() + _YIELD_EVERY_S
            try:
                if not isinstance(message, Outgoing):
                    raise checks.wrong_type("each message", "a qim_store.Outgoing", message)
                if (key := message.client_message_id) is None:
                    key = self._core.new_key()
                prepared.append(command := prepare_outgoing(self._tenant, message, key))
                keys.append(key)
                size += command.size
            except QimError as error:
                prepared.append(error.with_traceback(None))  # a traceback would keep frames alive
            if size >= BATCH_MAX_BYTES:
                break
        commands = [command for command in prepared if isinstance(command, Send)]
        try:
            if not commands:
                await asyncio.sleep(0)
            before_submitting(len(prepared))
            batcher = self._core.pipeline.commands
            outcomes = await batcher.submit_many(commands, size) if commands else ()
        except QimError as error:
            outcomes = [error] * len(commands)
        answers: list[SendAck | QimError] = []
        sent, durability = zip(keys, outcomes, strict=True), self._core.durability
        for message, entry in zip(messages, prepared, strict=False):
            if isinstance(entry, QimError):
                answers.append(entry)
                continue
            key, outcome = next(sent)
            if isinstance(outcome, QimError):
                answers.append(outcome)
            else:
                answers.append(acknowledgement(message.conversation, key, outcome, durability))
        return answers
