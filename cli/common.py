"""What every command shares: `--store`, `--json`, exit statuses, and how warnings and errors look."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from autotune.manifests.errors import AutotuneError, AutotuneWarning, UsageError

# Names come from the user's code and from files, and must not steer the terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def command(function: Callable[..., int | None]) -> click.Command:
    """Make a command of a function that takes `store` and `as_json`, and may return an exit status."""

    @click.option(
        "--store", metavar="DIR", type=click.Path(), help="Default: .autotune/ in the project's root."
    )
    @click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
    @functools.wraps(function)
    def run(**options: Any) -> None:
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")  # a name may not fit the terminal's encoding
        try:
            with _plain_warnings():
                status = function(**options)
        except AutotuneError as error:
            say("error", str(error))
            if options["as_json"]:
                print_json({"error": str(error)})
            status = exit_status(error)
        except KeyboardInterrupt:
            click.echo("Interrupted.", err=True)
            status = 130
        raise click.exceptions.Exit(status or 0)

    made = click.command(run)
    made.params.sort(key=lambda option: option.name in ("store", "as_json"))
    return made


def exit_status(error: AutotuneError) -> int:
    return 2 if isinstance(error, UsageError) else 1


def printable(text: object) -> str:
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], str(text))


def say(kind: str, message: str) -> None:
    label = click.style(f"{kind}:", fg="red" if kind == "error" else "yellow", bold=True)
    click.echo(f"{label} {printable(message)}", err=True)


def print_json(document: Any) -> None:
    click.echo(json.dumps(document, indent=2, default=str))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def complete_names(ctx: click.Context, _: click.Parameter, start: str) -> list[Any]:
    """For the shell: the names in the store, or else files."""
    from click.shell_completion import CompletionItem

    from autotune.manifests import settings
    from autotune.manifests.store import Store

    names = []
    with contextlib.suppress(AutotuneError):
        entries = Store(settings.current(store=ctx.params.get("store")).store).entries()
        names = sorted({entry.name for entry in entries if entry.name.startswith(start)})
    return names or [CompletionItem(start, type="file")]


@contextlib.contextmanager
def _plain_warnings() -> Iterator[None]:
    """Ours are shown as one line each, and once."""
    shown: set[str] = set()
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if not issubclass(category, AutotuneWarning):
            show_others(message, category, *where)
        elif str(message) not in shown:
            shown.add(str(message))
            say("warning", str(message))

    with warnings.catch_warnings(action="always", category=AutotuneWarning):
        warnings.showwarning = show  # type: ignore[assignment]
        yield
