"""The least time that a machine's measured limits allow.

`Ranking.machine` holds `gflop_s`, and `copy_gb_s@N` for each number of bytes N that copying was timed on:
the bandwidth depends on which cache the data fits. A flop is one lane of a 32-bit vector instruction, so a
fused multiply-add counts once.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from autotune.manifests.schema import GroupInfo

ARITHMETIC = "gflop_s"
COPY = "copy_gb_s@"


class Limit(NamedTuple):
    time_us: float
    bound: str  # "copy" or "arithmetic"


def bandwidths(machine: Mapping[str, float]) -> dict[int, float]:
    """GB/s, by the bytes moved."""
    sizes = {name.removeprefix(COPY): rate for name, rate in machine.items() if name.startswith(COPY)}
    return {int(size): rate for size, rate in sizes.items() if size.isdecimal() and rate > 0}


def least(groups: Sequence[GroupInfo], machine: Mapping[str, float]) -> Limit | None:
    """For all the runs of these groups in one call. None if the limits or the counts were not recorded."""
    copy, gflop_s = bandwidths(machine), machine.get(ARITHMETIC, 0)
    if not groups or not copy or gflop_s <= 0:
        return None
    copying = arithmetic = 0.0
    for group in groups:
        if group.flops is None or group.bytes_moved is None:
            return None
        moved = group.bytes_moved
        nearest = min(copy, key=lambda size: abs(math.log1p(size) - math.log1p(moved)))
        copying += group.repeats * moved / copy[nearest] / 1e3
        arithmetic += group.repeats * group.flops / gflop_s / 1e3
    return max(Limit(copying, "copy"), Limit(arithmetic, "arithmetic"))
