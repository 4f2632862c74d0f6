"""A keyspace's cells as JSON, with their timestamps and without their TTLs."""

import gzip
import json

from cassandra.concurrent import execute_concurrent

from qim_store.scylla._schema import table_statements

_COLUMNS = (
    "SELECT table_name, column_name, kind FROM system_schema.columns WHERE keyspace_name = %s"
)


def save(session, path):
    columns, cells = list(session.execute(_COLUMNS, [session.keyspace])), []
    for table in sorted({table for table, _, _ in columns}):
        kinds = {name: kind for own, name, kind in columns if own == table}
        values = [name for name, kind in kinds.items() if kind in ("regular", "static")]
        for value in values or [None]:
            wanted = ["partition_key"] + ["clustering"] * (kinds.get(value) != "static")
            names = [name for name, kind in kinds.items() if kind in wanted]
            names += [value] if value else []
            stamp = f", writetime({value})" if value else ""
            for row in set(session.execute(f"SELECT {', '.join(names)}{stamp} FROM {table}")):
                if None not in row:
                    literals = ", ".join(
                        map(session.encoder.cql_encode_all_types, row[: len(names)])
                    )
                    using = f" USING TIMESTAMP {row[-1]}" if value else ""
                    cells.append(
                        f"INSERT INTO {table} ({', '.join(names)}) VALUES ({literals}){using}"
                    )
    tables = [text.replace('"k".', "") for text in table_statements("k")]
    path.write_bytes(gzip.compress(json.dumps([tables, sorted(cells)], indent=0).encode(), mtime=0))


def load(session, path):
    tables, cells = json.loads(gzip.decompress(path.read_bytes()))
    for statement in tables:
        session.execute(statement, timeout=60)
    execute_concurrent(session, [(statement, None) for statement in cells])
