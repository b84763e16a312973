"""Rankings as the store keeps them, from the runner's measurements or from the cost model."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from autotune.core.compiler import Choice, CodeLimit, Compiler
from autotune.core.engine import keys
from autotune.core.tiling.pool import Limits
from autotune.core.tiling.tiling import Tiling
from autotune.manifests.schema import Candidate, GroupInfo, Ranking, Solution
from autotune.runner.limits import demands
from autotune.runner.records import PROGRAM, Outcome, Trial


class Ranked(NamedTuple):
    """All that goes into a generation, besides the program."""

    ranking: Ranking
    objects: dict[str, bytes]
    candidates: list[Candidate]
    profiler: str | None = None
    code_version: str | None = None  # of the objects, if another machine made them


def measured(compiler: Compiler, outcome: Outcome) -> Ranked:
    candidates = list(map(candidate, outcome.candidates))
    solutions = [
        Solution(
            groups=keys.groups_of(compiler, _choice(found.config)), **found.model_dump(exclude={"config"})
        )
        for found in outcome.solutions
    ]
    ranking = _ranking(compiler, "measured", solutions, candidates)
    ranking = ranking.model_copy(update={"machine": outcome.machine})
    return Ranked(ranking, outcome.objects, candidates, outcome.profiler)


def modeled(compiler: Compiler, limits: Limits, topn: int, tried: Sequence[Trial] = ()) -> Ranked:
    """The cost model's top N, without any tiling that was `tried` and found at fault."""
    faulty = [(trial.scope, trial.config) for trial in tried if trial.status != "ok" and trial.config]
    picks = compiler.modeled(limits, max(topn, 2))  # from two on, the default is among them
    place, default_us = next((i, time) for i, (choice, time) in enumerate(picks) if not any(choice))
    picks[:place] = sorted(picks[:place], key=lambda pick: pick[1])
    solutions = [
        Solution(
            groups=keys.groups_of(compiler, choice),
            is_default=not any(choice),
            time_us=time,
            predicted_us=time,
            speedup=default_us / time if time else 1.0,
        )
        for choice, time in picks
    ]
    solutions = [s for s in solutions if not any((group.name, group.tiling) in faulty for group in s.groups)]
    candidates = list(map(candidate, tried))
    ranking = _ranking(compiler, "modeled", solutions[:topn], candidates)
    return Ranked(ranking, objects(compiler, ranking), candidates)


def untunable(reason: str) -> Ranking:
    """The default alone, for a function that never reaches the compiler."""
    default = Solution(is_default=True, time_us=0, speedup=1)
    return Ranking(source="modeled", solutions=(default,), fallback_reason=reason)


def objects(compiler: Compiler, ranking: Ranking) -> dict[str, bytes]:
    """The object code of the first few solutions. That of the others is generated if it is ever needed."""
    built: dict[str, bytes] = {}
    for solution in ranking.solutions[:3]:
        try:
            built |= compiler.objects(keys.choice_of(solution))
        except CodeLimit:
            break
    return built


def candidate(trial: Trial) -> Candidate:
    whole = trial.scope == PROGRAM
    config: Any = trial.config
    return Candidate(
        group=None if whole else trial.scope,
        is_default=not (any(config) if whole else config),
        tiling={"groups": config} if whole else config,
        **trial.model_dump(exclude={"scope", "config"}),
    )


def _choice(config: Any) -> Choice:
    return tuple(Tiling.from_json(tiling) if tiling else None for tiling in config)


def _ranking(compiler: Compiler, source: Any, solutions: list[Solution], tried: list[Candidate]) -> Ranking:
    default_us = {candidate.group: candidate.time_us for candidate in tried if candidate.is_default}
    groups = [
        GroupInfo(
            **demands(group).model_dump(exclude_unset=True),
            structure=group.structure,
            digest=group.digest,
            description=f"{', '.join(map(str, group.inputs))} -> {', '.join(map(str, group.outputs))}",
            default_us=default_us.get(group.name),
        )
        for group in compiler.groups
    ]
    return Ranking(
        source=source, solutions=tuple(solutions), groups=tuple(groups), leftovers=keys.leftovers_of(compiler)
    )
