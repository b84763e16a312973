"""Tables and lines for people. Every cell is literal text, never markup."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import IO

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from autotune.cli.common import printable
from autotune.manifests.schema import Leftover, Solution
from autotune.manifests.units import format_time

Cell = str | tuple[str, str]  # text, or text and its style


class Page:
    def __init__(self, file: IO[str] | None = None) -> None:
        file = file or sys.stdout
        # Piped output is for grep, so its lines are never folded.
        self.console = Console(file=file, highlight=False, width=None if file.isatty() else 10_000)

    def line(self, *cells: Cell) -> None:
        self.console.print(Text.assemble(*map(_text, cells)), soft_wrap=True)

    def table(self, headers: Sequence[str], rows: Iterable[Sequence[Cell]], *, titled: bool = True) -> None:
        """A header that starts with ">" is of a column of numbers, and one with "~" of one that may fold."""
        table = Table(box=None, show_header=titled, header_style="dim", pad_edge=False)
        for header in headers:
            table.add_column(
                header.lstrip(">~"),
                justify="right" if header.startswith(">") else "left",
                no_wrap=not header.startswith("~"),
                overflow="fold",
            )
        for row in rows:
            table.add_row(*map(_text, row))
        with self.console.capture() as captured:
            self.console.print(Padding(table, (0, 0, 0, 2), expand=False))
        self.console.file.writelines(line.rstrip() + "\n" for line in captured.get().splitlines())

    def solutions(self, solutions: Sequence[Solution], source: str, *, brief: bool = True) -> None:
        rows: list[list[Cell]] = []
        for rank, solution in enumerate(solutions, 1):
            words = _briefly(solution, solutions[0]) if brief else solution.words()
            style = "bold green" if rank == 1 and not solution.is_default else ""
            time = format_time(solution.time_us) if solution.time_us else "-"
            rows.append([str(rank), time, (f"{solution.speedup:.2f}x", style), "\n".join(words)])
        self.table([">#", ">time" if source == "measured" else ">predicted", ">speed-up", "~solution"], rows)

    def leftovers(self, leftovers: Sequence[Leftover]) -> None:
        self.table(
            [">count", "operation", "~why"], ([str(x.count), x.operation, x.reason] for x in leftovers)
        )


def short_path(path: Path) -> str:
    """Relative to the working folder, if it lies within."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative


def call(name: str, signature: str, limit: int = 100) -> str:
    """A function with its arguments' types; a long list of them is cut short."""
    if len(signature) > limit:
        shown = signature[:limit].rpartition(", ")[0]
        signature = f"{shown}, ... {signature[len(shown) :].count(', ')} more"
    return f"{name}({signature})"


def _briefly(solution: Solution, best: Solution) -> list[str]:
    """A few lines, however many groups there are. A runner-up is told by how it differs from the best."""
    words = solution.words()
    if solution is best or best.is_default or len(words) <= 2:
        return (
            words if len(words) <= 8 else [*words[:6], f"and {len(words) - 6} more; `inspect --all` has them"]
        )
    changed = [ours for ours, theirs in zip(solution.groups, best.groups, strict=False) if ours != theirs]
    if len(changed) == 1:
        return [f"as 1, but {changed[0].name}: {changed[0].description}"]
    return [
        f"differs from 1 in {', '.join(group.name for group in changed[:8])}{', ...' * (len(changed) > 8)}"
    ]


def _text(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(text), style)
