"""A store in several parts, and a handle on several loops."""

import asyncio
import os

import pytest

import qim_store
from qim_store import ConfigError


@pytest.fixture(autouse=True)
def _in_a_fresh_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("option", ["log", "messages"])
@pytest.mark.parametrize("part", ["memory://", "lsm://part?bogus=1", "unknown://part"])
def test_a_bad_part_creates_nothing(option, part):
    with pytest.raises(ConfigError):
        qim_store.open_blocking("lsm://main", **{option: part})
    assert os.listdir() == []


@pytest.mark.parametrize("option", ["log", "messages"])
def test_a_mistyped_part_is_not_created(option):
    qim_store.open_blocking("lsm://main", **{option: "lsm://part"}).close()
    with pytest.raises(ConfigError, match=f"another {option}="):
        qim_store.open_blocking("lsm://main", **{option: "lsm://prat"})
    assert sorted(os.listdir()) == ["main", "part"]
    qim_store.open_blocking("lsm://main", **{option: "lsm://part"}).close()


@pytest.mark.parametrize("option", ["log", "messages"])
def test_a_part_that_is_missing_or_surplus_is_called_so(option):
    qim_store.open_blocking("lsm://main", **{option: "lsm://part"}).close()
    with pytest.raises(ConfigError, match=f"separate {option}=, which is missing"):
        qim_store.open_blocking("lsm://main")
    qim_store.open_blocking("lsm://whole").close()
    for part in "lsm://part", "lsm://nothing":
        with pytest.raises(ConfigError, match=f"no separate {option}=; leave it out"):
            qim_store.open_blocking("lsm://whole", **{option: part})


@pytest.mark.parametrize("option", ["log", "messages"])
def test_a_part_with_other_shards_is_called_another_stores(option):
    qim_store.open_blocking("lsm://main", shards=2, **{option: "lsm://part"}).close()
    with pytest.raises(ConfigError, match=f"{option}= belongs to another store: it has 2 shards"):
        qim_store.open_blocking("lsm://new", **{option: "lsm://part"})


def test_a_handle_whose_loop_has_ended_can_still_be_closed():
    async def open_it():
        return await qim_store.open("lsm://main")

    asyncio.run(asyncio.run(open_it()).close())
    qim_store.open_blocking("lsm://main").close()
