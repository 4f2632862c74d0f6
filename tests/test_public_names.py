"""What is public is for ever, so adding or losing a name must be a decision."""

import inspect
import subprocess
import sys

import pytest

import qim_store
import qim_store.contracts

LIBRARY = """
    BlockingMessenger ClockUnsafe ConfigError Conflict ConversationId ConversationItem
    ConversationKind ConversationPage CorruptEntry CursorExpired CursorInvalid CursorRebased
    Delivery DispatchLogRecord Durability Event EventKind Fenced GroupDispatch HistoryPage
    InvalidArgument LaneNotReady MailboxMaterializer MailboxPullRequest MailboxRangeQuery
    MailboxStore MemberPage Message MessageId MessageState MessageStore Messenger NotFound
    OutcomeUnknown Outgoing Overloaded PayloadTooLarge PermissionDenied PushBatch QimError
    ReadinessFailed SendAck ShardReadiness ShardTakeover Stats StoreClosed StoreLocked SyncPage
    Erasure InboxState RetentionClass RetentionPolicy
    Unavailable Unread direct group open open_blocking open_mailbox_store open_message_store
"""
CONTRACTS = """
    AppendMailboxBatch ApplyResult Backend BackendOptions Claim Commit CommitEvent CommitLog
    Delivery DispatchManifest DispatchProgress DispatchReceipt DurabilityReceipt Fence Head
    LaneWatermark Lease Loaded LocalRegistry LogBounds LogSlice MailboxEntry MailboxPage
    MailboxRangeQuery MailboxStore MessageArchive MessageRecord MessageStore NewsListener OUTBOX
    SessionStore ShardRegistry Store StoreUrl Transition WatermarkAdvance check_unbroken
    claim_blocks conversation_key unbroken
"""
MESSENGER = """
    add_members backup close conversations create_group edit history listen mark_read members
    recall remove_members send send_many settle stats sync tenant unread
    changes delete_message erase_user get_messages hold purge read_positions release_hold
    retention_policy set_retention_policy unread_total update_inbox
"""


def public(thing):
    return {
        name
        for name, value in inspect.getmembers(thing)
        if not name.startswith("_") and not inspect.ismodule(value)
    }


@pytest.mark.parametrize(
    ("module", "names"),
    [(qim_store, LIBRARY), (qim_store.contracts, CONTRACTS)],
    ids=["library", "contracts"],
)
def test_modules_export_exactly_these_names(module, names):
    assert set(module.__all__) == public(module) == set(names.split())


@pytest.mark.parametrize("kind", [qim_store.Messenger, qim_store.BlockingMessenger])
def test_both_messengers_have_exactly_these_methods(kind):
    assert public(kind) == set(MESSENGER.split())


@pytest.mark.parametrize("name", MESSENGER.split())
def test_the_blocking_twin_takes_the_same_arguments(name):
    twins = (getattr(kind, name) for kind in (qim_store.Messenger, qim_store.BlockingMessenger))
    first, second = (inspect.signature(method).parameters for method in twins)
    assert first == second


def test_importing_the_library_loads_no_backend_and_no_tool():
    code = "import sys, qim_store; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "qim_store" in loaded
    backends = {"qim_store.lsm", "qim_store.memory", "qim_store.redis_lua", "redis"}
    backends |= {"qim_store.scylla", "cassandra", "qim_store.kafka", "confluent_kafka"}
    assert not {*backends, "pytest", "rich", "typer"} & set(loaded)
