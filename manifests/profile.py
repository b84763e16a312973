"""The recorded profile: which functions ran, on which signatures, and how often.

    <store>/profile/<process>.jsonl     a header line, then a line per function and signature
    <store>/profile/<sha256>.program    the exported program that a line names

Each process writes a file of its own, so none needs a lock. A line starts with its count, padded to a
fixed width and overwritten in place, so the file is up to date however the process ends.
"""

from __future__ import annotations

import json
import os
import secrets
import threading
import warnings
from pathlib import Path

from pydantic import Field, ValidationError

from autotune.manifests import abi
from autotune.manifests.errors import AutotuneWarning, StoreError, quote
from autotune.manifests.generation import read_file
from autotune.manifests.hashing import sha256
from autotune.manifests.schema import Count, Record
from autotune.manifests.trust import require_trusted

FOLDER = "profile"
VARIABLE = "AUTOTUNE_RECORD"  # names the store to record into
FORMAT = "autotune-profile"
VERSION = 1
MAX_FILE_BYTES = 16 * abi.MIB
_COUNT = b'{"count": %18d, '


class Recorded(Record):
    count: Count
    name: str
    signature: str
    digest: str  # of the canonical graph; lines with the same one are added up
    program: str = Field(pattern=r"^[0-9a-f]{64}$")  # SHA-256 of the program's file


class Recorder:
    """Writes this process's part of the profile. Raises OSError or StoreError."""

    def __init__(self, root: Path) -> None:
        self.folder = root / FOLDER
        self._lines: dict[str, Recorded] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Count from zero, in a new file. For a forked child, whose parent goes on with the old one."""
        self._lock = threading.Lock()
        self._descriptor, self._size = -1, 0
        self._places: dict[str, list[int]] = {}  # by digest: the line's offset and its count

    def add(self, name: str, signature: str, digest: str, program: bytes) -> None:
        """Keep a program, so that `count` can be called with its digest."""
        if digest in self._lines:
            return
        line = Recorded(count=0, name=name, signature=signature, digest=digest, program=sha256(program))
        prepare(self.folder.parent)
        partial = self.folder / f"{secrets.token_hex(8)}.partial"
        try:
            with open(_create(partial), "wb") as file:
                file.write(program)
            partial.replace(self.folder / f"{line.program}.program")
        finally:
            partial.unlink(missing_ok=True)
        self._lines[digest] = line

    def count(self, digest: str) -> None:
        with self._lock:
            place = self._places.get(digest) or self._append(digest)
            place[1] += 1
            os.pwrite(self._descriptor, _COUNT % place[1], place[0])

    def _append(self, digest: str) -> list[int]:
        if self._descriptor < 0:
            self._descriptor = _create(self.folder / f"{os.getpid()}-{secrets.token_hex(4)}.jsonl")
            self._write(json.dumps({"format": FORMAT, "version": VERSION}).encode())
        rest = json.dumps(self._lines[digest].model_dump(exclude={"count"})).encode()
        self._places[digest] = [self._write(_COUNT % 0 + rest[1:]), 0]
        return self._places[digest]

    def _write(self, line: bytes) -> int:
        offset = self._size
        if offset + len(line) >= MAX_FILE_BYTES:
            raise StoreError("this process's profile has reached its limit of 16 MiB")
        if os.pwrite(self._descriptor, line + b"\n", offset) <= len(line):
            raise StoreError("the disk is full")
        self._size += len(line) + 1
        return offset


def read(root: Path) -> list[Recorded]:
    """All processes' lines added up, hottest first. What is damaged is skipped with a warning."""
    merged: dict[str, Recorded] = {}
    for path in sorted((root / FOLDER).glob("*.jsonl")):
        for line in _read_lines(path):
            if known := merged.get(line.digest):
                line = known.model_copy(update={"count": known.count + line.count})
            merged[line.digest] = line
    return sorted(merged.values(), key=lambda line: (-line.count, line.name, line.signature))


def program_bytes(root: Path, recorded: Recorded) -> bytes:
    """The recorded program, checked as anything must be that will be run."""
    path = root / FOLDER / f"{recorded.program}.program"
    data = read_file(path, abi.MAX_KERNEL_BYTES, trusted=True)
    require_trusted(path.parent.stat(), f"the profile {path.parent}")
    if sha256(data) != recorded.program:
        raise StoreError(f"{path} does not match its SHA-256; run `autotune record --reset` again")
    return data


def prepare(root: Path, reset: bool = False) -> None:
    """Make sure that a profile can be written. `reset` deletes the earlier one."""
    folder = root / FOLDER
    try:
        root.mkdir(0o755, parents=True, exist_ok=True)
        folder.mkdir(0o755, exist_ok=True)
        if reset:
            for path in (*folder.glob("*.jsonl"), *folder.glob("*.program"), *folder.glob("*.partial")):
                path.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"{folder} cannot be written: {error.strerror}") from None
    if not os.access(folder, os.W_OK):
        raise StoreError(f"{folder} cannot be written: permission denied")


def _read_lines(path: Path) -> list[Recorded]:
    lines: list[Recorded] = []
    try:
        # What follows the last newline is still being written, or was cut short by the writer's death.
        texts = read_file(path, MAX_FILE_BYTES).split(b"\n")[:-1]
        if texts:
            _check_header(texts[0])
        for text in texts[1:]:
            lines.append(Recorded.model_validate_json(text))
    except StoreError as error:
        warnings.warn(f"Skipping {path}: {error}", AutotuneWarning, stacklevel=3)
    except ValidationError:
        warnings.warn(
            f"Skipping {path} from line {len(lines) + 2}: it is damaged", AutotuneWarning, stacklevel=3
        )
    return lines


def _check_header(text: bytes) -> None:
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise StoreError("it is not a profile")
    if header.get("version") != VERSION:
        raise StoreError(f"its version is {quote(header.get('version'))}, and this release reads {VERSION}")


def _create(path: Path) -> int:
    return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o644)
