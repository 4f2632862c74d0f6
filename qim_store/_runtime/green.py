"""What the store needs to know of gevent and eventlet, without importing either.

Their monkey-patching turns `threading`'s threads into greenlets, which take turns on one thread of
the operating system, and its locks into ones that switch between greenlets. The store needs real
threads: they wait for the disk, and asyncio allows one running event loop in each.
"""

import _thread
import sys
from typing import Any, Literal


def is_loaded() -> bool:
    """Whether greenlets may share this thread, so that it must not block."""
    return "gevent" in sys.modules or "eventlet" in sys.modules


def patched_by() -> Literal["gevent", "eventlet"] | None:
    """The library that has replaced `threading`'s threads with greenlets, if one has."""
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("_thread"):
        return "gevent"
    if (patcher := sys.modules.get("eventlet.patcher")) and patcher.is_monkey_patched("thread"):
        return "eventlet"
    return None


def unpatched(name: str) -> Any:
    """An attribute of the `_thread` module, as it was before any monkey-patching."""
    match patched_by():
        case "gevent":
            return sys.modules["gevent.monkey"].get_original("_thread", name)
        case "eventlet":
            return getattr(sys.modules["eventlet.patcher"].original("_thread"), name)
    return getattr(_thread, name)


def gevent_hub() -> Any:
    """This thread's gevent hub, or None. Compare it with None: a hub that has not run is falsy."""
    hubs = sys.modules.get("gevent._hub_local")
    return hubs and hubs.get_hub_if_exists()


def eventlet_hub() -> Any:
    """This thread's eventlet hub, or None if it has none."""
    hubs = sys.modules.get("eventlet.hubs")
    # Another thread may be in the middle of importing the module.
    return hubs and getattr(getattr(hubs, "_threadlocal", None), "hub", None)


def release_hub() -> None:
    """Close the hub that patched functions may have made for this thread, which is ending."""
    if (hub := gevent_hub()) is not None:
        hub.destroy(destroy_loop=True)
    if hasattr(poll := getattr(eventlet_hub(), "poll", None), "close"):
        poll.close()  # type: ignore[union-attr]
