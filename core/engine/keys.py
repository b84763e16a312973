"""Translations between the compiler's terms and the store's."""

from __future__ import annotations

from autotune.core.compiler import Choice, Compiler
from autotune.core.tiling.space import Limits
from autotune.core.tiling.tiling import Tiling
from autotune.manifests import hardware
from autotune.manifests.schema import GroupTiling, Key, Leftover, Solution
from autotune.manifests.settings import Settings


def limits(settings: Settings) -> Limits:
    cores = hardware.usable_cores()
    return Limits(min(settings.max_cores or cores, cores), settings.max_workspace)


def key_for(compiler: Compiler, signature: str, settings: Settings) -> Key:
    return Key(
        digest=compiler.digest,
        family=compiler.family,
        extents=compiler.extents,
        signature=signature,
        hardware=hardware.host(),
        settings=settings.key_fields(),
    )


def choice_of(solution: Solution) -> Choice:
    """A stored solution's tilings. ValueError if this release cannot read one."""
    return tuple(
        None if group.tiling is None else Tiling.from_json(group.tiling) for group in solution.groups
    )


def groups_of(compiler: Compiler, choice: Choice) -> tuple[GroupTiling, ...]:
    """A choice as it is stored and shown."""
    tilings = choice or (None,) * len(compiler.groups)
    return tuple(
        GroupTiling(name=group.name, description="XLA")
        if tiling is None
        else GroupTiling(name=group.name, tiling=tiling.to_json(), description=compiler.describe(g, tiling))
        for g, (group, tiling) in enumerate(zip(compiler.groups, tilings, strict=True))
    )


def leftovers_of(compiler: Compiler) -> tuple[Leftover, ...]:
    return tuple(Leftover(**leftover._asdict()) for leftover in compiler.leftovers)
