"""Where a group's fusion is cut: which stages go to memory, and which of those share loops.

Stages are visited last to first, so all the places at which one is read are known when it is decided.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from autotune.core.fusion.group import Stage
from autotune.core.ir import forms
from autotune.core.ir.expr import BINDERS, Expr, axis, canonical_axes

SHORT = 8  # An axis this short is unrolled.
_COSTLY = 6  # Operations per element.
KEEP_FROM = 6  # The fewest repeated operations per element that can pay for a store and a load.
_LEAST_WASTE = 1 << 12  # In all; a phase costs more than this.
_KEPT_BYTES = 1 << 19
_MOST_PLACES = 32
_MOST_SINKS = 16

Place = tuple[Expr, ...]


class Fusion(NamedTuple):
    """How to cut a group.

    A stage that would repeat more than `tolerance` operations per element goes to memory, unless it stays
    in a core's scratch, which is tried from `keep` such operations on (0 for never). Reductions are done in
    two phases, in about `slices` slices, if `split` is 1 and they have few results, or is 2 and they run
    over a leading axis.
    """

    tolerance: int
    keep: int
    split: int
    slices: int


@dataclass(eq=False)
class Draft:
    """A phase in the making. `stages` lists what it evaluates, last first; `stored` what it writes.

    `prefixes` holds sets of axes that must each be the outermost loops; `reduced` the axes that its
    partial reductions, of `slices` slices each, all run over.
    """

    axes: tuple[Expr, ...]
    stages: list[int] = field(default_factory=list)
    stored: list[int] = field(default_factory=list)
    kept: dict[int, tuple[int, ...]] = field(default_factory=dict)
    after: set[Draft] = field(default_factory=set)
    prefixes: set[frozenset[Expr]] = field(default_factory=set)
    reduced: frozenset[Expr] | None = None
    slices: int = 0
    ancestors: int = 0

    def follows(self, other: Draft) -> bool:
        seen: set[Draft] = set()
        pending = [self]
        while pending:
            fresh = pending.pop().after - seen
            seen |= fresh
            pending += fresh
        return other in seen

    def admits(self, prefix: frozenset[Expr]) -> bool:
        return all(prefix <= other or other <= prefix for other in self.prefixes)


def domain(stage: Stage) -> dict[Expr, Expr]:
    """The loops that store a stage, outermost first, as its own axes mapped to canonical ones."""
    own = [index for index in stage.at if index.op == "axis"]
    if stage.partial and stage.expr:
        own = [*stage.expr.axes, *own]
        for ref in (expr for expr in stage.nodes if expr.op == "ref"):  # Follow the operand's layout.
            plain = [index for index in ref.args if index.op == "axis"]
            own = plain if len(plain) == len(own) and set(plain) == set(own) else own
    return dict(zip(own, canonical_axes([a.extent for a in own]), strict=True))


def cut(stages: dict[int, Stage], stored: set[int], fusion: Fusion) -> tuple[list[Draft], bool]:
    """The phases that compute `stored`, in an order to run them in, and whether any stage was wanted
    often enough for `tolerance` and `keep` to matter. `stages` is in topological order."""
    cutter = _Cutter(stages, fusion)
    drafts = cutter.run(stored)
    ordered: list[Draft] = []
    while drafts:
        ordered.append(next(draft for draft in reversed(drafts) if draft.after.issubset(ordered)))
        drafts.remove(ordered[-1])
    return ordered, cutter.most_waste >= KEEP_FROM


def _evaluations(places: set[Place], shape: tuple[int, ...]) -> int:
    """How many elements are computed to serve these places. Unrolled axes share their copies."""
    total = 0
    short = [
        extent <= SHORT and all(a.extent <= SHORT for place in places for a in place[dim].free)
        for dim, extent in enumerate(shape)
    ]
    for place in {tuple(i for i, s in zip(place, short, strict=True) if not s) for place in places}:
        divided = {index for index in place if index.op == "div" and index.args[0].op == "axis"}
        free = frozenset().union(*(index.free for index in place if index not in divided))
        total += forms.volume(free) * math.prod(i.extent for i in divided if i.args[0] not in free)
    return total * math.prod(extent for extent, s in zip(shape, short, strict=True) if s)


def _slid(rows: set[Place], dim: int) -> set[Place]:
    """Kept rows that are neighbours along a dimension are computed once, as the loop slides over them."""

    def plain(index: Expr) -> Expr:
        return (
            next(iter(index.free))
            if len(index.free) == 1 and index.hi - index.lo < 2 * forms.volume(index.free)
            else index
        )

    return {(*row[:dim], plain(row[dim]), *row[dim + 1 :]) for row in rows} if dim >= 0 else rows


class _Cutter:
    def __init__(self, stages: dict[int, Stage], fusion: Fusion) -> None:
        self.stages, self.fusion = stages, fusion
        self.uses: dict[int, dict[Draft, set[Place]]] = defaultdict(lambda: defaultdict(set))
        self.drafts: list[Draft] = []
        self.most_waste = 0.0
        # Scratch holds only anchors: costly stages, and the ends of long runs of cheap ones.
        self.anchors: set[int] = set()
        self.cone: dict[int, int] = {}  # A bit for each large stage that this one is made from.
        self.repeated: dict[int, int] = {}  # Those of them that are evaluated again along with it.
        self.depth: dict[int, int] = {}  # Folds on the longest path here; those of one depth share a loop.
        for k, stage in stages.items():
            large = [s for s in stage.reads if 2 * stages[s].type.size >= stage.type.size]
            self.cone[k] = functools.reduce(int.__or__, (self.cone[s] for s in large), 1 << k)
            below = [s for s in large if not (fusion.keep and s in self.anchors)]
            self.repeated[k] = functools.reduce(int.__or__, (self.repeated[s] for s in below), 1 << k)
            if stage.work >= _COSTLY * stage.type.size or (fusion.keep and self.work(k) >= 3 * _COSTLY):
                self.anchors.add(k)
            folds = any(expr.op in BINDERS for expr in stage.nodes)
            self.depth[k] = folds + max((self.depth[s] for s in stage.reads), default=0)

    def run(self, stored: set[int]) -> list[Draft]:
        for k, stage in reversed(self.stages.items()):
            if stage.expr is None:
                continue
            if k in stored or self.must_store(k):
                self.store(k)
            for draft, places in self.uses[k].items():
                draft.stages.append(k)
                if dims := self.kept_dims(k, places):
                    draft.kept[k] = dims
                    places = self.rows(k, places, dims)
                if stage.fan_in > 4 * SHORT and not stage.partial:
                    draft.prefixes.update(self.outer(draft, place) for place in places)
                self.visit(k, draft, places)
        return self.drafts

    def work(self, k: int) -> float:
        """The operations for one more evaluation of an element."""
        total, bits = 0.0, self.repeated[k]
        while bits:
            total += self.stages[bits.bit_length() - 1].work
            bits ^= 1 << bits.bit_length() - 1
        return total / max(1, self.stages[k].type.size)

    def waste(self, k: int, evaluations: int) -> float:
        """Operations repeated for each element of a stage that is evaluated so many times."""
        size = self.stages[k].type.size
        if evaluations <= size:
            return 0
        waste = (evaluations / size - 1) * self.work(k)
        self.most_waste = max(self.most_waste, waste * (waste * size > _LEAST_WASTE))
        return waste

    def rows(self, k: int, places: set[Place], dims: tuple[int, ...]) -> set[Place]:
        shape = self.stages[k].type.shape
        whole = {dim: axis(f"kept{k}.{dim}", shape[dim]) for dim in dims}
        return {tuple(whole.get(dim, index) for dim, index in enumerate(place)) for place in places}

    def kept_dims(self, k: int, places: set[Place]) -> tuple[int, ...]:
        """The dimensions along which a stage is better held in scratch than evaluated at each place."""
        dtype, shape = self.stages[k].type
        if not self.fusion.keep or k not in self.anchors or self.stages[k].partial:
            return ()
        before = _evaluations(places, shape)
        if self.waste(k, before) < self.fusion.keep:
            return ()
        long = [dim for dim, extent in enumerate(shape) if extent > SHORT]
        swept = tuple(dim for dim in long if len({place[dim].free for place in places}) > 1)
        shifted = [
            d for d in long if len({p[d] for p in places}) > 1 or any(len(p[d].free) > 1 for p in places)
        ]
        dims = swept or (tuple(d for d in long if d > shifted[0]) or (shifted[0],) if shifted else ())
        if not dims or math.prod(shape[dim] for dim in dims) * dtype.size > _KEPT_BYTES:
            return ()
        return dims if _evaluations(_slid(self.rows(k, places, dims), min(dims) - 1), shape) < before else ()

    def needed(self, k: int, places: set[Place]) -> int:
        dims = self.kept_dims(k, places)
        if not dims:
            return _evaluations(places, self.stages[k].type.shape)
        return _evaluations(_slid(self.rows(k, places, dims), min(dims) - 1), self.stages[k].type.shape)

    def outer(self, draft: Draft, place: Place) -> frozenset[Expr]:
        return frozenset(a for index in place for a in index.free if a in draft.axes and a.extent > SHORT)

    def must_store(self, k: int) -> bool:
        stage, uses = self.stages[k], self.uses[k]
        if not stage.work:
            return False
        if any(len(places) > _MOST_PLACES for places in uses.values()) and stage.type.size > _MOST_PLACES:
            return True
        if stage.fan_in > 4 * SHORT and stage.work > 1 << 14:  # Every tile would repeat it, or some loop.
            for draft, places in uses.items():
                for outer in (self.outer(draft, place) for place in places):
                    if not draft.admits(outer) or (not outer and forms.volume(draft.axes) > SHORT):
                        return True
        repeated = self.waste(k, sum(self.needed(k, places) for places in uses.values()))
        return repeated > self.fusion.tolerance and repeated * stage.type.size > _LEAST_WASTE

    def store(self, k: int) -> None:
        stage, uses = self.stages[k], self.uses[k]
        loops = domain(stage)
        axes = tuple(loops.values())
        reduced = frozenset(loops[a] for a in stage.expr.axes) if stage.partial and stage.expr else None
        size = forms.volume(axes)
        ancestors = (
            sum(1 << s for s, other in self.stages.items() if 2 * other.type.size >= size) & self.cone[k]
        )
        home = next((d for d in self.drafts if self.can_join(k, d, axes, reduced, ancestors)), None)
        if home is None:
            self.drafts.append(home := Draft(axes))
        home.axes = max(home.axes, axes, key=len)
        home.stored.append(k)
        home.prefixes.add(frozenset(a for a in axes if a.extent > SHORT))
        home.ancestors |= ancestors
        if reduced is not None:
            home.reduced, home.slices = reduced & (home.reduced or reduced), stage.partial
        for reader in uses.keys() - {home}:
            reader.after.add(home)
        self.uses[k] = {home: uses[home] | {stage.at}}

    def can_join(
        self, k: int, draft: Draft, axes: tuple[Expr, ...], reduced: frozenset[Expr] | None, ancestors: int
    ) -> bool:
        stage, uses = self.stages[k], self.uses[k]
        shared = min(len(axes), len(draft.axes))
        if axes[:shared] != draft.axes[:shared] or len(draft.stored) >= _MOST_SINKS:
            return False
        if (not shared and axes != draft.axes) or not (draft in uses or draft.ancestors & ancestors):
            return False
        long = frozenset(a for a in axes if a.extent > SHORT)
        if not draft.admits(long) or any(reader is not draft and draft.follows(reader) for reader in uses):
            return False
        common = functools.reduce(
            frozenset.intersection, [domain_axes(self.stages[s]) for s in draft.stored], long
        )
        for over in (reduced, draft.reduced):
            common &= common if over is None else over
        if not common and (long or forms.volume(draft.axes) > SHORT**2):
            return False  # No axis would be left to divide among the cores.
        if stage.partial:
            return draft not in uses and draft.slices in (0, stage.partial)
        extra = self.needed(k, uses.get(draft, set()) | {stage.at})
        return self.waste(k, extra) <= min(self.fusion.tolerance, 2 * KEEP_FROM)

    def visit(self, k: int, draft: Draft, places: set[Place]) -> None:
        """Note where a stage evaluated at `places` reads its operands."""
        stage = self.stages[k]
        bound = [a for expr in stage.nodes if expr.op in BINDERS for a in expr.axes]
        inner = {a: axis(f"fold{self.depth[k]}.{n}", a.extent) for n, a in enumerate(bound)}
        for ref in (expr for expr in stage.nodes if expr.op == "ref"):
            if self.stages[ref.attr].expr is None:
                continue
            found = self.uses[ref.attr][draft]
            if ref.args == stage.at and not bound:
                found.update(places)
                continue
            for place in places:
                own = {a: index for a, index in zip(stage.at, place, strict=True) if a.op == "axis"}
                found.add(tuple(forms.substitute(ref.args, domain(stage) if stage.partial else own | inner)))


def domain_axes(stage: Stage) -> frozenset[Expr]:
    return frozenset(domain(stage).values())
