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

    def solutions(self, solutions: Sequence[Solution], source: str) -> None:
        rows: list[list[Cell]] = []
        for rank, solution in enumerate(solutions, 1):
            words = solution.words()
            style = "bold green" if rank == 1 and not solution.is_default else ""
            if rank > 1 and len(words) > 3 and not solutions[0].is_default:
                best = solutions[0].words()
                words = [line for line in words if line not in best] + _handed_back(solutions[0], solution)
                words.append("the rest as in 1")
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


def _handed_back(best: Solution, other: Solution) -> list[str]:
    pairs = zip(best.groups, other.groups, strict=False)
    return [f"{ours.name}: XLA" for theirs, ours in pairs if theirs.tiling and not ours.tiling]


def _text(cell: Cell) -> Text:
    text, style = (cell, "") if isinstance(cell, str) else cell
    return Text(printable(text), style)
