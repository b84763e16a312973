"""The round figures for a processor that the cost model works from. Times are in cycles."""

from __future__ import annotations

CYCLES_PER_US = 3500
OPERATIONS_PER_CYCLE = 3
LOADS_PER_CYCLE = 1.5
LATENCY = 3  # Of one arithmetic instruction.
WINDOW = 96  # Instructions that a core looks ahead for independent work.

L1, L2, L3 = 32 << 10, 768 << 10, 20 << 20  # What stays in each cache, a little under its size.
TRANSLATED = 8 << 20  # What the cache of page addresses covers.
MAPPED = 32 << 20  # From this size on, the C library maps fresh pages for every buffer.
BYTES_PER_CYCLE = {L2: 48, L3: 26}  # For one core, from the smallest cache that holds the data.
MEMORY_BYTES_PER_CYCLE = 9
FRESH_BYTES_PER_CYCLE = 3

WAKE = 6 * CYCLES_PER_US  # Until another core joins in.
SUMMON = 1 * CYCLES_PER_US  # The caller's time for asking one to.
TILE = 400
CALL = 1 * CYCLES_PER_US


def bandwidth(footprint: float) -> float:
    """Bytes a cycle for one core that goes over this many bytes again and again."""
    if footprint <= L3:
        return BYTES_PER_CYCLE[L2 if footprint <= L2 else L3]
    cached = (L3 / footprint) ** 2
    return 1 / (cached / BYTES_PER_CYCLE[L3] + (1 - cached) / MEMORY_BYTES_PER_CYCLE)
