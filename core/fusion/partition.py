"""Dividing a graph into groups.

Each value gets a level: the number of XLA's own operations and lone products on the longest path to it.
Values of one level can share a kernel without forming a cycle, and those that are connected do.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from autotune.core.fusion.group import Group, Stage
from autotune.core.ir import printing
from autotune.core.ir.expr import BINDERS, Expr, node, postorder
from autotune.core.ir.graph import Block, Node
from autotune.core.ir.simplify import renumber

MAX_STAGES = 1000
_TINY = 16  # Arithmetic on this few elements is repeated in each group that needs it.


@dataclass(frozen=True)
class Site:
    """A group, and the values of the graph that go in and come out."""

    group: Group
    inputs: list[Node]
    outputs: list[Node]


def partition(blocks: Sequence[Block], donated: Sequence[int]) -> list[Site]:
    sites: list[Site] = []
    for block in blocks:
        divider = _Divider(block, donated)
        for members in divider.components():
            if site := divider.site(f"g{len(sites)}", members):
                sites.append(site)
    return sites


def _is_view(value: Node) -> bool:
    return value.expr is not None and value.expr.op == "ref" and len(value.operands) == 1


class _Divider:
    def __init__(self, block: Block, donated: Sequence[int]) -> None:
        self.block, self.donated = block, donated
        self.users: dict[Node, list[Node]] = defaultdict(list)
        live = set(block.results)
        for value in reversed(block.nodes):
            _leave_small_updates(value)
            if value in live or value.expr is None:
                live.update([value, *value.operands])
                for operand in dict.fromkeys(value.operands):
                    self.users[operand].append(value)
        self.nodes = [value for value in block.nodes if value in live]
        self.order = {value: k for k, value in enumerate(self.nodes)}
        self.exposed = self._exposed()
        # Members belong to one group. Other values with a stage are copied into each group that reads them.
        self.members: set[Node] = set()
        self.sources: dict[Node, set[Node]] = {}
        for value in self.nodes:
            below = set().union(*(self.sources.get(operand, {operand}) for operand in value.operands))
            shared = value.size <= _TINY and all(o.size <= _TINY and o not in self.members for o in below)
            if value.expr and (value in self.exposed or not (_is_view(value) or not below or shared)):
                self.members.add(value)
            elif value.expr:
                self.sources[value] = below

    def _exposed(self) -> set[Node]:
        """What XLA needs in memory. It reshapes, broadcasts and turns a matrix for a product at no cost."""
        needed, exposed = set(self.block.results), set()
        for value in reversed(self.nodes):
            if value.expr is None:
                needed.update(value.operands)
            elif value in needed:
                products = value not in self.block.results and all(
                    user.name == "dot_general" for user in self.users[value]
                )
                free = value.name in ("reshape", "broadcast_in_dim") or (
                    value.name == "transpose" and products
                )
                small = value.size <= _TINY and all(operand.size <= _TINY for operand in value.operands)
                trivial = not value.operands or (_is_view(value) and value.size <= _TINY)
                if free or trivial or (small and not self._follows_work(value)):
                    needed.update(value.operands)
                else:
                    exposed.add(value)
        return exposed

    def _follows_work(self, value: Node) -> bool:
        """Whether a tiny value finishes something large, or is all that the program does."""
        if len(self.block.path) == 0 and all(other.expr or not other.operands for other in self.nodes[:64]):
            return True
        pending, seen = [value], {value}
        while pending and len(seen) < 64:
            for operand in pending.pop().operands:
                if operand.size > _TINY:
                    return True
                if operand.expr and operand not in seen and operand in self.order:
                    seen.add(operand)
                    pending.append(operand)
        return False

    def _reads(self, value: Node) -> set[Node]:
        return set().union(*(self.sources.get(operand, {operand}) for operand in value.operands))

    def _levels(self) -> dict[Node, int]:
        level: dict[Node, int] = defaultdict(int)
        for value in self.nodes:
            level[value] = max(
                (level[o] + (bool(o.operands) and (o.alone or not o.expr)) for o in value.operands), default=0
            )
        for value in reversed(self.nodes):  # What shrinks nothing waits for its first user.
            if value.expr and value not in self.exposed and self.users[value] and not _folds(value):
                level[value] = max(level[value], min(level[user] for user in self.users[value]))
        return level

    def components(self) -> list[list[Node]]:
        level = self._levels()
        leader: dict[object, object] = {}

        def find(item: object) -> object:
            while leader.setdefault(item, item) != item:
                leader[item] = item = leader[leader[item]]
            return item

        members = [value for value in self.nodes if value in self.members]
        for value in members:
            for source in () if value.alone else self._reads(value):
                if source in self.members and level[source] == level[value]:
                    leader[find(source)] = find(value)
                elif source.size > _TINY and source.size * 8 >= value.size:  # One pass serves both readers.
                    leader[find((source, level[value]))] = find(value)
        joined: dict[object, list[Node]] = defaultdict(list)
        for value in members:
            joined[find(value)].append(value)
        chunks = [
            some[k : k + MAX_STAGES] for some in joined.values() for k in range(0, len(some), MAX_STAGES)
        ]
        return sorted(chunks, key=lambda chunk: level[chunk[0]])

    def _leaves(self, value: Node, inside: set[Node]) -> bool:
        """Whether anything but these members reads a value."""
        seen, pending = {value}, [value]
        while pending:
            value = pending.pop()
            users = self.users[value]
            if value in self.block.results or any(u not in self.sources and u not in inside for u in users):
                return True
            pending += [user for user in users if user in self.sources and user not in seen]
            seen.update(users)
        return False

    def site(self, name: str, members: list[Node]) -> Site | None:
        inside = set(members)
        outputs = [value for value in members if self._leaves(value, inside)]
        included, pending = set(members), list(members)
        while pending:
            for operand in pending.pop().operands:
                if operand not in included and (
                    operand in self.sources or (operand.expr and not operand.operands)
                ):
                    included.add(operand)
                    pending.append(operand)
        computed = sorted(
            included, key=lambda value: (self.order.get(value, -1), value.block.path, value.place)
        )
        inputs = list(dict.fromkeys(o for value in computed for o in value.operands if o not in included))
        numbers = {value: k for k, value in enumerate([*inputs, *computed])}
        stages = []
        for value in numbers:
            assert value.type
            expr = self._expression(value) if value in included else None
            stages.append(Stage(value.type, expr and renumber(expr, [numbers[o] for o in value.operands])))
        results = tuple(numbers[value] for value in outputs)
        reusable = tuple(self._reusable(inputs, outputs, inside))
        group = Group(name, tuple(stages), results, reusable, self.block.repeats, self.block.repeats > 1)
        return Site(group, inputs, outputs) if outputs else None

    def _expression(self, value: Node) -> Expr:
        """A multiplication becomes a `product` if one addition is all that uses it."""
        expr, users = value.expr, self.users[value]
        assert expr
        if expr.op != "multiply" or not expr.dtype.is_float or expr.dtype.is_half:
            return expr
        if len(users) != 1 or value in self.block.results or not (user := users[0].expr):
            return expr
        added = user.op in ("add", "subtract") and user.args[0] is not user.args[1]
        summed = user.op == "reduce" and user.fold == "add" and user.args[0].op == "ref"
        return node("product", expr.dtype, expr.args) if added or summed else expr

    def _reusable(self, inputs: list[Node], outputs: list[Node], inside: set[Node]) -> list[tuple[int, int]]:
        """(output, input) for each dying input that XLA would not have to copy first."""
        pairs, results = [], self.block.results
        for k, value in enumerate(inputs):
            if value.block is not self.block or value.name == "constant" or self._leaves(value, inside):
                continue
            takers = outputs
            if value.name == "parameter" and self.block.is_loop_body:
                takers = [results[value.place[1]]]
            elif value.name == "parameter":
                takers = results if not self.block.path and value.place[1] in self.donated else []
            pairs += [(j, k) for j, out in enumerate(outputs) if out.type == value.type and out in takers]
        return pairs


def _folds(value: Node) -> bool:
    return value.expr is not None and any(expr.op in BINDERS for expr in postorder([value.expr]))


def _leave_small_updates(value: Node) -> None:
    """Inside a loop XLA updates a small part of an array in place, where a kernel would write all of it."""
    update = value.name in ("scatter", "dynamic_update_slice") and value.block.repeats > 1
    if update and value.expr and sum(operand.size for operand in value.operands) < 1.5 * value.size:
        value.detail, value.expr = printing.exact(value.expr), None
        value.reason = "XLA updates a small part of an array in place"
