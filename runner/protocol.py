"""The binary stream in which the runner's results, its job, and an unfinished run's journal are kept.

    header   "ATRS", version (u16), request id (16 bytes)
    record   kind (u8), length (u32), checksum (u32), payload
    end      a record of kind 0 whose payload is the number of records before it (u32)

Integers are little-endian. A checksum is the CRC-32 of the header and of every record's kind, length and
payload so far, so records cannot be lost, repeated or reordered either. Payloads are JSON, except a
blob's, which is its name, a zero byte and its data.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Callable, Iterator

from autotune.manifests import abi
from autotune.runner.records import Ask, Attempt, Blob, Job, Outcome, Progress, Record, Trial

MAGIC = b"ATRS"
VERSION = abi.RUNNER_ABI
MAX_BYTES = abi.MAX_RESULT_BYTES
RESULT_FILE = "result.bin"

_HEADER = struct.Struct("<4sH16s")
_LABEL = struct.Struct("<BI")
_U32 = struct.Struct("<I")
_END = 0
_KINDS: dict[int, type[Record]] = {1: Attempt, 2: Trial, 3: Progress, 4: Outcome, 5: Blob, 6: Job, 7: Ask}
_CODES = {kind: code for code, kind in _KINDS.items()}


class ProtocolError(Exception):
    """A stream is not what a `Writer` writes for this request."""


class Writer:
    """Hands each record to `write` in one piece."""

    def __init__(self, write: Callable[[bytes], object], request: bytes) -> None:
        header = _HEADER.pack(MAGIC, VERSION, request)
        write(header)
        self.size = len(header)
        self._write, self._checksum, self._count = write, zlib.crc32(header), 0

    def add(self, record: Record) -> None:
        if isinstance(record, Blob):
            payload = record.name.encode() + b"\0" + record.data
        else:
            payload = record.model_dump_json(exclude_defaults=True).encode()
        self._frame(_CODES[type(record)], payload)

    def end(self) -> None:
        self._frame(_END, _U32.pack(self._count))

    def _frame(self, code: int, payload: bytes) -> None:
        label = _LABEL.pack(code, len(payload))
        self._checksum = zlib.crc32(payload, zlib.crc32(label, self._checksum))
        frame = label + _U32.pack(self._checksum) + payload
        self._write(frame)
        self.size += len(frame)
        self._count += 1


class Reader:
    """Parses a stream while it grows. `ended` says whether it is complete."""

    def __init__(self, request: bytes, limit: float = MAX_BYTES) -> None:
        self.ended = False
        self._request, self._limit = request, limit
        self._buffer = bytearray()
        self._checksum: int | None = None
        self._size = self._count = 0

    def feed(self, data: bytes) -> Iterator[Record]:
        """The records that `data` completes. Raises `ProtocolError` on reaching damage."""
        self._size += len(data)
        self._within_limit(self._size)
        self._buffer += data
        if self._checksum is None:
            if len(self._buffer) < _HEADER.size:
                return
            self._checksum = self._header()
        start = _LABEL.size + _U32.size
        while not self.ended and len(self._buffer) >= start:
            code, length = _LABEL.unpack_from(self._buffer)
            self._within_limit(length)
            if len(self._buffer) < start + length:
                return
            head, payload = self._take(start), self._take(length)
            self._checksum = zlib.crc32(payload, zlib.crc32(head[: _LABEL.size], self._checksum))
            if head[_LABEL.size :] != _U32.pack(self._checksum):
                raise ProtocolError(f"record {self._count} fails its checksum")
            if code != _END:
                yield self._decode(code, payload)
                self._count += 1
            elif payload == _U32.pack(self._count):
                self.ended = True
            else:
                raise ProtocolError(f"its end record does not count the {self._count} records before it")
        if self.ended and self._buffer:
            raise ProtocolError("it goes on after its end record")

    def _header(self) -> int:
        header = self._take(_HEADER.size)
        magic, version, request = _HEADER.unpack(header)
        if magic != MAGIC:
            raise ProtocolError("it does not start with the magic bytes")
        if version != VERSION:
            raise ProtocolError(f"it has version {version}, not {VERSION}")
        if request != self._request:
            raise ProtocolError("it answers another request")
        return zlib.crc32(header)

    def _decode(self, code: int, payload: bytes) -> Record:
        if code not in _KINDS:
            raise ProtocolError(f"record {self._count} is of the unknown kind {code}")
        try:
            if _KINDS[code] is Blob:
                name, data = payload.split(b"\0", 1)
                return Blob(name=name.decode(), data=data)
            return _KINDS[code].model_validate_json(payload)
        except ValueError as error:
            raise ProtocolError(
                f"record {self._count} is not a valid {_KINDS[code].__name__.lower()}"
            ) from error

    def _take(self, count: int) -> bytes:
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    def _within_limit(self, size: int) -> None:
        if size > self._limit:
            raise ProtocolError(f"it is over the limit of {self._limit / 2**20:g} MiB")
