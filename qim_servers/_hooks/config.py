"""Checks the webhooks' settings. No error here repeats a URL or the secret."""

import base64
from contextlib import suppress
from urllib.parse import urlsplit

from qim_servers._settings import HookSettings
from qim_store import ConfigError

_TIMEOUT_MAX_MS = 60_000
_KEY_PREFIX = "whsec_"
_KEY_MIN_BYTES = 24  # the least that Standard Webhooks allows
_TEXT_MIN_BYTES = 32
_MAKE_SECRET = "make one with: echo whsec_$(openssl rand -base64 32)"
_FAILS_OPEN = {"fail-open": True, "open": True, "fail-closed": False, "closed": False}


def check(settings: HookSettings) -> None:
    urls = {
        "--webhook-moderation-url": settings.moderation_url,
        "--webhook-after-send-url": settings.after_send_url,
        "--webhook-offline-url": settings.offline_url,
    }
    for flag, url in urls.items():
        if url is not None and not _is_url(url):
            raise ConfigError(
                f"{flag} must look like https://HOST[:PORT]/PATH, or the same with http://; "
                "percent-encode spaces and anything that is not ASCII"
            )
    if settings.secret is not None or any(urls.values()):
        signing_key(settings)
    fails_open(settings)
    if not 1 <= settings.moderation_timeout_ms <= _TIMEOUT_MAX_MS:
        raise ConfigError(f"--moderation-sync-timeout-ms must be from 1 to {_TIMEOUT_MAX_MS:,}")


def signing_key(settings: HookSettings) -> bytes:
    if not (secret := settings.secret):
        raise ConfigError(
            f"webhooks are signed, so set QIM_WEBHOOK_SECRET or --webhook-secret; {_MAKE_SECRET}"
        )
    with suppress(ValueError):
        if secret.startswith(_KEY_PREFIX):
            key = base64.b64decode(secret.removeprefix(_KEY_PREFIX), validate=True)
            if len(key) >= _KEY_MIN_BYTES:
                return key
        elif len(key := secret.encode()) >= _TEXT_MIN_BYTES:
            return key
    raise ConfigError(
        f"the webhook secret must be {_KEY_PREFIX} and {_KEY_MIN_BYTES} or more bytes in base64, "
        f"or {_TEXT_MIN_BYTES} or more bytes of random text; {_MAKE_SECRET}"
    )


def fails_open(settings: HookSettings) -> bool:
    if settings.fail_policy not in _FAILS_OPEN:
        raise ConfigError("--webhook-fail-policy must be fail-open or fail-closed")
    return _FAILS_OPEN[settings.fail_policy]


def _is_url(url: str) -> bool:
    if not (url.isascii() and url.isprintable()) or " " in url:
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
