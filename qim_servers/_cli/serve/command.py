"""The flags and variables of `qim serve`."""

import os
import sys
from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from qim_servers import _settings as defaults
from qim_servers._cli.failures import CommandError, needing
from qim_servers._settings import GatewaySettings, HookSettings, LinkSettings, Role, Settings
from qim_store._messenger.options import Options
from qim_store._model import constants

_DEFAULT_STORE = "lsm://./chat"
_STORAGE, _CLIENTS, _LIMITS, _HOOKS = "Storage", "Clients", "Limits", "Webhooks"
_LINKS, _WATCHING = "Links", "Monitoring"
_CENTURY_DAYS = 36_500


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    JSON = "json"
    TEXT = "text"


def _setting(name: str, text: str, panel: str | None = None, **rules: Any) -> Any:
    """`--some-name`, or `QIM_SOME_NAME`."""
    variable = "QIM_" + name.upper().replace("-", "_")
    return typer.Option(f"--{name}", envvar=variable, help=text, rich_help_panel=panel, **rules)


def _positive(value: float) -> float:
    if not 0 < value <= 1_000_000:
        raise typer.BadParameter("it must be above 0, and at most 1,000,000")
    return value


Secret = Annotated[
    str | None,
    _setting("jwt-secret", "Signs tokens. Without one: development mode.", _CLIENTS),
]


def serve(
    store: Annotated[
        str | None, _setting("store", "The store's URL.", _STORAGE, show_default=_DEFAULT_STORE)
    ] = None,
    log: Annotated[str | None, _setting("log", "A separate log's URL.", _STORAGE)] = None,
    messages: Annotated[
        str | None, _setting("messages", "A separate message store's URL.", _STORAGE)
    ] = None,
    archive: Annotated[str | None, _setting("archive", "The archive's URL.", _STORAGE)] = None,
    archive_after_days: Annotated[
        int,
        _setting(
            "archive-after-days", "History kept in Redis.", _STORAGE, min=0, max=_CENTURY_DAYS
        ),
    ] = constants.ARCHIVE_AFTER_DAYS,
    shards: Annotated[
        int | None,
        typer.Option(
            envvar="QIM_MAILBOX_SHARD_COUNT", help="For a new store.", rich_help_panel=_STORAGE
        ),
    ] = None,
    mailbox_retention_days: Annotated[
        int,
        _setting("mailbox-retention-days", "An entry's life.", _STORAGE, min=1, max=_CENTURY_DAYS),
    ] = constants.MAILBOX_RETENTION_DAYS,
    mailbox_max_entries: Annotated[
        int, _setting("mailbox-max-entries", "For each user.", _STORAGE)
    ] = constants.MAX_MAILBOX_ENTRIES_PER_USER,
    changes_retention_days: Annotated[
        int,
        _setting("changes-retention-days", "The feed's life.", _STORAGE, min=0, max=_CENTURY_DAYS),
    ] = constants.CHANGES_RETENTION_DAYS,
    dedup_window_secs: Annotated[
        float,
        _setting("dedup-window-secs", "How long a retry is safe.", _STORAGE, callback=_positive),
    ] = constants.CLIENT_DEDUP_TTL_SECONDS,
    fanout_batch_size: Annotated[
        int,
        _setting(
            "fanout-batch-size",
            "Outbox records in a round.",
            _STORAGE,
            min=1,
            max=constants.FANOUT_BATCH_SIZE_MAX,
        ),
    ] = constants.DEFAULT_FANOUT_BATCH_SIZE,
    role: Annotated[
        list[Role] | None, _setting("role", "Run only this role. May be repeated.")
    ] = None,
    certs: Annotated[
        Path | None, _setting("certs", "A directory of certificates. Turns mTLS on.", _LINKS)
    ] = None,
    identity: Annotated[
        str | None, _setting("identity", "Which of them.", _LINKS, show_default="its role's")
    ] = None,
    rpc_host: Annotated[
        str, _setting("rpc-host", "For the other processes and `qim ctl`.", _LINKS)
    ] = "127.0.0.1",
    rpc_port: Annotated[
        int | None, _setting("rpc-port", "0: any.", _LINKS, min=0, max=65_535)
    ] = None,
    rpc_advertise: Annotated[
        str | None, _setting("rpc-advertise", "The name or address that they dial.", _LINKS)
    ] = None,
    metrics_host: Annotated[
        str, _setting("metrics-host", "For /metrics, /healthz and /readyz.", _WATCHING)
    ] = "127.0.0.1",
    metrics_port: Annotated[
        int | None,
        _setting("metrics-port", "0: any.", _WATCHING, min=0, max=65_535, show_default="by role"),
    ] = None,
    log_level: Annotated[
        LogLevel,
        _setting("log-level", "At debug, each event is traced.", _WATCHING, case_sensitive=False),
    ] = LogLevel.INFO,
    log_format: Annotated[
        LogFormat | None,
        _setting("log-format", "Of stderr.", _WATCHING, show_default="text on a terminal"),
    ] = None,
    host: Annotated[str, _setting("host", "The address to listen on.", _CLIENTS)] = "127.0.0.1",
    port: Annotated[
        int, _setting("port", "For TCP, WebSocket and HTTP. 0: any.", _CLIENTS, min=0, max=65_535)
    ] = defaults.DEFAULT_PORT,
    jwt_secret: Secret = None,
    tls_cert: Annotated[
        Path | None, _setting("tls-cert", "A PEM certificate chain. Turns TLS on.", _CLIENTS)
    ] = None,
    tls_key: Annotated[Path | None, _setting("tls-key", "Its PEM key.", _CLIENTS)] = None,
    ping_interval_secs: Annotated[
        float, _setting("ping-interval-secs", "Between heartbeats.", _LIMITS, callback=_positive)
    ] = defaults.PING_INTERVAL_INITIAL_SECS,
    unauth_connection_timeout_secs: Annotated[
        float,
        _setting("unauth-connection-timeout-secs", "To log in.", _LIMITS, callback=_positive),
    ] = defaults.UNAUTH_CONNECTION_TIMEOUT_SECS,
    per_user_msg_rate: Annotated[
        float, _setting("per-user-msg-rate", "Messages a second.", _LIMITS, callback=_positive)
    ] = defaults.PER_USER_MSG_RATE,
    per_user_msg_rate_burst: Annotated[
        int, _setting("per-user-msg-rate-burst", "Messages at once.", _LIMITS, min=1, max=10**9)
    ] = defaults.PER_USER_MSG_RATE_BURST,
    conn_send_hard_watermark_items: Annotated[
        int,
        _setting("conn-send-hard-watermark-items", "Unread, before a cut-off.", _LIMITS, min=128),
    ] = defaults.CONN_SEND_HARD_WATERMARK_ITEMS,
    max_devices_per_user: Annotated[
        int, _setting("max-devices-per-user", "Connected at once.", _LIMITS, min=1)
    ] = defaults.MAX_DEVICES_PER_USER,
    max_connections: Annotated[
        int, _setting("max-connections", "For this gateway.", _LIMITS, min=1)
    ] = defaults.MAX_CONNECTIONS,
    webhook_moderation_url: Annotated[
        str | None, _setting("webhook-moderation-url", "Asked before each message.", _HOOKS)
    ] = None,
    webhook_after_send_url: Annotated[
        str | None, _setting("webhook-after-send-url", "Told of each new message.", _HOOKS)
    ] = None,
    webhook_offline_url: Annotated[
        str | None, _setting("webhook-offline-url", "Told of offline recipients.", _HOOKS)
    ] = None,
    webhook_secret: Annotated[
        str | None, _setting("webhook-secret", "Signs them. Required with any URL.", _HOOKS)
    ] = None,
    webhook_fail_policy: Annotated[
        str, _setting("webhook-fail-policy", "With no verdict: fail-open or fail-closed.", _HOOKS)
    ] = defaults.WEBHOOK_FAIL_POLICY,
    moderation_sync_timeout_ms: Annotated[
        int, _setting("moderation-sync-timeout-ms", "To wait for a verdict.", _HOOKS)
    ] = defaults.MODERATION_SYNC_TIMEOUT_MS,
    as_json: Annotated[
        bool, typer.Option("--json", help="Say that it is ready in one line of JSON.")
    ] = False,
) -> None:
    """Run a chat server, with a web chat. With no flags, on a store in ./chat."""
    with needing("server"):
        from qim_servers._cli.serve.logs import logging_to_stderr
        from qim_servers._cli.serve.process import run

    options = Options(
        log=log,
        messages=messages,
        archive=archive,
        archive_after=timedelta(days=archive_after_days),
        shards=shards,
        mailbox_retention=timedelta(days=mailbox_retention_days),
        mailbox_max_entries=mailbox_max_entries,
        changes_retention=timedelta(days=changes_retention_days),
        dedup_window=timedelta(seconds=dedup_window_secs),
    )
    gateway = GatewaySettings(
        host=host,
        port=port,
        jwt_secret=configured(jwt_secret),
        tls_cert=tls_cert,
        tls_key=tls_key,
        ping_interval_s=ping_interval_secs,
        unauthenticated_timeout_s=unauth_connection_timeout_secs,
        message_rate=per_user_msg_rate,
        message_burst=per_user_msg_rate_burst,
        backlog_max_chunks=conn_send_hard_watermark_items,
        max_devices=max_devices_per_user,
        max_connections=max_connections,
    )
    hooks = HookSettings(
        moderation_url=webhook_moderation_url,
        after_send_url=webhook_after_send_url,
        offline_url=webhook_offline_url,
        secret=webhook_secret,
        fail_policy=webhook_fail_policy,
        moderation_timeout_ms=moderation_sync_timeout_ms,
    )
    settings = Settings(
        store=_store(store, is_split=bool(role)),
        options=options,
        roles=frozenset(role or set(Role) - (set() if archive else {Role.ARCHIVER})),
        gateway=gateway,
        hooks=hooks,
        links=LinkSettings(
            host=rpc_host, port=rpc_port, advertise=rpc_advertise, certs=certs, identity=identity
        ),
        metrics_host=metrics_host,
        metrics_port=metrics_port,
        fanout_batch_size=fanout_batch_size,
    )
    is_text = sys.stderr.isatty() if log_format is None else log_format is LogFormat.TEXT
    with logging_to_stderr(log_level, not is_text, settings.secrets()):
        run(settings, as_json=as_json)


def configured(secret: str | None) -> str | None:
    """An empty variable is a secret that failed to load, and must not mean development mode."""
    return os.environ.get("QIM_JWT_SECRET") if secret is None else secret


def _store(given: str | None, *, is_split: bool) -> str:
    if given is not None:
        return given
    if address := os.environ.get("QIM_REDIS_ADDR"):
        return address if "://" in address else f"redis://{address}"
    if is_split:
        raise CommandError("--role needs a store that processes can share: --store redis://...")
    return _DEFAULT_STORE
