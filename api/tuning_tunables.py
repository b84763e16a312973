"""Tuning a tunable at one signature: reuse what is stored, else measure its configurations; then publish."""

from __future__ import annotations

import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from autotune import tuning
from autotune.core.engine import cache
from autotune.core.runtime.capture import NotExportable
from autotune.core.tunable import scope, serving
from autotune.core.tunable.call import Call
from autotune.core.tunable.problem import DIGESTS, Declaration, Problem, digests
from autotune.core.tunable.values import config_id, words
from autotune.exporting import Exporter
from autotune.manifests.container import Kernel
from autotune.manifests.errors import AutotuneError
from autotune.manifests.generation import Generation
from autotune.manifests.hashing import sha256_json
from autotune.manifests.schema import Candidate, Json, Manifest, Ranking, Solution
from autotune.manifests.status import versions
from autotune.rankings import Ranked
from autotune.result import Result
from autotune.runner import proxy
from autotune.runner.records import PROGRAM, Job, Menu, Outcome

Guard = Callable[[], AbstractContextManager[Any]]
"""Gives a context to enter while the user's own code runs."""

_WITNESSES = 16  # Configurations traced again to see whether a stored result still holds.
_MOST_SKIPPED = 5000


def tune_found(request: tuning.Request, found: scope.Scope, guard: Guard) -> list[Result]:
    """The results of the tunables that a trace has called, each under its own name."""
    return [
        tune(dataclasses.replace(request, name=declared.name), declared, call, guard)
        for declared, call in found.found.values()
    ]


def tune(request: tuning.Request, declared: Declaration, call: Call, guard: Guard) -> Result:
    settings, started = request.settings, time.monotonic()
    if request.defer:
        tuning.warn(
            request, "a tunable needs its code, so it is tuned on this machine and not on the cluster"
        )
    with scope.enter(settings):  # It may call other tunables, whose results are in this store.
        try:
            with guard():
                problem = Problem(declared, call, settings)
                key, exporter = problem.key, Exporter(problem, call)
        except NotExportable as error:
            return _default_alone(request, problem, str(error))
        stored = None if request.force and not request.check else problem.store.lookup(key)
        if stored and _holds(request, problem, exporter, stored):
            cache.refresh()  # Another process may have stored it since this one last looked.
            return Result.of(
                request.name, key.signature, stored.ranking, settings.topn, stored.path, reused=True
            )
        if request.check:
            why = serving.EDITED if stored else problem.store.explain_miss(request.name, key)
            raise AutotuneError(f"{request.name}({key.signature}) would miss: {why}")
        if not settings.pgo:
            return _default_alone(request, problem, "there is no cost model for a tunable, and pgo is off")
        with guard():
            exporter.evaluate_reference()
        outcome = _measure(request, problem, exporter)
        if outcome.fallback_reason:
            if any(trial.config is None and trial.status == "wrong" for trial in outcome.candidates):
                raise AutotuneError(
                    f"the default of {request.name}, {words(_params(problem, None))}, is wrong: "
                    f"{outcome.fallback_reason}. Fix it, choose another default, or loosen rtol and atol"
                )
            return _default_alone(request, problem, f"measuring failed: {outcome.fallback_reason}")
        ranked = _ranked(problem, exporter, outcome, time.monotonic() - started)
        witnesses = {name: exporter.digest(name) for name in _witnesses(exporter, ranked)}
    for note in ranked.ranking.notes:
        tuning.warn(request, note)
    path = tuning.publish(request, key, {DIGESTS: json.dumps(witnesses).encode()}, ranked, "tunable")
    serving.retrace_callers(declared)
    return Result.of(request.name, key.signature, ranked.ranking, settings.topn, path, reused=False)


def _holds(request: tuning.Request, problem: Problem, exporter: Exporter, stored: Generation) -> bool:
    """A check asks only what serving would. Otherwise an edit that may mend a loser counts as well."""
    known = digests(stored)
    if request.check or not request.settings.pgo:
        winner = config_id(stored.ranking.solutions[0].params)
        if winner == problem.default.id:
            return True
        return winner in exporter.menu.configs and exporter.digest(winner) == known.get(winner)
    if stored.ranking.topn < request.settings.topn or stored.ranking.notes or Menu.NAME not in known:
        return False
    return all(exporter.digest(name) == digest for name, digest in known.items())


def _witnesses(exporter: Exporter, ranked: Ranked) -> list[str]:
    """The best and the dropped first, since those are what an author edits."""
    best = [config_id(found.params) for found in ranked.ranking.solutions[:3]]
    dropped = [
        config_id(tried.params) for tried in ranked.candidates if tried.status not in ("ok", "skipped")
    ]
    configs = [c for c in dict.fromkeys([*best, *dropped, *exporter.traced]) if c in exporter.traced]
    return [Menu.NAME, Menu.REFERENCE, *configs[:_WITNESSES]]


def _measure(request: tuning.Request, problem: Problem, exporter: Exporter) -> Outcome:
    settings, key = request.settings, problem.key
    if reason := tuning.too_large(problem.default_variant.program()):
        return Outcome(fallback_reason=reason)
    seeds: Any = [found.params for found in tuning.earlier_solutions(problem.store, key)]
    job = Job(
        topn=settings.topn,
        budget_s=settings.budget,
        seed=settings.seed,
        max_cores=1,
        max_workspace=0,
        seeds=seeds,
    )
    # An interrupted search is resumed only under the same constraints, reference and JAX.
    identity = sha256_json([exporter.digest(Menu.NAME), exporter.digest(Menu.REFERENCE), versions()])
    manifest = Manifest(name=request.name, kind="tunable", key=key, code_version=identity)
    arrays = {index: array for index, array in enumerate(exporter.inputs) if array is not None}
    progress = request.progress or (lambda _: None)
    with tuning.workplace(request, key) as store:
        return proxy.run(store, manifest, Kernel(), job, arrays, progress, exporter.answer)


def _ranked(problem: Problem, exporter: Exporter, outcome: Outcome, seconds: float) -> Ranked:
    solutions = [
        Solution(params=_params(problem, found.config), **found.model_dump(exclude={"config"}))
        for found in outcome.solutions
    ]
    tried: dict[str, Candidate] = {}
    for trial in outcome.candidates:
        params = _params(problem, trial.config)
        config = config_id(params)
        # The search's times are on one scale, so the final adds only what it dropped.
        if trial.scope != PROGRAM or trial.status != "ok" or config not in tried:
            fate = trial.model_dump(exclude={"scope", "config", "description"})
            tried[config] = _candidate(problem, params, **fate)
    ranking = Ranking(
        source="measured",
        solutions=tuple(solutions),
        topn=problem.settings.topn,
        budget_s=problem.settings.budget or 0.0,
        elapsed_s=seconds,
        candidates_measured=sum(candidate.status == "ok" for candidate in tried.values()),
        candidates_dropped=sum(candidate.status != "ok" for candidate in tried.values()),
        notes=tuple(outcome.notes),
    )
    skipped = itertools.islice(_skipped(problem, exporter, tried), _MOST_SKIPPED)
    return Ranked(ranking, {}, [*tried.values(), *skipped], outcome.profiler)


def _skipped(problem: Problem, exporter: Exporter, tried: dict[str, Candidate]) -> Iterator[Candidate]:
    allowed = set(exporter.menu.configs)
    for config in problem.configs:
        if config not in tried:
            reason = "the search ended before it" if config in allowed else "where= rules it out"
            yield _candidate(problem, _params(problem, json.loads(config)), status="skipped", reason=reason)


def _candidate(problem: Problem, params: Json, **fate: Any) -> Candidate:
    is_default = config_id(params) == problem.default.id
    description = words(params) + " (default)" * is_default
    return Candidate(params=params, is_default=is_default, description=description, **fate)


def _params(problem: Problem, config: Any) -> Json:
    """In the order declared. None is the default."""
    config = config or json.loads(problem.default.id)
    return {name: config[name] for name in problem.declared.space.names}


def _default_alone(request: tuning.Request, problem: Problem, why: str) -> Result:
    """Nothing is stored, since the default runs anyway."""
    tuning.warn(request, f"it keeps its default, because {why}")
    default = Solution(is_default=True, time_us=0, speedup=1, params=_params(problem, None))
    ranking = Ranking(source="modeled", solutions=(default,), fallback_reason=why)
    return Result.of(request.name, str(problem.call), ranking, 1, None, reused=False)
