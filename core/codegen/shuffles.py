"""Rearranging lanes with two-source shuffles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from autotune.core.codegen.builder import Value, join


def pick(windows: Mapping[int, Value], offsets: Sequence[int], lanes: int) -> Value:
    """The elements at `offsets`, where window k holds those from `k * lanes` on."""
    (first, result), *others = windows.items()
    picks = [offset % lanes if offset // lanes == first else -1 for offset in offsets]
    picks += [-1] * (lanes - len(offsets))
    for k, window in others:
        for lane, offset in enumerate(offsets):
            picks[lane] = lanes + offset % lanes if offset // lanes == k else picks[lane]
        result = result.shuffle(picks, window)
        picks = [lane if chosen >= 0 else -1 for lane, chosen in enumerate(picks)]
    return result if others else result.shuffle(picks)


def interleave(columns: Sequence[Value], native: int) -> list[Value]:
    """Vectors of `native` lanes that hold lane 0 of each column, then lane 1 of each, and so on."""
    count, result = len(columns), []
    for chunks in zip(*(column.split(native) for column in columns), strict=True):
        for start in range(0, count * native, native):
            offsets = [k % count * native + k // count for k in range(start, start + native)]
            result.append(pick({o // native: chunks[o // native] for o in offsets}, offsets, native))
    return result


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a block, each with a lane for each row. There are at least as many rows as columns."""
    size, lanes = rows[0].lanes, len(rows)
    vectors = [join(rows[k::size]) for k in range(size)]  # Square blocks, side by side.
    low = [k // size * size + k % size // 2 + k % 2 * lanes for k in range(lanes)]
    high = [k + size // 2 for k in low]
    for _ in range(size.bit_length() - 1):
        pairs = zip(vectors[: size // 2], vectors[size // 2 :], strict=True)
        vectors = [a.shuffle(picks, b) for a, b in pairs for picks in (low, high)]
    return vectors
