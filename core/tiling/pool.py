"""A group's tilings on any device: the ways to cut it, each with an option for each phase."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from autotune.core.codegen.target import Target
from autotune.core.fusion.cuts import KEEP_FROM, Fusion
from autotune.core.fusion.group import Group
from autotune.core.fusion.plan import Plan, Planner
from autotune.core.tiling.tiling import Tiling

_CUTS = ((60, KEEP_FROM), (60, 60), (60, 0), (10, KEEP_FROM), (10, 0), (1000, 0))  # (tolerance, keep)
_MOST_SLICES = 1 << 12
_POOL_PHASES, _DESCRIBED_PHASES = 8, 3

T = TypeVar("T")


@dataclass(frozen=True)
class Limits:
    max_cores: int
    max_workspace: int


class Options(ABC, Generic[T]):
    """The ways to run one phase. A GPU counts as one core."""

    @abstractmethod
    def predict(self, option: T, cores: int) -> float:
        """Microseconds."""

    @abstractmethod
    def least_us(self, cores: int) -> float:
        """What no option can beat."""

    @abstractmethod
    def best(self, cores: int) -> T | None:
        """The model's pick, if any option is within the limits."""

    @abstractmethod
    def promising(self, cores: int) -> list[T]:
        """The best by the model, and some that are unlike them."""

    @abstractmethod
    def neighbours(self, option: T, cores: int) -> list[T]: ...

    @abstractmethod
    def fitted(self, option: T) -> T | None:
        """An option from anywhere as it runs here, if it can."""

    @abstractmethod
    def features(self, option: T) -> dict[str, float | str]: ...

    @abstractmethod
    def words(self, option: T) -> str: ...


S = TypeVar("S", bound=Options[Any])


class Pool(ABC, Generic[S, T]):
    """`default_us` is XLA's modeled time. `slices` are those to try of a reduction, the likeliest first."""

    default_us: float
    slices: Sequence[int]
    likely: int = 1  # How many of those the first pick considers.
    core_counts: Sequence[int]  # Most first.

    def __init__(self, group: Group, limits: Limits, target: Target) -> None:
        self.group, self.limits, self.target = group, limits, target
        self.planner = Planner(group)

    @abstractmethod
    def phases(self, fusion: Fusion, cores: int) -> list[S]: ...

    @abstractmethod
    def _options(self, tiling: Tiling) -> Sequence[T]: ...

    @abstractmethod
    def _tiling(self, fusion: Fusion, options: Sequence[T], cores: int) -> Tiling: ...

    def _fixed_us(self, tiling: Tiling) -> float:
        """The time that belongs to no phase."""
        return 0

    def _fits(self, fusion: Fusion) -> bool:
        return self.planner.plan(fusion).workspace <= self.limits.max_workspace

    def _on_other_cores(self, tiling: Tiling) -> list[Tiling]:
        return []

    def options(self, tiling: Tiling) -> Iterator[tuple[S, T]]:
        return zip(self.phases(tiling.fusion, tiling.cores), self._options(tiling), strict=True)

    def _times(self, tiling: Tiling) -> list[float]:
        return [space.predict(option, tiling.cores) for space, option in self.options(tiling)]

    def predict(self, tiling: Tiling) -> float:
        """Microseconds."""
        return self._fixed_us(tiling) + sum(self._times(tiling))

    def _fusions(self, slices: Sequence[int]) -> list[Fusion]:
        """One fusion for each distinct plan."""
        found: dict[Plan, Fusion] = {}
        folds = any(stage.fan_in > 1 for stage in self.group.stages)
        for count, split in itertools.product(slices, (1, 2, 0) if folds else (0,)):
            for tolerance, keep in _CUTS:
                fusion = Fusion(tolerance, keep, split, count)
                found.setdefault(self.planner.plan(fusion), fusion)
        return list(filter(self._fits, found.values()))

    def _modeled(self, fusion: Fusion, cores: int) -> Tiling | None:
        options = [space.best(cores) for space in self.phases(fusion, cores)]
        return self._tiling(fusion, [option for option in options if option], cores) if all(options) else None

    def _bases(self, slices: Sequence[int], margin: float) -> list[Tiling]:
        """The model's choice for each plan that may come within `margin` times the best, best first."""
        found: list[Tiling] = []
        most = self.core_counts[0]
        least = {
            f: sum(phase.least_us(most) for phase in self.phases(f, most)) for f in self._fusions(slices)
        }
        for fusion in sorted(least, key=least.__getitem__):
            if found and least[fusion] + 1 > margin * min(map(self.predict, found)):
                break
            if base := next(filter(None, (self._modeled(fusion, cores) for cores in self.core_counts)), None):
                short = self.predict(base) < 100  # Only then can fewer cores be faster.
                found.append(min([base, *(self._on_other_cores(base) if short else ())], key=self.predict))
        return sorted(found, key=self.predict)

    @functools.cached_property
    def best(self) -> Tiling | None:
        """The model's first pick, or None if nothing fits the limits."""
        return next(iter(self._bases(self.slices[: self.likely], 0.8)), None)

    def ranked(self) -> list[Tiling]:
        """A broad pool: each promising plan, varied one phase at a time."""
        return list(self._ranked)

    @functools.cached_property
    def _ranked(self) -> list[Tiling]:
        bases = self._bases(self.slices, 3)
        pool = list(bases)
        for base in (base for base in bases if self.predict(base) <= 4 * self.predict(bases[0])):
            for k in self._costliest(base):
                space = self.phases(base.fusion, base.cores)[k]
                pool += [self._varied(base, k, option) for option in space.promising(base.cores)]
            pool += self.neighbours(base)
        return sorted(dict.fromkeys(pool), key=self.predict)

    def _costliest(self, tiling: Tiling) -> list[int]:
        times = self._times(tiling)
        order = sorted(range(len(times)), key=times.__getitem__, reverse=True)
        return [k for k in order[:_POOL_PHASES] if times[k] >= 0.03 * sum(times)]

    def _varied(self, tiling: Tiling, phase: int, option: T) -> Tiling:
        options = [option if k == phase else old for k, (_, old) in enumerate(self.options(tiling))]
        return self._tiling(tiling.fusion, options, tiling.cores)

    def neighbours(self, tiling: Tiling) -> list[Tiling]:
        """Legal tilings one change away."""
        pairs, found = list(self.options(tiling)), self._on_other_cores(tiling)
        for k in self._costliest(tiling):
            found += [
                self._varied(tiling, k, other) for other in pairs[k][0].neighbours(pairs[k][1], tiling.cores)
            ]
        return [other for other in dict.fromkeys(found) if other != tiling]

    def adapt(self, tiling: Tiling) -> Tiling | None:
        """A tiling that was chosen for another shape, machine or release, made legal here."""
        fusion, cores = tiling.fusion, max(1, min(tiling.cores, self.core_counts[0]))
        if not (fusion.split in (0, 1, 2) and 2 <= fusion.slices <= _MOST_SLICES and self._fits(fusion)):
            return self.best
        spaces, options = self.phases(fusion, cores), []
        with contextlib.suppress(ValueError):  # The number of phases differs.
            for space, given in zip(spaces, self._options(tiling), strict=True):
                options.append(space.fitted(given) or space.best(cores))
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
        for k, (space, option) in enumerate(self.options(tiling)):
            found |= {f"{k}.{name}": value for name, value in space.features(option).items()}
        return found

    def words(self, tiling: Tiling) -> str:
        """A tiling for a reader: its longest phases."""
        times = self._times(tiling)
        least = min(max(0.05 * sum(times), sorted(times)[-_DESCRIBED_PHASES:][0]), max(times))
        pairs = zip(self.options(tiling), times, strict=True)
        told = [space.words(option) for (space, option), time in pairs if time >= least]
        untold = len(times) - len(told)
        return "; then ".join(told) + (f"; {untold} shorter phase{'s' * (untold > 1)}" if untold else "")
