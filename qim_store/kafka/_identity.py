"""What makes a log the same log: its cluster, its topics' ids and its partition count."""

import struct

from msgspec import Struct

from qim_store.kafka._names import Names

_MAGIC = b"kafka\x01"
_FIXED = struct.Struct(">6sI16s16s16s")


class Identity(Struct, frozen=True):
    cluster_id: str
    topic_ids: tuple[bytes, ...]  # in the order of `Names.topics`
    shards: int

    def pack(self) -> bytes:
        return _FIXED.pack(_MAGIC, self.shards, *self.topic_ids) + self.cluster_id.encode()

    def difference_from(self, packed: bytes, names: Names) -> str:
        """Why this is not the log that had that identity."""
        if len(packed) < _FIXED.size or not packed.startswith(_MAGIC):
            return "the log used before was not on Kafka"
        _, shards, *topic_ids = _FIXED.unpack_from(packed)
        cluster_id = packed[_FIXED.size :].decode(errors="replace")
        if cluster_id != self.cluster_id:
            return f"this is another cluster: its id is {self.cluster_id}, not {cluster_id}"
        pairs = zip(names.topics, topic_ids, self.topic_ids, strict=True)
        changed = [topic for topic, old, new in pairs if old != new]
        if len(changed) == len(topic_ids):
            return f"the topics {names.prefix}.* were recreated, or are another store's"
        if changed:
            return " and ".join(f"topic {topic} was deleted and recreated" for topic in changed)
        return f"topic {names.topic(0)} has {self.shards} partitions, but had {shards}"
