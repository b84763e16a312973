"""From a group to phases: stages are inlined into the ones that go to memory."""

from __future__ import annotations

from dataclasses import dataclass

from autotune.core.fusion.axes import normalise
from autotune.core.fusion.cuts import Draft, Fusion, cut, domain
from autotune.core.fusion.group import Group, Stage
from autotune.core.fusion.phase import Phase, Sink, slice_axis
from autotune.core.fusion.split import split_reductions
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import Buffer, Expr, postorder


@dataclass(frozen=True, eq=False)
class Plan:
    """Phases run one after another. `in_place` pairs each output with the input that it overwrites."""

    phases: tuple[Phase, ...]
    workspace: int
    in_place: tuple[tuple[int, int], ...]


def aligned(size: int) -> int:
    return -(-size // 64) * 64


class Planner:
    """Plans one group. Fusions that come to the same cuts give the same `Plan` object."""

    def __init__(self, group: Group) -> None:
        self.group = group
        self._by_fusion: dict[Fusion, Plan] = {}
        self._by_cuts: dict[object, Plan] = {}

    def plan(self, fusion: Fusion) -> Plan:
        if fusion not in self._by_fusion:
            stages, partials = split_reductions(self.group.stages, fusion)
            split = tuple(stages[k] for k in sorted(partials))
            settled = self._by_cuts.get(split) or self._by_cuts.get((split, fusion.tolerance, fusion.keep))
            self._by_fusion[fusion] = settled or self._cut(stages, partials, fusion, split)
        return self._by_fusion[fusion]

    def _cut(self, stages: dict[int, Stage], partials: set[int], fusion: Fusion, split: object) -> Plan:
        drafts, delicate = cut(stages, partials | set(self.group.results), fusion)
        cuts = (split, tuple((tuple(draft.stored), tuple(draft.kept.items())) for draft in drafts))
        plan = self._by_cuts.get(cuts) or self._assemble(stages, drafts)
        self._by_cuts[cuts] = self._by_cuts[(split, fusion.tolerance, fusion.keep) if delicate else split] = (
            plan
        )
        return plan

    def _assemble(self, stages: dict[int, Stage], drafts: list[Draft]) -> Plan:
        group, workspace = self.group, 0
        buffers = {k: Buffer("in", k, array.dtype, array.size) for k, array in enumerate(group.inputs)}
        for k in (k for draft in drafts for k in draft.stored):
            array = stages[k].type
            if k in group.results:
                buffers[k] = Buffer("out", group.results.index(k), array.dtype, array.size)
            else:
                buffers[k] = Buffer("work", workspace, array.dtype, array.size)
                workspace += aligned(array.nbytes)
        phases = tuple(_phase(stages, draft, buffers) for draft in drafts)
        in_place: dict[int, int] = {}
        for output, source in group.reusable:
            # XLA may hand one buffer in as several operands, so all of this size must be safe to overwrite.
            alike = [k for k, array in enumerate(group.inputs) if array.nbytes == group.inputs[source].nbytes]
            free = output not in in_place and source not in in_place.values()
            if free and _can_overwrite(phases, buffers[group.results[output]], {buffers[k] for k in alike}):
                in_place[output] = source
        return Plan(phases, workspace, tuple(in_place.items()))


def _phase(stages: dict[int, Stage], draft: Draft, buffers: dict[int, Buffer]) -> Phase:
    values: dict[int, Expr] = {}

    def read(ref: Expr) -> Expr | None:
        if ref.op != "ref":
            return None
        source = stages[ref.attr]
        if ref.attr not in values:
            return forms.load(buffers[ref.attr], ix.flatten(ref.args, source.type.shape))
        moved = {a: index for a, index in zip(source.at, ref.args, strict=True) if a.op == "axis"}
        return forms.substitute([values[ref.attr]], moved)[0]

    sinks = []
    for k in reversed(draft.stages):
        stage = stages[k]
        assert stage.expr
        (value,) = forms.rewrite([stage.expr.args[0] if stage.partial else stage.expr], read)
        if k in draft.kept:
            rows = [stage.at[dim] for dim in draft.kept[k]]
            value = forms.lookup(forms.bind("table", value.dtype, None, rows, value), ix.flatten(rows))
        values[k] = value
        if k in draft.stored:
            loops = domain(stage)
            at = (slice_axis(stage.partial), *stage.at) if stage.partial else stage.at
            index, value = forms.substitute([ix.flatten(at, stage.type.shape), value], loops)
            fold = stage.expr.fold if stage.partial else None
            sinks.append(Sink(buffers[k], index, value, frozenset(loops.values()), fold))
    return normalise(draft.axes, sinks, draft.slices)


def _can_overwrite(phases: tuple[Phase, ...], output: Buffer, sources: set[Buffer]) -> bool:
    """Whether each element of the sources is last read just before that of `output` is stored."""
    written = False
    for phase in phases:
        places = {s.offset for s in phase.sinks if s.buffer == output and len(s.axes) == len(phase.axes)}
        written = written or any(sink.buffer == output for sink in phase.sinks)
        for expr in postorder([sink.value for sink in phase.sinks]) if written else ():
            reads = expr.op == "load" and expr.attr in sources
            if reads and (expr.args[0] not in places or expr.dtype.size != output.dtype.size):
                return False
    return True
