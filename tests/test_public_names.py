"""What is public is for ever, so adding or losing a name must be a decision."""

import inspect
import re
import subprocess
import sys
import typing
from enum import EnumType

import pytest

import qim_servers.client
import qim_store
import qim_store.contracts
import qim_store.contracts.toolkit
import qim_store.hosting
import qim_store.testing
from qim_store._base import results
from qim_store._messenger.options import Options, StoreOptions
from qim_store.hosting import Host, checks, limits, users

LIBRARY = """
    BlockingMessenger ClockUnsafe ConfigError Conflict ConversationId ConversationItem
    ConversationKind ConversationPage CorruptEntry CursorExpired CursorInvalid CursorRebased
    Delivery DispatchLogRecord Durability Event EventKind Fenced GroupDispatch HistoryPage
    InvalidArgument LaneNotReady MailboxMaterializer MailboxPullRequest MailboxRangeQuery
    MailboxStore MemberPage Message MessageId MessageState MessageStore Messenger NotFound
    OutcomeUnknown Outgoing Overloaded PayloadTooLarge PermissionDenied PushBatch QimError
    ReadinessFailed SendAck ShardReadiness ShardTakeover Stats StoreClosed StoreLocked SyncPage
    APP Application BlockingStream ConversationSettings Reaction Role Stream UserExport UserPage
    Attachment Notification NotificationPage Recipient
    Erasure InboxState Purge Remainder RetentionClass RetentionPolicy
    Unavailable Unread direct group open open_blocking open_mailbox_store open_message_store
"""
CONTRACTS = """
    AppendMailboxBatch ApplyResult Backend BackendOptions Backlog Claim Commit CommitEvent CommitLog
    BlobStore BlobWriter
    Deliveries Delivery DispatchManifest DispatchProgress DispatchReceipt DurabilityReceipt Entries
    EntriesListener Fence Head HistoryRows InlineStore LaneWatermark Lease Loaded LocalRegistry
    LogBounds LogSlice MailboxEntry MailboxPage MailboxRangeQuery MailboxRows MailboxStore
    MessageArchive MessageRecord MessageStore NewsListener OUTBOX Recent Remainder Rows
    SET_ASIDE_FACT SET_ASIDE_MARK Send SendBatch Sent SessionStore ShardRegistry Store StoreUrl
    Transition WatermarkAdvance check_unbroken claim_blocks conversation_key decode_record unbroken
"""
TOOLKIT = """
    Address Backoff BatchPlan CLOCK_STEP_BACK_MAX_MS Codec DAY_MS DEFAULT_PREFIX
    DISPATCH_PROGRESS_RETENTION_MILLIS Flag ID_LIMIT KIB LANE_COUNT LOG_EPOCH_TOKEN_BYTES
    LastWrites Patience ROW_BODY_MAX_BYTES Stages announced_message leave_socket_to_parent
    LocalInlineStore MAILBOX_MAX_ENTRIES_LIMIT MAILBOX_SHARD_COUNT_DEFAULT MAILBOX_SHARD_COUNT_MAX
    MIB MailboxRetention MailboxShard Pool Progress RETENTION_MAX_DAYS Record SECOND_MS SECRET_FACT
    Servers ShardState ShardedMailboxStore TLS_OPTIONS USER_BYTES allows_unsafe_dev apply_stepwise
    are_essential_events check_keys check_scan check_stream claim_prefix confirmed_versions
    check_outbox_partitions OUTBOX_PARTITIONS_MAX ID_TYPE_NOTE INT_IDS NAME_NOTE numbers_in_key
    count_users decode_page_position decode_page_token encode_page_token encode_record first_choice
    first_page for_each in_blocking_handle is_essential_commit is_essential_note is_group
    after_fork check_tenant_page event_may_hold_content head_loses_content note_loses_content
    note_may_hold_content PerProcess to_the_end
    leave_to_parent may_create missing_message normalize_users pack_users patched_by plan_batch
    prefix_option route run_and_report split_by_shard start_thread subtract_users switch_option
    tenant_of tls_options unite_users unpack_users viewer_key wait_for_event weakest
"""
HOSTING = """
    Address Backoff DeliveryListener Details Entries Entry GroupInfo HandleStats Host Follower
    Opening Options PageTooLarge Preview Notice NoticeBatch count_unread first_choice pages_up_to
    wait_for_event Bans LoginStatus UploadData upload_announced upload_pieces
"""
HOST = """
    audience_size dedup_window_ms details groups identity inspect_mailbox is_committed is_shared
    leases locate_message membership_edges follower messenger now_ms open previews proof read_state
    id_type numbers register reply_counts shards start stats typing_audience uploads with_deadline
    check_upgraded
"""
HOSTING_MODULES = {
    checks: """CheckedConversation CheckedSend body conversation directory instance integer label
        info mention_list metadata page_limit send sequence too_large user_list utf8 byte_range
        file_description""",
    limits: """BODY_MAX_BYTES CONVERSATION_SEQ_LIMIT DEFAULT_FANOUT_BATCH_SIZE GROUP_MAX_MEMBERS
        ID_LIMIT INLINE_BODY_BUDGET_BYTES INLINE_BODY_MAX_BYTES MEMBERSHIP_BROADCAST_MAX
        MENTIONS_MAX METADATA_MAX_BYTES PAGE_MAX_BODY_BYTES PAGE_MAX_ITEMS RETENTION_MAX_DAYS
        UNREAD_SCAN_BUDGET ATTACHMENTS_MAX""",
    users: "by_shard difference intersection pack union unpack",
}
CLIENT = """
    Badge
    Client ConnectionState DeviceLimitExceeded Kicked PendingSend ProtocolViolation RateLimited
    RoomMessage SendFailed StateChanged StoreReset TokenExpired Typing Update UpdatesDropped connect
"""
SEND_OPTIONS = """client_message_id=None, type='text', mentions=(), reply_to=None, metadata=None,
    counts_as_unread=True, retention=None"""
WITH_FILES = f"{SEND_OPTIONS}, attachments=()"
FUNCTIONS = f"""
    direct(a, b)  group(group_id)  Outgoing(sender, conversation, body, *, {WITH_FILES})
    open(url, **options)  open_blocking(url, **options)
    open_mailbox_store(url, **options)  open_message_store(url, **options)
"""
MESSENGER = f"""
    send(sender, conversation, body, *, {WITH_FILES})  send_many(messages)
    upload(user, data, *, name, content_type='application/octet-stream')
    download(user, conversation, seq, id, *, start=0, end=None)
    edit(user, conversation, seq, body, *, if_revision=None, mentions=None, metadata=None)
    recall(user, conversation, seq)
    sync(user, cursor=None, *, device='default', limit=200, wait=0)
    listen(user, cursor=None, *, device='default')
    changes(cursor=None, *, limit=200, wait=0, from_now=False)
    notifications(cursor=None, *, limit=200, wait=0, from_now=False)
    history(user, conversation, *, before=None, after=None, limit=50, thread=None)
    get_messages(user, conversation, seqs)
    conversations(user, *, device='default', limit=50, page_token=None, include_hidden=False)
    unread(user, conversation)  unread_total(user)
    mark_read(user, conversation, seq, *, receipt=False)
    read_positions(user, conversation, *, users=None)
    update_inbox(user, conversation, *, pinned=None, muted=None, hidden=None, marked_unread=None)
    create_group(group_id, members, *, history='joined', delivery='all', info=None,
        who_may_add='members', actor=None)
    add_members(conversation, users, *, actor=None)
    remove_members(conversation, users, *, ban=False, actor=None)
    members(conversation, *, limit=1000, page_token=None, actor=None)
    retention_policy()  set_retention_policy(*, default=None, custom=None, existing=False)
    hold(*, conversation=None)  release_hold(*, conversation=None, include_messages=False)
    stream(sender, conversation, *, {SEND_OPTIONS})
    start_stream(sender, conversation, *, {SEND_OPTIONS})
    append_stream(sender, conversation, seq, text, *, offset=None, end=False)
    react(user, conversation, seq, key, *, on=True)
    reactors(user, conversation, seq, key, *, limit=1000, page_token=None)
    conversation(user, conversation)  list_conversations(*, limit=50, page_token=None)
    block(user, other)  unblock(user, other)  blocked(user, *, limit=1000, page_token=None)
    blockers(user, among)
    hide_messages(user, conversation, seqs)  clear_history(user, conversation)
    update_conversation(conversation, *, info=None, frozen=None, who_may_add=None, actor=None)
    set_role(conversation, user, role, *, actor=None)
    banned(conversation, *, limit=1000, page_token=None, actor=None)
    delete_conversation(conversation, *, actor=None)
    delete_message(conversation, seq, *, actor=None)  erase_user(user)  export_user(user)  purge()
    tenant(tenant_id)  settle(*, timeout=None)  stats()  backup(path)  close()
"""
STORE_OPTIONS = "clock create mailbox_max_entries mailbox_retention shards"
OPTIONS = f"""
    archive archive_after changes_retention dedup_window ids log messages region reset_clock workers
    attachment_max_bytes attachment_quota_bytes blobs keys {STORE_OPTIONS}
"""
# In order, since a result can be made, and matched, by position.
RESULTS = """
    SendAck(message_id conversation_id conversation_seq client_message_id duplicate durability)
    Message(message_id conversation_id conversation_seq sender body text type state revision
        mentions reply_to metadata created_at edited_at expires_at client_message_id
        counts_as_unread reactions reply_count streaming attachments)
    Attachment(id name content_type size)
    Event(id kind conversation_id actor message mentioned read_seq added removed inbox settings
        roles peer blocked hidden_seqs through_seq)
    Reaction(count mine)  ConversationSettings(info frozen who_may_add)  UserPage(users next)
    ConversationItem(conversation_id kind peer group_id last_message unread read_seq inbox
        delivered_conversation_seq info role member_count frozen who_may_add participants)
    SyncPage(events cursor has_more)  HistoryPage(messages next)  MemberPage(users next roles)
    ConversationPage(items next cursor)  InboxState(pinned muted hidden marked_unread)
    Unread(count exact mentions)  RetentionPolicy(default custom held)
    Erasure(erased held key_destroyed key_kept)
    NotificationPage(notifications cursor has_more)  Notification(message recipients)
    Recipient(user mentioned badge)
    Purge(remaining)  Remainder(store what until)
    Stats(handle lag shards)  StageStats(batches items seconds steps histogram)
    HandleStats(stages invariants waiting_writes jobs stopped paused_shards pauses engine)
    ShardStats(shard log_end lane_watermarks lanes_behind mailbox_lag sessions_lag)
"""
ENUMS = """
    ConversationKind(direct group)  Durability(memory volatile buffered replicated synced)
    EventKind(message edit recall membership read inbox reaction stream receipt settings role block
        hide clear deletion retention)
    Role(member admin owner)
    MessageState(normal edited recalled expired deleted)
    RetentionClass(default ephemeral_24h compliance_hold tenant_custom)
"""


def public(thing):
    return {
        name
        for name, value in inspect.getmembers(thing)
        if name[0].isalpha() and not inspect.ismodule(value)  # pytest adds some with @
    }


def table(text):
    """`name(words)`, as the words by name."""
    found = re.findall(r"(\w+)\(((?:[^()]|\(\))*)\)", text)
    return {name: " ".join(words.split()) for name, words in found}


def parameters(function):
    """Their names, kinds and defaults, as Python writes them."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    return str(inspect.Signature(bare))[1:-1]


def exported(is_wanted):
    return {name: thing for name in LIBRARY.split() if is_wanted(thing := getattr(qim_store, name))}


@pytest.mark.parametrize(
    ("module", "names"),
    [
        (qim_store, LIBRARY),
        (qim_store.contracts, CONTRACTS),
        (qim_store.contracts.toolkit, TOOLKIT),
        (qim_store.hosting, HOSTING),
        (qim_store.testing, "Conformance"),
        (qim_servers.client, CLIENT),
    ],
    ids=["library", "contracts", "toolkit", "hosting", "testing", "client"],
)
def test_modules_export_exactly_these_names(module, names):
    assert set(module.__all__) == public(module) == set(names.split())


@pytest.mark.parametrize("module", [qim_store, qim_store.contracts, qim_store.testing])
def test_tools_can_read_the_signature_of_every_class(module):
    kinds = [kind for name in module.__all__ if inspect.isclass(kind := getattr(module, name))]
    assert kinds
    for kind in kinds:
        typing.get_type_hints(kind)
        # One that is made by a built-in's own constructor has no signature in any library.
        is_built_in = issubclass(kind, Exception | str | bytes)
        inspect.signature(kind.__init__ if is_built_in else kind)


@pytest.mark.parametrize("module", HOSTING_MODULES, ids=lambda module: module.__name__)
def test_the_modules_for_hosting_export_exactly_these_names(module):
    assert set(module.__all__) == set(HOSTING_MODULES[module].split())


def test_a_host_shows_exactly_these_names():
    with qim_store.open_blocking("memory://") as im:
        assert public(Host(im._messenger, im._messenger._core)) == set(HOST.split())


def test_a_materializer_shows_only_its_methods():
    with qim_store.open_blocking("memory://") as im:
        shown = public(im._messenger._core.pipeline.materializer)
    assert shown == {
        "cursor_at",
        "materialize",
        "materialize_many",
        "prepare_takeover",
        "pull_mailbox",
    }


def test_the_functions_take_exactly_these_parameters():
    functions = exported(inspect.isfunction) | {"Outgoing": qim_store.Outgoing}
    assert {name: parameters(each) for name, each in functions.items()} == table(FUNCTIONS)


@pytest.mark.parametrize("kind", [qim_store.Messenger, qim_store.BlockingMessenger])
def test_both_messengers_have_exactly_these_methods(kind):
    assert {name: parameters(getattr(kind, name)) for name in public(kind)} == table(MESSENGER)


@pytest.mark.parametrize("ids", [int, str])
def test_an_open_messenger_shows_nothing_more(ids):
    with qim_store.open_blocking("memory://", ids=ids) as im:
        assert public(im) == public(im._messenger) == table(MESSENGER).keys()


def test_opening_takes_exactly_these_options():
    assert Options.__optional_keys__ == set(OPTIONS.split())
    assert StoreOptions.__optional_keys__ == set(STORE_OPTIONS.split())


def test_results_have_exactly_these_fields():
    kinds = [
        kind for kind in results.Result.__subclasses__() if kind.__module__ == results.__name__
    ]
    assert {kind.__name__: " ".join(kind.__struct_fields__) for kind in kinds} == table(RESULTS)
    for kind in kinds:
        assert public(kind) == {*kind.__struct_fields__, "to_dict"}
        assert kind.__struct_config__.frozen


def test_the_blocking_twin_has_the_same_annotations():
    for name in public(qim_store.Messenger):
        twins = (getattr(kind, name) for kind in (qim_store.Messenger, qim_store.BlockingMessenger))
        first, second = (inspect.signature(method).parameters for method in twins)
        assert first == second


def test_enums_have_exactly_these_members():
    kinds = exported(lambda thing: isinstance(thing, EnumType) and issubclass(thing, str))
    assert {name: " ".join(kind) for name, kind in kinds.items()} == table(ENUMS)
    assert all(member.name == member.upper() for kind in kinds.values() for member in kind)


def test_importing_the_library_loads_no_backend_and_no_tool():
    code = "import sys, qim_store; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "qim_store" in loaded
    backends = {"qim_store.lsm", "qim_store.memory", "qim_store.redis_lua", "redis"}
    backends |= {"qim_store.scylla", "cassandra", "qim_store.kafka", "confluent_kafka"}
    backends |= {"qim_store.s3", "boto3", "cryptography"}
    assert not {*backends, "pytest", "rich", "typer"} & set(loaded)
