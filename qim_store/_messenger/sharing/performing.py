"""Carries out one of a guest's calls in the owner."""

from typing import Any

from msgspec.structs import replace

from qim_store._base import checks
from qim_store._base.errors import OutcomeUnknown, QimError, StoreClosed
from qim_store._base.results import SendAck
from qim_store._messenger.core import Core
from qim_store._messenger.messenger import Messenger
from qim_store._messenger.named_ids.messenger import messenger_on
from qim_store._messenger.sharing import calls, store_calls
from qim_store._messenger.sharing.calls import Effect
from qim_store._messenger.sharing.protocol import (
    Call,
    Terms,
    decoder,
    differs,
    encode,
    error_record,
    exact_result,
)
from qim_store._read import reader
from qim_store._rules.sending import Outgoing
from qim_store._storage.stores import Stores
from qim_store.lsm._directory import this_process

_decode_arguments = decoder(dict[str, Any])


class Repeats:
    """A send is no duplicate just because an earlier owner stored it during the same call."""

    def __init__(self, core: Core | None) -> None:
        self._core = core
        self._reported: set[str] = set()  # several callers may have sent one message at once

    def corrected(self, ack: SendAck, call: Call) -> SendAck:
        if call.taken_at is None or self._core is None or ack.message_id in self._reported:
            return ack
        message_id = bytes.fromhex(ack.message_id)
        if message_id < call.taken_at or self._core.pipeline.ids.has_issued(message_id):
            return ack
        self._reported.add(ack.message_id)  # at most as many as were in flight
        return replace(ack, duplicate=False)


def writes(call: Call) -> bool:
    if call.name in calls.METHOD_NAMES:
        return calls.method(call.name).effect is not Effect.NONE
    return call.name in store_calls.WRITES


async def perform(
    call: Call, stores: Stores, core: Core | None, terms: Terms, repeats: Repeats
) -> bytes:
    """Returns the encoded result. Run it in a task of its own, since it sets context variables."""
    if call.name in store_calls.NAMES:
        method, is_repeat = store_calls.method(call.name), call.taken_at is not None
        return await method.perform(stores, call.arguments, is_repeat=is_repeat)
    if core is None or call.name not in calls.METHOD_NAMES:
        raise differs(this_process(), f"which has no call {call.name}")
    arguments = _decode_arguments(call.arguments)
    _check_names(call, arguments, calls.method(call.name).parameters)
    reader.page_max_override.set(terms.page_max_body_bytes)
    reader.page_limit.set(call.page_limit_bytes)
    if call.waited_s:
        _allow_for_waiting(call, arguments, core)
    messenger = messenger_on(core, checks.identifier("tenant", call.tenant), call.not_after_ms)
    if call.name == "send_many":
        return await _send_many(call, messenger, arguments["messages"], repeats)
    result = await getattr(messenger, call.name)(**arguments)
    return encode(exact_result(repeats.corrected(result, call) if call.name == "send" else result))


async def _send_many(
    call: Call, messenger: Messenger, messages: list[dict[str, Any]], repeats: Repeats
) -> bytes:
    for own in messages:
        _check_names(call, own, calls.OUTGOING)
    answers = await messenger.send_many([Outgoing(**own) for own in messages])
    for answer in answers:
        if isinstance(answer, StoreClosed):
            raise answer  # the next owner gets them all again
    return encode(
        [
            error_record(own)
            if isinstance(own, QimError)
            else exact_result(repeats.corrected(own, call))
            for own in answers
        ]
    )


def _check_names(call: Call, arguments: dict[str, Any], known: calls.Parameters) -> None:
    if not arguments.keys() <= known.names:
        unknown = min(arguments.keys() - known.names)
        raise differs(this_process(), f"whose {call.name} has no argument {unknown}")


def _allow_for_waiting(call: Call, arguments: dict[str, Any], core: Core) -> None:
    """The call has waited for an owner, or has been with an earlier one."""
    if "wait" in arguments:
        arguments["wait"] = max(0.0, checks.seconds("wait", arguments["wait"]) - call.waited_s)
    is_send = call.name in ("send", "send_many")
    if (
        is_send
        and call.taken_at is not None
        and call.waited_s * 1000 > core.retention.dedup_window_ms / 2
    ):
        raise OutcomeUnknown(
            "the store changed hands during this send, and its dedup_window is too short to tell "
            "whether it was stored"
        )
