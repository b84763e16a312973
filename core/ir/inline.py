"""Flattening a StableHLO module, so that fusion sees across calls and short loops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

from autotune.core.ir.elementwise import OPERATIONS

MAX_OPERATIONS = 200_000
CONTROL_FLOW = ("stablehlo.while", "stablehlo.case", "stablehlo.if")
_ELEMENTWISE = {*OPERATIONS, "compare", "clamp", "constant", "broadcast_in_dim"}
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
    """Copy one of `source`'s regions to just before an operation, and give what it yields."""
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
    """Unroll a counted loop of plain operations, and return how many copies of its body there are."""
    trips, operations = trip_count(loop), [view.operation for view in loop.regions[1].blocks[0].operations]
    steps = _steps_at_once(trips, operations) if trips else 0
    if not trips or steps < min(2, trips):
        return 1
    values, peeled = list(loop.operands), trips if steps == trips else trips % steps
    for _ in range(peeled):
        values = splice(loop, 1, values, loop)
    if peeled == trips:
        _replace(loop, values)
        return trips
    end, original = operations[-1], loop.clone(ip=False)
    for slot, value in enumerate(values):
        loop.operands[slot] = value
    for _ in range(steps - 1):
        for slot, value in enumerate(splice(original, 1, list(end.operands), end)):
            end.operands[slot] = value
    original.erase()
    return peeled + steps


def _steps_at_once(trips: int, operations: Sequence[Any]) -> int:
    """A short loop goes altogether. Over large arrays, elementwise steps are joined to stay in registers,
    and a stencil does two a turn, so that it alternates between two buffers and XLA copies neither."""
    names = {op.name.removeprefix("stablehlo.") for op in operations}
    room = min(trips, _UNROLLED_OPERATIONS // len(operations))
    if names & {"custom_call", "dot_general", "convolution", "func.call", "while", "case", "if", "sort"}:
        return 0
    if room == trips <= _UNROLLED_TRIPS:
        return trips
    tensors = [
        (op, r.type) for op in operations for r in op.results if isinstance(r.type, ir.RankedTensorType)
    ]
    large = {op.name.removeprefix("stablehlo.") for op, tensor in tensors if math.prod(tensor.shape) >= 4096}
    if large & {"slice", "pad", "reduce_window"}:
        return min(2, room)
    return min(room, 2 * _UNROLLED_TRIPS) if large and large <= _ELEMENTWISE else 0
