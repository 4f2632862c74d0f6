"""The short form of `make acceptance`, on the shared servers."""

import pytest

from tests.acceptance import report, storage
from tests.acceptance.forms import SHORT
from tests.acceptance.run import gather
from tests.acceptance.verdict import judge


@pytest.mark.timeout(600)
def test_the_split_stack_loses_nothing_when_every_role_is_killed_and_paused(tmp_path):
    with storage.shared() as servers:
        evidence = gather(SHORT, servers, tmp_path)
    verdict = judge(SHORT, evidence)
    print(report.as_text(evidence, verdict))
    assert not any(verdict.values()), f"the logs are in {tmp_path}"
