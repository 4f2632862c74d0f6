"""Short ways to open a Scylla store, and to go behind its back."""

from contextlib import contextmanager

from qim_store.contracts import StoreUrl
from qim_store.scylla import _driver, _settings


@contextmanager
def session_of(url):
    """The driver's own session, in the URL's keyspace if that exists."""
    settings = _settings.parse(StoreUrl.parse(url), {})
    session = _driver.connect(settings)
    try:
        if settings.keyspace in session.cluster.metadata.keyspaces:
            session.set_keyspace(settings.keyspace)
        yield session
    finally:
        session.cluster.shutdown()


def forget_store(url):
    """Nothing can find its rows after this, which is as good as a wipe."""
    name = _settings.parse(StoreUrl.parse(url), {}).prefix.encode()
    with session_of(url) as session:
        session.execute("DELETE FROM store WHERE store = 0 AND name = %s IF EXISTS", [name])
