"""`autotune record`."""

from __future__ import annotations

import os
import shutil
import signal
import sys
from typing import Any

import click

from autotune.cli import common
from autotune.manifests.errors import AutotuneError, UsageError, quote

_SHOWN = 10


@common.command
@click.argument("command", nargs=-1, required=True)
@click.option("--reset", is_flag=True, help="Delete the earlier profile first. By default, runs add up.")
def record(command: tuple[str, ...], reset: bool, store: str | None, as_json: bool) -> int:
    """Write down which functions and shapes a program uses most.

    Runs COMMAND and counts the calls of every autotune.jit function in all its processes. No argument
    values or captured arrays are kept. The exit status is the command's.

    \b
    Example:
      autotune record -- python train.py --epochs 1
      autotune compile --topn 3
    """
    from autotune.manifests import profile, settings

    if not shutil.which(command[0]):
        hint = f" To run a script, write: autotune record -- python {command[0]}"
        raise UsageError(f"{quote(command[0])} is not a command.{hint * command[0].endswith('.py')}")
    root = settings.current(store=store).store
    profile.prepare(root, reset)
    before = sum(line.count for line in profile.read(root))
    status = _run(command, {profile.VARIABLE: str(root), "AUTOTUNE_STORE": str(root)}, as_json)
    lines = profile.read(root)
    calls = sum(line.count for line in lines) - before
    if calls <= 0:
        common.say(
            "warning", "nothing was recorded: the command called no autotune.jit function that can be tuned"
        )
    if as_json:
        recorded = [line.model_dump() for line in lines]
        common.print_json({"store": root, "exit_status": status, "calls": calls, "profile": recorded})
    elif calls > 0:
        # Standard output is the command's alone.
        summary = [
            f"Recorded {common.count(calls, 'call')}; in all, {common.count(len(lines), 'signature')}:",
            *(f"{line.count:>12,}  {line.name}({line.signature[:80]})" for line in lines[:_SHOWN]),
            f"Tune them with: autotune compile{f' --store {store}' if store else ''}",
        ]
        click.echo("\n".join(map(common.printable, summary)), err=True)
    return status


record.allow_interspersed_args = False  # Options after the command's name are the command's.


def _run(command: tuple[str, ...], variables: dict[str, str], to_stderr: bool) -> int:
    """Run the command to its end, passing signals on, and return its status as a shell would."""
    import subprocess

    try:
        child = subprocess.Popen(command, env=os.environ | variables, stdout=2 if to_stderr else None)
    except OSError as error:
        raise AutotuneError(f"{quote(command[0])} cannot be started: {error.strerror}") from None

    def forward(number: int, _: Any) -> None:
        # A terminal has already sent Ctrl-C to the command, for which a second one may mean "abort".
        if number != signal.SIGINT or not (sys.stdin.isatty() or sys.stderr.isatty()):
            child.send_signal(number)

    signals = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
    previous = {number: signal.signal(number, forward) for number in signals}
    try:
        status = child.wait()
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    return status if status >= 0 else 128 - status
