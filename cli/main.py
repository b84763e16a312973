"""The `autotune` command. A subcommand's module is imported only when it is needed."""

from __future__ import annotations

import importlib

import click

COMMANDS = ("compile", "inspect", "verify", "clean", "record", "report")


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        return getattr(importlib.import_module(f"autotune.cli.{cmd_name}"), cmd_name)

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in COMMANDS and not args[0].startswith("-") and not ctx.resilient_parsing:
            from autotune.manifests.errors import suggest

            ctx.fail(f"No such command {args[0]!r}.{suggest(args[0], COMMANDS)}")
        return super().resolve_command(ctx, args)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="jax-autotune", prog_name="autotune")
def main() -> None:
    """Make JAX functions faster with generated, measured kernels.

    \b
    Tune a function, then decorate it with autotune.jit in place of jax.jit:
      autotune compile model.py:forward --arg 'f32[2048,1024]' --topn 3
      autotune inspect forward
    """
