"""The Standard Webhooks signature."""

import base64
import hmac
import secrets


def new_id() -> str:
    return f"msg_{secrets.token_hex(16)}"


def headers(key: bytes, post_id: str, unix_s: int, body: bytes) -> dict[str, str]:
    digest = hmac.digest(key, f"{post_id}.{unix_s}.".encode() + body, "sha256")
    return {
        "webhook-id": post_id,
        "webhook-timestamp": str(unix_s),
        "webhook-signature": f"v1,{base64.b64encode(digest).decode()}",
    }
