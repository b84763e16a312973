"""What a call would run and why, worked out without running or counting it."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from autotune.core.engine import ffi, keys
from autotune.core.engine.decisions import Decider
from autotune.core.engine.entry import Entry
from autotune.core.engine.request import Miss, Plan, Request, Source, label
from autotune.core.runtime.capture import NotExportable, signature
from autotune.manifests.schema import GroupTiling, Leftover
from autotune.manifests.settings import config


@dataclasses.dataclass(frozen=True)
class Explanation:
    name: str
    signature: str
    source: Source
    reason: str
    miss: str | None = None  # the field of the key that kept a stored result from matching
    generation: Path | None = None
    groups: tuple[GroupTiling, ...] = ()
    leftovers: tuple[Leftover, ...] = ()

    def __str__(self) -> str:
        lines = [f"{label(self.name, self.signature)}: {self.source}, because {self.reason}"]
        lines += [f"  from {self.generation}"] if self.generation else []
        lines += [f"  miss: {self.miss}"] if self.miss else []
        lines += [f"  {group.name}: {group.description}" for group in self.groups]
        lines += [f"  left to XLA: {x.operation} ({x.count}), {x.reason}" for x in self.leftovers]
        return "\n".join(lines)

    __repr__ = __str__


def explain(decider: Decider, entry: Entry) -> Explanation:
    name, text = decider.name, signature(entry.traced.jaxpr.in_avals)
    if entry.failed and entry.plan:
        return Explanation(name, text, "default", entry.plan.reason)
    try:
        request = decider.request(entry, decider.settings())
        plan, compiler = _next_plan(decider, entry, request), request.compiler
        if plan.has_kernels:
            ffi.require(plan.objects)
    except NotExportable as error:
        return Explanation(name, text, "default", str(error))
    hit = plan.stored and plan.source != "transferred"
    miss = None if hit or request.settings.mode == "off" else request.miss()
    groups, leftovers = keys.groups_of(compiler, plan.choice), keys.leftovers_of(compiler)
    return Explanation(name, text, plan.source, plan.reason, miss, plan.generation, groups, leftovers)


def _next_plan(decider: Decider, entry: Entry, request: Request) -> Plan:
    if entry.plan and entry.settled_at == config.revision:
        return entry.plan
    try:
        if plan := request.known():
            return plan
    except Miss:
        return Plan("default", "nothing is stored for it; on_miss is 'error', so a call would raise")
    if entry.plan and entry.generated_under == request.settings.key_fields():
        return entry.plan
    stats = dataclasses.replace(decider.stats, executions=decider.stats.executions + 1)
    verdict = decider.verdict(request.settings, stats, entry.requests + 1)
    if not verdict.generate:
        return Plan("default", verdict.reason)
    if request.settings.mode == "async":
        return Plan("default", "the next call will start to generate its code in the background")
    return request.untuned()
