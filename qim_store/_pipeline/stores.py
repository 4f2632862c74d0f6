"""The five stores that the stages run on."""

from msgspec import Struct

from qim_store.contracts import (
    Backend,
    CommitLog,
    MailboxStore,
    MessageStore,
    SessionStore,
    ShardRegistry,
)


class Stores(Struct, frozen=True):
    mailboxes: MailboxStore
    messages: MessageStore
    sessions: SessionStore
    log: CommitLog
    registry: ShardRegistry

    def backends(self) -> list[Backend]:
        found = (self.mailboxes.backend, self.messages.backend, self.log.backend)
        return list(dict.fromkeys(found))
