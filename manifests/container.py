"""`kernel.bin`: named blobs, back to back.

    magic (8 bytes) | kernel ABI (u32) | count (u32)
    count times: name size (u16) | blob size (u32) | name | blob

Numbers are little-endian and names are UTF-8. The manifest holds the file's hash.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from autotune.manifests import abi
from autotune.manifests.errors import StoreError
from autotune.manifests.schema import Candidate

MAGIC = b"ATKERNEL"
MAX_BLOBS = 1 << 16
_HEADER = struct.Struct("<8sII")
_ENTRY = struct.Struct("<HI")
_OBJECT = "object/"
_CANDIDATES = "candidates"


@dataclass(frozen=True)
class Kernel:
    """The content of `kernel.bin`."""

    blobs: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def objects(self) -> dict[str, bytes]:
        """The object code of the solutions, by name."""
        return {name.removeprefix(_OBJECT): b for name, b in self.blobs.items() if name.startswith(_OBJECT)}

    @property
    def candidates(self) -> list[Candidate]:
        """All that the search tried. They live here because they would outgrow a manifest."""
        try:
            return TypeAdapter(list[Candidate]).validate_json(self.blobs.get(_CANDIDATES, b"[]"))
        except ValidationError as error:
            raise _malformed(f"its candidates are invalid: {error.errors()[0]['msg']}") from None

    def with_results(self, objects: Mapping[str, bytes], candidates: Iterable[Candidate] = ()) -> Kernel:
        listed = ",".join(candidate.model_dump_json(exclude_defaults=True) for candidate in candidates)
        named = {_OBJECT + name: code for name, code in objects.items()}
        return Kernel({**self.blobs, **named, _CANDIDATES: f"[{listed}]".encode()})

    def pack(self) -> bytes:
        names = [name.encode() for name in self.blobs]
        size = _HEADER.size + sum(map(len, [*names, *self.blobs.values()])) + _ENTRY.size * len(names)
        if size > abi.MAX_KERNEL_BYTES or len(names) > MAX_BLOBS:
            raise StoreError(f"{abi.KERNEL_FILE} would pass its limit of 128 MiB or {MAX_BLOBS} parts")
        parts = [_HEADER.pack(MAGIC, abi.KERNEL_ABI, len(names))]
        for name, blob in zip(names, self.blobs.values(), strict=True):
            parts += [_ENTRY.pack(len(name), len(blob)), name, blob]
        return b"".join(parts)

    @classmethod
    def unpack(cls, data: bytes) -> Kernel:
        try:
            magic, kernel_abi, count = _HEADER.unpack_from(data)
            if magic != MAGIC or kernel_abi != abi.KERNEL_ABI or count > MAX_BLOBS:
                raise _malformed("its header is wrong")
            blobs, offset = {}, _HEADER.size
            for _ in range(count):
                name_size, blob_size = _ENTRY.unpack_from(data, offset)
                start = offset + _ENTRY.size + name_size
                offset = start + blob_size
                blobs[data[start - name_size : start].decode()] = data[start:offset]
        except (struct.error, UnicodeDecodeError):
            raise _malformed("it is cut short, or its table is wrong") from None
        if offset != len(data) or len(blobs) != count:
            raise _malformed("its parts do not add up to the file")
        return cls(blobs)


def _malformed(why: str) -> StoreError:
    return StoreError(f"{abi.KERNEL_FILE} is malformed: {why}")
