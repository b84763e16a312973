"""A tunable's request from start to end. The runner has none of its code, so it asks for each program."""

from __future__ import annotations

import functools
import importlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from pydantic import JsonValue

from autotune.core.runtime.program import Program
from autotune.core.tiling.surrogate import Features
from autotune.core.tunable.values import config_id, words
from autotune.runner.check import Reference
from autotune.runner.contest import CHECK_SECONDS, Contest
from autotune.runner.final import Entry, Final
from autotune.runner.inputs import Arrays, is_inexact
from autotune.runner.log import Log, Wrong
from autotune.runner.records import Attempt, Job, Menu, Outcome, Trial
from autotune.runner.timer import Timer
from autotune.runner.tune import find_reference

BUDGET_SECONDS = 25.0
"""Unless one is given. Most spaces are exhausted sooner."""

_RACE_SECONDS = 1.2
_UNCHECKED = (
    "the default is kept, since the outputs were constant or not finite on every input tried and no "
    "configuration could be checked; give real inputs (--arg FILE.npy, --inputs, or arrays in Python)"
)


class Configurations:
    """A contest's subject, and its own space. A candidate is a configuration's id."""

    scope = "configuration"

    def __init__(self, menu: Menu, load: Callable[[str], Program], reference: Reference) -> None:
        self.space, self.verify, self.inputs = self, reference.verify, reference.inputs
        self._default, self._load = menu.default, load
        self._params: dict[str, dict[str, Any]] = {config: json.loads(config) for config in menu.configs}

    def ranked(self) -> list[str]:
        return list(self._params)

    def neighbours(self, _: str) -> list[str]:
        return []

    def predict(self, _: str) -> None:
        return None

    def features(self, config: str) -> Features:
        return {name: v if isinstance(v, int | float) else str(v) for name, v in self._params[config].items()}

    def code(self, config: str) -> str:
        return config

    def build(self, config: str) -> Timer:
        return Timer.compile(self._load(config), self.inputs)

    def describe(self, config: str | None) -> str:
        return words(json.loads(config or self._default))

    def encode(self, config: str) -> JsonValue:
        return self._params[config]

    def decode(self, params: Any) -> str | None:
        return config if (config := config_id(params)) in self._params else None


class Standard(Reference):
    """Outputs to match within the user's tolerances, where there are any, which nothing then widens."""

    def __init__(self, found: Reference, menu: Menu) -> None:
        super().__init__(found._run, found.inputs, found.outputs, coarsest=found._coarsest)
        self._menu = menu
        if (menu.rtol, menu.atol) != (None, None):
            self._spreads = [np.broadcast_to(0.0, output.size) for output in found.outputs]

    def verify(self, outputs: Arrays) -> None:
        try:
            super().verify(outputs)
        except Wrong as error:
            whose = "the reference" if self._menu.has_reference else "the default"
            raise Wrong(str(error).replace("the default", whose)) from None

    def _tolerances(self, index: int) -> tuple[float, float]:
        rtol, atol = super()._tolerances(index)
        if self._menu.rtol is not None and is_inexact(self.outputs[index].dtype):
            rtol, atol = self._menu.rtol, self._menu.rtol * self._scales[index]
        return rtol, atol if self._menu.atol is None else self._menu.atol


def tune(
    inputs: Callable[[Program], Sequence[jax.Array | None]],
    ask: Callable[[str], bytes],
    job: Job,
    log: Log,
) -> Outcome:
    """`inputs` gives the arrays that came with the job, and `ask` what the proxy has under a name."""
    log.progress("preparing", 0)
    menu, budget = Menu.model_validate_json(ask(Menu.NAME)), job.budget_s or BUDGET_SECONDS

    @functools.lru_cache(32)
    def load(name: str) -> Program:
        program = Program.from_bytes(ask(name))
        if b"mosaic_gpu" in program.module:  # Importing it registers its custom call.
            importlib.import_module("jax.experimental.mosaic.gpu")
        return program

    began = log.elapsed
    with log.during(Attempt(seconds=600, doing="compiling the default")):
        program = load(menu.default)
        default = Timer.compile(program)
        compile_seconds = log.elapsed - began
        standard = Timer.compile(load(Menu.REFERENCE)) if menu.has_reference else default
    found = find_reference(standard, program, inputs(program), job, log)
    default.inputs = standard.inputs
    reference = found and Standard(found, menu)
    with log.during(Attempt(seconds=CHECK_SECONDS, doing="running the default")):
        try:
            if reference and menu.has_reference:
                reference.verify(default.outputs())
        except Wrong as error:
            fate: Any = {"status": "wrong", "reason": str(error)}
            log.record(Trial(scope=Configurations.scope, config=None, description="the default", **fate))
            return Outcome(fallback_reason=str(error))
        final = Final(default, json.loads(menu.default), compile_seconds, log)

    if reference:
        subject = Configurations(menu, load, reference)
        until = log.elapsed + max(0.8 * budget - log.elapsed, 0.6 * budget - job.spent_s, 0)
        finalists = _search(subject, default, job, log, until)
        log.progress("racing", 0.8)
        entries = (
            Entry(subject.encode(c), subject.describe(c), functools.partial(load, c)) for c in finalists
        )
        final.admit(entries, reference.verify, lambda rivals: rivals >= max(4, job.topn))
    log.progress("racing", 0.9)
    solutions = final.rank(job.topn, 0.15 * job.budget_s if job.budget_s else _RACE_SECONDS, job.seed)
    return Outcome(solutions=solutions, profiler=Timer.clock.name, notes=[] if reference else [_UNCHECKED])


def _search(subject: Configurations, default: Timer, job: Job, log: Log, until: float) -> list[str]:
    """The configurations that passed, fastest first."""
    contest = Contest(subject, default.sample, log, job.seed)
    search, count = contest.search, len(subject.ranked())
    search.suggest(filter(None, map(subject.decode, job.seeds)))
    while not job.last_run and not log.full and (log.elapsed < until or not search.times) and contest.step():
        done = max(len(search.times) / count, log.elapsed / until)
        log.progress("searching", 0.8 * min(done, 1), contest.default_us / contest.best_us)
    return search.best(count)
