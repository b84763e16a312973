"""Two-phase reductions: cores fold slices into the workspace, and a second stage folds the slices."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from autotune.core.fusion.cuts import SHORT, Fusion, domain
from autotune.core.fusion.group import Stage
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import Expr, node
from autotune.core.ir.types import ArrayType

_LEAST_WORK = 1 << 12
_ROWS_PER_SLICE = 2048  # Sums held in memory add one row after another, so slices keep their error small.


def split_reductions(stages: Sequence[Stage], fusion: Fusion) -> tuple[dict[int, Stage], set[int]]:
    """The stages by number, in topological order, and the numbers of the new ones, which must be stored."""
    heaviest: list[float] = []  # The most work in any one stage up to each.
    inputs: list[set[int]] = []  # The large inputs that each is made from.
    counts: dict[int, int] = {}
    for k, stage in enumerate(stages):
        heaviest.append(max([stage.work, *(heaviest[source] for source in stage.reads)]))
        own = {k} if stage.expr is None and stage.type.size >= _LEAST_WORK else set()
        inputs.append(own.union(*(inputs[source] for source in stage.reads)))
        if heaviest[k] >= _LEAST_WORK and (slices := _slices(stage, fusion)):
            counts[k] = slices
    result: dict[int, Stage] = {}
    added: set[int] = set()
    for k, stage in enumerate(stages):
        if k in counts and (expr := stage.expr):
            first = len(stages) + len(added)
            if expr.fold in forms.ORDERED_FOLDS:
                *partials, stage = _ordered(stage, expr, counts[k], first)
            else:
                kin = [stages[j].expr for j in counts if inputs[j] & inputs[k] and stages[j].at == stage.at]
                *partials, stage = _plain(stage, _stretched(expr, filter(None, kin)), counts[k], first)
            result.update(enumerate(partials, first))
            added.update(range(first, first + len(partials)))
        result[k] = stage
    return result, added


def _stretched(expr: Expr, others: Iterable[Expr]) -> Expr:
    """A reduction over the extents of others that are nearly the same, as for differences along each axis
    of one array, so that they can share one pass."""
    own = extents = [a.extent for a in expr.axes]
    for theirs in ([a.extent for a in other.axes] for other in others):
        if len(theirs) == len(own) and all(abs(m - n) * 16 <= n for m, n in zip(theirs, own, strict=True)):
            extents = list(map(max, extents, theirs))
    if extents == own:
        return expr
    axes = forms.positions(extents, tuple(expr.free))
    (value,) = forms.substitute(expr.args, dict(zip(expr.axes, axes, strict=True)))
    inside = [condition for a, extent in zip(axes, own, strict=True) for condition in forms.within(a, extent)]
    idle = forms.const(value.dtype, forms.identity(expr.fold, value.dtype))
    return forms.bind("reduce", expr.dtype, expr.fold, axes, forms.guard(inside, value, idle))


def _slices(stage: Stage, fusion: Fusion) -> int:
    expr, results = stage.expr, stage.type.size
    if not fusion.split or expr is None or expr.op != "reduce" or forms.volume(expr.free) != results:
        return 0
    longest = max(a.extent for a in expr.axes)
    if longest <= SHORT:
        return 0
    order = list(domain(Stage(ArrayType(stage.type.dtype, (1, *stage.type.shape)), expr, 1)))
    leading = order[-1] not in expr.axes and expr.fold not in forms.ORDERED_FOLDS
    if results >= fusion.slices and not (fusion.split == 2 and (leading or results < 4 * fusion.slices)):
        return 0
    wanted = max(
        min(fusion.slices, max(2, stage.fan_in // (32 if leading else 1))),
        stage.fan_in // _ROWS_PER_SLICE * leading,
    )
    return min(wanted, longest // 2, max(fusion.slices, (1 << 20) // results))


def _plain(stage: Stage, expr: Expr, slices: int, number: int) -> list[Stage]:
    dtype, shape = stage.type
    (step,) = forms.positions([slices], stage.at)
    part = node("ref", dtype.computed, (step, *stage.at), number)
    return [
        Stage(ArrayType(dtype.computed, (slices, *shape)), expr, slices),
        Stage(stage.type, forms.bind("reduce", dtype, expr.fold, [step], part)),
    ]


def _ordered(stage: Stage, expr: Expr, slices: int, number: int) -> list[Stage]:
    """Each slice gives its extreme and that one's position. Slices overlap a little, so as to be equal."""
    shape, (whole,), value = (slices, *stage.type.shape), expr.axes, expr.args[0]
    at, length = forms.positions(shape), whole.extent // slices
    (inner,) = forms.positions([whole.extent - (slices - 1) * length], at)
    renamed = {old: new for old, new in zip(stage.at, at[1:], strict=True) if old.op == "axis"}
    values = forms.substitute(expr.args, renamed | {whole: ix.affine([(at[0], length), (inner, 1)])})
    extreme = forms.bind("reduce", value.dtype, expr.fold.removeprefix("arg") + "imum", [inner], values[0])
    position = forms.bind("reduce", expr.dtype, expr.fold, [inner], *values)
    (step,) = forms.positions([slices], stage.at)
    rival = node("ref", value.dtype, (step, *stage.at), number)
    count = forms.apply("convert", expr.args[1].dtype, step)
    winner = ix.clamp(forms.bind("reduce", count.dtype, expr.fold, [step], rival, count), 0, slices - 1)
    return [
        Stage(ArrayType(value.dtype, shape), extreme),
        Stage(ArrayType(expr.dtype, shape), position),
        Stage(stage.type, node("ref", expr.dtype, (winner, *stage.at), number + 1)),
    ]
