"""Choosing what one function's signatures run, and keeping the counts that the choice depends on."""

from __future__ import annotations

import contextlib
import functools
import logging
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from autotune.core.engine import cache, policy, recording
from autotune.core.engine.background import worker
from autotune.core.engine.entry import Entry
from autotune.core.engine.ffi import UnknownFFI
from autotune.core.engine.primitive import Flat
from autotune.core.engine.request import Miss, Plan, Request, label
from autotune.core.engine.signatures import Args, Kwargs, Parameters
from autotune.core.runtime import devices
from autotune.core.runtime.capture import Body, NotExportable
from autotune.manifests.errors import AutotuneWarning
from autotune.manifests.settings import Settings, config, current

log = logging.getLogger("autotune.engine")

IN_BACKGROUND = Plan("default", "its code is being generated in the background")


class Decider:
    """`overrides` are the settings that were given for this function alone."""

    def __init__(self, name: str, parameters: Parameters, overrides: Mapping[str, Any]) -> None:
        self.name, self.parameters, self.overrides = name, parameters, overrides
        self.stats = policy.Stats()
        self._warned = False

    def settings(self) -> Settings:
        return current(**self.overrides)

    def request(self, entry: Entry, settings: Settings) -> Request:
        """Raises NotExportable."""
        if entry.obstacle:
            raise NotExportable(entry.obstacle)
        if entry.request and entry.request.settings == settings:
            return entry.request
        return Request(self.name, Body.of(entry.traced), settings)

    def verdict(self, settings: Settings, stats: policy.Stats, requests: int) -> policy.Verdict:
        always = settings.always_compile_on_cache_miss
        return policy.decide(settings.mode, always, stats, requests, worker.pending)

    def decide(self, entry: Entry, args: Args, kwargs: Kwargs) -> None:
        """Make `entry.call` the right executable for this call, which has been counted. Raises Miss."""
        revision, settings = config.revision, self.settings()
        try:
            with entry.lock:
                final = True
                if entry.settled_at != revision and not entry.failed:
                    with self._or_default(entry):
                        final = self._choose(entry, self.request(entry, settings), args, kwargs)
                if final and not entry.evicted:
                    entry.settled_at, entry.request = revision, None
        finally:
            self.admit(entry, settings)

    def solve(self, body: Body, platform: str) -> Flat | None:
        """The solution for a call inside another function that is being lowered. Nothing is counted."""
        if platform != devices.platform():
            return None
        request, call = Request(self.name, body, self.settings()), label(self.name, body.signature)
        try:
            if count := recording.counter(request):
                count()
            plan = request.known() or request.untuned()
            if solution := request.build(plan):
                _rehearse(solution, body)
        except (Miss, AutotuneWarning):
            raise
        except Exception as error:
            plan, solution = Plan("default", _reason(error)), None
            self._report(call, error)
        _log(call, plan)
        return solution

    def _choose(self, entry: Entry, request: Request, args: Args, kwargs: Kwargs) -> bool:
        """Whether the choice holds for later calls too."""
        entry.on_call = entry.on_call or recording.counter(request)
        settings, limits = request.settings, request.settings.key_fields()
        prepare = functools.partial(entry.prepare, request.body, self.parameters, args, kwargs)
        if plan := request.known():
            entry.generated_under = None
            if entry.plan and entry.plan.choice == plan.choice:
                entry.relabel(plan)
                _log(str(entry), plan)
            else:
                solution = request.build(plan)
                _install(entry, plan, solution and prepare()(solution))
            return True
        if entry.generated_under == limits:
            return True
        verdict = self.verdict(settings, self.stats, entry.requests)
        if not verdict.generate:
            _install(entry, Plan("default", verdict.reason))
            entry.request = request
            return verdict.final
        entry.generated_under = limits
        if settings.mode == "async":
            _install(entry, IN_BACKGROUND)
            worker.submit(functools.partial(self._generate_later, entry, entry.plan, request, prepare()))
        else:
            _install(entry, *self._generate(request, lambda solution: prepare()(solution)))
        return True

    def _generate(self, request: Request, finish: Callable[[Flat], Any]) -> tuple[Plan, Any]:
        start = time.perf_counter()
        plan = request.untuned()
        try:
            solution = request.build(plan)
            return plan, solution and finish(solution)
        finally:
            self._count_compile(time.perf_counter() - start)

    def _generate_later(
        self, entry: Entry, waiting: Plan | None, request: Request, finish: Callable[[Flat], Any]
    ) -> None:
        if entry.evicted:
            return
        with self._or_default(entry):
            result = self._generate(request, finish)
            with entry.lock:
                if entry.plan is waiting:  # Otherwise a stored result or new settings came meanwhile.
                    _install(entry, *result)
        self.admit(entry, request.settings)

    def _count_compile(self, seconds: float) -> None:
        stats = self.stats
        stats.compiles += 1
        stats.compile_time += seconds
        # Executions only grow, so this is the one moment at which the rule can start to hold.
        if not stats.megamorphic and policy.is_megamorphic(stats):
            stats.megamorphic = True
            log.info(
                "%s is megamorphic (%d compiles in %d executions): new signatures will run the default",
                *(self.name, stats.compiles, stats.executions),
            )

    @contextlib.contextmanager
    def _or_default(self, entry: Entry) -> Iterator[None]:
        try:
            yield
        except (Miss, AutotuneWarning):
            raise
        except Exception as error:
            entry.failed = True
            _install(entry, Plan("default", _reason(error)))
            self._report(str(entry), error)

    def _report(self, call: str, error: Exception) -> None:
        if isinstance(error, UnknownFFI):
            _warn_once(f"Every function runs as under jax.jit, because {error}")
        if isinstance(error, NotExportable):
            return
        log.debug("%s could not be compiled", call, exc_info=error)
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{call} runs as under jax.jit, because {_reason(error)}", AutotuneWarning, stacklevel=1
            )

    def admit(self, entry: Entry, settings: Settings) -> None:
        with cache.lock:
            if not entry.evicted:
                cache.admit(entry, settings.cache_entries, settings.cache_bytes)


def _rehearse(solution: Flat, body: Body) -> None:
    """Compile a solution alone. If XLA refused it as part of the outer function, that would be too late."""
    specs = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in body.jaxpr.in_avals)
    jax.jit(solution).lower(*specs).compile()


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, AutotuneWarning, stacklevel=1)


def _install(entry: Entry, plan: Plan, executable: Any = None) -> None:
    entry.install(plan, executable)
    _log(str(entry), plan)


def _log(call: str, plan: Plan) -> None:
    log.info("%s: %s, because %s", call, plan.source, plan.reason)


def _reason(error: Exception) -> str:
    if isinstance(error, NotExportable):
        return str(error)
    return f"autotune failed on it ({type(error).__name__}: {str(error)[:300]})"
