"""Which generations go, and removing them so that a reader sees each whole or not at all."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import stat
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from autotune.manifests import abi
from autotune.manifests.errors import StoreError, Unreadable
from autotune.manifests.generation import Entry, Generation
from autotune.manifests.store import Store

KEEP = 2
_SCRATCH = re.compile(r"\.autotune-(staging|trash)-[0-9a-f]{16}")
_RESUME = re.compile(r"[0-9a-f]{24}\.resume")  # the measurements of an interrupted search
_RESUME_S = 7 * 86400
_FILES = {abi.MANIFEST_FILE, abi.RUNNER_FILE, abi.KERNEL_FILE}


class Removal(NamedTuple):
    path: Path
    reason: str
    size: int


def scratch_path(store: Store, purpose: str) -> Path:
    return store.root / f".autotune-{purpose}-{os.urandom(8).hex()}"


def retire_old(store: Store, key: str) -> None:
    """Keep this key's current, previous and newest measured generation. A failure only costs space."""
    with contextlib.suppress(OSError, StoreError):
        for entry, reason in _surplus(store, store.entries(key), KEEP, None):
            _remove(store, store.path(entry), reason, dry_run=False)


def clean(
    store: Store, keep: int = KEEP, older_than_s: float | None = None, dry_run: bool = False
) -> list[Removal]:
    """Remove surplus generations and what dead processes left behind, and nothing that is not ours."""
    by_key = defaultdict(list)
    for entry in store.entries():
        by_key[entry.key].append(entry)
    removed = []
    try:
        for entries in by_key.values():
            for entry, reason in _surplus(store, entries, keep, older_than_s):
                removed.append(_remove(store, store.path(entry), reason, dry_run))
        for folder in filter(_SCRATCH.fullmatch, store.folders()):
            removed.append(_remove_abandoned(store, store.root / folder, dry_run))
        age_s = 0 if keep == 0 else _RESUME_S if older_than_s is None else older_than_s
        for file in filter(_RESUME.fullmatch, store.folders()):
            removed.append(_remove_resume(store.root / file, age_s, dry_run))
    except OSError as error:
        raise StoreError(f"the store {store.root} cannot be cleaned: {error.strerror}") from None
    return [removal for removal in removed if removal]


def _surplus(
    store: Store, entries: list[Entry], keep: int, older_than_s: float | None
) -> Iterator[tuple[Entry, str]]:
    """Of one key's generations, newest first, those that can go. Damaged ones never displace whole ones."""
    kept, measured = 0, keep == 0
    for entry in entries:
        try:
            generation = Generation.open(store.path(entry), trusted=False)
        except Unreadable:
            if keep == 0:
                yield entry, "unreadable"
            continue
        except StoreError:
            yield entry, "damaged"
            continue
        newest_measured = generation.ranking.source == "measured" and not measured
        measured |= newest_measured
        if older_than_s is not None and generation.manifest.created < time.time() - older_than_s:
            yield entry, "too old"
        elif kept >= keep and not newest_measured:
            yield entry, "superseded"
        else:
            kept += 1


def _remove(store: Store, path: Path, reason: str, dry_run: bool) -> Removal | None:
    try:
        if path.is_symlink() or not path.is_dir():
            return None
        with os.scandir(path) as scan:
            files = list(scan)
        plain = all(file.name in _FILES and not file.is_dir(follow_symlinks=False) for file in files)
        if not plain and not _SCRATCH.fullmatch(path.name):
            return None  # it holds something that we did not put there
        size = sum(file.stat(follow_symlinks=False).st_size for file in files)
        if not dry_run:
            shutil.rmtree(path.rename(scratch_path(store, "trash")), ignore_errors=True)
    except FileNotFoundError:
        return None  # another process removed it first
    return Removal(path, reason, size)


def _remove_abandoned(store: Store, path: Path, dry_run: bool) -> Removal | None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    except OSError:
        return None
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return _remove(store, path, "left by a process that died", dry_run)
    except BlockingIOError:
        return None  # its writer is alive
    finally:
        os.close(descriptor)


def _remove_resume(path: Path, age_s: float, dry_run: bool) -> Removal | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.lstat()
        if stat.S_ISREG(status.st_mode) and status.st_mtime <= time.time() - age_s:
            if not dry_run:
                path.unlink()
            return Removal(path, "an interrupted search", status.st_size)
    return None
