# ruff: noqa: RUF012
from qim_store.testing import Conformance


class TestOneShard(Conformance):
    url = "memory://"


class Test64Shards(Conformance):
    url = "memory://"
    options = {"shards": 64}
    model_seed = 1
