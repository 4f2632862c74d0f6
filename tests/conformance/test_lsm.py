# ruff: noqa: RUF012
from qim_store.testing import Conformance

# So small that flush and compaction run constantly.
TINY = "lsm://{path}?memtable_size=4KiB&block_size=256&cache_size=8KiB"


class TestOneShard(Conformance):
    url = "lsm://{path}"
    model_seed = 2


class Test64Shards(Conformance):
    url = "lsm://{path}"
    options = {"shards": 64}
    model_seed = 3


class TestTinyMemtablesOneShard(Conformance):
    url = TINY
    model_seed = 4


class TestTinyMemtables64Shards(Conformance):
    url = TINY
    options = {"shards": 64}
    model_seed = 5


class TestThreeDirectories(Conformance):
    url = "lsm://{path}/mailboxes"
    options = {"log": "lsm://{path}/log", "messages": "lsm://{path}/messages"}
    model_seed = 6
