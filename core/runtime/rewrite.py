"""Replacing groups in a StableHLO module by custom calls."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo

from autotune.core.fusion.partition import Site
from autotune.core.ir.graph import Block, Node, operands_of
from autotune.core.ir.rules import RULES
from autotune.core.runtime.launch import TARGET


class Call(NamedTuple):
    """What a group's custom call needs. `in_place` pairs outputs with the inputs that they overwrite."""

    target: str
    record: np.ndarray
    workspace: int
    in_place: tuple[tuple[int, int], ...]


class Editor:
    """A copy of the flattened module, in which the graph's nodes can be found."""

    def __init__(self, module: ir.Module) -> None:
        self.module = module
        self.main: Any = ir.SymbolTable(module.operation)["main"]
        self._blocks: dict[tuple[tuple[int, int], ...], tuple[Any, list[Any]]] = {}

    def block(self, path: tuple[tuple[int, int], ...]) -> tuple[Any, list[Any]]:
        """A block, and its operations as they were before any edit."""
        if path not in self._blocks:
            owner, region = (self.block(path[:-1])[1][path[-1][0]], path[-1][1]) if path else (self.main, 0)
            block = owner.regions[region].blocks[0]
            self._blocks[path] = block, [view.operation for view in block.operations]
        return self._blocks[path]

    def value(self, node: Node) -> Any:
        (block, operations), (position, number) = self.block(node.block.path), node.place
        return block.arguments[number] if position < 0 else operations[position].results[number]

    def substitute(self, calls: Sequence[tuple[Site, Call]]) -> None:
        """Give each group's users the results of its call instead."""
        replaced: dict[Block, list[tuple[Any, Any]]] = defaultdict(list)
        for site, call in calls:
            block = site.outputs[0].block
            inputs, outputs = ([self.value(node) for node in nodes] for nodes in (site.inputs, site.outputs))
            with ir.InsertionPoint(self.block(block.path)[1][-1]):
                replaced[block] += zip(outputs, _custom_call(inputs, outputs, call), strict=False)
        for old, new in (pair for pairs in replaced.values() for pair in pairs):
            old.replace_all_uses_with(new)
        for block in sorted(replaced, key=lambda block: -len(block.path)):
            tidy(self.block(block.path)[0])


def _custom_call(inputs: list[Any], outputs: list[Any], call: Call) -> list[Any]:
    def layouts(types: Sequence[Any]) -> Any:
        orders = (np.arange(t.rank, dtype=np.int64)[::-1].copy() for t in types)
        return ir.ArrayAttr.get(
            [ir.DenseIntElementsAttr.get(order, type=ir.IndexType.get()) for order in orders]
        )

    on_cpu = call.target == TARGET  # Elsewhere an operand would be on the device.
    record = ir.DenseElementsAttr.get(call.record, signless=not on_cpu)
    operands, config = ([stablehlo.constant(record), *inputs], {}) if on_cpu else (inputs, {"record": record})
    first = len(operands) - len(inputs)
    workspace = ir.RankedTensorType.get([max(call.workspace, 1)], ir.IntegerType.get_unsigned(8))
    results = [*(value.type for value in outputs), workspace]
    aliases = [
        stablehlo.OutputOperandAlias.get([output], first + source, []) for output, source in call.in_place
    ]
    attributes = {
        "call_target_name": ir.StringAttr.get(call.target),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), 4),
        "backend_config": ir.DictAttr.get(config),
        "operand_layouts": layouts([value.type for value in operands]),
        "result_layouts": layouts(results),
        "output_operand_aliases": ir.ArrayAttr.get(aliases),
    }
    return list(ir.Operation.create("stablehlo.custom_call", results, operands, attributes).results)


def tidy(block: Any) -> None:
    """Put each operation after those it uses, and erase the plain ones that nothing needs."""
    *body, end = (view.operation for view in block.operations)
    makers = {result: op for op in body for result in op.results}
    plain = {op for op in body if op.name.removeprefix("stablehlo.") in RULES}
    placed: set[Any] = set()
    stack = [(op, False) for op in reversed([*(op for op in body if op not in plain), end])]
    while stack:
        op, ready = stack.pop()
        if ready and op != end:
            op.move_before(end)
        elif not ready and op not in placed:
            placed.add(op)
            stack += [(op, True), *((makers[value], False) for value in operands_of(op) if value in makers)]
    for op in reversed(body):
        if op not in placed:
            op.erase()
