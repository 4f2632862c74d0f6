"""Takes commands to COMMITTED, the only state that is acknowledged.

RESERVED   the sender's key is claimed; a backend that can do so folds this into the next
RECORDED   the message and its event are in the MessageStore, the event as unpublished
OUTBOXED   the event is in the outbox
COMMITTED  the MessageStore has confirmed it, and all of that is durable

From RECORDED on, `recover` finishes the job without the client. A conversation's unpublished
events always go out before its new ones, whoever wrote them, which keeps the outbox in order.
They may so be published twice; the repeat has the same dispatch ids and is dropped downstream.
"""

import asyncio
import copy
from collections import deque
from collections.abc import Container, Iterator, Sequence

from qim_store._model import ids, users, visibility
from qim_store._model.commands import ChangeMembers, Command, CreateGroup, Revise, Send, in_doubt
from qim_store._model.commit import Commit
from qim_store._model.errors import OutcomeUnknown, Overloaded, QimError, Unavailable
from qim_store._model.planner import Outcome, Plan, Planner
from qim_store._model.records import CommitEvent, Head, encode
from qim_store._pipeline.id_source import IdSource
from qim_store._pipeline.rosters import Rosters
from qim_store._pipeline.signals import Backoff
from qim_store.contracts import OUTBOX, CommitLog, MessageStore

_RACES_MAX = 64
_RECOVERY_BATCH = 1_024
_RECOVERY_BATCHES_MAX = 64

_Other = Revise | CreateGroup | ChangeMembers


class _Turn:
    """What one conversation does in a round: a run of sends, or one other command."""

    __slots__ = ("conversation", "indexes", "other", "sends")

    def __init__(self, conversation: bytes, other: _Other | None = None) -> None:
        self.conversation = conversation
        self.other = other
        self.sends: list[Send] = []
        self.indexes: list[int] = []


class Committer:
    def __init__(
        self,
        messages: MessageStore,
        log: CommitLog,
        id_source: IdSource,
        rosters: Rosters,
        dedup_window_ms: int,
    ) -> None:
        self._messages = messages
        self._log = log
        self._id_source = id_source
        self._rosters = rosters
        self._dedup_window_ms = dedup_window_ms
        self._lock = asyncio.Lock()  # keeps recovery off the commits that are on their way
        self._may_have_backlog = False

    async def commit(self, commands: Sequence[Command]) -> list[Outcome]:
        """Answers in order. Commands of one conversation take effect in that order too."""
        decided: dict[int, Outcome] = {}
        try:
            async with self._lock:
                # While the outbox is down, refuse new work rather than pile up more behind it.
                if self._may_have_backlog:
                    await self._recover()
                for queues in _turns(commands):
                    await self._run_rounds(queues, decided)
            await self._messages.barrier()
        except QimError as error:
            self._may_have_backlog = True
            return [
                _after_failure(error, commands, index, decided) for index in range(len(commands))
            ]
        return [decided[index] for index in range(len(commands))]

    async def recover(self) -> bool:
        """Publish what any writer left unpublished. Returns whether nothing is left."""
        async with self._lock:
            return await self._recover()

    async def _recover(self) -> bool:
        for _ in range(_RECOVERY_BATCHES_MAX):
            events = await self._messages.unpublished(_RECOVERY_BATCH)
            await self._publish(events)
            if len(events) < _RECOVERY_BATCH:
                self._may_have_backlog = False
                return True
        return False

    async def _run_rounds(self, queues: list[deque[_Turn]], decided: dict[int, Outcome]) -> None:
        backoff, races = Backoff(0.001, 0.1), 0
        while queues:
            lost = await self._round([queue[0] for queue in queues], decided)
            for queue in queues:
                if queue[0].conversation not in lost:
                    queue.popleft()
            queues = [queue for queue in queues if queue]
            if lost:
                races += 1
                if races > _RACES_MAX:
                    raise Overloaded("other writers keep changing this conversation; try again")
                await backoff.pause()

    async def _round(self, turns: list[_Turn], decided: dict[int, Outcome]) -> set[bytes]:
        """Returns the conversations in which another writer got there first."""
        keys = [send.claim_key for turn in turns for send in turn.sends]
        loaded = await self._messages.load([turn.conversation for turn in turns], keys)
        senders = await self._member_senders(turns, loaded.heads)
        now_ms, next_id = await self._id_source.ready()
        claims = dict(zip(keys, loaded.claims, strict=True))
        planner = Planner(now_ms, self._dedup_window_ms, next_id, claims)

        commits: list[Commit] = []
        planned: list[tuple[_Turn, Sequence[Outcome]]] = []
        for turn, head, members in zip(turns, loaded.heads, senders, strict=True):
            if turn.other is None:
                commit, outcomes = planner.sends(turn.conversation, head, turn.sends, members)
            else:
                commit, outcomes = await self._plan(planner, turn.other, head)
            if commit is not None:
                commits.append(commit)
            planned.append((turn, outcomes))

        lost: set[bytes] = set()
        try:
            accepted = await self._messages.commit(commits, now_ms) if commits else []
            lost = {c.conversation for c, ok in zip(commits, accepted, strict=True) if not ok}
        except Unavailable:
            planned = []  # nothing was written
            raise
        finally:
            for turn, outcomes in planned:
                if turn.conversation not in lost:
                    decided.update(zip(turn.indexes, outcomes, strict=True))

        events = list(loaded.unpublished)
        for commit in commits:
            if commit.conversation not in lost:
                events += commit.events
                if commit.transition is not None:
                    self._rosters.learn(commit.events[0])
        await self._publish(events)
        return lost

    async def _publish(self, events: Sequence[CommitEvent]) -> None:
        if not events:
            return
        # Were the outbox durable first, a crash could deliver a message that no longer exists.
        await self._messages.hand_over(self._log)
        await self._log.append({OUTBOX: list(map(encode, events))})
        # Were the confirmation durable first, a crash could leave nobody to publish the event.
        await self._log.hand_over(self._messages)
        await self._messages.confirm(events)

    async def _member_senders(
        self, turns: Sequence[_Turn], heads: Sequence[Head | None]
    ) -> list[Container[int]]:
        """For each turn, those of its senders who may send. Never loads a whole roster."""
        allowed: list[Container[int]] = []
        unknown: list[tuple[bytes, int, set[int]]] = []
        for turn, head in zip(turns, heads, strict=True):
            conversation = turn.conversation
            if not ids.is_group(conversation):
                allowed.append(ids.participants(conversation))
                continue
            members: set[int] = set()
            allowed.append(members)
            if head is not None:
                senders = {send.sender for send in turn.sends if send.sender is not None}
                roster = self._rosters.cached(conversation, head.membership_version)
                if roster is None:
                    unknown += [(conversation, sender, members) for sender in senders]
                else:
                    members.update(sender for sender in senders if users.contains(roster, sender))
        if unknown:
            pairs = [(conversation, sender) for conversation, sender, _ in unknown]
            found = await self._messages.transitions(pairs, latest=True)
            for (_, sender, members), transitions in zip(unknown, found, strict=True):
                if transitions and transitions[-1].joined:
                    members.add(sender)
        return allowed

    async def _plan(self, planner: Planner, command: _Other, head: Head | None) -> Plan:
        conversation = command.conversation
        try:
            if isinstance(command, CreateGroup):
                return planner.create_group(command, head)
            if isinstance(command, Revise):
                pair = conversation, command.user
                (transitions,) = await self._messages.transitions([pair], latest=True)
                access = visibility.access(command.user, conversation, head, transitions)
                (target,) = await self._messages.get([(conversation, command.seq)], latest=True)
                return planner.revise(command, access, target)
            if head is None:
                raise visibility.no_such_group(conversation)
            roster = await self._rosters.at(conversation, head.membership_version)
            return planner.change_members(command, head, roster)
        except QimError as error:
            return None, [error]


def _turns(commands: Sequence[Command]) -> Iterator[list[deque[_Turn]]]:
    """Each conversation's turns. A key that two of them want starts a new lot: the first wins."""
    queues: dict[bytes, deque[_Turn]] = {}
    wanted: dict[bytes, bytes] = {}
    for index, command in enumerate(commands):
        conversation = command.conversation
        if isinstance(command, Send) and (
            wanted.setdefault(command.claim_key, conversation) != conversation
        ):
            yield list(queues.values())
            queues, wanted = {}, {command.claim_key: conversation}
        queue = queues.get(conversation)
        if queue is None:
            queue = queues[conversation] = deque()
        if not isinstance(command, Send):
            queue.append(_Turn(conversation, command))
        else:
            if not queue or queue[-1].other is not None:
                queue.append(_Turn(conversation))
            queue[-1].sends.append(command)
        queue[-1].indexes.append(index)
    yield list(queues.values())


def _after_failure(
    error: QimError, commands: Sequence[Command], index: int, decided: dict[int, Outcome]
) -> QimError:
    outcome, command = decided.get(index), commands[index]
    if isinstance(outcome, QimError):
        return outcome
    if index in decided or isinstance(error, OutcomeUnknown):
        return in_doubt(command, error)
    answer = copy.copy(error)  # each caller raises its own, with its own traceback
    answer.__cause__ = error
    return answer
