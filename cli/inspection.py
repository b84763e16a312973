"""The pages that `autotune inspect` prints."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from pathlib import Path

from autotune.cli.common import count
from autotune.cli.tables import Cell, Page, call, short_path
from autotune.manifests.profile import Recorded
from autotune.manifests.schema import Candidate, Manifest, Ranking
from autotune.manifests.status import Status
from autotune.manifests.units import format_size, format_time

_ROWS = 100  # of the overview, without --all
_DETAILED = 10  # generations described in full


def overview(root: Path, found: Sequence[Status], recorded: Sequence[Recorded], everything: bool) -> None:
    page = Page()
    if not found and not recorded:
        page.line(f"Nothing is stored in {short_path(root)}. `autotune compile --help` says how to start.")
    if found:
        page.line((short_path(root), "bold"), f": {count(len(found), 'generation')}")
        # What is damaged comes first, so that it is never cut off.
        rows = [s for s in found if s.problem] + [
            s for s in found if s.current or (everything and not s.problem)
        ]
        _list(page, rows, None if everything else _ROWS)
    if recorded:
        tuned = {s.manifest.key.digest for s in found if s.manifest and s.current and not s.stale}
        if found:
            page.line()
        page.line(("Recorded profile", "bold"), ", hottest first; `autotune compile` tunes it")
        shown = recorded[: None if everything else _ROWS]
        page.table(
            [">calls", "~function", "tuned"],
            (
                [f"{r.count:,}", call(r.name, r.signature), "yes" if r.digest in tuned else "no"]
                for r in shown
            ),
        )
        _more(page, len(recorded) - len(shown))


def details(found: Sequence[Status], everything: bool) -> None:
    page = Page()
    readable = [status for status in found if status.manifest]
    described = ([status for status in readable if status.current] or readable[:1])[:_DETAILED]
    for status in described:
        if status is not described[0]:
            page.line()
        if status.manifest and status.manifest.ranking:
            _describe(page, status, status.manifest, status.manifest.ranking, everything)
        if everything and (candidates := status.candidates()):
            _heading(page, "Candidates")
            _candidates(page, candidates)
    if others := [status for status in found if status not in described]:
        _heading(page, "Other generations")
        page.table(
            ["path", "~status"], ([short_path(s.path), _state(s)] for s in others[:_ROWS]), titled=False
        )
        _more(page, len(others) - _ROWS, "--json")


def _list(page: Page, found: Sequence[Status], limit: int | None) -> None:
    rows: list[list[Cell]] = []
    for status in found[:limit]:
        if (manifest := status.manifest) and manifest.ranking:
            best, name = manifest.ranking.solutions[0], call(manifest.name, manifest.key.signature, 60)
            times = [format_time(best.time_us), f"{best.speedup:.2f}x"]
            rows.append([name, *times, manifest.ranking.source, _age(manifest.created), _state(status)])
        else:
            rows.append([status.path.name, "", "", "", "", _state(status)])
    rows.sort(key=lambda row: str(row[0]).partition("(")[0])
    page.table(["~function", ">time", ">speed-up", "source", ">age", "~status"], rows)
    _more(page, len(found) - len(rows))


def _describe(page: Page, status: Status, manifest: Manifest, ranking: Ranking, everything: bool) -> None:
    page.line((call(manifest.name, manifest.key.signature, 400), "bold"))
    page.solutions(ranking.solutions, ranking.source, brief=not everything)
    key, abis = manifest.key, manifest.abi
    source = ranking.source + (f", because {ranking.fallback_reason}" if ranking.fallback_reason else "")
    if ranking.source == "measured":
        source += f", {count(ranking.candidates_measured, 'candidate')} in {ranking.elapsed_s:.1f} s"
        source += f" with {manifest.profiler}" if manifest.profiler else ""
    facts: list[Sequence[Cell]] = [
        ["status", _state(status)],
        ["source", source],
        *(["note", note] for note in ranking.notes),
        ["path", short_path(status.path)],
        ["created", time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(manifest.created))],
        ["graph", key.digest[:16]],
        ["hardware", key.hardware.in_full],
        ["settings", ", ".join(f"{name}={value}" for name, value in key.settings.items())],
        ["built with", ", ".join(f"{name} {version}" for name, version in manifest.versions.items())],
        [
            "protocol",
            f"{manifest.protocol} {manifest.version}, generation {manifest.generation}; "
            f"ABIs: runner {abis.runner}, proxy {abis.proxy}, kernel {abis.kernel}",
        ],
        *([name, f"{format_size(f.size)}, SHA-256 {f.sha256[:16]}..."] for name, f in manifest.files.items()),
    ]
    _heading(page, "Manifest")
    page.table(["", "~"], ([(str(label), "dim"), value] for label, value in facts), titled=False)
    if ranking.groups:
        _heading(page, "Groups")
        page.table(
            ["name", ">runs", ">XLA's time", "~arrays"],
            ([g.name, f"{g.repeats:g}", _time(g.default_us), g.description] for g in ranking.groups),
        )
    if ranking.leftovers:
        _heading(page, "Left with XLA")
        page.leftovers(ranking.leftovers)


def _candidates(page: Page, candidates: Sequence[Candidate]) -> None:
    ordered = sorted(candidates, key=lambda c: (len(c.group or ""), c.group or "", c.time_us or math.inf))
    rows: list[list[Cell]] = [
        [
            c.group or "whole",
            *map(_time, (c.time_us, c.spread_us, c.predicted_us)),
            (c.status, "" if c.status == "ok" else "red"),
            c.description + (f": {c.reason}" if c.reason else ""),
        ]
        for c in ordered
    ]
    headers = ["group", ">time", ">spread", ">predicted", "status", "~candidate"]
    shown = (1, 2, 4, 5) if ordered[0].params else range(6)  # A tunable has no groups and no cost model.
    page.table([headers[i] for i in shown], ([row[i] for i in shown] for row in rows))


def _state(status: Status) -> Cell:
    if status.problem:
        return f"unusable: {status.problem}", "red"
    if status.stale:
        return "stale: " + "; ".join(status.stale), "yellow"
    return ("current", "green") if status.current else ("superseded", "dim")


def _heading(page: Page, text: str) -> None:
    page.line()
    page.line((text, "bold"))


def _more(page: Page, hidden: int, flag: str = "--all") -> None:
    if hidden > 0:
        page.line((f"  ... and {hidden:,} more; {flag} lists them.", "dim"))


def _time(microseconds: float | None) -> str:
    return "-" if microseconds is None else format_time(microseconds)


def _age(created: float) -> str:
    seconds = max(time.time() - created, 0)
    unit, size = next(
        (u, s) for u, s in (("d", 86400), ("h", 3600), ("min", 60), ("s", 1)) if seconds >= s or s == 1
    )
    return f"{seconds // size:.0f} {unit}"
