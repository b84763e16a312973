"""A stored solution at each stage of the compiler, as text."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from autotune.core.engine import keys
from autotune.core.runtime.program import Program
from autotune.core.tiling.pool import Limits
from autotune.manifests.errors import StoreError, UsageError
from autotune.manifests.store import Store


def listing(path: Path, stage: Any, rank: int | None) -> str:
    """`rank` counts from 1. With none, the best solution that has generated code is shown."""
    generation = Store(path.parent).open(path.name)
    if generation.manifest.kind == "tunable":
        raise UsageError(
            f"{generation.manifest.name} is a tunable, so no code was generated for it; try --all"
        )
    solutions, key = generation.ranking.solutions, generation.manifest.key
    if rank is not None and rank > len(solutions):
        raise UsageError(f"there is no solution {rank}; {generation.manifest.name} has {len(solutions)}")
    solution = solutions[rank - 1] if rank else next((s for s in solutions if not s.is_default), solutions[0])
    try:
        program = Program.from_bytes(generation.kernel.blobs.get("program", b""))
        compiler = keys.compiler_for(program, key.hardware)
        choice = keys.choice_of(solution)
    except ValueError as error:
        raise StoreError(f"this release cannot read {path.name} ({error}); compile it again") from None
    limits = Limits(key.hardware.cores, int(key.settings.get("max_workspace") or 0))
    return compiler.show(stage, compiler.adapt(choice, limits))
