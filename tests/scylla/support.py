"""Short ways to open a Scylla store, and to go behind its back."""

import secrets
from contextlib import contextmanager
from urllib.parse import urlsplit, urlunsplit

import qim_store
from qim_store.contracts import StoreUrl
from qim_store.scylla import _driver, _schema, _settings, _setup
from tests.services.shared import scylla_url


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


def open_boxes(url, **options):
    return qim_store.open_mailbox_store(url, shards=1, **options)


def rows_of(url, store, table, columns="*"):
    """One store's, by a scan of the whole table."""
    number = store.backend.cql.store
    with session_of(url) as session:
        query = f"SELECT {columns} FROM {table} WHERE store = %s ALLOW FILTERING"
        return list(session.execute(query, [number]))


def delete_rows(url, store, table):
    with session_of(url) as session:
        keys = session.execute(
            "SELECT position, column_name FROM system_schema.columns WHERE keyspace_name = %s "
            "AND table_name = %s AND kind = 'partition_key' ALLOW FILTERING",
            [session.keyspace, table],
        )
        names = [name for _, name in sorted(keys)]
        where = " AND ".join(f"{name} = %s" for name in names)
        for key in set(rows_of(url, store, table, ", ".join(names))):
            session.execute(f"DELETE FROM {table} WHERE {where}", key)


@contextmanager
def new_keyspace():
    """Yields its URL, and a session in it."""
    name = f"qim_{secrets.token_hex(8)}"
    url = urlunsplit(urlsplit(scylla_url("qim"))._replace(path=f"/{name}"))
    with session_of(url) as session:
        place = name, _driver.local_datacenter(session)
        scylla = bool(session.execute(_setup._IS_SCYLLA).one())
        session.execute(_schema.keyspace_statement(*place, 1, scylla=scylla))
        try:
            session.set_keyspace(name)
            yield url, session
        finally:
            session.execute(f"DROP KEYSPACE {name}", timeout=120)
