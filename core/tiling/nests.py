"""The legal ways to run one phase."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from autotune.core.codegen.target import Target
from autotune.core.fusion.phase import Phase
from autotune.core.ir.expr import postorder
from autotune.core.tiling import machine, orders
from autotune.core.tiling.census import Census, native_lanes
from autotune.core.tiling.cost import Estimate, estimate, least_cycles, parallel_us
from autotune.core.tiling.orders import Shape, put
from autotune.core.tiling.pool import Options
from autotune.core.tiling.tiling import Nest

WIDTHS = (1, 2, 4, 8)
UNROLLS = (1, 2, 4, 6, 8, 16)
_MOST_CODE = 5000  # Vector instructions in a loop nest that is wider or more unrolled than it must be.
_TILES_PER_CORE = (1, 4, 16, 64)
_POOL_SHAPES, _POOL_OPTIONS = 5, 40

Parts = tuple[int, ...]


class Option(NamedTuple):
    nest: Nest
    parts: Parts


class PhaseSpace(Options[Option]):
    """`scratch` is the most bytes of it that a core may use."""

    def __init__(self, phase: Phase, target: Target, scratch: int) -> None:
        self.phase, self.target, self.scratch = phase, target, scratch
        self.native = native_lanes(phase, target)
        self.census = functools.cache(lambda order, lanes: Census(phase, order, lanes, target, self.native))
        self.estimate = functools.cache(self._estimate)
        self._picks = functools.cache(self._best)
        self.rank = len(phase.axes)

    def _estimate(self, option: Option) -> Estimate:
        return estimate(self.census(option.nest.order, option.nest.lanes), *option)

    def predict(self, option: Option, cores: int) -> float:
        cycles = self.estimate(option).cycles
        return parallel_us(cycles, math.prod(option.parts), cores)

    @functools.cached_property
    def shapes(self) -> list[Shape]:
        return orders.shapes(self.phase)

    def steps(self, nest: Nest, k: int) -> int:
        """The positions of axis k in one step."""
        return self.native * nest.width if k == nest.lanes else nest.unroll[k]

    def tiled(self, nest: Nest) -> list[int]:
        axes = self.census(nest.order, nest.lanes).plan.tiled
        return [self.phase.axes.index(a) for a in axes]

    def sizes(self, option: Option) -> list[int]:
        """The tile size along every axis. Where possible it is whole steps."""
        nest, sizes = option.nest, []
        for k, (a, count) in enumerate(zip(self.phase.axes, option.parts, strict=True)):
            step = self.steps(nest, k)
            sizes.append(-(-a.extent // (count * step)) * step)
        return sizes

    def tile_sizes(self, option: Option) -> tuple[int, ...]:
        """The sizes that the kernel reads: those of its tiled axes."""
        sizes = self.sizes(option)
        return tuple(sizes[k] for k in self.tiled(option.nest))

    def normal(self, option: Option) -> Option:
        """The same option as any other that runs alike."""
        nest, axes = option.nest, self.phase.axes
        unroll = tuple(1 if k == nest.lanes else min(u, axes[k].extent) for k, u in enumerate(nest.unroll))
        width = nest.width
        while width > 1 and self.native * width // 2 >= self._longest(nest.lanes):
            width //= 2
        # Streaming into several half-written lines is fast at some addresses and very slow at others.
        whole_lines = width * self.target.vector_bytes >= 64 and set(unroll) <= {1}
        stream = nest.stream and whole_lines and self._can_stream
        nest = nest._replace(unroll=unroll, width=width, stream=stream)
        if self.phase.split:
            return Option(nest, tuple(self.phase.slices if a is self.phase.split else 1 for a in axes))
        tiled = self.tiled(nest)
        sizes = self.sizes(Option(nest, tuple(n if k in tiled else 1 for k, n in enumerate(option.parts))))
        return Option(nest, tuple(-(-a.extent // size) for a, size in zip(axes, sizes, strict=True)))

    def _longest(self, lanes: int) -> int:
        """The longest axis that may be in lanes."""
        return max(self._longest_inner, self.phase.axes[lanes].extent if lanes >= 0 else 1)

    @functools.cached_property
    def _longest_inner(self) -> int:
        return max((a.extent for binder in orders.binders(self.phase) for a in binder.axes), default=1)

    @functools.cached_property
    def _can_stream(self) -> bool:
        outputs = {sink.buffer for sink in self.phase.sinks if sink.buffer.space == "out"}
        return sum(buffer.size * buffer.dtype.size for buffer in outputs) >= 4 * machine.L2

    def is_well_formed(self, option: Option) -> bool:
        nest, parts = option
        fits = (nest.order, nest.lanes) in self.shapes and len(nest.unroll) == len(parts) == self.rank
        return (
            fits
            and nest.width in WIDTHS
            and min((*parts, *nest.unroll, 1)) >= 1
            and math.prod(nest.unroll) <= 64
        )

    def admits(self, option: Option) -> bool:
        """Whether an option stays within the limits on scratch and on code."""
        nest = option.nest
        size, plain = self.estimate(option), nest.width == 1 and set(nest.unroll) <= {1}
        return size.scratch <= self.scratch and (plain or size.code <= _MOST_CODE)

    def cut(self, nest: Nest, tiles: int, inner: int = 1) -> Option:
        """About this many tiles, cutting outer loops first, except for `inner` parts of the last."""
        parts, tiled = [1] * self.rank, self.tiled(nest)
        for k in tiled[-1:] * (inner > 1) + tiled:
            wanted = inner if inner > 1 else -(-tiles // math.prod(parts))
            parts[k], inner = (
                max(parts[k], min(wanted, -(-self.phase.axes[k].extent // self.steps(nest, k)))),
                1,
            )
        return self.normal(Option(nest, tuple(parts)))

    def cuts(self, nest: Nest, cores: int) -> list[Option]:
        inners = (1, 2, 4, 16) if len(self.tiled(nest)) > 1 else (1,)
        counts = [1, *(cores * each for each in _TILES_PER_CORE)]
        return list(dict.fromkeys(self.cut(nest, tiles, inner) for inner in inners for tiles in counts))

    def _unrollable(self, shape: Shape) -> list[int]:
        census, (order, lanes) = self.census(*shape), shape
        return [k for k in order if k != lanes and census.gains_by_unrolling(self.phase.axes[k])]

    def variants(self, shape: Shape) -> Iterator[Nest]:
        """Widths and register tiles. Unrolling pays only where steps share something."""
        useful, ones = self._unrollable(shape)[-3:], (1,) * self.rank
        unrolls = [ones, *(put(ones, k, u) for k in useful for u in UNROLLS[1:])]
        unrolls += [put(put(ones, j, u), k, u) for j, k in itertools.combinations(useful, 2) for u in (2, 4)]
        for width, unroll in itertools.product(WIDTHS, unrolls):
            if width * math.prod(unroll) <= 32:
                yield Nest(*shape, width, unroll)

    def _sorted(self, nests: Iterable[Nest], cores: int) -> list[Option]:
        found = dict.fromkeys(self.cut(nest, 8 * cores if cores > 1 else 1) for nest in nests)
        return sorted(filter(self.admits, found), key=lambda option: self.predict(option, cores))

    def _promise(self, shape: Shape, cores: int) -> float:
        """Microseconds for the best of a few nests of one shape."""
        ones = (1,) * self.rank
        tried = [Nest(*shape, 4, ones), Nest(*shape, 1, ones)]
        tried += [Nest(*shape, 2, put(ones, k, 8)) for k in self._unrollable(shape)[-1:]]
        return min((self.predict(option, cores) for option in self._sorted(tried, cores)), default=math.inf)

    def promising(self, cores: int) -> list[Option]:
        chosen = sorted(self.shapes, key=lambda shape: self._promise(shape, cores))[:_POOL_SHAPES]
        options = self._sorted((nest for shape in chosen for nest in self.variants(shape)), cores)
        firsts = {(o.nest.order, o.nest.lanes): o for o in reversed(options)}
        return [*options[:_POOL_OPTIONS], *firsts.values()]

    def best(self, cores: int) -> Option | None:
        return self._picks(cores)

    def _best(self, cores: int) -> Option | None:
        """Loop orders are tried only until one comes near to what is possible."""
        enough, promises = 1.7 * self.least_us(cores) + 0.5, {}
        for shape in self.shapes:
            promises[shape] = self._promise(shape, cores)
            if promises[shape] <= enough:
                break
        chosen = [
            s
            for s in sorted(promises, key=promises.__getitem__)[:2]
            if promises[s] <= 1.5 * min(promises.values())
        ]
        if min(promises.values()) < 0.5:
            return self.retiled(Nest(*chosen[0], 1, (1,) * self.rank), cores)
        options = self._sorted((nest for shape in chosen for nest in self.variants(shape)), cores)
        return self.retiled(options[0].nest, cores) if options else None

    def least_us(self, cores: int) -> float:
        return least_cycles(self.phase, self.native) / cores / machine.CYCLES_PER_US

    def retiled(self, nest: Nest, cores: int) -> Option | None:
        admitted = filter(self.admits, self.cuts(nest, cores))
        return min(admitted, key=lambda option: self.predict(option, cores), default=None)

    def neighbours(self, option: Option, cores: int) -> list[Option]:
        nest, parts = option
        nests = [nest._replace(width=width) for width in (nest.width // 2, nest.width * 2) if width in WIDTHS]
        nests.append(nest._replace(stream=not nest.stream))
        for k, unroll in enumerate(nest.unroll):
            nests += [
                nest._replace(unroll=put(nest.unroll, k, u))
                for u in dict.fromkeys((unroll // 2, unroll - 2, unroll + 2, unroll * 2))
                if u in UNROLLS
            ]
        found = [Option(other, parts) for other in nests] + self.cuts(nest, cores)
        found += [
            Option(nest, put(parts, k, max(1, int(n * f)))) for k, n in enumerate(parts) for f in (0.5, 2)
        ]
        return [
            other
            for other in dict.fromkeys(map(self.normal, found))
            if other != option and self.admits(other)
        ]

    def fitted(self, option: Option) -> Option | None:
        normal = self.normal(option) if self.is_well_formed(option) else None
        return normal if normal and self.admits(normal) else None

    def features(self, option: Option) -> dict[str, float | str]:
        nest, parts = option
        found: dict[str, float | str] = {
            "loops": f"{nest.order} {nest.lanes}",
            "width": math.log2(nest.width),
        }
        found["stream"] = float(nest.stream)
        found |= {f"unroll{k}": math.log2(unroll) for k, unroll in enumerate(nest.unroll)}
        return found | {f"parts{k}": math.log2(count) for k, count in enumerate(parts)}

    def words(self, option: Option) -> str:
        nest, axes, sizes = option.nest, self.phase.axes, self.sizes(option)
        told = orders.words(self.phase, nest.order, nest.lanes, self.native * nest.width, nest.unroll)
        if not self.phase.slices and max(option.parts, default=1) > 1:
            told.append("tiles of " + "x".join(str(min(sizes[k], axes[k].extent)) for k in nest.order))
        values = [sink.value for sink in self.census(nest.order, nest.lanes).plan.sinks]
        told += ["scratch"] * any(expr.op == "table" for expr in postorder(values))
        return ", ".join(told + ["streaming stores"] * nest.stream)
