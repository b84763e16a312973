"""The measured search of one space: each candidate is checked, then timed beside the best so far."""

from __future__ import annotations

import math
import time
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, Generic, Protocol

import numpy as np
from pydantic import JsonValue

from autotune.core.tiling.search import C, Search, Space
from autotune.runner.log import Log
from autotune.runner.race import SLOW_US, Sampler, Standing, duel, race
from autotune.runner.records import Trial

COMPILE_SECONDS = 30.0
CHECK_SECONDS = 120.0

_CLEARLY = 0.8
_FAR_AHEAD = 0.4


class Runnable(Protocol):
    def outputs(self, again: bool, /) -> Sequence[Any]:
        """Run to the end. A finalist is run `again`, over other poison where there is any."""

    def sample(self) -> float:
        """Run, and return the time in microseconds."""


class Subject(Protocol[C]):
    """What a contest needs to know of its candidates: a group's tilings, or a user's configurations."""

    scope: str

    @property
    def space(self) -> Space[C]: ...

    def code(self, candidate: C, /) -> Hashable:
        """Equal for candidates that share their compiled code."""

    def build(self, candidate: C, /) -> Runnable:
        """Compile a candidate. Any exception drops it, with that reason."""

    def verify(self, outputs: Sequence[Any], /) -> None:
        """Raise `Wrong` unless the outputs are right."""

    def describe(self, candidate: C | None, /) -> str:
        """A candidate in words; None is the default."""

    def encode(self, candidate: C, /) -> JsonValue: ...

    def decode(self, config: JsonValue, /) -> C | None:
        """The candidate that an earlier run recorded, or None if it is not one of this space."""


class Contest(Generic[C]):
    """Times are kept as multiples of the default's first time, so that drift does not rank them."""

    def __init__(self, subject: Subject[C], default: Sampler, log: Log, seed: int = 0) -> None:
        self.subject, self._default, self._log = subject, default, log
        self.search = Search(subject.space, seed, subject.code)
        self.spent = 0.0
        self._random = np.random.default_rng(seed)
        self._built: dict[C, Runnable] = {}
        self._holder: C | None = None
        self._retried: set[C] = set()
        self._steps = 0

        history = [trial for trial in log.history if trial.scope == subject.scope]
        known = next((trial.time_us for trial in history if trial.config is None and trial.time_us), None)
        self.default_us = known or default()
        if known is None and self.default_us < SLOW_US:
            self.default_us = min(self.default_us, default(), default())
        self.run_seconds = run_limit(self.default_us)
        if known is None:
            trial = Trial(scope=subject.scope, config=None, description=subject.describe(None))
            log.record(timed(trial, self.default_us, Standing(1, 0, 1, self.default_us)))
        for trial in history:
            if trial.config is not None and (candidate := subject.decode(trial.config)) is not None:
                self.search.tell(candidate, trial.time_us)

    @property
    def best_us(self) -> float:
        return min([self.default_us, *self.search.times.values()])

    def step(self) -> bool:
        """Measure one more candidate. False once the space is exhausted."""
        start = time.monotonic()
        candidate = self._second_chance() if self._steps % 8 == 7 else None
        if candidate is None and (candidate := self.search.ask()) is None:
            return False
        self._steps += 1
        incumbent, incumbent_us = self._incumbent()
        began, time_us = time.monotonic(), None
        if (runnable := self._enter(candidate)) is not None:
            trial = self._trial(candidate)
            with self._log.trying(trial, 10 * self.run_seconds, "being timed"):
                standing = duel(runnable.sample, incumbent)
                time_us = standing.ratio * incumbent_us
                self._log.record(timed(trial, time_us, standing))
        self.search.tell(candidate, time_us, time.monotonic() - began)
        kept = {self._holder, *self.search.best(8)}
        self._built = {c: built for c, built in self._built.items() if c in kept}
        self.spent += time.monotonic() - start
        return True

    def playoff(self, count: int, seconds: float, also: C | None = None) -> list[tuple[C, float]]:
        """Check the best `count` again and race them. Gives their times over the default's, best first."""
        finalists = self.search.best(count)
        if (
            also is not None
            and also not in finalists
            and math.isfinite(self.search.times.get(also, math.inf))
        ):
            finalists.append(also)
        entered = self._entered(finalists, thorough=True)
        samplers = [
            self._log.watched(self._trial(candidate), self.run_seconds, runnable.sample)
            for candidate, runnable in entered.items()
        ]
        # A default that is far behind would only use up the time.
        close = self.best_us > _FAR_AHEAD * self.default_us
        if entered and close:
            samplers.insert(0, self._log.watched(None, 10 * self.run_seconds, self._default))
        ratios = [1.0] * len(samplers)
        if len(samplers) > 1:
            ratios = [standing.ratio for standing in race(samplers, seconds, self._random, decisive=False)]
            self._log.rest()
        ratios = ratios[1:] if close else [ratio * self.best_us / self.default_us for ratio in ratios]
        return sorted(zip(entered, ratios, strict=True), key=lambda entry: entry[1])

    def _second_chance(self) -> C | None:
        """A favourite of the model that did badly. One stall in its few samples would turn the search
        away from all that are like it, so it is measured once more."""
        times, best_us = self.search.times, self.best_us
        predicted = {c: us for c in times if math.isfinite(times[c]) and (us := self.search.predicted(c)) > 0}
        least = min(predicted.values(), default=0)
        favourites = [c for c, us in predicted.items() if us < 1.2 * least and c not in self._retried]
        doubtful = [c for c in favourites if times[c] > 1.6 * best_us]
        candidate = min(doubtful, key=predicted.__getitem__, default=None)
        if candidate is not None:
            self._retried.add(candidate)
        return candidate

    def _incumbent(self) -> tuple[Sampler, float]:
        """What the next candidate is timed beside. Each change of it adds an error to the scale of times,
        always in the newcomer's favour, so it changes only for a clearly faster one."""
        times = self.search.times
        while True:
            held = self.default_us if self._holder is None else times[self._holder]
            if self.best_us < _CLEARLY * held:
                self._holder = self.search.best(1)[0] if self.best_us < self.default_us else None
            if self._holder is None:
                return self._default, self.default_us
            if entered := self._entered([self._holder]):
                return entered[self._holder].sample, times[self._holder]

    def _entered(self, candidates: Iterable[C], thorough: bool = False) -> dict[C, Runnable]:
        """Those of the already measured `candidates` that still build and pass."""
        entered = {}
        for candidate in candidates:
            if (runnable := self._enter(candidate, thorough)) is None:
                self.search.tell(candidate, None)
            else:
                entered[candidate] = runnable
        return entered

    def _enter(self, candidate: C, thorough: bool = False) -> Runnable | None:
        if candidate in self._built and not thorough:
            return self._built[candidate]
        trial, runnable = self._trial(candidate), self._built.pop(candidate, None)
        passes = [True] if runnable else [False, True][: 1 + thorough]
        with self._log.trying(trial, COMPILE_SECONDS, "being compiled"):
            runnable = runnable or self.subject.build(candidate)
            for again in passes:
                self._log.announce(trial, self.run_seconds, "running")
                outputs = runnable.outputs(again)
                self._log.announce(trial, CHECK_SECONDS, "being checked")
                self.subject.verify(outputs)
            self._built[candidate] = runnable
        return self._built.get(candidate)

    def _trial(self, candidate: C) -> Trial:
        subject = self.subject
        return Trial(
            scope=subject.scope,
            config=subject.encode(candidate),
            description=subject.describe(candidate),
            predicted_us=subject.space.predict(candidate),
        )


def run_limit(default_us: float) -> float:
    """The seconds after which one run of a candidate counts as hung."""
    return max(2.0, 20e-6 * default_us)


def timed(trial: Trial, time_us: float, standing: Standing) -> Trial:
    found = {"time_us": time_us, "spread_us": time_us * standing.spread, "samples": standing.samples}
    return trial.model_copy(update=found)
