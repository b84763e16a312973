"""Finding generations. There is no index: folder names are the index. Nothing here writes or locks."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from autotune.manifests.errors import AutotuneWarning, StoreError
from autotune.manifests.generation import Entry, Generation, folder_name, read_manifest
from autotune.manifests.schema import Key, Manifest
from autotune.manifests.trust import require_trusted

# How many manifests are read in search of the nearest shape, or of the reason for a miss.
_NEIGHBOURS = 24


class Store:
    def __init__(self, root: str | os.PathLike[str]) -> None:
        self.root = Path(root).absolute()

    def path(self, entry: Entry) -> Path:
        return self.root / entry.folder

    def folders(self) -> list[str]:
        """Everything in the store, ours or not. A store that does not exist yet is empty."""
        try:
            return os.listdir(self.root)
        except FileNotFoundError:
            return []
        except OSError as error:
            raise StoreError(f"the store {self.root} cannot be read: {error.strerror}") from None

    def entries(self, key: str = "") -> list[Entry]:
        """The generations whose key starts with `key`, highest number first."""
        parsed = (Entry.parse(folder) for folder in self.folders() if key in folder)
        return sorted((e for e in parsed if e and e.key.startswith(key)), key=lambda e: (-e.number, e))

    def lookup(self, key: Key) -> Generation | None:
        """The newest measured generation of this key, else the newest modeled one. Never raises."""
        return self._lookup(key.id)

    def nearest(self, key: Key) -> Generation | None:
        """The closest other key of the same family and platform: another shape, machine or settings."""
        others = {entry.key: entry for entry in reversed(self._trusted_entries(key.id[:8]))}
        others.pop(key.id, None)
        close = sorted(others.values(), key=lambda entry: _size_gap(entry.key, key.id))
        related = [
            manifest
            for manifest in self._manifests(close[:_NEIGHBOURS])
            if (manifest.key.family, manifest.key.hardware.platform) == (key.family, key.hardware.platform)
        ]
        for manifest in sorted(related, key=lambda manifest: _distance(manifest.key, key)):
            generation = self._lookup(manifest.key.id)
            # A modeled ranking knows nothing that the cost model would not say better for this very shape.
            if generation and generation.ranking.source == "measured":
                return generation
        return None

    def explain_miss(self, name: str, key: Key) -> str:
        """Why nothing is stored for `key`: how the most similar generation's key differs from it."""
        try:
            entries = self.entries()
        except StoreError as error:
            return str(error)
        key_id, name = key.id, folder_name(name)
        for entry in entries:
            if entry.key == key_id:
                try:
                    self.open(entry.folder)
                except StoreError as error:
                    return f"{entry.folder}: {error}"
        similar = [e for e in entries if e.key != key_id and (e.key[:8] == key_id[:8] or e.name == name)]
        similar.sort(key=lambda e: (e.key[:8] != key_id[:8], _size_gap(e.key, key_id)))
        keys = [manifest.key for manifest in self._manifests(similar[:_NEIGHBOURS])]
        if not keys:
            return f"nothing is stored for this function in {self.root}"
        closest = min(
            keys,
            key=lambda k: (
                k.digest != key.digest,
                k.signature != key.signature,
                k.family != key.family,
                _distance(k, key),
            ),
        )
        return "; ".join(closest.differences(key))

    def open(self, folder: str) -> Generation:
        """The generation, checked as it must be before its code is loaded."""
        self.require_trusted()
        return Generation.open(self.root / folder)

    def require_trusted(self) -> None:
        try:
            require_trusted(self.root.stat(), f"the store {self.root}")
        except OSError as error:
            raise StoreError(f"the store {self.root} cannot be read: {error.strerror}") from None

    def _trusted_entries(self, key: str) -> list[Entry]:
        try:
            entries = self.entries(key)
            if entries:
                self.require_trusted()
        except StoreError as error:
            warnings.warn(f"Ignoring stored results: {error}", AutotuneWarning, stacklevel=1)
            return []
        return entries

    def _lookup(self, key_id: str) -> Generation | None:
        modeled = None
        for entry in self._trusted_entries(key_id):
            try:
                generation = Generation.open(self.path(entry))
            except StoreError as error:
                if not os.path.lexists(self.path(entry)):  # retired since it was listed, so there is a newer
                    return self._lookup(key_id)
                warnings.warn(f"Skipping {self.path(entry)}: {error}", AutotuneWarning, stacklevel=1)
                continue
            if generation.ranking.source == "measured":
                return generation
            modeled = modeled or generation
        return modeled

    def _manifests(self, entries: Iterable[Entry]) -> list[Manifest]:
        manifests = []
        for entry in entries:
            try:
                manifests.append(read_manifest(self.path(entry)))
            except StoreError:
                continue  # only a lookup of its own key reports a damaged generation
        return manifests


def _size_gap(key_id: str, other: str) -> int:
    """How far apart two keys' shapes are in size, as far as their ids tell."""
    return abs(int(key_id[8:11], 16) - int(other[8:11], 16))


def _distance(stored: Key, wanted: Key) -> tuple[float, int]:
    pairs = zip(stored.extents, wanted.extents, strict=False)
    return sum(abs(math.log((a + 1) / (b + 1))) for a, b in pairs), len(stored.differences(wanted))
