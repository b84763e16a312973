"""A graph's hashes and its text, neither of which holds a name or a source location."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator

from autotune.core.ir import forms, printing
from autotune.core.ir.graph import Block, Node


def sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def digest(main: Block) -> str:
    """Equal for programs that compute the same thing, in whatever order their operations are written."""

    def label(node: Node) -> str:
        return f"{node.type} " + (printing.exact(node.expr) or f"{node.name} {node.place[1]} {node.detail}")

    return _hash(main, label, {})


def family(main: Block) -> str:
    """Equal for programs that differ only in extents and constants."""

    def label(node: Node) -> str:
        kind = node.type and (node.type.dtype, len(node.type.shape))
        return f"{kind} " + (printing.outline(node.expr) if node.expr else f"{node.name} {node.place[1]}")

    return _hash(main, label, {})


def _hash(block: Block, label: Callable[[Node], str], known: dict[Node | Block, str]) -> str:
    for node in block.nodes:
        for region in node.regions:
            known[region] = known.get(region) or _hash(region, label, known)
        depth = len(block.path) if node.name == "parameter" else ""
        parts: list[Node | Block] = [*node.operands, *node.regions]
        known[node] = sha256(f"{label(node)} {depth} {[known[part] for part in parts]}")
    opaque = [known[node] for node in block.nodes if node.expr is None and node.name != "constant"]
    return sha256(f"{sorted(opaque)} {[known[node] for node in block.results]}")


def listing(block: Block, numbers: dict[Node, int] | None = None, pad: str = "") -> Iterator[str]:
    numbers = {} if numbers is None else numbers
    for node in block.nodes:
        numbers[node] = len(numbers)
        operands = ", ".join(f"%{numbers[operand]}" for operand in node.operands)
        if node.expr and not node.operands and node.type:
            names = printing.Names()
            for index in forms.positions(node.type.shape):
                names.declare(index)
            operands = names.formula(node.expr)
        note = f"  # XLA: {node.reason}" if node.reason else ""
        yield f"{pad}%{numbers[node]}: {node.type or '?'} = {node.name}({operands}){note}"
        for region in node.regions if node.place[1] == 0 else ():
            yield from listing(region, numbers, pad + "    ")
    yield f"{pad}return " + ", ".join(f"%{numbers[node]}" for node in block.results)
