"""Programs for measuring: one that shows what goes into each group, and XLA's version of a group alone."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func

from autotune.core.fusion.partition import Site
from autotune.core.ir.inline import splice
from autotune.core.ir.rules import RULES
from autotune.core.runtime.rewrite import Editor, tidy


def probe(editor: Editor, sites: Sequence[Site]) -> None:
    """Make `main` return every group's inputs. Inside control flow they are those of a first run."""
    wanted: dict[tuple[tuple[int, int], ...], dict[int, Any]] = defaultdict(dict)
    nodes = [(site.outputs[0].block.path, node) for site in sites for node in site.inputs]
    for k, (path, node) in enumerate(nodes):
        wanted[path][k] = editor.value(node)
    while path := max(wanted, key=len, default=()):
        values, (position, region) = wanted.pop(path), path[-1]
        outer, operations = editor.block(path[:-1])
        owner, inner = operations[position], editor.block(path)[1][-1]
        marker = ir.Operation.create("func.return", [], list(values.values()), ip=ir.InsertionPoint(inner))
        splice(owner, region, list(owner.operands) if owner.name == "stablehlo.while" else [], operations[-1])
        copy = list(outer.operations)[-2]
        wanted[path[:-1]].update(zip(values, list(copy.operands), strict=True))
        marker.erase()
        copy.erase()
    block, operations = editor.block(())
    with ir.InsertionPoint(operations[-1]):
        results = func.ReturnOp([wanted[()][k] for k in range(len(nodes))]).operands
    operations[-1].erase()
    signature = ir.FunctionType.get(
        [value.type for value in block.arguments], [value.type for value in results]
    )
    editor.main.attributes["function_type"] = ir.TypeAttr.get(signature)
    for name in {"arg_attrs", "res_attrs"} & set(editor.main.attributes):
        del editor.main.attributes[name]
    tidy(block)


def isolate(editor: Editor, site: Site) -> ir.Module:
    """A module whose `main` runs a group's own operations."""
    inputs, outputs = ([editor.value(node) for node in nodes] for nodes in (site.inputs, site.outputs))
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ([v.type for v in inputs], [v.type for v in outputs]), visibility="public")
    entry = main.add_entry_block()
    copies = dict(zip(inputs, entry.arguments, strict=True))
    stack = outputs[::-1]
    with ir.InsertionPoint(entry):
        while stack:
            value = stack[-1]
            source = value.owner.operation if isinstance(value, ir.OpResult) else None
            if value in copies:
                stack.pop()
            elif source is None or source.name.removeprefix("stablehlo.") not in (*RULES, "composite"):
                copies[value] = _zeros(value.type)  # The group was found not to depend on it.
            elif missing := [operand for operand in source.operands if operand not in copies]:
                stack += missing
            else:
                copy = source.clone()
                for k, operand in enumerate(source.operands):
                    copy.operands[k] = copies[operand]
                copies.update(zip(source.results, copy.results, strict=True))
        func.ReturnOp([copies[value] for value in outputs])
    for other in editor.module.body.operations:  # Composites name their decompositions.
        if other.operation.name == "func.func" and other.attributes["sym_name"].value.startswith("chlo."):
            other.operation.clone(ip=ir.InsertionPoint(module.body))
    return module


def _zeros(tensor: Any) -> Any:
    kind = ir.IntegerAttr if isinstance(tensor.element_type, ir.IntegerType) else ir.FloatAttr
    value = ir.DenseElementsAttr.get_splat(tensor, kind.get(tensor.element_type, 0))
    return ir.Operation.create("stablehlo.constant", [tensor], attributes={"value": value}).result
