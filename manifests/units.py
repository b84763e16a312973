"""Sizes and durations as people type them."""

from __future__ import annotations

import re

from autotune.manifests.errors import UsageError, quote

_QUANTITY = re.compile(r"\s*(\d{1,18}\.?\d{0,18}|\.\d{1,18})\s*([a-z]*)\s*", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {"": 1, "ms": 1e-3, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}


def parse_size(text: str) -> int:
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in _BYTES:
        raise UsageError(f"{quote(text)} is not a size; write it like 65536, 512KiB, 64M or 1GB")
    return int(float(match[1]) * _BYTES[match[2]])


def parse_duration(text: str, *, need_unit: bool = False) -> float:
    """In seconds."""
    match = _QUANTITY.fullmatch(text.lower())
    if not match or match[2] not in _SECONDS or (need_unit and not match[2]):
        raise UsageError(f"{quote(text)} is not a duration; write it like 30s, 5m, 12h or 30d")
    return float(match[1]) * _SECONDS[match[2]]


def format_time(microseconds: float) -> str:
    """Three significant digits, in the unit that needs no more."""
    for unit, size in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= 0.9995 * size:
            return f"{_digits(microseconds / size)} {unit}"
    return f"{_digits(microseconds)} us"


def format_size(size: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if size >= 1024**power:
            return f"{_digits(size / 1024**power)} {unit}"
    return f"{size:.0f} B"


def _digits(value: float) -> str:
    return f"{value:.{0 if value >= 99.95 else 1 if value >= 9.995 else 2}f}"
