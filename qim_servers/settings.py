"""What one process of the stack is to do."""

from enum import StrEnum
from pathlib import Path

from msgspec import Struct

from qim_store._messenger.options import Options
from qim_store._model.constants import DEFAULT_FANOUT_BATCH_SIZE

DEFAULT_PORT = 7700
PING_INTERVAL_INITIAL_SECS = 60
UNAUTH_CONNECTION_TIMEOUT_SECS = 10
PER_USER_MSG_RATE = 20.0
PER_USER_MSG_RATE_BURST = 40
CONN_SEND_HARD_WATERMARK_ITEMS = 8_000
MAX_DEVICES_PER_USER = 16
MAX_CONNECTIONS = 100_000
MODERATION_SYNC_TIMEOUT_MS = 300
WEBHOOK_FAIL_POLICY = "fail-closed"


class Role(StrEnum):
    GATEWAY = "gateway"
    WRITER = "writer"
    FANOUT = "fanout"
    MAILBOX = "mailbox"
    SESSION = "session"
    ARCHIVER = "archiver"


class GatewaySettings(Struct, frozen=True, kw_only=True):
    host: str
    port: int
    jwt_secret: str | None  # None: development mode
    tls_cert: Path | None
    tls_key: Path | None
    ping_interval_s: float
    unauthenticated_timeout_s: float
    message_rate: float
    message_burst: int
    backlog_max_chunks: int
    max_devices: int
    max_connections: int

    def __repr__(self) -> str:
        return f"GatewaySettings({self.host}:{self.port})"  # never the secret


class HookSettings(Struct, frozen=True, kw_only=True):
    moderation_url: str | None = None
    after_send_url: str | None = None
    offline_url: str | None = None
    secret: str | None = None
    fail_policy: str = WEBHOOK_FAIL_POLICY
    moderation_timeout_ms: int = MODERATION_SYNC_TIMEOUT_MS

    def __repr__(self) -> str:
        return "HookSettings()"  # never the secret or a URL


class Settings(Struct, frozen=True, kw_only=True):
    store: str
    options: Options
    roles: frozenset[Role]
    gateway: GatewaySettings
    hooks: HookSettings = HookSettings()
    rpc_port: int = 0
    fanout_batch_size: int = DEFAULT_FANOUT_BATCH_SIZE

    def __repr__(self) -> str:
        return f"Settings({', '.join(sorted(self.roles))})"  # URLs may hold passwords
