"""Seeded conversations and messages, and the mailboxes that they should make."""

import math
import random
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from time import perf_counter

import qim_store
from qim_bench.bench.catalog import WORKLOADS
from qim_bench.bench.chat.on_blocking import OnBlocking
from qim_bench.bench.chat.on_messenger import OnMessenger
from qim_bench.bench.chat.on_sqlite import OnSqlite
from qim_bench.bench.chat.subject import PAIR_SHIFT, Chat, Seen, Send, Subject, User
from qim_bench.bench.job import CheckFailed, Job

_TEXT_CHARS = 80
_SCATTER = 0x9E3779B97F4A7C15  # odd, so no two numbers give the same string id

# Gives the id of the user or group that has a number.
Ids = Callable[[int], int | str]


def string_id(number: int) -> str:
    return f"id_{number * _SCATTER % 2**64:016x}"


def pair(a: int, b: int, id_of: Ids = int) -> Chat:
    members = id_of(a), id_of(b)
    return Chat(qim_store.direct(*members), min(a, b) << PAIR_SHIFT | max(a, b), members)


def group(number: int, members: Sequence[int], id_of: Ids = int) -> Chat:
    return Chat(qim_store.group(id_of(number)), -number, list(map(id_of, members)), id_of(number))


class Script:
    """Users and groups are numbered from 1."""

    def __init__(self, job: Job) -> None:
        self.rng = random.Random(job.seed)
        self.id: Ids = string_id if WORKLOADS[job.workload].string_ids else int
        self._keys = random.Random(f"{job.seed} {job.round}")  # no round repeats another's keys

    def pair(self, a: int, b: int) -> Chat:
        return pair(a, b, self.id)

    def group(self, number: int, members: Sequence[int]) -> Chat:
        return group(number, members, self.id)

    def pairs(self, users: int, count: int) -> list[Chat]:
        chats = (self.pair(*self.rng.sample(range(1, users + 1), 2)) for _ in range(count))
        return list({chat.number: chat for chat in chats}.values())

    def groups(self, users: int, count: int, size: int) -> list[Chat]:
        everyone = range(1, users + 1)
        return [self.group(n + 1, sorted(self.rng.sample(everyone, size))) for n in range(count)]

    def send(self, chat: Chat, sender: User | None = None) -> Send:
        sender = self.rng.choice(chat.members) if sender is None else sender
        text = self.rng.randbytes(_TEXT_CHARS // 2).hex()
        return Send(sender, chat, text, self._keys.randbytes(16))

    def sends(self, chats: Sequence[Chat], count: int) -> list[Send]:
        return [self.send(chat) for chat in self.rng.choices(chats, k=count)]


def _subject(job: Job) -> Subject:
    if job.servers is not None:
        from qim_bench.bench.chat.on_postgres import OnPostgres  # only this peer needs the driver

        return OnPostgres(job.servers)
    if job.url is None:
        return OnSqlite(job.path, batched=job.contender == "sqlite:batched")
    if (spec := WORKLOADS[job.workload]).blocking:
        return OnBlocking(job.url, job.parts)
    return OnMessenger(job.url, job.parts, string_ids=spec.string_ids)


class Ledger:
    """Sends messages, remembers what was acknowledged, and checks mailboxes against that."""

    def __init__(self, job: Job, sends: Sequence[Send]) -> None:
        self._job, self.sends, self.subject = job, list(sends), _subject(job)
        # Allocated now, so as not to count as the contender's memory. 0 is "not sent".
        self.seqs = array("q", [0]) * len(sends)

    async def send(self, index: int) -> None:
        self.seqs[index] = await self.subject.send(self.sends[index])

    def record(self, sends: Sequence[Send], seqs: Sequence[int]) -> None:
        """Add messages that another process has had acknowledged."""
        self.sends += sends
        self.seqs.extend(seqs)

    async def deliver(self, send: Send) -> Seen:
        """Send one more message, and wait until it is in the mailboxes."""
        self.sends.append(send)
        self.seqs.append(await self.subject.send_alone(send))
        await self.subject.settle()
        return self.seen(-1)

    async def send_all(self, cap_s: float = math.inf) -> "array[float]":
        """Each of many senders waits for its acknowledgement, then sends the next message."""
        send, sends, seqs = self.subject.send, self.sends, self.seqs
        waiting, latencies_s, deadline = iter(range(len(sends))), array("d"), perf_counter() + cap_s

        async def sender() -> None:
            for index in waiting:
                started = perf_counter()
                seqs[index] = await send(sends[index])
                latencies_s.append((now := perf_counter()) - started)
                if now > deadline:
                    return

        await self.subject.run_senders(sender)
        return latencies_s

    def seen(self, index: int) -> Seen:
        return self.seqs[index], self.sends[index].sender, self.sends[index].text

    def entries(self) -> int:
        return sum(len(s.chat.members) for s, seq in zip(self.sends, self.seqs, strict=True) if seq)

    def by_chat(self) -> dict[int, list[Seen]]:
        """What each conversation should hold, in order."""
        chats = defaultdict(list)
        for index, send in enumerate(self.sends):
            if self.seqs[index]:
                chats[send.chat.number].append(self.seen(index))
        for messages in chats.values():
            messages.sort()
            if len({seq for seq, _, _ in messages}) != len(messages):
                raise CheckFailed("two messages of a conversation were given the same seq")
        return chats

    async def check_delivered(self, index: int) -> None:
        """Look for the message without waiting. `check` would let a late fanout catch up."""
        send = self.sends[index]
        user = next(user for user in reversed(send.chat.members) if user != send.sender)
        if self.seen(index) not in await self.subject.mailbox(user):
            raise CheckFailed(f"user {user}'s mailbox lacked a message when the clock stopped")

    async def check(self) -> int:
        """Retries a send, then reads mailboxes. Returns how many entries they held."""
        first = next(index for index, seq in enumerate(self.seqs) if seq)
        if await self.subject.send(self.sends[first]) != self.seqs[first]:
            raise CheckFailed("a send that was retried with its key got another seq")
        await self.subject.settle()
        by_chat, chat_of = self.by_chat(), {send.text: send.chat.number for send in self.sends}
        chats_of = defaultdict(list)
        for number, chat in {send.chat.number: send.chat for send in self.sends}.items():
            if number in by_chat:
                for user in chat.members:
                    chats_of[user].append(number)
        entries = 0
        for user in self._job.users_to_check(sorted(chats_of)):
            found = defaultdict(list)
            for seq, sender, text in await self.subject.mailbox(user):
                found[chat_of.get(text or "")].append((seq, sender, text))
                entries += 1
            if found != {number: by_chat[number] for number in chats_of[user]}:
                raise CheckFailed(f"user {user}'s mailbox is not what was sent")
        return entries
