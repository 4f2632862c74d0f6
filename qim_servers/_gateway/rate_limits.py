"""How much each user may ask of one gateway, and what each request costs.

A request may cost more than the user has left, or the largest ones could never be made. It then
leaves a debt, and the user's next requests are refused or held until that has been paid off.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from time import monotonic

from qim_servers._wire import qim_pb2 as pb
from qim_servers._wire.errors import RateLimited, rate_limited
from qim_servers._writer.calls import Call
from qim_store import QimError
from qim_store.hosting import GroupInfo, Host

USERS_PER_MESSAGE = 1_000  # a write that reaches or lists more users counts as several messages
_LIGHT_FACTOR = 10  # reads, read marks and typing, for each message
_REMEMBERED_S = 1.0  # a group that has grown elsewhere is charged at its old size for this long
_REVISIONS = {pb.EDIT_MESSAGE, pb.RECALL_MESSAGE}
_MEMBER_CHANGES = {pb.ADD_MEMBERS, pb.REMOVE_MEMBERS}
_GROUP_WRITES = {pb.SEND_MESSAGE, *_REVISIONS, *_MEMBER_CHANGES}
# A large group's members are not told of a change of members, but their list is rewritten.
_MEMBERS_PER_DELIVERY = 10


class TokenBucket:
    __slots__ = ("_at_s", "_burst", "_rate", "_tokens")

    def __init__(self, rate: float, burst: float) -> None:
        self._rate, self._burst = rate, burst
        self._tokens, self._at_s = burst, 0.0

    def take(self, now_s: float) -> float:
        """Takes a token and returns 0, or returns the seconds until there will be one."""
        if (tokens := self.tokens(now_s)) < 1:
            return (1 - tokens) / self._rate
        self._tokens, self._at_s = tokens - 1, now_s
        return 0

    def charge(self, tokens: float, now_s: float) -> None:
        """Takes them even if that leaves a debt."""
        self._tokens, self._at_s = self.tokens(now_s) - tokens, now_s

    def tokens(self, now_s: float) -> float:
        tokens = self._tokens + (now_s - self._at_s) * self._rate
        return tokens if tokens < self._burst else self._burst

    def is_full(self, now_s: float) -> bool:
        return self.tokens(now_s) >= self._burst


class RateLimiter:
    """One user's rate limits, shared by their devices. They outlive a reconnect."""

    __slots__ = ("_messages", "_rate", "light")

    def __init__(self, rate: float, burst: int) -> None:
        self._rate = rate
        self._messages = TokenBucket(rate, burst)
        self.light = TokenBucket(_LIGHT_FACTOR * rate, _LIGHT_FACTOR * burst)

    def spend_message(self, now_s: float) -> None:
        if wait_s := self._messages.take(now_s):
            raise self._refusal(wait_s)

    def spend_on_users(self, users: int, now_s: float) -> None:
        """Charges the rest of a write that `spend_message` has let in, or refuses it if in debt."""
        if users > USERS_PER_MESSAGE:
            if (tokens := self._messages.tokens(now_s)) < 0:
                raise self._refusal((1 - tokens) / self._rate)
            self._messages.charge(users / USERS_PER_MESSAGE - 1, now_s)

    def is_unused(self, now_s: float) -> bool:
        return self._messages.is_full(now_s) and self.light.is_full(now_s)

    def _refusal(self, wait_s: float) -> RateLimited:
        return rate_limited(
            f"a user may send {self._rate:g} messages a second, and a write counts as one for "
            f"every {USERS_PER_MESSAGE:,} users that it reaches; wait, then try again",
            wait_s + 0.001,
        )


def is_group_write(call: Call) -> bool:
    return call.opcode in _GROUP_WRITES and call.request.conversation_id.startswith("g_")


class DeliveryCounter:
    """Finds out how many users a write to a group will reach, so that it can be charged for them.

    If a look-up fails, the write counts as reaching nobody. Its writer will report the cause.
    """

    def __init__(self, host: Host) -> None:
        self._host = host
        self._groups: dict[tuple[int, str], GroupInfo] = {}
        self._forget_at_s = 0.0

    async def of(self, calls: Sequence[Call]) -> list[int]:
        """For each group write, the number of deliveries that it will cost."""
        names = [(call.tenant, call.request.conversation_id) for call in calls]
        groups = await self._look_up(names)
        counts = [_estimate(call, groups[name]) for call, name in zip(calls, names, strict=True)]
        doubtful = [
            index
            for index, call in enumerate(calls)
            if counts[index] > USERS_PER_MESSAGE or call.opcode in _REVISIONS
        ]
        checks = [self._check(calls[index], groups[names[index]]) for index in doubtful]
        for index, count in zip(doubtful, await asyncio.gather(*checks), strict=True):
            counts[index] = count
        return counts

    def written(self, call: Call) -> None:
        if call.opcode in _MEMBER_CHANGES:
            self._groups.pop((call.tenant, call.request.conversation_id), None)

    async def _look_up(self, names: Sequence[tuple[int, str]]) -> dict[tuple[int, str], GroupInfo]:
        if (now_s := monotonic()) >= self._forget_at_s:
            self._groups, self._forget_at_s = {}, now_s + _REMEMBERED_S
        remembered = self._groups
        groups = {name: remembered.get(name, GroupInfo()) for name in names}
        if unknown := [name for name in groups if name not in remembered]:
            with suppress(QimError):
                found = dict(zip(unknown, await self._host.groups(unknown), strict=True))
                groups |= found
                remembered |= {name: group for name, group in found.items() if group.members}
        return groups

    async def _check(self, call: Call, group: GroupInfo) -> int:
        """Charges only a user who may make the write, or the wait would reveal a group's size."""
        place = call.tenant, call.user, call.request.conversation_id
        with suppress(QimError):
            if call.opcode == pb.EDIT_MESSAGE and group.mention_only:
                return 0
            if call.opcode in _REVISIONS:
                return await self._host.audience_size(*place, call.request.conversation_seq)
            if len(await self._host.membership_edges(*place)) % 2:
                return _estimate(call, group)
        return 0


def _estimate(call: Call, group: GroupInfo) -> int:
    if call.opcode in _MEMBER_CHANGES:
        return group.members // _MEMBERS_PER_DELIVERY
    return 0 if group.mention_only else group.members
