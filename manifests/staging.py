"""Writing a generation: build it in a hidden folder, sync it, and publish it by one rename."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from autotune.manifests import abi
from autotune.manifests.container import Kernel
from autotune.manifests.encoding import TooLarge, encode_manifest, require_runner_abis
from autotune.manifests.errors import StoreError
from autotune.manifests.generation import Entry, Generation, folder_name
from autotune.manifests.hashing import sha256
from autotune.manifests.retention import retire_old, scratch_path
from autotune.manifests.schema import FileInfo, Manifest, Ranking
from autotune.manifests.store import Store


class Staging:
    """A generation in the making. Whatever else is put in `path` is deleted before it is published."""

    def __init__(self, store: Store, path: Path, manifest: Manifest) -> None:
        self.store, self.path, self.manifest = store, path, manifest

    def validate(self) -> Generation:
        """Read back what was staged, checking the protocol, every ABI, the generation and each SHA-256."""
        staged = Generation.open(self.path)
        require_runner_abis(staged.manifest)
        if (staged.manifest.generation, staged.manifest.key) != (self.manifest.generation, self.manifest.key):
            raise StoreError("the staged manifest is of another generation")
        return staged

    def publish(self, ranking: Ranking, kernel: Kernel, **fields: object) -> Generation:
        """Add the results and any other `fields` of the manifest, publish, and retire older generations."""
        with _writing(self.store):
            self._update(ranking=ranking, created=time.time(), **fields)
            self._add(abi.KERNEL_FILE, kernel.pack())
            for name in set(os.listdir(self.path)) - {abi.MANIFEST_FILE, *self.manifest.files}:
                extra = self.path / name
                shutil.rmtree(extra) if extra.is_dir() else extra.unlink()
            while not (published := self._rename()):
                pass
            _sync(self.store.root)
        retire_old(self.store, self.manifest.key.id)
        return Generation(published, self.manifest, kernel)

    def _rename(self) -> Path | None:
        """The published path, or nothing if another writer took this number first."""
        target = self.store.path(self._write_manifest())
        for path in (*self.path.iterdir(), self.path):
            _sync(path)
        try:
            self.path.rename(target)
        except OSError as error:
            if error.errno in (errno.ENOTEMPTY, errno.EEXIST):
                return None
            raise
        return target

    def _write_manifest(self) -> Entry:
        key = self.manifest.key.id
        self._update(generation=1 + max((entry.number for entry in self.store.entries(key)), default=0))
        _write(self.path / abi.MANIFEST_FILE, self._encoded())
        return Entry(folder_name(self.manifest.name), key, self.manifest.generation)

    def _encoded(self) -> bytes:
        """Where the limit on a manifest leaves no room for all the solutions, the best are kept."""
        while True:
            try:
                return encode_manifest(self.manifest)
            except TooLarge:
                ranking = self.manifest.ranking
                if ranking is None or len(ranking.solutions) == 1:
                    raise
                best = tuple(ranking.top(len(ranking.solutions) * 3 // 4))
                self._update(ranking=ranking.model_copy(update={"solutions": best}))

    def _add(self, name: Any, data: bytes) -> None:
        _write(self.path / name, data)
        self._update(files={**self.manifest.files, name: FileInfo(size=len(data), sha256=sha256(data))})

    def _update(self, **fields: object) -> None:
        self.manifest = self.manifest.model_copy(update=fields)


@contextlib.contextmanager
def stage(store: Store, manifest: Manifest, runner: bytes, kernel: Kernel) -> Iterator[Staging]:
    """Stage the script, the program and an unranked manifest. The folder goes away unless published."""
    with contextlib.ExitStack() as stack:
        with _writing(store):
            store.root.mkdir(0o755, parents=True, exist_ok=True)
            store.require_trusted()
            staging = Staging(store, _locked_folder(store, stack), manifest)
            staging._add(abi.RUNNER_FILE, runner)
            staging._add(abi.KERNEL_FILE, kernel.pack())
            staging._write_manifest()
        yield staging


def _locked_folder(store: Store, stack: contextlib.ExitStack) -> Path:
    """A new folder that `clean` leaves alone for as long as this process holds its lock."""
    while True:
        path = scratch_path(store, "staging")
        path.mkdir(0o755)
        stack.callback(shutil.rmtree, path, ignore_errors=True)
        with contextlib.suppress(FileNotFoundError):  # `clean` came before the lock
            descriptor = os.open(path, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            path.stat()
            return path


@contextlib.contextmanager
def _writing(store: Store) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StoreError(f"the store {store.root} cannot be written: {error.strerror}") from None


def _write(path: Path, data: bytes) -> None:
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o644)) as file:
        file.write(data)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
