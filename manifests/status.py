"""What `inspect` and `verify` say of a store: which generations a name means, and what is stale."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from autotune.manifests import abi, hardware
from autotune.manifests.encoding import require_runner_abis
from autotune.manifests.errors import AutotuneError, StoreError, quote, suggest
from autotune.manifests.generation import Entry, Generation, folder_name, read_manifest
from autotune.manifests.schema import Candidate, Json, Manifest
from autotune.manifests.settings import Settings
from autotune.manifests.store import Store


class Status(NamedTuple):
    path: Path
    manifest: Manifest | None
    problem: str | None = None  # why it cannot be served at all
    current: bool = False  # the one that its key is served from
    stale: tuple[str, ...] = ()  # how it differs from what this machine would look for

    def candidates(self) -> list[Candidate]:
        return [] if self.problem else Generation.open(self.path).kernel.candidates


@functools.cache
def versions() -> dict[str, str]:
    """The installed releases of the packages that object code depends on."""
    return {name: metadata.version(name) for name in ("jax-autotune", "jax", "jaxlib", "llvmlite")}


def select(store: Store, wanted: str | None) -> list[Path]:
    """The generations meant by a function's name, a key's first digits, or a path; with none, all."""
    entries = store.entries()
    if wanted is None:
        return list(map(store.path, entries))
    path = Path(os.path.abspath(wanted))
    if "/" not in wanted:
        name = folder_name(wanted.rpartition(":")[2])
        found = [e for e in entries if e.name == name or wanted in (e.folder, f"{e.name}-{e.key}")]
        if found := found or [e for e in entries if len(wanted) >= 6 and e.key.startswith(wanted)]:
            return list(map(store.path, found))
    if path.name in (abi.MANIFEST_FILE, abi.RUNNER_FILE, abi.KERNEL_FILE) and os.path.isdir(path.parent):
        path = path.parent
    if os.path.isdir(path):
        if Entry.parse(path.name) or os.path.lexists(path / abi.MANIFEST_FILE):
            return [path]
        if inside := select(Store(path), None):
            return inside
    elif ":" in wanted and "/" in wanted:
        return select(store, wanted.rpartition(":")[2].replace("/", ""))
    hint = suggest(wanted, {entry.name for entry in entries}) or " `autotune inspect` lists what is there."
    raise AutotuneError(f"{quote(wanted)} is neither a generation's path nor a name in {store.root}.{hint}")


def verify(path: Path) -> str | None:
    """What is wrong with a generation, by every check there is."""
    try:
        generation = Store(path.parent).open(path.name)
        require_runner_abis(generation.manifest)
        _ = generation.ranking, generation.kernel.candidates
    except StoreError as error:
        return str(error)
    return None


def survey(paths: Iterable[Path], settings: Settings, *, hashes: bool) -> list[Status]:
    """The status of each generation, given highest number first. `hashes` also reads the other files."""
    found = [_read(path, hashes) for path in paths]
    served: dict[str, Status] = {}
    for status in found:
        if status.manifest and status.manifest.ranking and not status.problem:
            first = served.setdefault(key := status.manifest.key.id, status)
            if status.manifest.ranking.source == "measured" and _source(first) != "measured":
                served[key] = status
    here = {"hardware": hardware.host(), "settings": settings.key_fields()} if found else {}
    current = {status.path for status in served.values()}
    by_age = sorted((status.manifest for status in found if status.manifest), key=lambda m: m.created)
    latest = {(m.name, m.key.signature): m for m in by_age}
    return [
        status._replace(current=status.path in current, stale=_stale(manifest, latest, here))
        if (manifest := status.manifest)
        else status
        for status in found
    ]


def _read(path: Path, hashes: bool) -> Status:
    manifest = None
    try:
        manifest = read_manifest(path)
        Store(path.parent).open(path.name) if hashes else Store(path.parent).require_trusted()
    except StoreError as error:
        return Status(path, manifest, str(error))
    return Status(path, manifest)


def _source(status: Status) -> str | None:
    return status.manifest.ranking.source if status.manifest and status.manifest.ranking else None


def _stale(manifest: Manifest, latest: dict[tuple[str, str], Manifest], here: Json) -> tuple[str, ...]:
    key = manifest.key
    # Without JAX, nothing is known of this machine's accelerators.
    here = here if key.hardware.platform == "cpu" else here | {"hardware": key.hardware}
    stale = key.differences(key.model_copy(update=here))
    if latest[manifest.name, key.signature].key.digest != key.digest:
        stale.append("graph: another version of this function was tuned since")
    upgrades = [
        f"{package} {built} (now {versions()[package]})"
        for package, built in manifest.versions.items()
        if versions().get(package, built) != built
    ]
    if upgrades and manifest.kind != "tunable":
        stale.append(f"object code: built with {', '.join(upgrades)}")
    return tuple(stale)
