"""Reading one generation: a folder of `manifest.json`, `runner.py` and `kernel.bin`."""

from __future__ import annotations

import errno
import os
import re
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from autotune.manifests import abi
from autotune.manifests.container import Kernel
from autotune.manifests.encoding import decode_manifest
from autotune.manifests.errors import StoreError, Unreadable
from autotune.manifests.hashing import sha256
from autotune.manifests.schema import Manifest, Ranking
from autotune.manifests.trust import require_trusted

_FOLDER = re.compile(r"(\w{1,64})-([0-9a-f]{24})\.pgo\.([1-9][0-9]{0,17})", re.ASCII)
_NOT_A_FILE = {errno.ENOENT: "missing", errno.ELOOP: "a link", errno.EISDIR: "a folder"}


class Entry(NamedTuple):
    """A published generation, as far as its folder's name tells."""

    name: str
    key: str
    number: int

    @classmethod
    def parse(cls, folder: str) -> Entry | None:
        match = _FOLDER.fullmatch(folder)
        return cls(match[1], match[2], int(match[3])) if match else None

    @property
    def folder(self) -> str:
        return f"{self.name}-{self.key}.pgo.{self.number}"


def folder_name(name: str) -> str:
    """A function's name, made safe for a path."""
    return re.sub(r"\W+", "_", name, flags=re.ASCII).strip("_")[:64] or "function"


@dataclass(frozen=True)
class Generation:
    """A generation whose every file has been checked. `kernel` holds the very bytes that were hashed."""

    path: Path
    manifest: Manifest
    kernel: Kernel

    @property
    def ranking(self) -> Ranking:
        if self.manifest.ranking is None:
            raise StoreError("it has no ranking")
        return self.manifest.ranking

    @classmethod
    def open(cls, path: Path, *, trusted: bool = True) -> Generation:
        """Check the protocol, the kernel ABI, the generation number, each hash and, if asked, the owner."""
        manifest = read_manifest(path, trusted=trusted)
        files = {}
        for name, info in manifest.files.items():
            files[name] = data = read_file(path / name, abi.MAX_KERNEL_BYTES, trusted=trusted)
            if len(data) != info.size:
                raise StoreError(f"{name} has {len(data)} bytes, and the manifest says {info.size}")
            if sha256(data) != info.sha256:
                raise StoreError(f"{name} does not match its SHA-256")
        return cls(path, manifest, Kernel.unpack(files["kernel.bin"]))


def read_manifest(path: Path, *, trusted: bool = False) -> Manifest:
    """The manifest of the generation at `path`, without a look at the other files."""
    try:
        status = path.lstat()
    except OSError as error:
        raise Unreadable(f"it cannot be read: {error.strerror}") from None
    if not stat.S_ISDIR(status.st_mode):
        raise StoreError("it is a link or a file, not a folder")
    if trusted:
        require_trusted(status, "it")
    manifest = decode_manifest(read_file(path / abi.MANIFEST_FILE, abi.MAX_MANIFEST_BYTES, trusted=trusted))
    if len(manifest.files) != 2:
        raise StoreError(f"its manifest does not list both {abi.RUNNER_FILE} and {abi.KERNEL_FILE}")
    if entry := Entry.parse(path.name):
        if (entry.key, entry.number) != (manifest.key.id, manifest.generation):
            raise StoreError(f"its manifest is of generation {manifest.generation} of key {manifest.key.id}")
        if manifest.ranking is None:
            raise StoreError("it has no ranking")
    return manifest


def read_file(path: Path, limit: int, *, trusted: bool = False) -> bytes:
    """A plain file's bytes. Links are not followed, and a pipe does not block."""
    try:
        with open(path, "rb", opener=lambda p, f: os.open(p, f | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            status = os.fstat(file.fileno())
            if not stat.S_ISREG(status.st_mode):
                raise StoreError(f"{path.name} is not a plain file")
            if status.st_size > limit:
                raise StoreError(f"{path.name} is over its limit of {limit // abi.MIB} MiB")
            if trusted:
                require_trusted(status, path.name)
            return file.read(status.st_size)
    except OSError as error:
        if problem := _NOT_A_FILE.get(error.errno or 0):
            raise StoreError(f"{path.name} is {problem}") from None
        raise Unreadable(f"{path.name} cannot be read: {error.strerror}") from None
