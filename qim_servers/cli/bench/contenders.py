"""Who takes part. Whatever would stop the run is found here, before anything is measured."""

import asyncio
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import qim_store
from qim_servers.cli.bench import scratch
from qim_servers.cli.bench.catalog import ENGINES, WORKLOADS, engine_of
from qim_servers.cli.failures import CommandError
from qim_store.contracts import StoreUrl

_DURABILITY = {
    qim_store.Durability.MEMORY: "none: lost when the handle closes",
    qim_store.Durability.VOLATILE: "none: lost if the server fails",
    qim_store.Durability.BUFFERED: "synced about every second, after the acknowledgement",
    qim_store.Durability.SYNCED: "synced before every acknowledgement",
}


class Contender(NamedTuple):
    name: str  # safe to show
    durability: str
    url: StoreUrl | None = None  # None for a peer
    home: Path | None = None

    @contextmanager
    def scratch(self) -> Iterator[scratch.Scratch]:
        if self.url is None:
            with scratch.directory(self.home) as path:
                yield scratch.Scratch(None, path)
        else:
            with scratch.store(self.url) as made:
                yield made


def require(*modules: str) -> None:
    if missing := [module for module in modules if find_spec(module) is None]:
        raise CommandError(f"this needs {', '.join(missing)}: pip install 'qim-store[bench]'")


def stores(urls: Sequence[str]) -> list[Contender]:
    found: dict[str, Contender] = {}
    for url in map(StoreUrl.parse, urls):
        with scratch.store(url) as made:
            durability = asyncio.run(_durability(str(made.url)))
        # The options can be shown now: the store took them, and no scheme has a secret one.
        name = f"{url}{scratch.query(url)}"
        if name in found:
            name += f" #{len(found) + 1}"
        found[name] = Contender(name, durability, url, scratch.home(url))
    return list(found.values())


def peers(
    workloads: Sequence[str], home: Path | None, only: Sequence[str] | None = None
) -> tuple[list[Contender], list[str]]:
    """The peers of these workloads, and a note on any that can't run here."""
    names = list(dict.fromkeys(peer for name in workloads for peer in WORKLOADS[name].peers))
    if strangers := [name for name in only or () if name not in names]:
        raise CommandError(f"{strangers[0]!r} is no peer here; these have {', '.join(names)}")
    names = [name for name in names if not only or name in only]
    notes = []
    if "redis" in map(engine_of, names) and shutil.which("redis-server") is None:
        names = [name for name in names if engine_of(name) != "redis"]
        notes.append("Redis is left out: there is no redis-server on PATH.")
    engines = dict.fromkeys(map(engine_of, names))
    require(*(ENGINES[engine].module for engine in engines))
    if "redis" in engines:
        require("hiredis")  # redis-py would fall back on a far slower parser
    with scratch.directory(home):
        pass
    return [Contender(n, ENGINES[engine_of(n)].durability, home=home) for n in names], notes


async def _durability(url: str) -> str:
    async with qim_store.open_mailbox_store(url) as store:
        durability = store.backend.durability
    return _DURABILITY.get(durability, str(durability))
