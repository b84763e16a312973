"""`autotune clean`."""

from __future__ import annotations

import click

from autotune.cli import common


@common.command
@click.option(
    "--keep",
    metavar="N",
    type=click.IntRange(0),
    default=2,
    help="Generations to keep of each key, besides its newest measured one. Default: 2; 0 removes all.",
)
@click.option(
    "--older-than", metavar="AGE", help="Also remove every generation older than this, such as 30d."
)
@click.option("--dry-run", is_flag=True, help="Only list what would go.")
def clean(keep: int, older_than: str | None, dry_run: bool, store: str | None, as_json: bool) -> None:
    """Remove old and damaged results.

    Only what autotune made is removed, and never what a running compile is using.

    \b
    Examples:
      autotune clean --keep 1
      autotune clean --older-than 30d --dry-run
    """
    from autotune.manifests import retention, settings, units
    from autotune.manifests.store import Store

    age = None if older_than is None else units.parse_duration(older_than, need_unit=True)
    removed = retention.clean(Store(settings.current(store=store).store), keep, age, dry_run)
    size = sum(removal.size for removal in removed)
    if as_json:
        common.print_json({"dry_run": dry_run, "removed": [r._asdict() for r in removed], "bytes": size})
    elif removed:
        click.echo("\n".join(f"{removal.path.name}: {removal.reason}" for removal in removed))
        verb = "Would remove" if dry_run else "Removed"
        click.echo(f"{verb} {common.count(len(removed), 'item')}, {units.format_size(size)}.")
    else:
        click.echo("Nothing to remove.")
