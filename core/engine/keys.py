"""Translations between the compiler's terms and the store's."""

from __future__ import annotations

from autotune.core.codegen.target import host
from autotune.core.compiler import Choice, Compiler, ProgramTooLarge, code_version
from autotune.core.runtime import devices
from autotune.core.runtime.capture import NotExportable
from autotune.core.runtime.program import Program
from autotune.core.tiling.pool import Limits
from autotune.core.tiling.tiling import Tiling
from autotune.manifests import hardware
from autotune.manifests.schema import GroupTiling, Hardware, Key, Leftover, Solution
from autotune.manifests.settings import Settings


def limits(settings: Settings) -> Limits:
    cores = hardware.usable_cores()
    return Limits(min(settings.max_cores or cores, cores), settings.max_workspace)


def compiler_for(program: Program, machine: Hardware) -> Compiler:
    """Raises NotExportable."""
    if not (target := devices.target(machine)):
        raise NotExportable(devices.no_kernels(machine))
    try:
        return Compiler(program, target)
    except ProgramTooLarge as error:
        raise NotExportable(str(error)) from None


def code_version_for(machine: Hardware) -> str:
    return code_version(devices.target(machine) or host())


def key_for(compiler: Compiler, signature: str, settings: Settings, machine: Hardware) -> Key:
    return Key(
        digest=compiler.digest,
        family=compiler.family,
        extents=compiler.extents,
        signature=signature,
        hardware=machine,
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
