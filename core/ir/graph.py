"""The graph: a program's values in SSA form, each defined by a stage or left opaque."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from jax.extend.mlir import ir

from autotune.core.ir import forms, reductions  # noqa: F401  (importing registers its rules)
from autotune.core.ir.expr import Expr
from autotune.core.ir.inline import CONTROL_FLOW, inline, trip_count
from autotune.core.ir.rules import RULES, Site, Unsupported
from autotune.core.ir.simplify import simplify
from autotune.core.ir.types import ArrayType, DType

_DTYPES = {"i1": DType.BOOL} | {str(dtype).replace("u", "ui"): dtype for dtype in DType}
_UNKNOWN_TRIPS = 10


@dataclass(eq=False)
class Node:
    """A value. `expr` gives its element at `forms.positions(shape)`, and its refs number `operands`.

    Without `expr` the value is XLA's to compute: `reason` says why, and `detail` holds its attributes.
    `place` finds it in the module: the operation's position in its block (-1 for the block's own
    parameters) and the result's number.
    """

    name: str
    type: ArrayType | None
    block: Block
    place: tuple[int, int]
    operands: list[Node] = field(default_factory=list)
    expr: Expr | None = None
    reason: str = ""
    detail: str = ""
    alone: bool = False
    regions: list[Block] = field(default_factory=list)

    @property
    def size(self) -> int:
        return self.type.size if self.type else 0


@dataclass(eq=False)
class Block:
    """`main`, or a region of control flow. `path` leads to it: (operation position, region) at each level."""

    path: tuple[tuple[int, int], ...]
    repeats: int
    is_loop_body: bool = False
    nodes: list[Node] = field(default_factory=list)
    results: list[Node] = field(default_factory=list)


def read_module(module: ir.Module) -> list[Block]:
    """Flatten a module in place and read its blocks, `main` first."""
    reader = _Reader()
    reader.read(inline(module), Block((), 1))
    return reader.blocks


def operands_of(op: Any) -> Iterator[Any]:
    """The values that an operation uses, those in its regions included."""
    yield from op.operands
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield from operands_of(inner)


class _Reader:
    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.values: dict[Any, Node] = {}
        self.array_type = functools.cache(_array_type)
        self.definitions: dict[tuple[Any, ...], tuple[Expr, bool]] = {}

    def read(self, source: Any, block: Block) -> None:
        self.blocks.append(block)
        for number, value in enumerate(source.arguments):
            self.values[value] = Node("parameter", self.array_type(value.type), block, (-1, number))
            block.nodes.append(self.values[value])
        *body, end = (view.operation for view in source.operations)
        common: dict[tuple[Any, ...], Node] = {}
        for position, op in enumerate(body):
            operands = [self.values[value] for value in operands_of(op) if value in self.values]
            results = list(op.results)
            for number, value in enumerate(results):
                if len(results) > 1 and op.name == "stablehlo.reduce" and not any(True for _ in value.uses):
                    continue
                node = self.define(op, number, operands, block, position)
                twin = common.setdefault(_identity(node), node) if node.expr else node
                self.values[value] = twin
                if twin is node:
                    block.nodes.append(node)
                else:
                    value.replace_all_uses_with(body[twin.place[0]].results[twin.place[1]])
            if not results:
                block.nodes.append(Node(op.name, None, block, (position, 0), operands, detail=_detail(op)))
            if op.name in CONTROL_FLOW:
                self.read_regions(op, block, position)
        block.results = [self.values[value] for value in end.operands]

    def read_regions(self, op: Any, block: Block, position: int) -> None:
        owners = block.nodes[-max(1, len(op.results)) :]
        looping = op.name == "stablehlo.while"
        turns = (trip_count(op) or _UNKNOWN_TRIPS) if looping else 1
        for number, region in enumerate(op.regions):
            inner = Block((*block.path, (position, number)), block.repeats * turns, looping and number == 1)
            self.read(region.blocks[0], inner)
            for node in owners:
                node.regions.append(inner)

    def define(self, op: Any, number: int, operands: list[Node], block: Block, position: int) -> Node:
        name = op.name.removeprefix("stablehlo.")
        if name == "composite" and op.attributes["name"].value == "chlo.erf":
            name = "erf"
        result = op.results[number].type
        node = Node(name, self.array_type(result), block, (position, number), operands)
        try:
            node.expr, node.alone = self.expression(op, node)
        except Unsupported as refusal:
            node.reason = str(refusal)
            node.detail = f"{result} {_detail(op) if number == 0 else ''}"
        else:
            simplify(node)
        return node

    def expression(self, op: Any, node: Node) -> tuple[Expr, bool]:
        if op.name in CONTROL_FLOW:
            raise Unsupported("control flow is XLA's; groups are found inside it")
        if node.name not in RULES:
            raise Unsupported("no kernel is generated for this operation")
        operands = node.operands[: len(op.operands)]
        types = [operand.type for operand in operands if operand.type]
        if node.type is None or len(types) < len(operands):
            raise Unsupported("kernels do not handle its element type")
        if not node.size:
            raise Unsupported("")  # There is nothing to compute.
        known = [None if operand.operands else operand.expr for operand in operands]
        site = Site(op, types, known, node.type, node.place[1])
        if len(op.regions):
            return RULES[node.name](site), site.alone
        key = (
            node.name,
            node.type,
            *types,
            *known,
            *(op.attributes[k].attr for k in range(len(op.attributes))),
        )
        if key not in self.definitions:
            self.definitions[key] = RULES[node.name](site), site.alone
        return self.definitions[key]


def _identity(node: Node) -> tuple[Any, ...]:
    """Equal for nodes that compute the same value."""
    assert node.expr
    plain = node.expr.op in ("add", "multiply") and all(arg.op == "ref" for arg in node.expr.args)
    if plain and node.name == node.expr.op:
        return (node.name, node.type, frozenset(node.operands))
    if node.name == "multiply" and node.expr.op == "multiply":
        return (node.name, node.type, frozenset(node.expr.args), *node.operands)
    return (node.expr, node.type, *node.operands)


def _array_type(mlir_type: Any) -> ArrayType | None:
    if not isinstance(mlir_type, ir.RankedTensorType) or not mlir_type.has_static_shape:
        return None
    dtype = _DTYPES.get(str(mlir_type.element_type))
    return ArrayType(dtype, tuple(mlir_type.shape)) if dtype else None


def _detail(op: Any) -> str:
    """All that an opaque operation's result depends on, besides its operands."""
    named = (op.attributes[k] for k in range(len(op.attributes)))
    # Not `item.attr`, which aborts the process on a complex constant.
    text = " ".join(repr(item).removeprefix("NamedAttribute(")[:-1] for item in named)
    if op.name in CONTROL_FLOW:
        return text
    for region in op.regions:
        for block in region.blocks:
            numbers = {value: k for k, value in enumerate(block.arguments)}
            for inner in block.operations:
                uses = [numbers.get(value, -1) for value in inner.operands]
                text += f" {{{inner.operation.name} {uses} {_detail(inner.operation)}}}"
                numbers.update({value: len(numbers) + k for k, value in enumerate(inner.results)})
    return text
