"""`autotune report`."""

from __future__ import annotations

from pathlib import Path

import click

from autotune.cli import common
from autotune.manifests.errors import AutotuneError, UsageError


@common.command
@click.argument("wanted", metavar="[NAME | PATH]...", nargs=-1, shell_complete=common.complete_names)
@click.option(
    "-o",
    "--output",
    metavar="FILE",
    type=click.Path(dir_okay=False, path_type=Path),
    default="report.html",
    help="Default: report.html.",
)
def report(wanted: tuple[str, ...], output: Path, store: str | None, as_json: bool) -> None:
    """Write one HTML page of the stored results, which opens without a network.

    \b
    Examples:
      autotune report -o report.html
      autotune report forward step
    """
    from autotune.manifests import extras, settings, status
    from autotune.manifests.store import Store

    extras.require("report", "the report")
    if output.suffix.lower() not in (".html", ".htm") and output.is_file() and output.stat().st_size:
        raise UsageError(f"{output} exists and is not named like a page; give -o a name that ends in .html")
    current = settings.current(store=store)
    opened = Store(current.store)
    paths = dict.fromkeys(path for name in wanted or [None] for path in status.select(opened, name))
    found = status.survey(paths, current, hashes=True)
    unusable = [s for s in found if s.problem]
    for damaged in unusable:
        common.say("warning", f"leaving out {damaged.path.name}: {damaged.problem}")
    shown = [s for s in found if s.current]
    if not shown:
        raise AutotuneError(f"there is no result to report in {opened.root}; run `autotune compile` first")

    from autotune.cli.reporting.page import render

    page = render(shown, unusable)
    try:
        output.write_text(page, "utf-8")
    except OSError as error:
        raise AutotuneError(f"{output} cannot be written: {error.strerror}") from None
    if as_json:
        common.print_json({"path": output.absolute(), "generations": [s.path for s in shown]})
    else:
        click.echo(common.printable(f"Wrote {common.count(len(shown), 'result')} to {output}"))
