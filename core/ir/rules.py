"""What each StableHLO operation means as a stage: one rule for each, giving the element at `op.at`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from autotune.core.ir import forms
from autotune.core.ir import index as ix
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import Buffer, Expr, node
from autotune.core.ir.types import ArrayType, DType

LITERAL_ELEMENTS = 64


class Unsupported(Exception):
    """The operation stays with XLA; the message says why."""


@dataclass
class Site:
    """An operation being read. `definitions` holds the operands' own stages, where they have one.

    A rule sets `alone` if XLA may well do better, so that the operation gets a group to itself.
    """

    mlir: Any
    operands: Sequence[ArrayType]
    definitions: Sequence[Expr | None]
    result: ArrayType
    number: int = 0
    alone: bool = False

    @functools.cached_property
    def at(self) -> tuple[Expr, ...]:
        return forms.positions(self.result.shape)

    def attr(self, name: str) -> Any:
        return self.mlir.attributes[name]

    def ints(self, name: str, default: Any = None) -> Any:
        """An integer attribute as a number or nested lists."""
        if name not in self.mlir.attributes:
            return default
        attr = self.attr(name)
        if isinstance(attr, ir.IntegerAttr | ir.BoolAttr):
            return attr.value
        return np.array(attr).tolist() if isinstance(attr, ir.DenseElementsAttr) else list(attr)

    def read(self, operand: int, indices: Sequence[Expr] | None = None) -> Expr:
        """An operand's element; by default the one at this position, or the only one."""
        dtype, shape = self.operands[operand]
        known = self.definitions[operand]
        if known is not None and known.op == "const":
            return known
        if indices is None:
            indices = self.at if shape else ()
        zero = ix.constant(0)
        kept = tuple(zero if extent == 1 else index for index, extent in zip(indices, shape, strict=True))
        if known is not None and known.op == "load":
            own = zip(forms.positions(shape), kept, strict=True)
            return forms.substitute([known], {a: index for a, index in own if a.op == "axis"})[0]
        return node("ref", dtype, kept, operand)

    def inner(self, extents: Sequence[int]) -> tuple[Expr, ...]:
        """Indices for axes that the stage binds."""
        return forms.positions(extents, self.at)


Rule = Callable[[Site], Expr]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _elementwise(name: str, op: Site) -> Expr:
    return forms.apply(name, op.result.dtype, *(op.read(k) for k in range(len(op.operands))))


RULES.update({name: functools.partial(_elementwise, name) for name in OPERATIONS})


@rule("power")
def _power(op: Site) -> Expr:
    dtype, base, exponent = op.result.dtype, op.read(0), op.read(1)
    if not dtype.is_float:
        raise Unsupported("integer powers are not generated")
    if exponent.op == "const" and exponent.attr in (1, 2):
        return base if exponent.attr == 1 else forms.apply("multiply", dtype, base, base)
    return _elementwise("power", op)


@rule("bitcast_convert")
def _bitcast(op: Site) -> Expr:
    if op.operands[0].dtype.bits != op.result.dtype.bits:
        raise Unsupported("it changes the element width")
    return _elementwise("bitcast_convert", op)


@rule("compare")
def _compare(op: Site) -> Expr:
    if "compare_type" in op.mlir.attributes and "TOTALORDER" in str(op.attr("compare_type")):
        raise Unsupported("total-order comparison is not generated")
    return _elementwise(stablehlo.ComparisonDirectionAttr(op.attr("comparison_direction")).value, op)


@rule("clamp")
def _clamp(op: Site) -> Expr:
    dtype = op.result.dtype
    return forms.apply("minimum", dtype, forms.apply("maximum", dtype, op.read(1), op.read(0)), op.read(2))


@rule("constant")
def _constant(op: Site) -> Expr:
    dense, dtype = op.attr("value"), op.result.dtype
    if not isinstance(dense, ir.DenseElementsAttr):
        raise Unsupported("")
    if dense.is_splat:
        only = dense.get_splat_value()
        return forms.const(dtype, int(only) % (1 << dtype.bits) if dtype.kind == "u" else only.value)
    if op.result.size > LITERAL_ELEMENTS or dtype.is_half or dtype is DType.BOOL:
        raise Unsupported("")
    numbers = np.array(dense).ravel()
    if (np.signbit(numbers) & (numbers == 0)).any() or np.isnan(numbers).any():
        raise Unsupported("")  # Tuples of these do not compare as their bits do.
    literal = Buffer("literal", tuple(numbers.tolist()), dtype, numbers.size)
    return forms.load(literal, ix.flatten(op.at, op.result.shape))


@rule("iota")
def _iota(op: Site) -> Expr:
    return forms.apply("convert", op.result.dtype, op.at[op.ints("iota_dimension")])


@rule("broadcast_in_dim")
def _broadcast(op: Site) -> Expr:
    return op.read(0, [op.at[dim] for dim in op.ints("broadcast_dimensions")])


@rule("transpose")
def _transpose(op: Site) -> Expr:
    return op.read(0, [op.at[dim] for dim in np.argsort(op.ints("permutation"))])


@rule("reshape")
def _reshape(op: Site) -> Expr:
    return op.read(0, ix.unflatten(ix.flatten(op.at, op.result.shape), op.operands[0].shape))


@rule("slice")
def _slice(op: Site) -> Expr:
    return op.read(0, list(map(ix.shift, op.at, op.ints("start_indices"), op.ints("strides"))))


@rule("reverse")
def _reverse(op: Site) -> Expr:
    dims, shape = op.ints("dimensions"), op.result.shape
    return op.read(0, [ix.shift(i, shape[d] - 1, -1) if d in dims else i for d, i in enumerate(op.at)])


def undilate(index: Expr, step: int, extent: int) -> tuple[Expr, list[Expr]]:
    """Which of `extent` elements spread `step` apart lies at `index`, and the conditions that one does."""
    exact = forms.nonneg(ix.shift(ix.mod(index, step), 0, -1))
    return ix.div(index, step), [*forms.within(index, (extent - 1) * step + 1), exact]


def padded(op: Site, operand: int, places: Sequence[Expr], steps: Sequence[int], fill: Expr) -> Expr:
    """The element at `places` of an operand that is spread out by `steps` and surrounded by `fill`."""
    found = list(map(undilate, places, steps, op.operands[operand].shape))
    conditions = [condition for _, some in found for condition in some]
    return forms.guard(conditions, op.read(operand, [index for index, _ in found]), fill)


@rule("pad")
def _pad(op: Site) -> Expr:
    if not op.operands[0].size:
        return op.read(1)
    places = [ix.shift(i, -low) for i, low in zip(op.at, op.ints("edge_padding_low"), strict=True)]
    return padded(op, 0, places, [gap + 1 for gap in op.ints("interior_padding")], op.read(1))


@rule("concatenate")
def _concatenate(op: Site) -> Expr:
    dim, start = op.ints("dimension"), 0
    if len(op.operands) > 32:
        raise Unsupported("it joins more than 32 arrays")
    pieces = []
    for operand, (_, shape) in enumerate(op.operands):
        if shape[dim]:
            place = ix.shift(op.at[dim], -start)
            pieces.append((place, op.read(operand, [*op.at[:dim], place, *op.at[dim + 1 :]])))
        start += shape[dim]
    value = pieces[0][1]
    for place, piece in pieces[1:]:
        value = forms.guard([forms.nonneg(place)], piece, value)
    return value


@rule("dynamic_slice")
def _dynamic_slice(op: Site) -> Expr:
    room = [whole - part for whole, part in zip(op.operands[0].shape, op.result.shape, strict=True)]
    starts = [ix.clamp(op.read(1 + dim), 0, most) for dim, most in enumerate(room)]
    return op.read(0, [ix.affine([(i, 1), (start, 1)]) for i, start in zip(op.at, starts, strict=True)])


def _inside(op: Site, starts: Sequence[Expr], window: Sequence[int]) -> tuple[list[Expr], list[Expr]]:
    """This position relative to a window, and the conditions that it lies in it."""
    places = [ix.affine([(i, 1), (start, -1)]) for i, start in zip(op.at, starts, strict=True)]
    return places, [
        c for place, extent in zip(places, window, strict=True) for c in forms.within(place, extent)
    ]


@rule("dynamic_update_slice")
def _dynamic_update_slice(op: Site) -> Expr:
    window = op.operands[1].shape
    if not math.prod(window):
        return op.read(0)
    room = [whole - part for whole, part in zip(op.result.shape, window, strict=True)]
    places, conditions = _inside(
        op, [ix.clamp(op.read(2 + d), 0, most) for d, most in enumerate(room)], window
    )
    return forms.guard(conditions, op.read(1, places), op.read(0))


def combiner(op: Site, region: int = 0) -> str | None:
    """The one operation that a region applies to its two arguments, or None if it gives the second."""
    block = op.mlir.regions[region].blocks[0]
    *body, end = block.operations
    arguments = list(block.arguments)
    if not body and list(end.operands) == arguments[1:]:
        return None
    name = body[0].operation.name.removeprefix("stablehlo.") if len(body) == 1 else ""
    known = name in ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
    if not known or set(body[0].operands) != set(arguments) or end.operands[0] != body[0].result:
        raise Unsupported("its combining function is not a sum, product, max, min, and, or or xor")
    if op.result.dtype is DType.BOOL:
        return {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}.get(name, name)
    return name


@rule("scatter")
def _scatter(op: Site) -> Expr:
    numbers = stablehlo.ScatterDimensionNumbers(op.attr("scatter_dimension_numbers"))
    shape, (_, indices, updates, *others) = op.result.shape, op.operands
    targets = numbers.scattered_dims_to_operand_dims
    if others or numbers.input_batching_dims or indices.size != len(targets) or not updates.size:
        raise Unsupported("it scatters to many places")
    kept = [dim for dim in range(len(shape)) if dim not in numbers.inserted_window_dims]
    sources = dict(zip(kept, numbers.update_window_dims, strict=True))
    window = [updates.shape[sources[dim]] if dim in sources else 1 for dim in range(len(shape))]
    starts, fits = [ix.constant(0)] * len(shape), []
    for k, dim in enumerate(targets):  # XLA skips a window that is not wholly inside.
        room = shape[dim] - window[dim]
        starts[dim] = ix.clamp(op.read(1, ix.unflatten(ix.constant(k), indices.shape)), -1, room + 1)
        fits += forms.within(starts[dim], room + 1)
    places, conditions = _inside(op, starts, window)
    inside = {source: places[dim] for dim, source in sources.items()}
    value = op.read(2, [inside.get(dim, ix.constant(0)) for dim in range(len(updates.shape))])
    if fold := combiner(op):
        value = forms.apply(fold, op.result.dtype, op.read(0), value)
    return forms.guard([*fits, *conditions], value, op.read(0))


@rule("gather")
def _gather(op: Site) -> Expr:
    numbers = stablehlo.GatherDimensionNumbers(op.attr("dimension_numbers"))
    (_, shape), (_, table) = op.operands
    if not math.prod(shape):
        raise Unsupported("its operand is empty")
    batch = [i for dim, i in enumerate(op.at) if dim not in numbers.offset_dims]
    vector, sizes = numbers.index_vector_dim, op.ints("slice_sizes")

    def entry(k: int) -> list[Expr]:
        return [*batch[:vector], ix.constant(k), *batch[vector:]] if vector < len(table) else batch

    dropped = numbers.collapsed_slice_dims + numbers.operand_batching_dims
    terms: list[list[Expr]] = [[] for _ in shape]
    for dim, source in zip(
        (d for d in range(len(shape)) if d not in dropped), numbers.offset_dims, strict=True
    ):
        terms[dim].append(op.at[source])
    for dim, source in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True):
        terms[dim].append(entry(0)[source])
    for k, dim in enumerate(numbers.start_index_map):
        terms[dim].append(ix.clamp(op.read(1, entry(k)), 0, shape[dim] - sizes[dim]))
    return op.read(0, [ix.affine((term, 1) for term in some) for some in terms])
