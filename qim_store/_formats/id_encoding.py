"""Ids that are a str or a UUID, and the conversation ids made of them.

An id's *name* is its bytes: UTF-8, or a UUID's sixteen. Each conversation id has exactly one
encoding, in lower case, so that a database that ignores case still tells two of them apart.
"""

import re
import reprlib
from binascii import a2b_qp
from collections.abc import Callable
from functools import lru_cache
from uuid import UUID

from qim_store._base import checks
from qim_store._base.constants import NAME_MAX_BYTES
from qim_store._base.errors import InvalidArgument
from qim_store._base.id_types import Id

ID_TYPES: dict[type, str] = {int: "an int", str: "a str", UUID: "a UUID"}

_CACHED = 16_384
_LETTERS: dict[type, str] = {str: "s", UUID: "u"}
_EXAMPLES: dict[type, str] = {
    int: "d_1_2 or g_7",
    str: "ds_ann_bob or gs_ops",
    UUID: "du_HEX_HEX or gu_HEX, with each UUID's 32 digits",
}
_ESCAPES = [chr(n) if re.match("[a-z0-9]", chr(n)) else f"-{n:02x}" for n in range(256)]
_has_needless_escape = re.compile("-(?:3[0-9]|6[1-9a-f]|7[0-9a])").search
_PLAIN = f"[a-z0-9]{{0,{NAME_MAX_BYTES}}}"
_FORMS: dict[type, Callable[[str], re.Match[str] | None]] = {
    id_type: re.compile(f"d{letter}_({part})_({part})|g{letter}_({part})").fullmatch
    for id_type, letter, part in (
        (int, "", "[0-9]{1,19}"),
        (str, "s", f"(?=[^_]){_PLAIN}(?:-[0-9a-f]{{2}}{_PLAIN}){{0,{NAME_MAX_BYTES}}}"),
        (UUID, "u", "[0-9a-f]{32}"),
    )
}


def type_of(value: object) -> type | None:
    return next((id_type for id_type in ID_TYPES if isinstance(value, id_type)), None)


def name_of(id_type: type, label: str, value: object) -> bytes:
    if id_type is str and isinstance(value, str):
        return checks.short_bytes(label, checks.utf8(label, str.__str__(value)))
    if id_type is UUID and isinstance(value, UUID):
        return value.bytes
    raise checks.wrong_id(label, id_type, value)


def id_of(id_type: type, name: bytes) -> Id:
    return name.decode() if id_type is str else UUID(bytes=name)


def conversation_text(value: object) -> str:
    if not isinstance(value, str):
        expected = "the result of qim_store.direct() or qim_store.group()"
        raise checks.wrong_type("conversation", expected, value)
    return str.__str__(value)  # a subclass may not hash


@lru_cache(maxsize=_CACHED)
def encode(id_type: type, *names: bytes) -> str:
    """The conversation id of a group, from its one name, or of a direct chat, from two."""
    parts = (
        "".join(map(_ESCAPES.__getitem__, name)) if id_type is str else name.hex()
        for name in sorted(names)
    )
    return "_".join((("g" if len(names) == 1 else "d") + _LETTERS[id_type], *parts))


def decode(id_type: type, conversation: str) -> tuple[bytes, ...]:
    """The names that `encode` was given, ascending."""
    if match := _FORMS[id_type](conversation):
        low, high, group = match.groups()
        to_name = _unescaped if id_type is str else bytes.fromhex
        names = (to_name(group),) if group else (to_name(low), to_name(high))
        is_valid = id_type is UUID or "-" not in conversation or _is_text(conversation, names)
        fits = len(names[0]) <= NAME_MAX_BYTES and len(names[-1]) <= NAME_MAX_BYTES
        if is_valid and fits and names[0] <= names[-1]:
            return names
    raise wrong_conversation(id_type, conversation)


def wrong_conversation(id_type: type, conversation: str) -> InvalidArgument:
    shown = reprlib.repr(conversation)
    fix = f"write one like {_EXAMPLES[id_type]}, as qim_store.direct() and qim_store.group() do"
    for other, matches in _FORMS.items():
        if other is not id_type and matches(conversation):
            return InvalidArgument(
                f"the conversation {shown} is made of {other.__name__} ids, and this store has "
                f"ids={id_type.__name__}; {fix}"
            )
    return InvalidArgument(f"{shown} is not a conversation id; {fix}")


def _is_text(conversation: str, names: tuple[bytes, ...]) -> bool:
    """Whether the names are UTF-8, and only what must be escaped in them is."""
    joined = b"_".join(names)
    is_utf8 = joined.isascii() or joined.decode(errors="ignore").encode() == joined
    return is_utf8 and not _has_needless_escape(conversation)


def _unescaped(part: str) -> bytes:
    return a2b_qp(part.replace("-", "="))  # quoted-printable has the same escapes
