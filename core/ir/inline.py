"""Flattening a StableHLO module, so that fusion sees across calls and short loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

MAX_OPERATIONS = 200_000
CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_UNROLLED_TRIPS = 8
_UNROLLED_OPERATIONS = 600


class ProgramTooLarge(Exception):
    """The program is past a stated limit, and runs as the default."""


def inline(module: ir.Module) -> Any:
    """Inline calls and elementwise composites into `main`, unroll short loops, and return main's block."""
    symbols = ir.SymbolTable(module.operation)
    sizes: dict[str, int] = {}

    def function(name: str) -> Any:
        found: Any = symbols[name]
        if name not in sizes:
            sizes[name] = flatten(found.regions[0].blocks[0])
        return found

    def flatten(block: Any) -> int:
        size = 0
        for op in [view.operation for view in block.operations]:
            size += 1
            if name := _callee(op):
                callee = function(name)
                size += sizes[name]
                if size <= MAX_OPERATIONS:
                    _replace(op, splice(callee.operation, 0, list(op.operands), op))
            elif op.name in CONTROL_FLOW:
                inner = sum(flatten(region.blocks[0]) for region in op.regions)
                size += inner * (_unroll(op) if op.name == "stablehlo.while" else 1)
            if size > MAX_OPERATIONS:
                raise ProgramTooLarge(f"the program has more than {MAX_OPERATIONS:,} operations")
        return size

    return function("main").regions[0].blocks[0]


def _callee(op: Any) -> str | None:
    if op.name == "func.call" and len(op.attributes) == 1:
        return op.attributes["callee"].value
    if op.name == "stablehlo.composite" and len(op.results) == 1:
        name = op.attributes["name"].value
        if (
            name.startswith("chlo.")
            and name != "chlo.erf"
            and all(x.type == op.result.type for x in op.operands)
        ):
            return op.attributes["decomposition"].value
    return None


def splice(source: Any, region: int, arguments: Sequence[Any], before: Any) -> list[Any]:
    """Copy the operations of one of `source`'s regions to just before an operation; return what they yield."""
    copy = source.clone(ip=False)
    block = copy.regions[region].blocks[0]
    for parameter, argument in zip(block.arguments, arguments, strict=True):
        parameter.replace_all_uses_with(argument)
    *body, end = block.operations
    for op in body:
        op.move_before(before)
    results = list(end.operands)
    copy.erase()
    return results


def _replace(op: Any, values: Sequence[Any]) -> None:
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    op.erase()


def _source(value: Any, name: str) -> Any:
    return (
        value.owner.operation
        if isinstance(value, ir.OpResult) and value.owner.operation.name == name
        else None
    )


def _integer(value: Any) -> int | None:
    source = _source(value, "stablehlo.constant")
    number = source.attributes["value"].get_splat_value() if source else None
    return number.value if isinstance(number, ir.IntegerAttr) else None


def trip_count(loop: Any) -> int | None:
    """How often a `while` runs, if it counts by ones between constants."""
    condition, body = (region.blocks[0] for region in loop.regions)
    test = _source(list(condition.operations)[-1].operands[0], "stablehlo.compare")
    counters = list(condition.arguments)
    if (
        not test
        or "LT" not in str(test.attributes["comparison_direction"])
        or test.operands[0] not in counters
    ):
        return None
    slot = counters.index(test.operands[0])
    step = _source(list(body.operations)[-1].operands[slot], "stablehlo.add")
    if not step or step.operands[0] != body.arguments[slot] or _integer(step.operands[1]) != 1:
        return None
    start, stop = _integer(loop.operands[slot]), _integer(test.operands[1])
    return None if start is None or stop is None else max(0, stop - start)


def _unroll(loop: Any) -> int:
    """Unroll a counted loop of plain operations, and return how many copies of its body there are.

    A short loop goes altogether. A longer one over large arrays does two steps a turn, so that a step
    that cannot work in place alternates between two buffers and XLA copies neither.
    """
    trips, body = trip_count(loop), loop.regions[1].blocks[0]
    operations = [view.operation for view in body.operations]
    opaque = ("stablehlo.custom_call", "stablehlo.dot_general", "stablehlo.convolution", "func.call")
    if not trips or any(op.name in opaque or op.name in CONTROL_FLOW for op in operations):
        return 1
    whole = trips <= _UNROLLED_TRIPS and trips * len(operations) <= _UNROLLED_OPERATIONS
    if not whole and (2 * len(operations) > _UNROLLED_OPERATIONS or not _has_stencil(operations)):
        return 1
    values = list(loop.operands)
    for _ in range(trips if whole else trips % 2):
        values = splice(loop, 1, values, loop)
    if whole:
        _replace(loop, values)
        return trips
    end = operations[-1]
    again = splice(loop, 1, list(end.operands), end)
    for slot in range(len(values)):
        loop.operands[slot], end.operands[slot] = values[slot], again[slot]
    return 3


def _has_stencil(operations: Sequence[Any]) -> bool:
    moves = ("stablehlo.slice", "stablehlo.pad", "stablehlo.reduce_window")
    return any(op.name in moves and math.prod(op.results[0].type.shape) >= 4096 for op in operations)
