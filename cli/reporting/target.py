"""One stored result, arranged for the page."""

from __future__ import annotations

import functools
from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from autotune.manifests import roofline
from autotune.manifests.schema import Candidate, GroupInfo, Manifest, Ranking
from autotune.manifests.status import Status

WHOLE = "whole"


class Series(NamedTuple):
    """The timed candidates of a group or of the whole function, fastest first, and their default's time."""

    name: str
    default_us: float
    timed: list[Candidate]


class Share(NamedTuple):
    fraction: float
    bound: str


class GroupRow(NamedTuple):
    info: GroupInfo
    tiling: str
    default_us: float | None
    time_us: float | None  # of what the best solution runs
    share: Share | None
    default_share: Share | None


@dataclass
class Target:
    status: Status
    manifest: Manifest
    ranking: Ranking

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        """Group by group, the whole function last; the fastest first, then the dropped and the skipped."""
        return sorted(
            self.status.candidates(),
            key=lambda c: (not c.group, len(c.group or ""), c.group or "", _fate(c), c.time_us or 0),
        )

    @functools.cached_property
    def series(self) -> list[Series]:
        timed = defaultdict(list)
        for candidate in filter(_timed, self.candidates):
            timed[candidate.group or WHOLE].append(candidate)
        found = []
        for name, members in timed.items():
            if defaults := [candidate for candidate in members if candidate.is_default]:
                found.append(Series(name, min(defaults, key=lambda c: c.at_s).time_us or 0, members))
        return found

    @functools.cached_property
    def groups(self) -> list[GroupRow]:
        chosen = {group.name: group for group in self.ranking.solutions[0].groups}
        series, rows = {series.name: series for series in self.series}, []
        for info in self.ranking.groups:
            tiling = chosen[info.name].tiling if info.name in chosen else None
            searched = series.get(self._leaders[info.digest])
            default_us = time_us = searched.default_us if searched else None
            if searched and tiling:
                time_us = next((c.time_us for c in searched.timed if c.tiling == tiling), None)
            once = [info.model_copy(update={"repeats": 1})]
            shares = self._share(once, time_us), self._share(once, default_us)
            words = chosen[info.name].description if tiling else "XLA"
            rows.append(GroupRow(info, words, default_us, time_us, *shares))
        return rows

    @property
    def share(self) -> Share | None:
        """Of the whole function. What stays with XLA is not counted, so with any of that there is none."""
        if any(leftover.operation != "while" for leftover in self.ranking.leftovers):
            return None
        return self._share(list(self.ranking.groups), self.ranking.solutions[0].time_us)

    def progress(self) -> list[tuple[float, float]]:
        """Seconds into the search, and the speed-up known by then: of all groups together, if any."""
        runs: dict[str, float] = defaultdict(float)
        for info in self.ranking.groups:
            runs[self._leaders[info.digest]] += max(info.repeats, 1e-3)
        runs = runs or {series.name: 1 for series in self.series[:1]}
        searched = [series for series in self.series if series.name in runs]
        best = {series.name: series.default_us for series in searched}
        default_us = sum(runs[name] * time for name, time in best.items())
        steps = []
        for at_s, name, time in sorted((c.at_s, s.name, c.time_us or 0) for s in searched for c in s.timed):
            best[name] = min(best[name], time)
            steps.append((at_s, default_us / sum(runs[name] * time for name, time in best.items())))
        return steps

    @functools.cached_property
    def _leaders(self) -> dict[str, str]:
        """Groups of one digest are searched once, as the first of them."""
        return {info.digest: info.name for info in reversed(self.ranking.groups)}

    def _share(self, groups: list[GroupInfo], time_us: float | None) -> Share | None:
        limit = roofline.least(groups, self.ranking.machine)
        return Share(limit.time_us / time_us, limit.bound) if limit and time_us else None


def _fate(candidate: Candidate) -> int:
    return {"ok": 0, "skipped": 2}.get(candidate.status, 1)


def _timed(candidate: Candidate) -> bool:
    return candidate.status == "ok" and bool(candidate.time_us)
