"""Whether to generate code for a signature that has no stored result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

MEGAMORPHIC_COMPILES = 10
EXECUTIONS_PER_COMPILE = 50
MAX_PENDING = 10


@dataclass(slots=True)
class Stats:
    """One function's counts. A compile is one run of the cost model and the code generator."""

    executions: int = 0
    compiles: int = 0
    compile_time: float = 0.0  # seconds
    megamorphic: bool = False
    evictions: int = 0


class Verdict(NamedTuple):
    generate: bool
    reason: str
    final: bool = True  # Otherwise the next request may get another answer.


def is_megamorphic(stats: Stats) -> bool:
    """Whether compiling does not pay for this function. Once true, always true."""
    wasteful = stats.executions < EXECUTIONS_PER_COMPILE * stats.compiles
    return stats.megamorphic or (stats.compiles > MEGAMORPHIC_COMPILES and wasteful)


def decide(mode: str, always: bool, stats: Stats, requests: int, pending: int) -> Verdict:
    """`stats.executions` and the signature's `requests` include the call being decided."""
    if mode == "strict":
        return Verdict(True, "the mode is strict")
    if always:
        return Verdict(True, "always_compile_on_cache_miss is set")
    if is_megamorphic(stats):
        return Verdict(False, "the function is megamorphic: it meets new signatures too often")
    if stats.executions == 1:
        return Verdict(True, "this is the function's first execution")
    if mode == "async":
        if pending >= MAX_PENDING:
            return Verdict(False, f"{pending} compiles are already pending", final=False)
        return Verdict(True, "the mode is async")
    if requests < 2:
        return Verdict(False, "lazy mode generates code from a signature's second request", final=False)
    return Verdict(True, "the signature has been requested before")
