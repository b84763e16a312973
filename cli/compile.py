"""`autotune compile`."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from autotune.cli import common
from autotune.manifests.errors import AutotuneError, UsageError, quote, suggest

if TYPE_CHECKING:
    from autotune.cluster.dispatch import Cluster
    from autotune.manifests.targets import NamedTarget

_NOTHING_TO_TUNE = """nothing to tune: no target is configured, and no profile is recorded. Name a function:

    autotune compile model.py:forward --arg 'f32[2048,1024]' --arg weights.npy

or record a run of a program that uses autotune.jit, and then compile again:

    autotune record -- python train.py

or list targets in autotune.toml:

    [targets.forward]
    function = "model.py:forward"
    args = ["f32[2048,1024]", "weights.npy"]"""


def _complete(_: click.Context, __: click.Parameter, start: str) -> list[Any]:
    from click.shell_completion import CompletionItem

    from autotune.manifests.targets import configured

    names = []
    with contextlib.suppress(AutotuneError):
        names = [name for name in configured() if name.startswith(start)]
    return names or [CompletionItem(start, type="file")]


@common.command
@click.argument("names", metavar="[TARGET]...", nargs=-1, shell_complete=_complete)
@click.option(
    "--arg",
    "args",
    metavar="VALUE",
    multiple=True,
    type=click.Path(),
    help="An argument: 'f32[8,128]', a .npy file or a scalar. NAME=VALUE passes it by keyword.",
)
@click.option(
    "--inputs", metavar="FUNCTION", help="A function that returns (args, kwargs), or a list of them."
)
@click.option(
    "--dim", "dims", metavar="B=1,8,64", multiple=True, help="Sizes of a dimension, as in 'f32[B,128]'."
)
@click.option("--topn", metavar="N", type=int, help="Solutions to keep, 1 to 1024. Default: 3.")
@click.option(
    "--budget", metavar="SECONDS", help="Time to measure each target and shape. Default: 7, or more."
)
@click.option("--pgo/--no-pgo", default=None, help="Measure (the default), or rank by the cost model alone.")
@click.option("--require-measured", is_flag=True, default=None, help="Fail where measuring fails.")
@click.option("--x64", is_flag=True, default=None, help="Turn on JAX's 64-bit types.")
@click.option("--max-cores", metavar="N", type=int, help="Cores that a kernel may use. Default: all.")
@click.option("--max-workspace", metavar="SIZE", help="Scratch memory of a kernel. Default: 256MiB.")
@click.option("--target", "gpu", metavar="cuda:sm_90", help="A GPU, which with --no-pgo need not be here.")
@click.option("--seed", metavar="N", type=int, help="Of the search and of made-up inputs. Default: 0.")
@click.option("--force", is_flag=True, help="Measure again, even if a result is stored.")
@click.option("--check", is_flag=True, help="Write nothing; fail if a target has no stored result.")
@click.option("--cluster", "address", metavar="ADDRESS", help="Tune on the workers of this Dask scheduler.")
def compile(
    names: tuple[str, ...],
    args: tuple[str, ...],
    inputs: str | None,
    dims: tuple[str, ...],
    force: bool,
    check: bool,
    address: str | None,
    as_json: bool,
    **overrides: Any,
) -> int:
    """Tune functions, and store their best solutions.

    A TARGET is FILE.py:FUNCTION, MODULE:FUNCTION, or a name from autotune.toml. With none, every configured
    target is tuned, and then the recorded profile, hottest first.

    \b
    Examples:
      autotune compile model.py:forward --arg 'f32[B,1024]' --arg weights.npy --dim B=1,64
      autotune compile pkg.train:step --inputs pkg.tuning:make
      autotune compile --topn 3
      autotune compile --cluster tcp://scheduler:8786
    """
    from autotune.manifests import profile, settings

    if force and check:
        raise UsageError("--check measures nothing, so it cannot go with --force")
    store = settings.current(**overrides).store
    targets = _targets(names, args, inputs, dims)
    recorded = [] if names else profile.read(store)
    if not targets and not recorded:
        raise UsageError(_NOTHING_TO_TUNE)

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # a GPU is shared with the runner
    from autotune.cli.progress import Reporter

    with Reporter(as_json=as_json, check=check) as reporter, _connect(address) as cluster:
        from autotune.batch import Batch

        batch = Batch(overrides, force, check, reporter.progress, cluster.add if cluster else None)
        for target in targets:
            reporter.follow(target.name, batch.target(target))
        for line in recorded:
            reporter.follow(line.name, batch.recorded(line))
        if cluster:
            reporter.follow("cluster", cluster.results(reporter.status))
    return reporter.finish()


def _connect(address: str | None) -> contextlib.AbstractContextManager[Cluster | None]:
    if address is None:
        return contextlib.nullcontext()
    from autotune.manifests import extras

    extras.require("dask", "--cluster")
    from autotune.cluster.dispatch import connect

    return connect(address)


def _targets(
    names: tuple[str, ...], args: tuple[str, ...], inputs: str | None, dims: tuple[str, ...]
) -> list[NamedTarget]:
    from autotune.manifests import settings, specs
    from autotune.manifests.targets import NamedTarget, Target, configured

    sizes = specs.parse_dims(dims)
    known = configured()
    if (args or inputs) and len(names) != 1:
        raise UsageError("--arg and --inputs need exactly one target, such as model.py:forward")
    for text in args:
        specs.parse_argument(text)  # a mistake shows before JAX is loaded
    chosen = []
    for name in names or known:
        if name in known and not (args or inputs):
            named = known[name]
            own = {dim: sizes[dim] for dim in sizes if names or dim in named.target.dims}
            target = named.target.model_copy(update={"dims": named.target.dims | own})
            chosen.append(named._replace(target=target))
        elif ":" in name:
            fields = {"function": name, "args": args, "inputs": inputs, "dims": sizes}
            target = settings.validate(Target, fields, "")
            chosen.append(NamedTarget(name.rpartition(":")[2], target, Path.cwd(), {}))
        elif name in known:
            raise UsageError(
                f"{name} has its arguments configured; give others to {known[name].target.function}"
            )
        else:
            hint = suggest(name, known) or " Name a function like model.py:forward."
            raise UsageError(f"{quote(name)} is not a configured target.{hint}")
    for dim in sizes.keys() - {dim for named in chosen for dim in named.target.dims}:
        raise UsageError(f"no target uses the dimension {dim}")
    return chosen
