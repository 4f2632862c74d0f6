"""Senders' keys. One is reserved by a conditional write, before its conversation is touched.

The commit then leaves a receipt beside the conversation. The reservation names the conversation
and the message, which leads a retry to the receipt.
"""

import time
from collections.abc import Iterable, Mapping, Sequence

from blake3 import blake3
from msgspec.structs import replace

from qim_store._model.errors import OutcomeUnknown
from qim_store._model.records import CLAIMS, encode
from qim_store.contracts import Claim, claim_blocks
from qim_store.scylla._cql import STORE, Cql
from qim_store.scylla._registers import RACES_MAX, contended
from qim_store.scylla._schema import ttl_for
from qim_store.scylla._steps import each, in_steps, pause

_SENDER_BYTES = 16  # a key starts with its tenant and sender
_SPREAD = 4  # partitions for each sender: few, since the keys in one share a conditional write
_GRACE_S = 600  # for writers whose clocks are behind

_KEY = f"WHERE store = {STORE} AND sender = ? AND name"
_RESERVE = f"UPDATE $.message_commit USING TTL ? SET claim = ? {_KEY} = ? IF claim = ?"
_RESERVED = f"SELECT name, claim FROM $.message_commit {_KEY} IN ?"
_SENT = f"WHERE store = {STORE} AND conversation = ? AND name = ? AND message_id = ?"
_PUT_RECEIPT = f"UPDATE $.message_receipt USING TTL ? SET claim = ? {_SENT}"
_RECEIPT = f"SELECT claim FROM $.message_receipt {_SENT}"


class Claims:
    def __init__(self, cql: Cql) -> None:
        self._cql = cql

    async def reservations(self, keys: Iterable[bytes]) -> dict[bytes, Claim]:
        answers = await each(lambda ask: self._cql.read(_RESERVED, *ask), _by_partition(keys))
        return {key: CLAIMS.one(claim) for rows in answers for key, claim in rows}

    async def receipts(self, reserved: Mapping[bytes, Claim]) -> dict[bytes, Claim]:
        """Complete only once the last commits of those conversations have been carried out."""
        asks = [(claim.conversation, key, claim.message_id) for key, claim in reserved.items()]
        answers = await each(lambda ask: self._cql.read(_RECEIPT, *ask), asks)
        return {
            key: CLAIMS.one(rows[0][0]) for key, rows in zip(reserved, answers, strict=True) if rows
        }

    async def reserve(self, wanted: Mapping[bytes, Claim], now_ms: int) -> set[bytes]:
        """Returns the keys that are taken.

        Call it once the conversations' last commits are carried out, and commit only on those.
        """
        answers = await each(lambda ask: self._reserve(*ask, wanted, now_ms), _by_partition(wanted))
        return {key for taken in answers for key in taken}

    async def put_receipts(self, chat: bytes, claims: Mapping[bytes, Claim], now_ms: int) -> None:
        rows = [
            (_ttl(claim, now_ms), encode(claim), chat, key, claim.message_id)
            for key, claim in claims.items()
        ]
        await each(lambda step: self._cql.write_rows(_PUT_RECEIPT, step), in_steps(rows))

    async def _reserve(
        self, sender: bytes, keys: Sequence[bytes], wanted: Mapping[bytes, Claim], now_ms: int
    ) -> list[bytes]:
        stored: dict[bytes, bytes] = {}  # presumed: most keys are new
        taken: list[bytes] = []
        for attempt in range(RACES_MAX):
            rows = [
                (_ttl(wanted[key], now_ms), claim, sender, key, stored.get(key))
                for key in keys
                if key not in taken
                and (claim := encode(replace(wanted[key], seq=0))) != stored.get(key)
            ]
            try:
                if not rows or await self._cql.write_if(_RESERVE, rows):
                    return taken
            except OutcomeUnknown:  # the read settles it, and finds our own claims if they landed
                await pause(attempt)
            stored = dict(await self._cql.read(_RESERVED, sender, keys, serial=True))
            held = {key: CLAIMS.one(claim) for key, claim in stored.items()}
            held |= await self.receipts(held)
            taken = [key for key in keys if claim_blocks(held.get(key), wanted[key], now_ms)]
        raise contended()


def _by_partition(keys: Iterable[bytes]) -> list[tuple[bytes, list[bytes]]]:
    partitions: dict[bytes, list[bytes]] = {}
    for key in set(keys):
        sender = key[:_SENDER_BYTES] + bytes([blake3(key).digest(1)[0] % _SPREAD])
        partitions.setdefault(sender, []).append(key)
    return [(sender, step) for sender, own in partitions.items() for step in in_steps(own)]


def _ttl(claim: Claim, now_ms: int) -> int:
    return ttl_for((claim.expires_ms - now_ms) / 1000 + _GRACE_S, time.time())
