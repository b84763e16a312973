"""The rules for operations that fold: reductions, windows, scans, dots and convolutions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir.dialects import stablehlo

from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.expr import Expr
from autotune.core.ir.rules import Site, Unsupported, combiner, padded, rule
from autotune.core.ir.types import DType

SHORT_SIDE = 16  # A product with a side this short is a reduction like any other,
SMALL_PRODUCT = 64**3  # as is one of this few multiplications for each matrix.
LARGE_PRODUCT = 1 << 26  # Past this many, XLA's library is as fast as the machine allows.
SMALL_FILTER = 160


def _fold(op: Site, fold: str | None, axes: Sequence[Expr], value: Expr, start: Expr) -> Expr:
    dtype = op.result.dtype
    if fold is None:
        raise Unsupported("its combining function ignores an argument")
    if not all(a.extent for a in axes):
        return start
    folded = forms.bind("reduce", dtype, fold, axes, value)
    neutral = start is forms.const(dtype, forms.identity(fold, dtype))
    return folded if neutral else forms.apply(fold, dtype, start, folded)


def _spelling(value: Any, arguments: list[Any]) -> str:
    """A value of a small region as a formula over the region's arguments, a to d."""
    if value in arguments:
        return "abcd"[arguments.index(value)]
    source = value.owner.operation
    name = source.name.removeprefix("stablehlo.")
    if name == "compare":
        name = stablehlo.ComparisonDirectionAttr(source.attributes["comparison_direction"]).value
    return f"{name}({','.join(_spelling(operand, arguments) for operand in source.operands)})"


def _returned(op: Site) -> str:
    block = op.mlir.regions[0].blocks[0]
    if len(block.operations) > 12 or len(block.arguments) > 4:
        return ""
    *_, end = block.operations
    inside = {result for inner in block.operations for result in inner.results} | set(block.arguments)
    if any(operand not in inside for inner in block.operations for operand in inner.operands):
        return ""
    return _spelling(end.operands[-1], list(block.arguments))


def _position(op: Site, axes: Sequence[Expr], indices: Sequence[Expr], dims: Sequence[int]) -> Expr:
    """The position that JAX's `argmax` or `argmin` gives: the first NaN, else the first extreme."""
    spellings = {
        f"select(or(or({order}(a,c),NE(a,a)),and(EQ(a,c),LT(b,d))),b,d)": fold
        for order, fold in (("GT", "argmax"), ("LT", "argmin"))
    }
    fold, (values, counts, *_) = spellings.get(_returned(op)), op.operands
    if fold and len(dims) == 1 and op.number == 1 and values.size:
        iota = forms.apply("convert", counts.dtype, forms.positions(counts.shape)[dims[0]])
        starts = [forms.const(values.dtype, forms.identity(fold, values.dtype)), forms.const(counts.dtype, 0)]
        if list(op.definitions[1:]) == [iota, *starts] and axes[0].hi <= counts.dtype.limits[1]:
            place = forms.apply("convert", DType.I32 if axes[0].hi < 2**31 else DType.I64, axes[0])
            return forms.bind("reduce", counts.dtype, fold, axes, op.read(0, indices), place)
    raise Unsupported("it folds several arrays together, and not as argmax or argmin do")


@rule("reduce")
def _reduce(op: Site) -> Expr:
    dims, shape = sorted(op.ints("dimensions")), op.operands[0].shape
    axes = op.inner([shape[dim] for dim in dims])
    kept, bound = iter(op.at), iter(axes)
    indices = [next(bound if dim in dims else kept) for dim in range(len(shape))]
    if len(op.operands) > 2:
        return _position(op, axes, indices, dims)
    value = forms.apply("convert", op.result.dtype, op.read(0, indices))
    return _fold(op, combiner(op), axes, value, op.read(1))


def _scan(op: Site, fold: str, dim: int, backward: bool) -> Expr:
    (step,) = op.inner([op.result.shape[dim]])
    source, place = (ix.shift(i, step.hi, -1) if backward else i for i in (step, op.at[dim]))
    value = op.read(0, [*op.at[:dim], source, *op.at[dim + 1 :]])
    return forms.lookup(forms.bind("table", value.dtype, fold, [step], value), place)


@rule("reduce_window")
def _reduce_window(op: Site) -> Expr:
    if len(op.operands) > 2 or not op.operands[0].size:
        raise Unsupported("it folds several arrays together, or an empty one")
    (dtype, shape), fold, start = op.operands[0], combiner(op), op.read(1)
    window, ones = op.ints("window_dimensions"), [1] * len(shape)
    steps, spread, gaps = (op.ints(n, ones) for n in ("window_strides", "base_dilations", "window_dilations"))
    padding = op.ints("padding", [[0, 0]] * len(shape))
    if fold is None or start is not forms.const(dtype, forms.identity(fold, dtype)):
        raise Unsupported("it does not start from its combining function's identity")
    wide = [dim for dim, extent in enumerate(window) if extent > 1]
    if len(wide) == 1 and steps == spread == gaps == ones and op.result.shape == shape:
        dim = wide[0]
        one_sided = sorted(padding[dim]) == [0, shape[dim] - 1] and sum(map(any, padding)) == 1
        if window[dim] == shape[dim] and one_sided:
            return _scan(op, fold, dim, backward=padding[dim][0] == 0)
    axes = op.inner(window)
    places = [
        ix.affine([(i, step), (k, gap)], -low)
        for i, k, step, gap, (low, _) in zip(op.at, axes, steps, gaps, padding, strict=True)
    ]
    return _fold(op, fold, axes, padded(op, 0, places, spread, start), start)


def _sum_of_products(op: Site, axes: Sequence[Expr], left: Expr, right: Expr) -> Expr:
    dtype = op.result.dtype
    if dtype is DType.BOOL or "algorithm" in op.mlir.attributes:
        raise Unsupported("it is boolean or names an algorithm")
    if dtype.bits < max(left.dtype.bits, right.dtype.bits):
        raise Unsupported("its result is narrower than its operands")
    wide = dtype.computed
    factors = (forms.apply("convert", wide, side) for side in (left, right))
    value = forms.apply("product" if dtype.is_float else "multiply", wide, *factors)
    return _fold(op, "add", axes, value, forms.const(dtype, 0))


@rule("dot_general")
def _dot(op: Site) -> Expr:
    numbers = stablehlo.DotDimensionNumbers(op.attr("dot_dimension_numbers"))
    summed = (numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions)
    batched = (numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions)
    axes = op.inner([op.operands[0].shape[dim] for dim in summed[0]])
    free, sides, factors = iter(op.at[len(batched[0]) :]), [forms.volume(axes)], []
    for operand, (_, shape) in enumerate(op.operands):
        shared = dict(zip(summed[operand], axes, strict=True)) | dict(
            zip(batched[operand], op.at, strict=False)
        )
        factors.append(
            op.read(operand, [shared[d] if d in shared else next(free) for d in range(len(shape))])
        )
        sides.append(math.prod(extent for dim, extent in enumerate(shape) if dim not in shared))
    if min(sides) > SHORT_SIDE and math.prod(sides) > SMALL_PRODUCT:
        if math.prod(sides) > LARGE_PRODUCT or op.operands[0].dtype not in (DType.F32, DType.F64):
            raise Unsupported("large matrix products are left to XLA's library")
        op.alone = True
    return _sum_of_products(op, axes, *factors)


@rule("convolution")
def _convolution(op: Site) -> Expr:
    numbers = stablehlo.ConvDimensionNumbers(op.attr("dimension_numbers"))
    (_, image), (_, taps) = op.operands
    spatial, ones = numbers.kernel_spatial_dimensions, [1] * (len(image) - 2)
    if not math.prod(image) or not math.prod(taps):
        raise Unsupported("an operand is empty")
    channel, *offsets = axes = op.inner([taps[d] for d in (numbers.kernel_input_feature_dimension, *spatial)])
    batch, feature = op.at[numbers.output_batch_dimension], op.at[numbers.output_feature_dimension]
    groups, batch_groups = op.ints("feature_group_count"), op.ints("batch_group_count")
    per_group = feature.extent // (groups * batch_groups)
    if min(per_group, channel.extent) > 4 and forms.volume(axes) > SMALL_FILTER:
        raise Unsupported("convolutions over many channels are left to XLA's library")
    group = ix.div(feature, per_group)
    places = {
        numbers.input_batch_dimension: ix.affine([(batch, 1), (group, batch.extent * (batch_groups > 1))]),
        numbers.input_feature_dimension: ix.affine([(channel, 1), (group, channel.extent * (groups > 1))]),
    }
    weights = {
        numbers.kernel_input_feature_dimension: channel,
        numbers.kernel_output_feature_dimension: feature,
    }
    steps, spread, gaps = (op.ints(name, ones) for name in ("window_strides", "lhs_dilation", "rhs_dilation"))
    padding, flips = op.ints("padding", [[0, 0]] * len(ones)), op.ints("window_reversal", [False] * len(ones))
    for k, (dim, offset) in enumerate(zip(numbers.input_spatial_dimensions, offsets, strict=True)):
        output = op.at[numbers.output_spatial_dimensions[k]]
        places[dim] = ix.affine([(output, steps[k]), (offset, gaps[k])], -padding[k][0])
        weights[spatial[k]] = ix.shift(offset, offset.hi, -1) if flips[k] else offset
    spreads = dict(zip(numbers.input_spatial_dimensions, spread, strict=True))
    dims, zero = range(len(image)), forms.const(op.operands[0].dtype, 0)
    pixel = padded(op, 0, [places[dim] for dim in dims], [spreads.get(dim, 1) for dim in dims], zero)
    return _sum_of_products(op, axes, pixel, op.read(1, [weights[dim] for dim in dims]))


@rule("select_and_scatter")
def _select_and_scatter(op: Site) -> Expr:
    """The gradient of pooling: an element sums the source over the windows whose first extreme it is."""
    fold = {"GE(a,b)": "argmax", "LE(a,b)": "argmin"}.get(_returned(op))
    (dtype, shape), (_, windows), _ = op.operands
    if (
        not fold
        or combiner(op, 1) != "add"
        or not math.prod(windows)
        or any(map(any, op.ints("padding", [])))
    ):
        raise Unsupported("it is not the gradient of max or min pooling")
    window = op.ints("window_dimensions")
    steps = op.ints("window_strides", [1] * len(shape))
    back = op.inner([-(-extent // step) for extent, step in zip(window, steps, strict=True)])
    inner = forms.positions(window, (*op.at, *back))
    which, own, conditions = [], [], []
    for i, k, step, extent, count in zip(op.at, back, steps, window, windows, strict=True):
        which.append(ix.affine([(ix.div(i, step), 1), (k, -1)]))
        own.append(ix.affine([(ix.mod(i, step), 1), (k, step)]))
        conditions += forms.within(which[-1], count) + forms.within(own[-1], extent)
    rival = op.read(
        0, [ix.affine([(w, step), (k, 1)]) for w, step, k in zip(which, steps, inner, strict=True)]
    )
    winner = forms.bind(
        "reduce", DType.I32, fold, inner, rival, forms.apply("convert", DType.I32, ix.flatten(inner))
    )
    wins = forms.apply("EQ", DType.BOOL, winner, forms.apply("convert", DType.I32, ix.flatten(own, window)))
    share = forms.guard([*conditions, wins], op.read(1, which), forms.const(dtype, 0))
    return _fold(op, "add", back, share, op.read(2))
