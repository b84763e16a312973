"""`autotune verify`."""

from __future__ import annotations

import click

from autotune.cli import common


@common.command
@click.argument("wanted", metavar="[NAME | PATH]", required=False, shell_complete=common.complete_names)
def verify(wanted: str | None, store: str | None, as_json: bool) -> int:
    """Check stored results for damage.

    Checks each generation's protocol, ABIs, owner, and the SHA-256 of every file. The exit status is 1 if any
    fails.

    \b
    Examples:
      autotune verify
      autotune verify forward
    """
    from autotune.manifests import settings, status
    from autotune.manifests.store import Store

    opened = Store(settings.current(store=store).store)
    problems = {path: status.verify(path) for path in sorted(status.select(opened, wanted))}
    failed = {path: problem for path, problem in problems.items() if problem}
    if as_json:
        checked = [
            {"path": path, "ok": not problem, "problem": problem} for path, problem in problems.items()
        ]
        common.print_json({"ok": not failed, "generations": checked})
    elif failed:
        for path, problem in failed.items():
            click.echo(f"{click.style('FAILED', fg='red')} {common.printable(f'{path}: {problem}')}")
        click.echo(f"{len(failed):,} of {common.count(len(problems), 'generation')} failed.", nl=False)
        click.echo(" `autotune clean` removes damaged ones, and `autotune compile` replaces them.")
    elif problems:
        click.echo(f"{click.style('ok', fg='green')}: {common.count(len(problems), 'generation')} verified")
    else:
        click.echo(f"Nothing is stored in {common.printable(opened.root)}.")
    return 1 if failed else 0
