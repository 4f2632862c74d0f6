from qim_store.testing import Conformance


class TestSqliteMessages(Conformance):
    url = "lsm://{path}/mailboxes"
    options = {"messages": "sqlite://{path}/messages.db"}  # noqa: RUF012
