"""The parts that the built-in backends share. Another backend may use any of them, or none.

- **Mailboxes.** `ShardedMailboxStore` checks arguments and passes each call to a `MailboxShard`.
  `ShardState`, `Progress` and `plan_batch` are a shard's rules, and `apply_stepwise` is the
  fallback of a batch apply. `MailboxRetention` says which entries are kept, `first_page` where a
  page ends, and `route` and `split_by_shard` where a user belongs.
- **Messages and logs.** The `check_*` functions and `claim_prefix` check arguments. The
  `*_essential_*` functions say which writes a full store should still take, and the `*_content`
  functions say which remove what users wrote. `LocalInlineStore` reports the inline writes of an
  exclusive backend, and a shared one has `Patience` for busy `Stages`, and `LastWrites`.
- **Pages.** `announced_message` and `viewer_key` name what a page of a mailbox may bring along. A
  row leaves out a body of over `ROW_BODY_MAX_BYTES`.
- **Encodings.** `Record`, `Codec` and `encode_record` are for stored records, the `*_users`
  functions for packed users, and the `*_page_*` functions for the tokens of listings.
- **Ids.** `ID_TYPE_NOTE` holds `INT_IDS` unless each of the `numbers_in_key` has a `NAME_NOTE`.
- **URLs.** The `*_option` functions, `may_create` and `allows_unsafe_dev` read common options.
- **Concurrency.** `Backoff` and `for_each` are for tasks. `Pool`, `Flag` and `start_thread` use
  real threads even under gevent, and `after_fork` and the `leave_*` functions are for a fork.
  `PerProcess` and `to_the_end` are for the threads of a BlobStore.
"""

from qim_store._base.constants import (
    CLOCK_STEP_BACK_MAX_MS,
    DAY_MS,
    DISPATCH_PROGRESS_RETENTION_MILLIS,
    ID_LIMIT,
    KIB,
    LANE_COUNT,
    MAILBOX_MAX_ENTRIES_LIMIT,
    MAILBOX_SHARD_COUNT_DEFAULT,
    MAILBOX_SHARD_COUNT_MAX,
    MIB,
    OUTBOX_PARTITIONS_MAX,
    RETENTION_MAX_DAYS,
    SECOND_MS,
)
from qim_store._base.results import weakest
from qim_store._formats.commits import confirmed_versions
from qim_store._formats.cursors import LOG_EPOCH_TOKEN_BYTES, SECRET_FACT
from qim_store._formats.ids import check_keys, is_group, numbers_in_key, tenant_of
from qim_store._formats.notes import ID_TYPE as ID_TYPE_NOTE
from qim_store._formats.notes import INT_IDS, viewer_key
from qim_store._formats.notes import NAME as NAME_NOTE
from qim_store._formats.records import Codec, Record
from qim_store._formats.records import encode as encode_record
from qim_store._formats.routing import first_choice, route, split_by_shard
from qim_store._formats.rows import ROW_BODY_MAX_BYTES, announced_message
from qim_store._formats.urls import Address, Servers
from qim_store._formats.users import USER_BYTES
from qim_store._formats.users import count as count_users
from qim_store._formats.users import difference as subtract_users
from qim_store._formats.users import normalize as normalize_users
from qim_store._formats.users import pack as pack_users
from qim_store._formats.users import union as unite_users
from qim_store._formats.users import unpack as unpack_users
from qim_store._rules.views import missing_message
from qim_store._runtime import threads
from qim_store._runtime.forks import after_fork, leave_socket_to_parent, leave_to_parent
from qim_store._runtime.green import patched_by
from qim_store._runtime.tasks import Backoff, for_each, wait_for_event
from qim_store._runtime.threads import Flag, Pool, run_and_report, start_thread
from qim_store.contracts._full_store import (
    are_essential_events,
    is_essential_commit,
    is_essential_note,
)
from qim_store.contracts._removals import (
    event_may_hold_content,
    head_loses_content,
    note_loses_content,
    note_may_hold_content,
)
from qim_store.contracts._stepwise import apply_stepwise
from qim_store.contracts._url_options import (
    DEFAULT_PREFIX,
    TLS_OPTIONS,
    allows_unsafe_dev,
    may_create,
    prefix_option,
    switch_option,
    tls_options,
)
from qim_store.contracts.backend import decode_page_position, decode_page_token, encode_page_token
from qim_store.contracts.blobs import PerProcess, to_the_end
from qim_store.contracts.inline import LastWrites, LocalInlineStore, Patience, Stages
from qim_store.contracts.log import check_outbox_partitions, check_stream
from qim_store.contracts.messages import check_scan, check_tenant_page, claim_prefix
from qim_store.contracts.retention import MailboxRetention
from qim_store.contracts.shard_state import BatchPlan, Progress, ShardState, plan_batch
from qim_store.contracts.sharded import MailboxShard, ShardedMailboxStore, first_page

__all__ = [
    "CLOCK_STEP_BACK_MAX_MS",
    "DAY_MS",
    "DEFAULT_PREFIX",
    "DISPATCH_PROGRESS_RETENTION_MILLIS",
    "ID_LIMIT",
    "ID_TYPE_NOTE",
    "INT_IDS",
    "KIB",
    "LANE_COUNT",
    "LOG_EPOCH_TOKEN_BYTES",
    "MAILBOX_MAX_ENTRIES_LIMIT",
    "MAILBOX_SHARD_COUNT_DEFAULT",
    "MAILBOX_SHARD_COUNT_MAX",
    "MIB",
    "NAME_NOTE",
    "OUTBOX_PARTITIONS_MAX",
    "RETENTION_MAX_DAYS",
    "ROW_BODY_MAX_BYTES",
    "SECOND_MS",
    "SECRET_FACT",
    "TLS_OPTIONS",
    "USER_BYTES",
    "Address",
    "Backoff",
    "BatchPlan",
    "Codec",
    "Flag",
    "LastWrites",
    "LocalInlineStore",
    "MailboxRetention",
    "MailboxShard",
    "Patience",
    "PerProcess",
    "Pool",
    "Progress",
    "Record",
    "Servers",
    "ShardState",
    "ShardedMailboxStore",
    "Stages",
    "after_fork",
    "allows_unsafe_dev",
    "announced_message",
    "apply_stepwise",
    "are_essential_events",
    "check_keys",
    "check_outbox_partitions",
    "check_scan",
    "check_stream",
    "check_tenant_page",
    "claim_prefix",
    "confirmed_versions",
    "count_users",
    "decode_page_position",
    "decode_page_token",
    "encode_page_token",
    "encode_record",
    "event_may_hold_content",
    "first_choice",
    "first_page",
    "for_each",
    "head_loses_content",
    "in_blocking_handle",
    "is_essential_commit",
    "is_essential_note",
    "is_group",
    "leave_socket_to_parent",
    "leave_to_parent",
    "may_create",
    "missing_message",
    "normalize_users",
    "note_loses_content",
    "note_may_hold_content",
    "numbers_in_key",
    "pack_users",
    "patched_by",
    "plan_batch",
    "prefix_option",
    "route",
    "run_and_report",
    "split_by_shard",
    "start_thread",
    "subtract_users",
    "switch_option",
    "tenant_of",
    "tls_options",
    "to_the_end",
    "unite_users",
    "unpack_users",
    "viewer_key",
    "wait_for_event",
    "weakest",
]


def in_blocking_handle() -> bool:
    """Whether this thread works for a `BlockingMessenger`, and so must outlast the main thread."""
    return threads.here.owner is not None
