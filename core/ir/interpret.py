"""The oracle: stages evaluated with NumPy, all floats in float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.core.ir import forms
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.expr import Expr, postorder
from autotune.core.ir.types import DType

if TYPE_CHECKING:
    from autotune.core.fusion.group import Group

Array = np.ndarray[Any, Any]
Read = Callable[[int, list[Array]], Array]

_CHUNK = 1 << 20
_FOLDS: dict[str, np.ufunc] = {
    "add": np.add, "multiply": np.multiply, "maximum": np.maximum, "minimum": np.minimum,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
}  # fmt: skip


def _held(dtype: DType, array: Any) -> Array:
    return np.asarray(array).astype(np.float64 if dtype.is_float else dtype.numpy, copy=False)


def _fold(fold: str, values: Array, running: bool) -> Array:
    """Fold the first dimension."""
    if fold in forms.ORDERED_FOLDS:
        return getattr(np, fold)(values, axis=0)
    method = "accumulate" if running else "reduce"
    result = getattr(_FOLDS[fold], method)(values, axis=0, dtype=values.dtype)
    if fold in ("maximum", "minimum") and values.dtype.kind == "f":  # -0 is below +0.
        wanted = 0.0 if fold == "maximum" else -0.0
        seen = (values == 0) & (np.signbit(values) == np.signbit(wanted))
        result = np.where(
            result == 0, np.where(getattr(np.logical_or, method)(seen), wanted, -wanted), result
        )
    return result


def _evaluate(root: Expr, places: dict[Expr, Array], read: Read) -> Array:
    """`root` where its free axes take the values in `places`, which have one rank and broadcast."""
    rank = max((place.ndim for place in places.values()), default=1)

    def over(binder: Expr) -> Array:
        """The binder's first value, with all its axes as one new leading dimension."""
        extents = [a.extent for a in binder.axes]
        steps = np.indices(extents).reshape(len(extents), -1, *[1] * rank)
        inner = dict(zip(binder.axes, steps, strict=True))
        found = _evaluate(binder.args[0], {a: places[a][None] for a in binder.free} | inner, read)
        return np.broadcast_to(found, np.broadcast_shapes(found.shape, steps[0].shape))

    values: dict[Expr, Array] = {}
    for expr in postorder([root], enter_binders=False):
        args = [values.get(arg) for arg in expr.args]
        result: Any
        match expr.op, args:
            case "axis", _:
                result = places[expr]
            case "const", _:
                result = np.full([1] * rank, expr.attr, expr.dtype.numpy)
            case "affine", _:
                terms = (values[arg] * c for arg, c in zip(expr.args, expr.attr[0], strict=True))
                result = sum(terms, np.full([1] * rank, expr.attr[1]))
            case "div" | "mod", [np.ndarray() as x]:
                result = x // expr.attr if expr.op == "div" else x % expr.attr
            case "clamp", [np.ndarray() as x]:
                result = np.clip(x.astype(np.float64), *expr.attr)
            case "nonneg", [np.ndarray() as x]:
                result = x >= 0
            case "load", [np.ndarray() as x]:
                result = np.array(expr.attr.place, expr.dtype.numpy).take(x, mode="clip")
            case "ref", _:
                result = read(expr.attr, [values[arg] for arg in expr.args])
            case "reduce", _:
                result = _fold(expr.fold, over(expr), running=False)
            case "table", _:
                result = _fold(expr.fold, over(expr), running=True)
            case "lookup", [np.ndarray() as table, np.ndarray() as x]:
                result = np.take_along_axis(table, np.clip(x, 0, len(table) - 1)[None], axis=0)[0]
            case _:
                row = OPERATIONS[expr.op]
                result = row.evaluate(*((expr.dtype, expr.args[0].dtype) if row.typed else ()), *args)
        values[expr] = _held(expr.dtype, result)
    return values[root]


def _at(expr: Expr, shape: Sequence[int], indices: Sequence[Array], read: Read) -> Array:
    places = {a: index for a, index in zip(forms.positions(shape), indices, strict=True) if a.op == "axis"}
    with np.errstate(all="ignore"):
        return _evaluate(expr, places, read)


def _sample(expr: Expr, shape: Sequence[int], positions: Array, read: Read) -> Array:
    indices = np.unravel_index(positions, shape) if shape else ()
    return np.broadcast_to(_at(expr, shape, indices, read), positions.shape)


def _nested(nodes: Sequence[Expr]) -> int:
    """The values that one element needs at once, where reductions may lie inside each other."""
    return math.prod(forms.volume(expr.axes) for expr in nodes if expr.op == "reduce")


def evaluate_constant(expr: Expr, shape: Sequence[int]) -> Array:
    """The elements, flat, of a stage that reads no other."""
    return _sample(expr, shape, np.arange(math.prod(shape)), lambda *_: np.empty(0))


def interpret(group: Group, inputs: Sequence[Array], output: int, positions: Array | None = None) -> Array:
    """One of a group's outputs: whole, or at some flat positions.

    Stages larger than every input and output, such as all pairs of points, are never held whole.
    """
    stages, wanted = group.stages, group.results[output]
    limit = max(1 << 16, *(array.size for array in (*group.inputs, *group.outputs)))
    lazy = {k for k, s in enumerate(stages) if s.type.size > limit and s.expr and s.expr.op != "lookup"}
    whole = {k: _held(stages[k].type.dtype, array) for k, array in enumerate(inputs)}
    last_use, fan_in = {wanted: wanted}, [1] * len(stages)
    for k in range(wanted, -1, -1):
        for source in stages[k].reads if k in last_use else ():
            last_use[source] = max(last_use.get(source, 0), last_use[k] if k in lazy else k)
    recent: dict[int, tuple[list[Array], Array]] = {}

    def read(k: int, indices: list[Array]) -> Array:
        expr, shape = stages[k].expr, stages[k].type.shape
        if k in whole:
            return whole[k][tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, shape, strict=True))]
        assert expr
        if k not in recent or any(a is not b for a, b in zip(recent[k][0], indices, strict=True)):
            recent[k] = indices, _at(expr, shape, indices, read)
        return recent[k][1]

    def compute(k: int, chosen: Array | None) -> Array:
        expr, (_, shape) = stages[k].expr, stages[k].type
        assert expr
        if expr.op == "lookup":  # A scan is evaluated along its axis once, not once for each element.
            scanned = np.broadcast_to(_at(expr, shape, np.indices(shape, sparse=True), read), shape)
            return scanned if chosen is None else scanned.ravel()[chosen]
        flat = np.arange(stages[k].type.size) if chosen is None else chosen
        pieces = np.array_split(flat, max(1, min(flat.size, flat.size * fan_in[k] // _CHUNK)))
        joined = np.concatenate([_sample(expr, shape, piece, read) for piece in pieces])
        return joined.reshape(shape) if chosen is None else joined

    for k in sorted(last_use):
        stage = stages[k]
        fan_in[k] = _nested(stage.nodes) * max((fan_in[s] for s in stage.reads if s in lazy), default=1)
        if stage.expr and k != wanted and k not in lazy:
            whole[k] = compute(k, None)
            for dead in [other for other in whole if last_use.get(other, 0) <= k and other != k]:
                del whole[dead]
    return compute(wanted, positions)
