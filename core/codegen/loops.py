"""The loop form: statements in the order that they run, ready to be written as LLVM IR.

A value is a vector if it depends on a lane axis, which a `Loop` binds; none depends on two.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from autotune.core.ir.expr import Buffer, Expr, axis
from autotune.core.ir.printing import Names


def lane_axis(depth: int, active: int) -> Expr:
    return axis(f"lane{depth}", active)


def lane_of(expr: Expr) -> Expr | None:
    return next((a for a in expr.free if a.attr[0].startswith("lane")), None)


def width(lane: Expr | None) -> int:
    """The lanes of the vector that holds a lane axis. Those past its extent are masked."""
    return 1 << (lane.extent - 1).bit_length() if lane else 1


class Let(NamedTuple):
    value: Expr


class Load(NamedTuple):
    value: Expr
    buffer: Buffer
    offset: Expr


class Store(NamedTuple):
    buffer: Buffer
    offset: Expr
    value: Expr


class Scan(NamedTuple):
    """One step of a `running` node, whose state is at `buffer[offset]`."""

    value: Expr
    buffer: Buffer
    offset: Expr


class State(NamedTuple):
    """The accumulator of a fold over `sample` values, in `lanes` lanes."""

    serial: int
    fold: str
    sample: tuple[Expr, ...]
    lanes: int


Item = tuple[Expr, ...]  # What a fold takes in at one position: a value, and for argmax its position.


class Loop(NamedTuple):
    """`counter` runs over the positions `start + step * counter`; with `tile`, over those in that tiled axis'
    current tile. After the body, each state takes in its items, or an inner loop's state.

    On a GPU, the threads of a team take the steps of a `together` loop in turn."""

    counter: Expr
    lane: Expr | None
    start: int
    step: int
    tile: int | None
    body: list[Statement]
    folds: list[tuple[State, list[Item] | State]]
    together: bool = False


class Barrier(NamedTuple):
    """The threads of a team wait for each other, and then see what the others have stored."""


class AtFirst(NamedTuple):
    """Statements for only the first step that a tile takes of the enclosing loop."""

    counter: Expr
    body: list[Statement]


class Merge(NamedTuple):
    state: State
    parts: list[State]


class Finish(NamedTuple):
    """`value` is the state's result, with its lanes folded together unless the value is a vector."""

    value: Expr
    state: State


Statement = Let | Load | Store | Scan | Loop | Barrier | AtFirst | Merge | Finish


def walk(block: Sequence[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        if isinstance(statement, Loop | AtFirst):
            yield from walk(statement.body)


class Kernel(NamedTuple):
    """One phase. A tile's number gives its part of each of the `tiled` extents, and is `slice` too."""

    body: list[Statement]
    tiled: tuple[int, ...]
    slice: Expr | None
    scratch: int
    stream: bool = False

    @property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(s.buffer for s in walk(self.body) if isinstance(s, Load | Store | Scan)))

    def __str__(self) -> str:
        return "\n".join(_lines(self.body, Names(), "  "))


def _lines(block: Sequence[Statement], names: Names, pad: str) -> Iterator[str]:
    def define(value: Expr, text: str) -> str:
        names.known[value] = f"x{len(names.known)}" if value not in names.known else names.known[value]
        return f"{pad}{names.known[value]} = {text}"

    for statement in block:
        match statement:
            case Let(value):
                yield define(value, names.formula(value, again=True))
            case Load(value, buffer, index):
                yield define(value, f"{buffer}[{names.formula(index)}]")
            case Store(buffer, index, value):
                yield f"{pad}{buffer}[{names.formula(index)}] = {names.formula(value)}"
            case Scan(value, buffer, _):
                yield define(
                    value, f"running {value.attr} of {names.formula(value.args[0])}, kept in {buffer}"
                )
            case Merge(state, parts):
                yield f"{pad}s{state.serial} = {state.fold}({', '.join(f's{part.serial}' for part in parts)})"
            case Finish(value, state):
                yield define(value, f"result of s{state.serial}")
            case AtFirst(counter, body):
                yield f"{pad}at the first {names.formula(counter)}:"
                yield from _lines(body, names, pad + "  ")
            case Barrier():
                yield f"{pad}barrier"
            case Loop(counter, lane, start, step, tile, body, folds, together):
                notes = [f"from {start} by {step}", *["this tile's part"] * (tile is not None)]
                notes += ["over the team's threads"] * together
                notes += [f"lanes {names.declare(lane)}"] if lane else []
                yield f"{pad}for {names.declare(counter)}:  # {', '.join(notes)}"
                yield from _lines(body, names, pad + "  ")
                for state, taken in folds:
                    items = (
                        [f"s{taken.serial}"]
                        if isinstance(taken, State)
                        else [names.formula(i[0]) for i in taken]
                    )
                    yield f"{pad}  s{state.serial} = {state.fold}(s{state.serial}, {', '.join(items)})"
