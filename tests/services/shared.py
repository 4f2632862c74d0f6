"""The servers that tests share: those that the environment names, or else `make services`'."""

import os
import shlex
from urllib.parse import urlsplit, urlunsplit

import pytest

from tests.services.jars import HOME


def scylla_url(prefix="{name}", query=""):
    """Stores share a keyspace, which takes seconds to make."""
    return _with(_named("QIM_TEST_SCYLLA_URL"), f"prefix={prefix}", query)


def scylla_url_of(keyspace, query=""):
    return _with(_named("QIM_TEST_SCYLLA_URL")._replace(path=f"/{keyspace}"), query)


def kafka_url(prefix="{name}", query=""):
    return _with(_named("QIM_TEST_KAFKA_URL")._replace(path=f"/{prefix}"), query)


def redis_url(prefix="{name}", query=""):
    return _with(_named("QIM_TEST_REDIS_URL"), f"prefix={prefix}", query)


def _with(parts, *queries):
    return urlunsplit(parts._replace(query="&".join(filter(None, (parts.query, *queries)))))


def _named(variable):
    written = (HOME / "env").read_text() if (HOME / "env").exists() else ""
    url = os.environ.get(variable) or dict(a.split("=", 1) for a in shlex.split(written)).get(
        variable
    )
    if not url:
        pytest.fail(f"this test needs a server: run `make services`, or set {variable}", False)
    return urlsplit(url)
