"""`autotune inspect`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from autotune.cli import common
from autotune.manifests.errors import StoreError, UsageError

if TYPE_CHECKING:
    from autotune.manifests.status import Status

_HASHED = 100  # The list of a larger store is made from the manifests alone, to stay quick.


@common.command
@click.argument("wanted", metavar="[NAME | PATH]", required=False, shell_complete=common.complete_names)
@click.option(
    "--show",
    type=click.Choice(["graph", "groups", "loops", "llvm", "asm"]),
    help="Print a solution at this stage of the compiler.",
)
@click.option(
    "--solution", metavar="N", type=click.IntRange(1), help="Which to show. Default: the best generated."
)
@click.option(
    "--all", "everything", is_flag=True, help="List every candidate or, with no NAME, every generation."
)
def inspect(
    wanted: str | None,
    show: str | None,
    solution: int | None,
    everything: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """List what is stored, or describe one function's results.

    \b
    Examples:
      autotune inspect
      autotune inspect forward --all
      autotune inspect forward --show loops
    """
    from autotune.manifests import profile, settings, status
    from autotune.manifests.store import Store

    if (show and wanted is None) or (solution and not show):
        raise UsageError("write it like `autotune inspect NAME --show loops`, with or without --solution 2")
    current = settings.current(store=store)
    opened = Store(current.store)
    paths = status.select(opened, wanted)
    found = status.survey(paths, current, hashes=wanted is not None or len(paths) <= _HASHED)
    found.sort(key=lambda s: (not s.current, -s.manifest.created if s.manifest else 0))
    if wanted is None:
        recorded = profile.read(opened.root)
        if as_json:
            lines = [line.model_dump() for line in recorded]
            common.print_json({"store": opened.root, "generations": list(map(_row, found)), "profile": lines})
        else:
            from autotune.cli import inspection

            inspection.overview(opened.root, found, recorded, everything)
    elif all(status.problem and (show or not status.manifest) for status in found):
        raise StoreError(f"{found[0].path}: {found[0].problem}")
    elif show:
        _show(found, show, solution, as_json)
    elif as_json:
        common.print_json({"generations": [_row(s) | _details(s, everything) for s in found]})
    else:
        from autotune.cli import inspection

        inspection.details(found, everything)


def _show(found: list[Status], stage: str, rank: int | None, as_json: bool) -> None:
    from autotune.listings import listing

    path = found[0].path
    text = listing(path, stage, rank)
    if sum(status.current for status in found) > 1:
        common.say("note", f"showing the latest, {path.name}; give another's path to see that")
    if as_json:
        common.print_json({"path": path, "show": stage, "text": text})
    else:
        click.echo(common.printable(text))


def _row(status: Status) -> dict[str, Any]:
    row = {"path": status.path, "current": status.current, "problem": status.problem, "stale": status.stale}
    if (manifest := status.manifest) and manifest.ranking:
        best = manifest.ranking.solutions[0]
        row |= {"name": manifest.name, "signature": manifest.key.signature, "generation": manifest.generation}
        row |= {"source": manifest.ranking.source, "time_us": best.time_us, "speedup": best.speedup}
        row |= {"created": manifest.created}
    return row


def _details(status: Status, everything: bool) -> dict[str, Any]:
    details: dict[str, Any] = {"manifest": status.manifest and status.manifest.model_dump(mode="json")}
    if everything:
        details["candidates"] = [candidate.model_dump(mode="json") for candidate in status.candidates()]
    return details
