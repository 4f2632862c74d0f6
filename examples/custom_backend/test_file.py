"""What the conformance suite can't know about: the file itself."""

import pytest

import qim_store


def open_in(path):
    return qim_store.open_blocking(f"lsm://{path}/main", messages=f"sqlite://{path}/messages.db")


def test_a_second_user_of_the_file_is_refused(tmp_path):
    with open_in(tmp_path), pytest.raises(qim_store.StoreLocked, match=r"messages\.db"):
        qim_store.open_blocking("memory://", messages=f"sqlite://{tmp_path}/messages.db")


def test_a_file_of_another_kind_is_refused(tmp_path):
    (tmp_path / "messages.db").write_text("not a database" * 100)
    with pytest.raises(qim_store.CorruptEntry):
        open_in(tmp_path)


def test_a_purge_takes_recalled_text_out_of_the_files(tmp_path):
    def stored():
        return any(b"a secret" in file.read_bytes() for file in tmp_path.glob("messages.db*"))

    with open_in(tmp_path) as im:
        ack = im.send(1, qim_store.direct(1, 2), "a secret")
        assert stored()
        im.recall(1, ack.conversation_id, ack.conversation_seq)
        im.purge()
        assert not stored()
