"""The legal tilings of a group within resource limits, normalised and ordered by the cost model."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from autotune.core.codegen.target import Target
from autotune.core.fusion.cuts import KEEP_FROM, Fusion
from autotune.core.fusion.group import Group
from autotune.core.fusion.plan import Plan, Planner
from autotune.core.tiling import cost
from autotune.core.tiling.default_cost import default_us
from autotune.core.tiling.nests import Option, PhaseSpace
from autotune.core.tiling.tiling import Tiling

_CUTS = ((60, KEEP_FROM), (60, 60), (60, 0), (10, KEEP_FROM), (10, 0), (1000, 0))  # (tolerance, keep)
_MOST_SLICES = 1 << 12
_POOL_SHAPES, _POOL_OPTIONS, _POOL_PHASES = 5, 40, 8


@dataclass(frozen=True)
class Limits:
    max_cores: int
    max_workspace: int


class Space:
    def __init__(self, group: Group, limits: Limits, target: Target) -> None:
        self.group, self.limits, self.target = group, limits, target
        self.planner = Planner(group)
        self._phases: dict[object, PhaseSpace] = {}
        self.default_us = default_us(group, limits.max_cores, target.vector_bytes // 4)

    def phases(self, fusion: Fusion, cores: int) -> list[PhaseSpace]:
        plan = self.planner.plan(fusion)
        scratch = min(1 << 22, (self.limits.max_workspace - plan.workspace) // cores)
        for phase in plan.phases:
            if (phase, scratch) not in self._phases:
                self._phases[phase, scratch] = PhaseSpace(phase, self.target, scratch)
        return [self._phases[phase, scratch] for phase in plan.phases]

    def options(self, tiling: Tiling) -> Iterator[tuple[PhaseSpace, Option]]:
        options = map(Option, tiling.nests, tiling.parts)
        return zip(self.phases(tiling.fusion, tiling.cores), options, strict=True)

    def predict(self, tiling: Tiling) -> float:
        """Microseconds."""
        fixed = cost.launch_us(tiling.cores) + cost.workspace_us(self.planner.plan(tiling.fusion).workspace)
        return fixed + sum(space.predict(option, tiling.cores) for space, option in self.options(tiling))

    @functools.cached_property
    def _core_counts(self) -> list[int]:
        most = self.limits.max_cores
        return sorted({most, *(1 << k for k in range(most.bit_length()))}, reverse=True)

    def _fusions(self, slices: Sequence[int]) -> list[Fusion]:
        """One fusion for each distinct plan."""
        found: dict[Plan, Fusion] = {}
        folds = any(stage.fan_in > 1 for stage in self.group.stages)
        for count, split in itertools.product(slices, (1, 2, 0) if folds else (0,)):
            for tolerance, keep in _CUTS:
                fusion = Fusion(tolerance, keep, split, count)
                found.setdefault(self.planner.plan(fusion), fusion)
        return list(found.values())

    def _tiling(self, fusion: Fusion, options: Sequence[Option], cores: int) -> Tiling:
        nests, parts = zip(*options, strict=True)
        return Tiling(fusion, nests, parts, min(cores, max(map(math.prod, parts))))

    def _modeled(self, fusion: Fusion, cores: int) -> Tiling | None:
        options = [space.best(cores) for space in self.phases(fusion, cores)]
        return self._tiling(fusion, [option for option in options if option], cores) if all(options) else None

    def _with_cores(self, tiling: Tiling, cores: int) -> Tiling | None:
        spaces = self.phases(tiling.fusion, cores)
        options = [space.retiled(nest, cores) for space, nest in zip(spaces, tiling.nests, strict=True)]
        return self._tiling(tiling.fusion, [o for o in options if o], cores) if all(options) else None

    def _bases(self, slices: Sequence[int], margin: float) -> list[Tiling]:
        """The model's choice for each plan that may come within `margin` times the best, best first."""
        found: list[Tiling] = []
        most = self.limits.max_cores
        least = {
            f: sum(phase.least_us(most) for phase in self.phases(f, most)) for f in self._fusions(slices)
        }
        for fusion in sorted(least, key=least.__getitem__):
            if found and least[fusion] + 1 > margin * min(map(self.predict, found)):
                break
            if base := next(
                filter(None, (self._modeled(fusion, cores) for cores in self._core_counts)), None
            ):
                short = self.predict(base) < 100  # Only then can fewer cores be faster.
                fewer = (self._with_cores(base, cores) for cores in self._core_counts[1:] * short)
                found.append(min([base, *filter(None, fewer)], key=self.predict))
        return sorted(found, key=self.predict)

    @functools.cached_property
    def best(self) -> Tiling | None:
        """The model's first pick, or None if nothing fits the limits."""
        return next(iter(self._bases([4 * self.limits.max_cores], 0.8)), None)

    def ranked(self) -> list[Tiling]:
        """A broad pool: each promising plan, varied one phase at a time."""
        return list(self._ranked)

    @functools.cached_property
    def _ranked(self) -> list[Tiling]:
        cores = self.limits.max_cores
        bases = self._bases([4 * cores, max(2, cores), 16 * cores], 3)
        pool = list(bases)
        for base in (base for base in bases if self.predict(base) <= 4 * self.predict(bases[0])):
            for k in self._costliest(base):
                space = self.phases(base.fusion, base.cores)[k]
                options = space.ranked(base.cores, _POOL_SHAPES)
                firsts = {(o.nest.order, o.nest.lanes): o for o in reversed(options)}.values()
                pool += [self._varied(base, k, option) for option in (*options[:_POOL_OPTIONS], *firsts)]
            pool += self.neighbours(base)
        return sorted(dict.fromkeys(pool), key=self.predict)

    def _costliest(self, tiling: Tiling) -> list[int]:
        times = [space.predict(option, tiling.cores) for space, option in self.options(tiling)]
        order = sorted(range(len(times)), key=times.__getitem__, reverse=True)
        return [k for k in order[:_POOL_PHASES] if times[k] >= 0.03 * sum(times)]

    def _varied(self, tiling: Tiling, phase: int, option: Option) -> Tiling:
        options = [option if k == phase else old for k, (_, old) in enumerate(self.options(tiling))]
        return self._tiling(tiling.fusion, options, tiling.cores)

    def neighbours(self, tiling: Tiling) -> list[Tiling]:
        """Legal tilings one change away."""
        pairs = list(self.options(tiling))
        found = [self._with_cores(tiling, cores) for cores in self._core_counts if cores != tiling.cores]
        for k in self._costliest(tiling):
            found += [
                self._varied(tiling, k, other) for other in pairs[k][0].neighbours(pairs[k][1], tiling.cores)
            ]
        return [other for other in dict.fromkeys(found) if other and other != tiling]

    def adapt(self, tiling: Tiling) -> Tiling | None:
        """A tiling that was chosen for another shape, machine or release, made legal here."""
        fusion, cores = tiling.fusion, max(1, min(tiling.cores, self.limits.max_cores))
        if not (fusion.split in (0, 1, 2) and 2 <= fusion.slices <= _MOST_SLICES):
            return self.best
        spaces, options = self.phases(fusion, cores), []
        with contextlib.suppress(ValueError):  # The number of phases differs.
            for space, nest, parts in zip(spaces, tiling.nests, tiling.parts, strict=True):
                given = Option(nest, parts)
                fitted = space.normal(given) if space.is_well_formed(given) else None
                options.append(fitted if fitted and space.admits(fitted) else space.best(cores))
            if all(options):
                return self._tiling(fusion, [option for option in options if option], cores)
        return self.best

    def features(self, tiling: Tiling) -> dict[str, float | str]:
        """What a surrogate may tell tilings apart by."""
        found: dict[str, float | str] = {
            "cores": math.log2(tiling.cores),
            "slices": math.log2(tiling.fusion.slices),
        }
        found["plan"] = str(tiling.fusion._replace(slices=0))
        for k, (nest, parts) in enumerate(zip(tiling.nests, tiling.parts, strict=True)):
            found |= {f"{k}.loops": f"{nest.order} {nest.lanes}", f"{k}.width": math.log2(nest.width)}
            found |= {f"{k}.stream": float(nest.stream)}
            found |= {f"{k}.unroll{a}": math.log2(unroll) for a, unroll in enumerate(nest.unroll)}
            found |= {f"{k}.parts{a}": math.log2(count) for a, count in enumerate(parts)}
        return found
