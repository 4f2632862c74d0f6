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


def test_a_handle_whose_loop_has_ended_can_still_be_closed():
    async def open_it():
        return await qim_store.open("lsm://main")

    asyncio.run(asyncio.run(open_it()).close())
    qim_store.open_blocking("lsm://main").close()
