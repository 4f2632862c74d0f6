"""What a disk holds, synced and not, and what a power cut may leave of it.

Everything is immutable, so an image of a whole disk costs one tuple. The model assumes that:
- a torn write never damages bytes outside the range that was written;
- a rename is atomic;
- after a failed sync of a directory, a later one that succeeds covers the same names.
"""

from enum import Enum, auto
from typing import NamedTuple

SECTOR = 512
ROOT = 0


class Fate(Enum):
    PENDING = auto()
    SYNCED = auto()
    ABANDONED = auto()  # its sync failed, so the kernel calls it clean and never tries again


class Write(NamedTuple):
    offset: int
    data: bytes | None  # None empties the file
    fate: Fate = Fate.PENDING


class Content(NamedTuple):
    cached: bytes = b""
    stable: bytes = b""
    writes: tuple[Write, ...] = ()  # what leads from `stable` to `cached`

    def written(self, offset, data):
        cached = self.cached[:offset].ljust(offset, b"\0") + data
        cached += self.cached[len(cached) :]
        return Content(cached, self.stable, (*self.writes, Write(offset, data)))

    def emptied(self):
        return Content(b"", self.stable, (*self.writes, Write(0, None)))

    def synced(self):
        if any(write.fate is Fate.ABANDONED for write in self.writes):
            return self._settled(Fate.SYNCED)
        return Content(self.cached, self.cached)

    def failed_to_sync(self):
        return self._settled(Fate.ABANDONED)

    def after_cut(self, rng, odds):
        if not self.writes:
            return self
        data, least = bytearray(self.stable), len(self.stable)
        for offset, new, fate in self.writes:
            if new is None:
                if fate is Fate.SYNCED or rng.random() < odds:
                    data, least = bytearray(), 0
                continue
            end = offset + len(new)
            data += bytes(max(0, end - len(data)))
            if fate is Fate.SYNCED:
                data[offset:end], least = new, max(least, end)
            else:
                _tear(data, offset, new, rng, odds)
        if rng.random() >= odds:
            del data[rng.choice((least, rng.randint(least, len(data)))) :]
        return Content(bytes(data), bytes(data))

    def _settled(self, fate):
        writes = (w._replace(fate=fate) if w.fate is Fate.PENDING else w for w in self.writes)
        return self._replace(writes=tuple(writes))


def _tear(data, offset, new, rng, odds):
    end = offset + len(new)
    for sector in range(offset - offset % SECTOR, end, SECTOR):
        low, high = max(sector, offset), min(sector + SECTOR, end)
        if rng.random() < odds:
            data[low:high] = new[low - offset : high - offset]
        elif (harm := rng.choice(("dropped", "zeroed", "scrambled"))) != "dropped":
            data[low:high] = bytes(high - low) if harm == "zeroed" else rng.randbytes(high - low)


class Move(NamedTuple):
    """A creation has no source, and a removal no target."""

    node: int
    source: str | None
    target: str | None

    def apply(self, names):
        if names.get(self.source) == self.node:
            del names[self.source]
        if self.target is not None:
            names[self.target] = self.node


class Listing(NamedTuple):
    cached: dict[str, int]
    stable: dict[str, int]
    moves: tuple[Move, ...] = ()

    def moved(self, move):
        move.apply(names := dict(self.cached))
        return Listing(names, self.stable, (*self.moves, move))

    def synced(self):
        return Listing(self.cached, self.cached)

    def names_after_cut(self, rng, odds):
        names = dict(self.stable)
        for move in self.moves:
            if rng.random() < odds:
                move.apply(names)
        return names


BLANK = (Listing({}, {}),)


def power_cut(image, rng, *, data_odds=None, name_odds=None):
    """The odds are those of each unsynced sector, and of each unsynced move, being kept."""
    # Even odds alone would hardly ever keep, or lose, the whole of a long write.
    if data_odds is None:
        data_odds = rng.choice((0, 0.5, 0.5, 0.9, 1))
    if name_odds is None:
        name_odds = rng.choice((0, 0.5, 0.5, 0.5, 0.8, 1))
    nodes = []

    def survive(node):
        number = len(nodes)
        if isinstance(node, Content):
            nodes.append(node.after_cut(rng, data_odds))
        else:
            nodes.append(None)
            kept = node.names_after_cut(rng, name_odds)
            names = {name: survive(image[child]) for name, child in kept.items()}
            nodes[number] = Listing(names, names)
        return number

    survive(image[ROOT])
    return tuple(nodes)


def files_of(image, number=ROOT, path=""):
    """Each file's path, and the bytes that a reader would get."""
    node = image[number]
    if isinstance(node, Content):
        return {path: node.cached}
    files = {}
    for name, child in node.cached.items():
        files |= files_of(image, child, f"{path}/{name}")
    return files


def image_of(files):
    """A wholly synced disk that holds these files."""
    nodes = [Listing(root := {}, root)]
    for path, data in files.items():
        *folders, name = path.split("/")[1:]
        names = root
        for folder in folders:
            if folder not in names:
                names[folder] = len(nodes)
                nodes.append(Listing(inner := {}, inner))
            names = nodes[names[folder]].cached
        names[name] = len(nodes)
        nodes.append(Content(data, data))
    return tuple(nodes)
