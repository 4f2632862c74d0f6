"""This process's handle, which all its threads share."""

import threading

from django.conf import settings

import qim_store

handle = None
_opening = threading.Lock()


def messenger() -> qim_store.BlockingMessenger:
    """Opened by the first request, so after a server has forked. It closes itself at exit."""
    global handle
    with _opening:
        if handle is None:
            handle = qim_store.open_blocking(settings.CHAT_STORE_URL)
        return handle
