"""CUPTI's activity records, which hold the card's own times for all that ran on it."""

from __future__ import annotations

import ctypes
import struct
from ctypes import POINTER, byref, c_size_t, c_uint32, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

MISSING = "CUPTI, which times a GPU, is not among JAX's CUDA packages; run: pip install 'jax[cuda]'"

# From cupti_activity.h. The records of all three kinds start with the kind, and have these times.
KINDS = {"MEMCPY": 1, "MEMSET": 2, "CONCURRENT_KERNEL": 10}
RECORD = struct.Struct("=I12xQQ")
_NO_MORE_RECORDS, _FLUSH_FORCED = 12, 1
_BUFFER_BYTES = 4 << 20

_REQUEST = ctypes.CFUNCTYPE(None, POINTER(c_void_p), POINTER(c_size_t), POINTER(c_size_t))
_COMPLETE = ctypes.CFUNCTYPE(None, c_void_p, c_uint32, c_void_p, c_size_t, c_size_t)


class CuptiError(Exception):
    """A time cannot be trusted."""


class Record(NamedTuple):
    is_kernel: bool
    nanoseconds: int


def find() -> Path | None:
    """The library that was installed for the CUDA version of JAX's plugin."""
    installed = {package.name.lower().replace("_", "-"): package for package in metadata.distributions()}
    versions = [name.removeprefix("jax-cuda").removesuffix("-plugin") for name in installed]
    wanted = {f"libcupti.so.{version}" for version in versions if version.isdecimal()}
    files = (file for name, package in installed.items() if "cupti" in name for file in package.files or ())
    return max(
        (Path(file.locate()) for file in files if file.name in wanted), key=lambda p: p.name, default=None
    )


class Activity:
    """Records from now on. There can be one in a process."""

    def __init__(self, library: str) -> None:
        self._library: Any = ctypes.CDLL(library)
        self._lent: dict[int, Any] = {}
        self._spare: list[Any] = []
        self._filled: list[tuple[int, int]] = []
        self._callbacks = _REQUEST(self._lend), _COMPLETE(self._return)
        self._call("cuptiActivityRegisterCallbacks", *self._callbacks)
        for kind in KINDS.values():
            self._call("cuptiActivityEnable", kind)

    def take(self) -> list[Record]:
        """All records since the last time. The card must be idle."""
        self._call("cuptiActivityFlushAll", _FLUSH_FORCED)
        records, dropped = [], c_size_t()
        while self._filled:
            address, size = self._filled.pop()
            records += self._read(address, size)
            self._spare.append(self._lent.pop(address))
        self._call("cuptiActivityGetNumDroppedRecords", None, 0, byref(dropped))
        if dropped.value:
            raise CuptiError(f"CUPTI dropped {dropped.value} records")
        return records

    def _read(self, address: int, size: int) -> list[Record]:
        records, record = [], c_void_p()
        arguments = c_void_p(address), c_size_t(size), byref(record)
        while size and self._call("cuptiActivityGetNextRecord", *arguments, end=_NO_MORE_RECORDS):
            kind, start, end = RECORD.unpack(ctypes.string_at(record, RECORD.size))
            if kind in KINDS.values():
                if not 0 < start <= end:
                    raise CuptiError("CUPTI gave a record without its times")
                records.append(Record(kind == KINDS["CONCURRENT_KERNEL"], end - start))
        return records

    def _lend(self, address: Any, size: Any, most_records: Any) -> None:
        buffer = self._spare.pop() if self._spare else (ctypes.c_uint64 * (_BUFFER_BYTES // 8))()
        address[0], size[0], most_records[0] = ctypes.addressof(buffer), _BUFFER_BYTES, 0
        self._lent[address[0]] = buffer

    def _return(self, _context: int, _stream: int, address: int, _size: int, valid: int) -> None:
        self._filled.append((address, valid))

    def _call(self, function: str, *args: Any, end: int = 0) -> bool:
        """False if the status is `end`."""
        if (status := self._library[function](*args)) not in (0, end):
            raise CuptiError(f"{function} failed with status {status}")
        return status == 0
