"""The JSON Web Tokens that users log in with.

With a secret they are HS256. Without one they are unsigned, which is development mode: anyone
can be anyone. Neither kind is accepted in the other's place.
"""

import time
from typing import NamedTuple

import jwt

from qim_servers._wire.errors import TokenExpired
from qim_servers._wire.payloads import unpack_id
from qim_store import ConfigError, InvalidArgument, PermissionDenied

SECRET_MIN_BYTES = 32
_CLOCK_SKEW_S = 60  # between whoever mints tokens and the gateway, for `nbf` and `iat`


class Claims(NamedTuple):
    tenant: int
    user: int
    device: str | None  # None: good for any
    expires_at: float


def check_secret(secret: str | None) -> None:
    if secret is None:
        return
    try:
        if len(secret.encode()) >= SECRET_MIN_BYTES:
            jwt.encode({}, secret, "HS256")  # refuses what looks like a public key
            return
    except (UnicodeError, jwt.PyJWTError):
        pass
    raise ConfigError(
        f"the JWT secret must be {SECRET_MIN_BYTES} or more bytes of random text; "
        "make one with: openssl rand -hex 32"
    )


def mint_token(
    secret: str | None,
    user: int,
    *,
    tenant: int = 0,
    device: str | None = None,
    ttl_s: float = 3_600,
) -> str:
    claims = {"sub": str(user), "tenant": str(tenant), "exp": round(time.time() + ttl_s)}
    if device is not None:
        claims["device"] = device
    return jwt.encode(claims, secret or "", "none" if secret is None else "HS256")


def verify_token(secret: str | None, token: str) -> Claims:
    try:
        if secret is None:
            if jwt.get_unverified_header(token).get("alg") != "none":
                raise jwt.InvalidAlgorithmError("it is signed, and this server has no secret")
            claims = jwt.decode(token, options={"verify_signature": False})
        else:
            claims = jwt.decode(
                token, secret, ["HS256"], options={"verify_exp": False}, leeway=_CLOCK_SKEW_S
            )
        found = _read(claims)
    except (jwt.PyJWTError, InvalidArgument, OverflowError, RecursionError, TypeError) as error:
        raise PermissionDenied(f"the token is refused: {error}") from None
    if not found.expires_at > time.time():
        raise token_expired()
    return found


def token_expired() -> TokenExpired:
    return TokenExpired("the token has expired; log in with a new one")


def _read(claims: dict[str, object]) -> Claims:
    tenant, device, expires_at = claims.get("tenant", 0), claims.get("device"), claims.get("exp")
    if not isinstance(expires_at, int | float):
        raise InvalidArgument("it needs an exp claim, in Unix seconds")
    if "aud" in claims:
        raise InvalidArgument("its aud claim says that it is for another service")
    if not isinstance(device, str | None):
        raise InvalidArgument("its device claim must be a string")
    return Claims(
        unpack_id(str(tenant) if type(tenant) is int else tenant, "its tenant claim"),
        unpack_id(claims.get("sub"), "its sub claim"),
        device,
        float(expires_at),
    )
