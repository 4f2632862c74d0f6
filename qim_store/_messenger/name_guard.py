"""Keeps a commit from storing a number whose name a server has rolled back.

The cache can't know of a rollback, and one may come at any time before the commit. So each batch
reads its names again, in the `unbroken` block that commits it.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from qim_store._messenger.names import Names, note_key
from qim_store._model import ids, notes, users
from qim_store._model.commands import ChangeMembers, Command, CreateGroup, Send
from qim_store._model.planner import Outcome
from qim_store._pipeline.committer import CommitBatch
from qim_store.contracts import unbroken


class NameGuard:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._expected: dict[bytes, bytes] = {}
        self._calls = Counter[bytes]()

    @contextmanager
    def expecting(self, expected: Mapping[bytes, bytes]) -> Iterator[None]:
        """Around a call whose commands rest on these notes."""
        self._expected.update(expected)
        self._calls.update(expected.keys())
        try:
            yield
        finally:
            for key in expected:
                self._calls[key] -= 1
                if not self._calls[key]:
                    del self._calls[key], self._expected[key]

    async def around_commit(
        self, commit: CommitBatch, commands: Sequence[Command]
    ) -> Sequence[Outcome]:
        # Gathered before any await: a caller that is cancelled later takes its notes away.
        keys = (key for command in commands for key in _keys_of(command))
        expected = {key: self._expected[key] for key in keys if key in self._expected}
        with unbroken():
            if expected:
                await self._names.confirm(expected)
            return await commit(commands)


def _keys_of(command: Command) -> Iterator[bytes]:
    conversation, named = command.conversation, list[int | None]()
    tenant = ids.tenant_of(conversation)
    if ids.is_group(conversation):
        yield note_key(notes.name_scope(tenant, "group"), ids.group_id_of(conversation))
    else:
        named += ids.participants(conversation)
    if isinstance(command, Send):
        named += (command.sender, *command.mentions)
    elif isinstance(command, CreateGroup | ChangeMembers):
        named += (command.actor, *users.unpack(command.users))
    scope = notes.name_scope(tenant, "user")
    yield from (note_key(scope, user) for user in named if user is not None)
