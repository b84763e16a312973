"""The bound on what all the functions of a process keep compiled."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import weakref
from typing import Protocol

from autotune.manifests.settings import config

tick = itertools.count(1).__next__

# Freed executables leave holes all over glibc's heaps, whose pages it keeps until it is asked for them.
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
_TRIM_EVERY = 32
_evictions = itertools.count(1)


class Cached(Protocol):
    used: int  # the `tick()` of its latest use
    nbytes: int

    def evict(self) -> None: ...


# Entries belong to their function, and go when it does.
_entries: weakref.WeakSet[Cached] = weakref.WeakSet()
lock = threading.RLock()
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


def admit(entry: Cached, max_entries: int, max_bytes: int) -> None:
    """Add an entry, or take note of its new size, and evict the least recently used others to fit."""
    with lock:
        entry.used = tick()
        _entries.add(entry)
        others = sorted((other for other in _entries if other is not entry), key=lambda other: -other.used)
        total = entry.nbytes + sum(other.nbytes for other in others)
        while others and (len(others) >= max_entries or total > max_bytes):
            oldest = others.pop()
            total -= oldest.nbytes
            _entries.discard(oldest)
            oldest.evict()
            if _trim and next(_evictions) % _TRIM_EVERY == 0:
                _trim(0)


def discard(entry: Cached) -> None:
    with lock:
        _entries.discard(entry)


def clear() -> None:
    with lock:
        for entry in list(_entries):
            _entries.discard(entry)
            entry.evict()


def refresh() -> None:
    """Have every signature look at the store and the settings again on its next call."""
    config.update()  # A warm call checks only that the revision is the one it was decided under.
