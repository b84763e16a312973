"""The search over a program's groups, with the time spent where the program spends it."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np
from pydantic import JsonValue

from autotune.core.compiler import Choice, Compiler
from autotune.core.tiling.pool import Limits
from autotune.core.tiling.tiling import Tiling
from autotune.runner import inputs
from autotune.runner.check import Reference, coarsest
from autotune.runner.contest import CHECK_SECONDS, Contest
from autotune.runner.inputs import Arrays
from autotune.runner.log import Log
from autotune.runner.records import Trial
from autotune.runner.timer import Timer

# The first is NaN as a float and the second huge, so that an unwritten element cannot pass as both.
_POISONS = (0xFF, 0x7B)


class Kernel(Timer):
    """A generated kernel, whose outputs and workspace are poisoned when it runs to be checked."""

    def outputs(self, again: bool = False) -> Arrays:
        return jax.block_until_ready(self.function(*self.inputs, poison=_POISONS[again]))


class GroupSubject:
    """The tilings of one group, held against XLA's version of it."""

    def __init__(self, compiler: Compiler, limits: Limits, g: int, reference: Reference) -> None:
        self.scope = compiler.groups[g].name
        self.space = compiler.space(g, limits)
        self.reference, self.verify = reference, reference.verify
        self._compiler, self._limits, self._g = compiler, limits, g

    def code(self, tiling: Tiling) -> Hashable:
        return tiling.key

    def build(self, tiling: Tiling) -> Kernel:
        return Kernel(self._compiler.trial(self._g, tiling), self.reference.inputs, (), len(tiling.grids))

    def describe(self, tiling: Tiling | None) -> str:
        return "XLA" if tiling is None else self._compiler.describe(self._g, tiling)

    def encode(self, tiling: Tiling) -> JsonValue:
        return tiling.to_json()

    def decode(self, config: Any) -> Tiling | None:
        try:
            tiling = Tiling.from_json(config)
        except ValueError:
            return None
        return tiling if self.adapt(tiling) == tiling else None

    def adapt(self, tiling: Tiling) -> Tiling | None:
        """A tiling from another shape, made legal for this one."""
        choice = tuple(tiling if g == self._g else None for g in range(len(self._compiler.groups)))
        return self._compiler.adapt(choice, self._limits)[self._g]


class GroupSearch:
    """Groups of one digest are searched once, as the first of them, their leader."""

    def __init__(self, compiler: Compiler, limits: Limits, log: Log, seed: int) -> None:
        self._compiler, self._limits, self._log, self._seed = compiler, limits, log, seed
        first: dict[str, int] = {}
        self.leaders = [first.setdefault(group.digest, g) for g, group in enumerate(compiler.groups)]
        self._runs = dict.fromkeys(first.values(), 0.0)
        for leader, group in zip(self.leaders, compiler.groups, strict=True):
            self._runs[leader] += group.repeats
        self.contests: dict[int, Contest[Tiling]] = {}
        self.subjects: dict[int, GroupSubject] = {}
        self.uninformative: list[str] = []
        self._captured: dict[int, Arrays] = {}

    def capture(self, arrays: Arrays) -> None:
        """Run the program once to see the leaders' real inputs. Without this they get random ones."""
        groups, probe = self._compiler.groups, self._compiler.probe()
        starts = np.cumsum([0, *(len(group.inputs) for group in groups)]).tolist()

        def wanted(*arguments: jax.Array) -> dict[int, Arrays]:
            seen = probe.call(*arguments)
            return {g: seen[starts[g] : starts[g + 1]] for g in self._runs}

        self._captured = jax.block_until_ready(jax.jit(wanted)(*arrays))

    def open(self, starts: Sequence[Choice], until: float) -> None:
        """Measure one tiling of each group, heaviest first. Those of `starts` are tried before any other."""
        modeled = {
            g: runs * self._compiler.space(g, self._limits).default_us for g, runs in self._runs.items()
        }
        measured_before = {trial.scope for trial in self._log.history}
        for g in sorted(modeled, key=lambda g: -modeled[g]):
            name = self._compiler.groups[g].name
            if self.contests and self._log.elapsed > until and name not in measured_before:
                continue
            xla = Trial(scope=name, config=None, description="XLA")
            if xla.id not in self._log.dropped:
                with self._log.trying(xla, CHECK_SECONDS, "being prepared"):
                    self._prepare(g)
            if g in self.contests:
                self.contests[g].search.suggest(tiling for choice in starts if (tiling := choice[g]))
                if not self.contests[g].search.best(1):
                    self._step(g, until)

    def improve(self, until: float) -> None:
        """Go on until the time is up or every space is exhausted."""
        remaining, informed = dict(self.contests), set[int]()
        while remaining and self._log.elapsed < until and not self._log.full:
            g = max(remaining, key=lambda g: self._weight(g) / (remaining[g].spent + 0.05))
            if g not in informed:
                remaining[g].search.suggest(self._from_siblings(g, informed))
                informed.add(g)
            if not self._step(g, until):
                del remaining[g]

    def finalists(self, count: int, seconds: float, model: Choice) -> dict[int, list[tuple[Tiling, float]]]:
        """Each leader's best tilings and the model's, fully checked, with their times over XLA's."""
        total = sum(map(self._weight, self.contests))
        return {
            g: contest.playoff(count, seconds * self._weight(g) / total, model[g])
            for g, contest in self.contests.items()
        }

    def _prepare(self, g: int) -> None:
        program = self._compiler.isolate(g)
        xla = Timer.compile(program)
        given = self._captured.pop(g, [None] * len(program.inputs))
        if (found := inputs.find(xla.run, program.inputs, given, self._seed)) is None:
            self.uninformative.append(self._compiler.groups[g].name)
            return
        xla.inputs, outputs = found
        exact = functools.partial(self._compiler.reference, g, [np.asarray(array) for array in xla.inputs])
        precision = coarsest(spec.dtype for spec in (*program.inputs, *program.outputs))
        reference = Reference(xla.run, xla.inputs, outputs, exact, precision)
        self.subjects[g] = GroupSubject(self._compiler, self._limits, g, reference)
        self.contests[g] = Contest(self.subjects[g], xla.sample, self._log, self._seed)

    def _step(self, g: int, until: float) -> bool:
        went_on = self.contests[g].step()
        default = sum(self._runs[g] * contest.default_us for g, contest in self.contests.items())
        speedup = default / sum(map(self._weight, self.contests))
        self._log.progress("searching", 0.8 * min(1, self._log.elapsed / max(until, 1e-3)), speedup)
        return went_on

    def _weight(self, g: int) -> float:
        return max(self._runs[g], 1e-3) * self.contests[g].best_us

    def _from_siblings(self, g: int, searched: set[int]) -> list[Tiling]:
        """What has won for groups that differ from this one only in their extents."""
        groups = self._compiler.groups
        siblings = [other for other in searched if groups[other].structure == groups[g].structure]
        winners = [tiling for other in siblings[:3] for tiling in self.contests[other].search.best(1)]
        return [adapted for tiling in winners if (adapted := self.subjects[g].adapt(tiling))]
