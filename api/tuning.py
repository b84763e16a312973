"""Tuning one program: reuse what is stored, else measure, else ask the cost model; then publish."""

from __future__ import annotations

import contextlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from autotune import rankings
from autotune.core.compiler import Compiler, code_version
from autotune.core.engine import cache, ffi, keys
from autotune.core.runtime import devices
from autotune.core.runtime.capture import NotExportable
from autotune.core.runtime.program import Program
from autotune.manifests import staging, status
from autotune.manifests.container import Kernel
from autotune.manifests.errors import AutotuneError, AutotuneWarning, StoreError
from autotune.manifests.generation import Generation
from autotune.manifests.schema import Key, Manifest, Ranking, Solution
from autotune.manifests.settings import Settings
from autotune.manifests.store import Store
from autotune.manifests.units import format_size
from autotune.rankings import Ranked
from autotune.result import Result
from autotune.runner import proxy
from autotune.runner.records import Outcome, Progress


class Deferred(Exception):
    """The program was handed to `Request.defer`, which gives its results later."""

    tunables: Sequence[Result] = ()  # those that it calls, which were tuned here


@dataclass(frozen=True)
class Request:
    name: str
    settings: Settings
    force: bool = False  # measure even if a result is stored
    check: bool = False  # only look it up
    progress: Callable[[Progress], None] | None = None
    defer: Callable[[Request, Program, Key, Sequence[Any] | None], None] | None = None  # to a cluster
    seeds: Sequence[Any] = ()  # solutions to try first, in place of those in the store


def tune(request: Request, program: Program, signature: str, inputs: Sequence[Any] | None = None) -> Result:
    """`inputs` has an array, or None to have one made up, for each of the program's inputs."""
    settings, machine = request.settings, devices.wanted(request.settings)
    if settings.pgo and not (request.check or request.defer):
        devices.require_present(settings)
    try:
        compiler = keys.compiler_for(program, machine)
        if not (request.check or request.defer):
            ffi.require({})
    except NotExportable as error:
        return untunable(request, signature, str(error))
    key = keys.key_for(compiler, signature, settings, machine)
    if request.defer:
        request.defer(request, program, key, inputs)
        raise Deferred
    if stored := reusable(request, key):
        path = stored.path if request.check else _with_current_code(request, compiler, program, stored)
        return Result.of(request.name, signature, stored.ranking, settings.topn, path, reused=True)
    return conclude(request, key, program, _rank(request, compiler, program, key, inputs))


def reusable(request: Request, key: Key) -> Generation | None:
    """The stored generation that answers the request, if any. A check that finds none fails."""
    store = Store(request.settings.store)
    stored = None if request.force and not request.check else store.lookup(key)
    if stored and _was_checked_on_other_code(stored.manifest):
        if request.check:
            raise AutotuneError("it would miss: its GPU code has changed since it was measured")
        return None
    if request.check and not stored:
        raise AutotuneError(f"it would miss: {store.explain_miss(request.name, key)}")
    return stored if stored and (request.check or _suffices(stored.ranking, request.settings)) else None


def _was_checked_on_other_code(manifest: Manifest) -> bool:
    machine = manifest.key.hardware
    on_gpu = manifest.kind == "function" and machine.platform == "cuda"
    return on_gpu and manifest.code_version != keys.code_version_for(machine)


def conclude(request: Request, key: Key, program: Program, ranked: Ranked) -> Result:
    """Say what the user should know of a new ranking, and publish it."""
    ranking = ranked.ranking
    if ranking.fallback_reason:
        warn(request, f"ranked by the cost model, because measuring failed: {ranking.fallback_reason}")
    for note in ranking.notes:
        warn(request, note)
    published = _publish(request, key, program, ranked)
    return Result.of(request.name, key.signature, ranking, request.settings.topn, published, reused=False)


def earlier_solutions(store: Store, key: Key) -> Sequence[Solution]:
    """Where a search starts: what won for this very key, or else for the nearest shape or machine."""
    with warnings.catch_warnings(action="ignore", category=AutotuneWarning):
        earlier = store.lookup(key)
        earlier = earlier if earlier and earlier.ranking.source == "measured" else store.nearest(key)
    return earlier.ranking.solutions if earlier else ()


def earlier_winners(store: Store, key: Key) -> list[Any]:
    """The tilings of those solutions."""
    solutions = earlier_solutions(store, key)
    return [[group.tiling for group in found.groups] for found in solutions if not found.is_default]


def untunable(request: Request, signature: str, why: str) -> Result:
    warn(request, f"it cannot be tuned and runs as under jax.jit: {why}")
    return Result.of(request.name, signature, rankings.untunable(why), 1, None, reused=False)


def _suffices(stored: Ranking, settings: Settings) -> bool:
    # A note asks for real inputs, which are no part of the key: this request may be the one that has them.
    if stored.fallback_reason or stored.notes or stored.topn < settings.topn:
        return False
    return stored.source == ("measured" if settings.pgo else "modeled")


def _rank(
    request: Request, compiler: Compiler, program: Program, key: Key, inputs: Sequence[Any] | None
) -> Ranked:
    settings, started = request.settings, time.monotonic()
    outcome = _measure(request, program, key, inputs) if settings.pgo else Outcome()
    if outcome.solutions and not outcome.fallback_reason:
        ranked = rankings.measured(compiler, outcome)
    else:
        ranked = rankings.modeled(compiler, keys.limits(settings), settings.topn, outcome.candidates)
    facts = {
        "fallback_reason": outcome.fallback_reason,
        "candidates_measured": outcome.candidates_measured,
        "notes": tuple(outcome.notes),
        "topn": settings.topn,
        "budget_s": settings.budget or 0.0,
        "elapsed_s": time.monotonic() - started,
    }
    return ranked._replace(ranking=ranked.ranking.model_copy(update=facts))


def _measure(request: Request, program: Program, key: Key, inputs: Sequence[Any] | None) -> Outcome:
    if reason := too_large(program):
        return Outcome(fallback_reason=reason)
    seeds = request.seeds or earlier_winners(Store(request.settings.store), key)
    with workplace(request, key) as store:
        return proxy.measure(
            store, request.name, key, program, request.settings, inputs, seeds, request.progress
        )


def too_large(program: Program) -> str | None:
    """Why measuring it would exhaust the machine's memory, if it would."""
    needed = sum(spec.size * spec.dtype.itemsize for spec in (*program.inputs, *program.outputs))
    if needed > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2:
        return f"its arrays take {format_size(needed)}, over half of this machine's memory"
    return None


@contextlib.contextmanager
def workplace(request: Request, key: Key) -> Iterator[Store]:
    """The store in which to stage the runner."""
    store = Store(request.settings.store)
    with contextlib.ExitStack() as stack:
        try:
            with staging.stage(store, Manifest(name=request.name, key=key), b"", Kernel()):
                pass
        except StoreError:  # read-only or full, but the ranking is still worth printing
            store = Store(stack.enter_context(tempfile.TemporaryDirectory(prefix="autotune-")))
        yield store


def _with_current_code(request: Request, compiler: Compiler, program: Program, stored: Generation) -> Path:
    """After an upgrade the ranking holds but its object code is stale, so it is published again."""
    manifest = stored.manifest
    if manifest.code_version == code_version(compiler.target) and manifest.versions == status.versions():
        return stored.path
    try:
        if any(compiler.adapt(c, keys.limits(request.settings)) != c for c in _choices(stored.ranking)):
            return stored.path
    except ValueError:
        return stored.path
    objects = rankings.objects(compiler, stored.ranking)
    ranked = Ranked(stored.ranking, objects, stored.kernel.candidates, manifest.profiler)
    return _publish(request, manifest.key, program, ranked) or stored.path


def _choices(ranking: Ranking) -> list[Any]:
    return [keys.choice_of(solution) for solution in ranking.solutions if not solution.is_default]


def _publish(request: Request, key: Key, program: Program, ranked: Ranked) -> Path | None:
    return publish(request, key, {"program": program.to_bytes()}, ranked, "function")


def publish(request: Request, key: Key, blobs: Mapping[str, bytes], ranked: Ranked, kind: Any) -> Path | None:
    """None, with a warning, if the store cannot be written."""
    manifest = Manifest(
        name=request.name,
        kind=kind,
        key=key,
        versions=status.versions(),
        code_version=ranked.code_version or keys.code_version_for(key.hardware),
        profiler=ranked.profiler,
    )
    kernel = Kernel(blobs).with_results(ranked.objects, ranked.candidates)
    try:
        with staging.stage(Store(request.settings.store), manifest, proxy.script(), Kernel()) as staged:
            generation = staged.publish(ranked.ranking, kernel)
    except StoreError as error:
        warn(request, f"the result was not saved: {error}")
        return None
    if (kept := len(generation.ranking.solutions)) < len(ranked.ranking.solutions):
        warn(request, f"only the best {kept} solutions were saved, to keep the manifest within 1 MiB")
    cache.refresh()
    return generation.path


def warn(request: Request, message: str) -> None:
    warnings.warn(f"{request.name}: {message}", AutotuneWarning, stacklevel=2)
