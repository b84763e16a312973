"""The output of `autotune compile`: a live bar on stderr, and each result as it comes."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from autotune.cli import common
from autotune.cli.tables import Page, call, short_path
from autotune.result import Result

if TYPE_CHECKING:
    from autotune.batch import Failure
    from autotune.runner import records


class Reporter:
    def __init__(self, *, as_json: bool, check: bool) -> None:
        self._as_json, self._check = as_json, check
        self._page = Page()
        self._results: list[Result] = []
        self._failures: list[Failure] = []
        self._stack = contextlib.ExitStack()
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", style="bold", markup=False),
            BarColumn(24),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", style="dim", markup=False),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,  # drawing takes a core from the measurements
            disable=not sys.stderr.isatty(),
        )
        self._task = self._bar.add_task("autotune", total=1, detail="loading JAX")

    def __enter__(self) -> Reporter:
        # Whatever the user's code prints must not end up in the JSON document.
        self._stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        self._bar.start()
        self._stack.callback(self._hide_bar)
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def progress(self, progress: records.Progress) -> None:
        detail = [progress.phase, common.count(progress.candidates, "candidate")][
            : 1 + bool(progress.candidates)
        ]
        if progress.speedup:
            detail.append(f"best {progress.speedup:.1f}x")
        self.status(progress.fraction, ", ".join(detail))

    def status(self, fraction: float, detail: str) -> None:
        self._bar.update(self._task, completed=min(fraction, 0.99), detail=detail)

    def follow(self, name: str, outcomes: Iterable[Result | Failure]) -> None:
        self._restart(name)
        for outcome in outcomes:
            self._hide_bar()
            if isinstance(outcome, Result):
                self._results.append(outcome)
                if not self._as_json:
                    self._print(outcome)
            else:
                self._failures.append(outcome)
                where = call(outcome.name, outcome.signature) if outcome.signature else outcome.name
                common.say("error", f"{where}: {outcome.error}")
            self._restart(name)
            self._bar.start()

    def finish(self) -> int:
        """Print the JSON document, if that was asked for, and give the exit status."""
        if self._as_json:
            results = [result.model_dump(mode="json") for result in self._results]
            failures = [{**failure._asdict(), "error": str(failure.error)} for failure in self._failures]
            common.print_json({"results": results, "failures": failures})
        # Wrong usage only if nothing else came of the command.
        statuses = [common.exit_status(failure.error) for failure in self._failures]
        return min(statuses + [1] * len(self._results)) if statuses else 0

    def _restart(self, name: str) -> None:
        self._bar.reset(self._task, description=common.printable(name), detail="tracing")

    def _hide_bar(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def _print(self, result: Result) -> None:
        page, title = self._page, (call(result.name, result.signature), "bold")
        if result.hardware:
            title = (f"{title[0]} on {result.hardware}", "bold")
        if self._check:
            page.line(
                ("ok", "green"), " ", title, f": {result.source if result.generation else 'not tunable'}"
            )
            return
        if len(self._results) > 1:
            page.line()
        page.line(title)
        page.solutions(result.solutions, result.source)
        if result.solutions[0].is_default and any(solution.speedup > 1 for solution in result.solutions):
            why = "beyond the noise" if result.source == "measured" else "large enough to trust unmeasured"
            page.line((f"  The default stays first, as no lead is {why}.", "dim"))
        if result.leftovers:
            operations = list(dict.fromkeys(leftover.operation for leftover in result.leftovers))
            listed = ", ".join(operations[:6]) + ", ..." * (len(operations) > 6)
            page.line((f"  Left with XLA: {listed}. `autotune inspect {result.name}` says why.", "dim"))
        if result.candidates_dropped:
            dropped = common.count(result.candidates_dropped, "configuration")
            page.line((f"  Dropped {dropped}. `autotune inspect {result.name} --all` says why.", "yellow"))
        page.line((f"  {_provenance(result)}", "dim"))
        page.line(
            (f"  Stored in {short_path(result.generation)}" if result.generation else "  Not stored.", "dim")
        )


def _provenance(result: Result) -> str:
    if result.reused:
        return f"Already {result.source}; --force does it again."
    if result.source == "measured":
        count, by = common.count(result.candidates_measured, "candidate"), result.worker
        return f"Measured {count} in {result.elapsed_s:.1f} s{f' on worker {by}' if by else ''}."
    if result.solutions[0].params is not None or not result.solutions[0].time_us:
        return "The default, not measured."
    return "Ranked by the cost model, not measured."
