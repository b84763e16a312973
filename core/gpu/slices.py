"""The first phase of a two-phase reduction, with its slices as an ordinary axis."""

from __future__ import annotations

import functools

from autotune.core.fusion.phase import Phase, Sink, slice_axis
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import axis


@functools.lru_cache(maxsize=256)
def unsliced(phase: Phase) -> Phase:
    """A slice is one team's work, which is too little parallelism where each has many results. If the
    phase does nothing but fold, each result of each slice can be a reduction of its own instead."""
    kept = [a for a in phase.axes if a in phase.sinks[0].offset.free]
    which, whole = slice_axis(phase.slices), set(phase.axes)
    alike = all(s.fold and s.axes == whole and s.offset.free == {which, *kept} for s in phase.sinks)
    if not (phase.split and kept and alike):
        return phase
    length = -(-phase.split.extent // phase.slices)
    step = axis("within", -(-length // 8) * 8 if phase.split is phase.axes[-1] else length)  # Whole vectors.
    position = ix.affine([(which, step.extent), (step, 1)])
    folded = [step if a is phase.split else a for a in phase.axes if a not in kept]
    axes = tuple(which if a is phase.split else a for a in phase.axes if a in kept or a is phase.split)
    sinks = []
    for buffer, offset, value, _, fold in phase.sinks:
        assert fold
        (value,) = forms.substitute([value], {phase.split: position})
        idle = forms.const(value.dtype, forms.identity(fold, value.dtype))
        value = forms.guard(forms.within(position, phase.split.extent), value, idle)
        total = forms.bind("reduce", buffer.dtype, fold, [a for a in folded if a.extent > 1], value)
        sinks.append(Sink(buffer, offset, total, frozenset(axes)))
    return Phase(axes, tuple(sinks))
