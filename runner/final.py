"""The final: whole programs are checked against the default, raced with it, and ranked."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from pydantic import JsonValue

from autotune.core.runtime.program import Program
from autotune.runner.contest import CHECK_SECONDS, COMPILE_SECONDS, run_limit, timed
from autotune.runner.inputs import Arrays
from autotune.runner.log import Log
from autotune.runner.race import protect, race
from autotune.runner.records import PROGRAM, Ranked, Trial
from autotune.runner.timer import Timer


class Entry(NamedTuple):
    config: JsonValue
    description: str
    program: Callable[[], Program]


class Final:
    """`default` has its inputs already, and took `compile_seconds` to compile."""

    def __init__(self, default: Timer, config: JsonValue, compile_seconds: float, log: Log) -> None:
        self._default, self._log = default, log
        self._trial = Trial(scope=PROGRAM, config=config, description="the default")
        self._compile_limit = COMPILE_SECONDS + 5 * compile_seconds
        self._run_limit = run_limit(default.sample())
        self._rivals: list[tuple[Trial, Timer]] = []

    def admit(
        self, entries: Iterable[Entry], verify: Callable[[Arrays], None], enough: Callable[[int], bool]
    ) -> None:
        """Compile and check entries until there are `enough` good ones."""
        for entry in entries:
            if enough(len(self._rivals)):
                return
            trial = Trial(scope=PROGRAM, config=entry.config, description=entry.description)
            if trial.id in self._log.dropped:
                continue
            with self._log.trying(trial, self._compile_limit, "being compiled"):
                timer = Timer.compile(entry.program(), self._default.inputs)
                self._log.announce(trial, self._run_limit, "running")
                outputs = timer.outputs()
                self._log.announce(trial, CHECK_SECONDS + self._run_limit, "being checked")
                verify(outputs)
                self._rivals.append((trial, timer))

    def rank(self, topn: int, seconds: float, seed: int) -> list[Ranked]:
        trials = [self._trial, *(trial for trial, _ in self._rivals)]
        samplers = [self._log.watched(None, 10 * self._run_limit, self._default.sample)]
        samplers += [self._log.watched(trial, self._run_limit, timer.sample) for trial, timer in self._rivals]
        standings = race(samplers, seconds if self._rivals else 0, np.random.default_rng(seed))
        self._log.rest()
        ranked = []
        for trial, standing in zip(trials, standings, strict=True):
            time_us = standing.ratio * standings[0].time_us
            self._log.record(timed(trial, time_us, standing))
            ranked.append(
                Ranked(
                    is_default=trial is self._trial,
                    time_us=time_us,
                    spread_us=time_us * standing.spread,
                    speedup=1 / standing.ratio,
                    config=trial.config,
                )
            )
        return [ranked[index] for index in protect(standings, topn)]
