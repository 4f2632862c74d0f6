"""Conversation ids made of a str or a UUID."""

import re
from uuid import UUID

import pytest

from qim_store import InvalidArgument, direct, group
from qim_store._formats import id_encoding

ONE = UUID(int=1)


def test_the_spelling_is_fixed():
    assert direct("bob", "Al_é") == "ds_-41l-5f-c3-a9_bob"
    assert group("team1") == "gs_team1"
    assert direct(UUID(int=255), ONE) == f"du_{1:032x}_{255:032x}"
    assert group(ONE) == f"gu_{1:032x}"


def test_any_two_names_come_back():
    odd = [*map(chr, range(300)), "-2d", "a_b", "\U0001f600" * 50, "\0" * 200]
    for a, b in zip(odd, reversed(odd), strict=True):
        assert direct(a, b) == direct(b, a)
        assert re.fullmatch("[a-z0-9_-]+", direct(a, b))
        assert id_encoding.decode(str, direct(a, b)) == tuple(sorted([a.encode(), b.encode()]))


def test_look_alikes_differ_even_without_case():
    alike = [1, "1", ONE, str(ONE), ONE.hex, "a", "A", "a ", "-41", "\u00e9", "e\u0301"]
    made = [*map(group, alike), *map(direct, alike, alike), direct("a_b", "c"), direct("a", "b_c")]
    assert len({own.lower() for own in made}) == len(made)


@pytest.mark.parametrize(
    "text",
    ["ds_b_a", "gs_-61", "gs_A", "gs_-4A", "gs_", "gs_a\n", "gs_-ff", "ds_a", "gs_" + "a" * 201],
    ids=range(9),
)
def test_no_other_spelling_is_taken(text):
    with pytest.raises(InvalidArgument, match="not a conversation id"):
        id_encoding.decode(str, text)


@pytest.mark.parametrize("form", ["gs_{}", "ds_{}_z", "ds_-00_{}"])
def test_the_limit_on_a_name_counts_its_escaped_bytes(form):
    assert b"a_" * 100 in id_encoding.decode(str, form.format("a-5f" * 100))
    with pytest.raises(InvalidArgument, match="not a conversation id"):
        id_encoding.decode(str, form.format("a-5f" * 100 + "a"))


def test_bad_and_mixed_ids_are_refused():
    assert group("é" * 100)
    for bad in ("", "é" * 100 + "a", "\ud800", b"a", None, True):
        for make in (group, lambda own: direct(own, own)):
            with pytest.raises(InvalidArgument):
                make(bad)
    for pair in ((1, "1"), ("1", 1), (ONE, str(ONE)), (1, ONE)):
        with pytest.raises(InvalidArgument, match="give both"):
            direct(*pair)
