"""Signed cursors and page tokens.

Both are URL-safe base64 of: version (1), store id (8), content, signature (16), checksum (4). The
last two also cover a scope, such as a tenant, user and device, which is not in the token itself.
The checksum needs no secret. So it can tell a damaged token, or one for another scope, from an
intact token that a store issued before it was wiped.
"""

import binascii
import struct
from base64 import urlsafe_b64decode, urlsafe_b64encode
from hmac import compare_digest

from blake3 import blake3

from qim_store._base import checks
from qim_store._base.errors import CursorInvalid, CursorRebased

SECRET_FACT = "secret"  # the name of the signing secret in the registry
SECRET_BYTES = 32
LOG_EPOCH_TOKEN_BYTES = 8
NO_TOKEN = bytes(LOG_EPOCH_TOKEN_BYTES)
_VERSION = b"\x01"
_HEAD_BYTES = 9
_SIGNATURE_BYTES = 16
_CHECKSUM_BYTES = 4
_MAX_CHARS = 16_384  # a feed's cursor grows with the outbox's partitions
_USER_SCOPE = struct.Struct(">cQQ")
# A cursor's content: a `mailbox_seq` or an outbox offset, and the token of its log epoch.
POSITION = struct.Struct(f">Q{LOG_EPOCH_TOKEN_BYTES}s")


def mailbox_scope(tenant: int, user: int, device: bytes) -> bytes:
    return _USER_SCOPE.pack(b"m", tenant, user) + device


def conversations_scope(tenant: int, user: int, device: bytes) -> bytes:
    return _USER_SCOPE.pack(b"c", tenant, user) + device


def changes_scope(tenant: int) -> bytes:
    return b"f" + tenant.to_bytes(8)


def notifications_scope(tenant: int | None) -> bytes:
    return b"o" if tenant is None else b"o" + tenant.to_bytes(8)


def members_scope(conversation: bytes) -> bytes:
    return b"g" + conversation


def banned_scope(conversation: bytes) -> bytes:
    return b"n" + conversation


def reactors_scope(conversation: bytes, seq: int, key: bytes) -> bytes:
    return b"r" + conversation + seq.to_bytes(8) + key


def blocked_scope(tenant: int, user: int) -> bytes:
    return _USER_SCOPE.pack(b"b", tenant, user)


def tenant_scope(tenant: int) -> bytes:
    return b"t" + tenant.to_bytes(8)


class Signer:
    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._head = _VERSION + blake3(b"qim.store-id.v1", key=secret).digest(8)

    def sign(self, scope: bytes, content: bytes) -> str:
        signed = self._head + content
        signed += self._signature(scope, signed)
        return _text(signed + _checksum(scope, signed))

    def verify(self, name: str, scope: bytes, token: object) -> bytes:
        """Return a token's content. Raises CursorRebased if it is intact but from another store."""
        if not isinstance(token, str):
            raise checks.wrong_type(name, "a str from an earlier page, or None", token)
        if signed := _intact(scope, token):
            if not signed.startswith(self._head):
                raise CursorRebased(
                    f"this {name} comes from another store, or from before this one was wiped; "
                    "start again without it"
                )
            message, signature = signed[:-_SIGNATURE_BYTES], signed[-_SIGNATURE_BYTES:]
            if compare_digest(signature, self._signature(scope, message)):
                return message[_HEAD_BYTES:]
        raise CursorInvalid(
            f"this {name} is damaged, or was issued for another tenant, user, device or call; "
            "pass it back unchanged, or start again without it"
        )

    def _signature(self, scope: bytes, message: bytes) -> bytes:
        return blake3(_framed(scope, message), key=self._secret).digest(_SIGNATURE_BYTES)


def unverified_content(scope: bytes, token: str) -> bytes:
    """An intact token's content, whoever signed it, or else b"". Never give it a caller's token."""
    return _intact(scope, token)[_HEAD_BYTES:-_SIGNATURE_BYTES]


def _intact(scope: bytes, token: str) -> bytes:
    """All but its checksum, or b"" if that does not match."""
    data = _bytes(token)
    signed, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    whole = len(signed) >= _HEAD_BYTES + _SIGNATURE_BYTES and signed.startswith(_VERSION)
    return signed if whole and checksum == _checksum(scope, signed) else b""


def _framed(scope: bytes, message: bytes) -> bytes:
    return len(scope).to_bytes(2) + scope + message


def _checksum(scope: bytes, signed: bytes) -> bytes:
    return blake3(_framed(scope, signed)).digest(_CHECKSUM_BYTES)


def _text(data: bytes) -> str:
    return urlsafe_b64encode(data).rstrip(b"=").decode()


def _bytes(token: str) -> bytes:
    """Decode a token. Base64 decoders forgive a lot, so any but the exact encoding gives b""."""
    if len(token) > _MAX_CHARS or "+" in token or "/" in token:  # Python 3.15 warns of those
        return b""
    try:
        data = urlsafe_b64decode(token + "===")
    except (binascii.Error, ValueError):
        return b""
    return data if _text(data) == token else b""
