"""Choosing a phase's axes so that its indices are simple and its loops are long."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence

from autotune.core.fusion import phase
from autotune.core.fusion.cuts import SHORT
from autotune.core.fusion.phase import Phase, Sink
from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import BINDERS, Expr, axis, postorder

_UNROLLED_NODES = 2000


def normalise(axes: Sequence[Expr], sinks: Sequence[Sink], slices: int) -> Phase:
    """Split axes that indices divide, merge those that always move together, and unroll short ones."""
    sinks = phase.with_roots(sinks, forms.rewrite(phase.roots(sinks), _tidy_binder))
    loops, mappings = _regroup(axes, phase.roots(sinks), [sink.axes for sink in sinks], "loop")
    sinks = functools.reduce(phase.substitute, mappings, sinks)
    copies = 1
    while loops and loops[-1].extent <= SHORT and _can_unroll(loops[-1], copies, phase.roots(sinks)):
        last = loops.pop()
        copies *= last.extent
        inside = [sink for sink in sinks if last in sink.axes]
        unrolled = (phase.substitute(inside, {last: ix.constant(k)}) for k in range(last.extent))
        sinks = [sink for sink in sinks if last not in sink.axes] + [s for some in unrolled for s in some]
    merged: dict[tuple[object, Expr], Sink] = {}
    for sink in sinks:
        if (twin := merged.get((sink.buffer, sink.offset))) and sink.fold:
            sink = sink._replace(value=forms.apply(sink.fold, sink.buffer.dtype, twin.value, sink.value))
        merged[sink.buffer, sink.offset] = sink
    sinks = list(merged.values())
    reduced = [a for a in loops if all(a in s.axes and not (s.fold and a in s.offset.free) for s in sinks)]
    split = max(reduced, key=lambda a: min(a.extent, 4 * slices)) if slices else None
    return Phase(tuple(loops), tuple(sinks), split, slices)


def _can_unroll(short: Expr, copies: int, roots: Sequence[Expr]) -> bool:
    nodes = len(postorder(roots, lambda expr: short not in expr.free))
    return copies * short.extent <= 32 and nodes * short.extent <= _UNROLLED_NODES


def _regroup(
    axes: Sequence[Expr], roots: Sequence[Expr], domains: Sequence[frozenset[Expr]], name: str
) -> tuple[list[Expr], list[dict[Expr, Expr]]]:
    """Better axes in the same row-major order, and the substitutions that lead to them.

    The second is valid only on the result of the first: it lets one axis stand for a whole run.
    """
    serial = itertools.count()

    def fresh(extent: int) -> Expr:
        return axis(f"{name}{next(serial)}", extent)

    loops = [fresh(a.extent) for a in axes]
    mapping = dict(zip(axes, loops, strict=True))
    while True:
        nodes = postorder(forms.substitute(roots, mapping))
        divided = (e for e in nodes if e.op in ("div", "mod") and e.args[0] in loops)
        if not (found := next((e for e in divided if e.args[0].extent % e.attr == 0), None)):
            break
        old = found.args[0]
        halves = [fresh(old.extent // found.attr), fresh(found.attr)]
        loops[loops.index(old) : loops.index(old) + 1] = halves
        mapping = dict(
            zip(mapping, forms.substitute([*mapping.values()], {old: ix.flatten(halves)}), strict=True)
        )
    exprs = forms.substitute(roots, mapping)
    nodes = postorder(exprs)
    sums = [ix.parts(expr)[0] for expr in nodes if expr.op == "affine"]
    bare = {*exprs, *(arg for expr in nodes if expr.op != "affine" for arg in expr.args)}
    covered = [frozenset().union(*(mapping[a].free for a in some)) for some in domains]
    runs: list[list[Expr]] = []
    for inner in loops:
        outer = runs[-1][-1] if runs else inner
        together = (
            runs and bare.isdisjoint((outer, inner)) and all((outer in d) == (inner in d) for d in covered)
        )
        if together and all(terms.get(outer, 0) == terms.get(inner, 0) * inner.extent for terms in sums):
            runs[-1].append(inner)
        else:
            runs.append([inner])
    loops = [run[0] if len(run) == 1 else fresh(forms.volume(run)) for run in runs]
    joined = {a: ix.constant(0) for run in runs for a in run} | {
        r[-1]: a for r, a in zip(runs, loops, strict=True)
    }
    return loops, [mapping, joined]


def _tidy_binder(expr: Expr) -> Expr | None:
    if expr.op not in BINDERS or expr.fold in forms.ORDERED_FOLDS or (expr.op == "table" and expr.fold):
        return None
    axes, mappings = _regroup(expr.axes, expr.args, [], "inner")
    (value,) = functools.reduce(forms.substitute, mappings, list(expr.args))
    copies, wide = 1, expr.dtype.computed
    while (
        expr.op == "reduce" and axes and axes[-1].extent <= SHORT and _can_unroll(axes[-1], copies, [value])
    ):
        last = axes.pop()
        terms = [forms.substitute([value], {last: ix.constant(k)})[0] for k in range(last.extent)]
        if expr.fold == "add" and wide.is_float and copies == 1:
            terms.insert(0, forms.const(wide, 0))  # A sum of negative zeros is positive.
        value = functools.reduce(lambda a, b: forms.apply(expr.fold, wide, a, b), terms)
        copies *= last.extent
    return forms.bind(expr.op, expr.dtype, expr.fold, axes, value)
