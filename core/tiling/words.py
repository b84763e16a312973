"""A tiling in words."""

from __future__ import annotations

from autotune.core.ir.expr import postorder
from autotune.core.tiling.nests import Option, PhaseSpace
from autotune.core.tiling.space import Space
from autotune.core.tiling.tiling import Tiling

_DESCRIBED_PHASES = 3


def describe(space: Space, tiling: Tiling) -> str:
    pairs = list(space.options(tiling))
    times = [phase.predict(option, tiling.cores) for phase, option in pairs]
    least = max(0.05 * sum(times), sorted(times)[-_DESCRIBED_PHASES:][0])
    told = [_phase(*pair) for pair, time in zip(pairs, times, strict=True) if time >= min(least, max(times))]
    untold = len(pairs) - len(told)
    phases = "; then ".join(told) + (f"; {untold} shorter phase{'s' * (untold > 1)}" if untold else "")
    return f"{tiling.cores} core{'s' * (tiling.cores > 1)}: {phases}"


def _phase(space: PhaseSpace, option: Option) -> str:
    nest, axes, names = option.nest, space.phase.axes, "ijklmpqrstuvw"
    sizes, lanes = space.sizes(option), space.native * nest.width
    loops = " ".join(f"{names[k % len(names)]}<{axes[k].extent}" for k in nest.order)
    words = [f"loops {loops}"] * bool(loops)
    words.append(
        f"{lanes} lanes along " + (names[nest.lanes % len(names)] if nest.lanes >= 0 else "reductions")
    )
    words += [
        f"{names[k % len(names)]} unrolled {count}x" for k, count in enumerate(nest.unroll) if count > 1
    ]
    if space.phase.slices:
        words.append(f"two-phase in {space.phase.slices} slices")
    elif max(option.parts, default=1) > 1:
        words.append("tiles of " + "x".join(str(min(sizes[k], axes[k].extent)) for k in nest.order))
    values = [sink.value for sink in space.census(nest.order, nest.lanes).plan.sinks]
    words += ["scratch"] * any(expr.op == "table" for expr in postorder(values))
    return ", ".join(words + ["streaming stores"] * nest.stream)
