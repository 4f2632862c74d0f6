"""The write-ahead log: one frame for each group commit.

A frame is a magic that holds the format version (4 bytes), the header's CRC32C (4), the body's
length (8), the number of the next log or 0 (8), the body's CRC32C (4), then the body. The first
checksum covers the two numbers, and also the store, the file and the offset, so no frame is valid
anywhere else. The second carries on from the first.

A frame is written only after the one before it is synced. So only the last can be torn, and a
bad frame with a good one anywhere after it is damage. The first frame is empty, and is synced
before anything names the file, so a log that was emptied or swapped is damage too.

A sync that changes a file's size also waits for the file system's journal. So a busy store writes
over a log that it has finished with, and a new file is filled with zeros ahead of its frames.
"""

import struct
from collections.abc import Iterator, Sequence

from qim_store._model.constants import KIB
from qim_store._native import ffi, lib
from qim_store.lsm._directory import Directory, wal_name

_MAGIC = b"QWL\x01"
_HEADER = struct.Struct("<4sIQQI")
_COVERED = struct.Struct("<QQQQQ")
_SMALL_FRAME_BYTES = 128 * KIB
_ZERO_FILL_FRAMES = 32
_ZERO_FILL_MIN_BYTES = 256 * KIB


def _header_checksum(salt: int, number: int, offset: int, length: int, next_wal: int) -> int:
    covered = _COVERED.pack(salt, number, offset, length, next_wal)
    return int(lib.qim_crc32c(0, covered, len(covered)))


def _body_checksum(header_crc: int, body: bytes | memoryview) -> int:
    return int(lib.qim_crc32c(header_crc, ffi.from_buffer(body), len(body)))


class WalWriter:
    """Its methods block, and one thread calls them. After a failure it must not be used again."""

    def __init__(self, directory: Directory, salt: int, number: int) -> None:
        self._directory = directory
        self._salt = salt
        self._log = _Log(directory, salt, number)

    def commit(self, ops: Sequence[bytes], next_wal: int, spare: int = 0) -> None:
        """Make a group durable. With `next_wal`, it is this file's last.

        The next file is made from the log numbered `spare`, unless that is 0.
        """
        if not next_wal:
            self._log.append(b"".join(ops), 0)
            return
        successor = _Log(self._directory, self._salt, next_wal, spare)
        try:
            self._directory.sync()  # or a crash could keep a frame that names a lost file
            self._log.append(b"".join(ops), next_wal)
        except BaseException:
            successor.file.close()
            raise
        finished, self._log = self._log, successor
        finished.file.close()

    def close(self) -> None:
        self._log.file.close()


class _Log:
    def __init__(self, directory: Directory, salt: int, number: int, spare: int = 0) -> None:
        name = wal_name(number)
        self.file = directory.reuse(wal_name(spare), name) if spare else directory.create(name)
        self._salt = salt
        self._number = number
        self._end = self._size = 0
        try:
            if spare:
                self._size = self.file.size()
            self.append(b"", 0)
        except BaseException:
            self.file.close()
            raise

    def append(self, body: bytes, next_wal: int) -> None:
        crc = _header_checksum(self._salt, self._number, self._end, len(body), next_wal)
        frame = _HEADER.pack(_MAGIC, crc, len(body), next_wal, _body_checksum(crc, body)) + body
        end = self._end + len(frame)
        if end > self._size and len(frame) < _SMALL_FRAME_BYTES and not next_wal:
            frame += bytes(min(end, max(_ZERO_FILL_MIN_BYTES, _ZERO_FILL_FRAMES * len(frame))))
        self.file.write_all(self._end, frame)
        self.file.sync()  # what every acknowledgement waits for
        self._size, self._end = max(self._size, self._end + len(frame)), end


class WalReader:
    def __init__(self, directory: Directory, salt: int, number: int) -> None:
        self._directory = directory
        self._salt = salt
        self._number = number
        data = directory.read(wal_name(number))
        # If the store is open elsewhere, the file may have been renamed and written over meanwhile.
        if data is None or not directory.exists(wal_name(number)):
            raise directory.damaged(wal_name(number), "is missing")
        self._data = data
        self.name = wal_name(number)
        self.next_wal = 0

    def groups(self) -> Iterator[memoryview]:
        """Each whole group, in order. Afterwards `next_wal` says where the log goes on."""
        if self._frame_at(0) is None:
            raise self._directory.damaged(self.name, "is damaged at byte 0, or is another file")
        offset = _HEADER.size
        while not self.next_wal and (frame := self._frame_at(offset)) is not None:
            body, self.next_wal = frame
            if 0 < self.next_wal <= self._number:  # following it could go round for ever
                raise self._directory.damaged(self.name, "leads back to an earlier log")
            offset += _HEADER.size + len(body)
            yield body
        if self._has_frame_from(offset):
            raise self._directory.damaged(self.name, f"is damaged at byte {offset}")

    def holds_a_group(self) -> bool:
        return self._has_frame_from(_HEADER.size)

    def _has_frame_from(self, offset: int) -> bool:
        while (offset := self._data.find(_MAGIC, offset)) >= 0:
            if self._frame_at(offset) is not None:
                return True
            offset += 1
        return False

    def _frame_at(self, offset: int) -> tuple[memoryview, int] | None:
        start = offset + _HEADER.size
        if start > len(self._data):
            return None
        magic, crc, length, next_wal, body_crc = _HEADER.unpack_from(self._data, offset)
        if magic != _MAGIC or length > len(self._data) - start:
            return None
        # The header goes first, or a torn message full of look-alikes would take hours to search.
        if crc != _header_checksum(self._salt, self._number, offset, length, next_wal):
            return None
        body = memoryview(self._data)[start : start + length]
        return (body, next_wal) if body_crc == _body_checksum(crc, body) else None
