import gzip
import json
import re
from pathlib import Path

import pytest

from qim_servers._cli import main
from qim_store._transfer.lines import BadLine
from qim_store._transfer.staging import staged

DOCS = (Path(__file__).parents[2] / "docs/export.md").read_text()
EXAMPLE = re.findall(r"```jsonl\n(.*?)```", DOCS, re.DOTALL)[0]


def test_the_example_goes_in_and_out(tmp_path, capsys):
    file, out, store = tmp_path / "in.jsonl", tmp_path / "out.gz", f"lsm://{tmp_path}/store"
    assert main(["export", store, str(out)]) == 2
    assert not list(tmp_path.iterdir())
    for encoding, added in ("utf-8-sig", 3), ("utf-16", 0):
        file.write_text(EXAMPLE.replace("\n", "\r\n\r\n"), encoding)
        assert main(["import", store, str(file), "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["messages"] == added
    assert main(["audit", store, "--grace-secs", "0"]) == 0
    assert main(["export", store, str(out), "--conversation", "gs_ops"]) == 0
    assert out.stat().st_mode & 0o777 == 0o600
    assert main(["import", store, str(out), "--tenant", "4"]) == 0
    assert "Messages: 2" in capsys.readouterr().out
    file.write_bytes(b"".join(gzip.decompress(out.read_bytes()).splitlines(True)[:-1]))
    assert main(["import", f"lsm://{tmp_path}/new", str(file)]) == 2
    assert "no end record" in capsys.readouterr().err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"version": 1', '"version": 2, "more": 1', "line 1: .*upgrade"),
        ('"version": 1', '"version": "1"', "line 1: Expected `int`"),
        ('"ops", "members"', '"Ops", "members"', "line 4: no group record .*'ops'"),
        ('"ids": "str"', '"ids": "uuid"', "line 2: .*a UUID"),
        ('"text": "Hi"', '"txt": "Hi"', "line 2: .*txt"),
        ("00Z", "00", "line 2: .*time zone"),
        ('"type": "group"', '"type": "room"', "line 3: .*room"),
        ("1500000000", "1500000000000", "line 4: .*Unix seconds"),
        ('"id": "m1"', '"seq": 4', "line 5: .*to all, or to none"),
        ('["cy"]', '["cy"', "line 5: .*JSON"),
        ("1500000030", "1500000090", "line 6: sender cy is not in the group"),
        ("reply_to_id", "id", "line 6: .*same seq, id"),
    ],
)
def test_a_bad_record_is_named(old, new, error):
    numbered = enumerate(EXAMPLE.replace(old, new).splitlines(), 1)
    with pytest.raises(BadLine, match=error), staged(numbered, 1_800_000_000_000):
        pass


@pytest.mark.parametrize(
    ("old", "new", "error"),
    [
        ('"Hi"', '"Hi", "metadata": {"a": [MANY{}]}', "line 2: .*too many values"),
        ('"version": 1', '"more": [MANY{}], "version": 1', "line 1: .*too many values"),
        ("Hi", r"\ud83d", "line 2: .*lone surrogate"),
        ("Hi", r"\ude00 and more", "line 2: .*lone surrogate"),
        ('Hi"', r"\\ud83d \ud83d\ude00", "line 2: .*one whole JSON object"),
    ],
)
def test_a_line_that_is_not_decoded_says_why(old, new, error):
    test_a_bad_record_is_named(old, new.replace("MANY", "{}," * 400_000), error)
