"""Short ways to open a Scylla store, and to go behind its back."""

import secrets
from contextlib import contextmanager

import qim_store
from qim_store._rules.sending import claim_key
from qim_store.contracts import Claim, StoreUrl
from qim_store.scylla import _clock, _driver, _schema, _settings, _setup
from qim_store.scylla._cql import Cql
from qim_store.scylla._layout import FirstLayout, StoreRow
from tests.services.shared import scylla_url_of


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
        session.execute("DELETE FROM history_index WHERE store = 0 AND conversation = %s", [name])
        session.execute("DELETE FROM store WHERE store = 0 AND name = %s IF EXISTS", [name])


def empty_if_crowded(session, most=1_000):
    """Remove every store from the session's keyspace, once a scan of it takes long."""
    scanned = "mailbox_retention_bucket", "conversation_sequence", "note"
    queries = (f"SELECT store FROM {table} PER PARTITION LIMIT 1 LIMIT {most}" for table in scanned)
    if any(len(session.execute(query).all()) == most for query in queries):
        for table in _schema.TABLES.keys() - {"schema_version"}:
            session.execute(f"TRUNCATE {table}", timeout=120)


async def create_in_format_1(url):
    """An empty store as version 0.1.0 makes it. It stays in that format until a lease is taken."""
    cql = Cql(_settings.parse(StoreUrl.parse(url), {}))
    try:
        datacenter = await cql.blocking(_driver.local_datacenter)
        await StoreRow(cql).create(FirstLayout(secrets.token_bytes(16), 1, datacenter))
    finally:
        await cql.close()


async def raise_format(store):
    """Other handles don't learn of it until they look."""
    await StoreRow(store.backend.cql).raise_format()


def open_boxes(url, **options):
    return qim_store.open_mailbox_store(url, shards=1, **options)


def let_days_pass_on_the_cluster(monkeypatch, days):
    """As handles see it. The server's own clock, and so its TTLs, are not moved."""
    estimate_ms = _clock.ClusterClock.estimate_ms
    monkeypatch.setattr(
        _clock.ClusterClock, "estimate_ms", lambda own: estimate_ms(own) + days * 86_400_000
    )


def claim_of(sender, name, conversation, seq, expires_ms):
    claim = Claim(conversation, b"fingerprint", secrets.token_bytes(16), seq, expires_ms)
    return claim_key(0, sender, name), claim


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
    url = scylla_url_of(name, "prefix=qim")
    with session_of(url) as session:
        place = name, _driver.local_datacenter(session)
        scylla = bool(session.execute(_setup._IS_SCYLLA).one())
        session.execute(_schema.keyspace_statement(*place, 1, no_tablets=scylla))
        try:
            session.set_keyspace(name)
            yield url, session
        finally:
            session.execute(f"DROP KEYSPACE {name}", timeout=120)
