"""Counts and logs the peers that a link turns away."""

import logging
from time import monotonic

from prometheus_client import Counter

from qim_store import PermissionDenied

logger = logging.getLogger("qim_servers")

_LOG_EVERY_S = 10.0
_REASONS = "handshake", "certificate", "plain_text", "role", "proof"
_refused = Counter("qim_internal_rpc_unauthorized", "Peers and calls refused", ["reason"])
_counts = {reason: _refused.labels(reason) for reason in _REASONS}
_quiet_until = dict.fromkeys(_REASONS, 0.0)


def refused(reason: str, message: str, peer: object = None) -> PermissionDenied:
    _counts[reason].inc()
    if monotonic() >= _quiet_until[reason]:
        _quiet_until[reason] = monotonic() + _LOG_EVERY_S
        logger.warning("a link was refused: %s", message, extra={"reason": reason, "peer": peer})
    return PermissionDenied(message)


def stranger(peer: object, *, is_tls: bool) -> PermissionDenied:
    if is_tls:
        return refused("certificate", "the certificate is not listed in roles.toml", peer)
    return refused("plain_text", "plain text is for loopback only; give --certs", peer)


def wrong_role(role: str, peer: object) -> PermissionDenied:
    return refused("role", f"this call needs the {role} certificate", peer)
