"""Accumulators: how each kind of fold starts, takes in a value, merges and ends."""

from __future__ import annotations

from collections.abc import Sequence

from autotune.core.codegen.builder import Builder, Value, join
from autotune.core.codegen.target import Target
from autotune.core.ir import forms
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.types import DType

Held = list[Value]


class Fold:
    """A fold whose state is one value of the type that it folds."""

    def __init__(self, name: str, dtypes: Sequence[DType]) -> None:
        self.name, self.dtypes = name, [dtype.computed for dtype in dtypes]

    def start(self, builder: Builder, lanes: int) -> Held:
        return [builder.const(self.dtypes[0], forms.identity(self.name, self.dtypes[0]), lanes)]

    def merge(self, a: Held, b: Held) -> Held:
        return [OPERATIONS[self.name].emit(a[0], b[0])]

    def step(self, state: Held, item: Held) -> Held:
        """Take in an item that comes after all those in the state."""
        return self.merge(state, item)

    def result(self, state: Held) -> Value:
        return state[-1]

    def resize(self, state: Held, lanes: int) -> Held:
        """Fold lanes together, or add idle ones, until there are `lanes`."""
        while (now := state[0].lanes) > lanes:
            low, high = zip(*(value.split(now // 2) for value in state), strict=True)
            state = self.merge(list(low), list(high))
        idle = self.start(state[0].builder, now)
        return [join([value] + [fill] * (lanes // now - 1)) for value, fill in zip(state, idle, strict=True)]


class FloatExtreme(Fold):
    """Maximum or minimum of floats, as the maximum of integers that are ordered alike.

    The integers put -0 below +0 and every NaN on top, so one instruction a step gives IEEE's result.
    """

    def __init__(self, name: str, dtypes: Sequence[DType]) -> None:
        super().__init__(name, dtypes)
        self.integer = self.dtypes[0].unsigned
        self.nans = (1 << (23 if self.dtypes[0] is DType.F32 else 52)) - 1

    def _flips(self, bits: Value) -> Value:
        """The bits in which a float with this sign and its integer differ."""
        top = self.integer.bits - 1
        return (bits.bitcast(self.integer.signed) >> top).bitcast(self.integer) | 1 << top

    def start(self, builder: Builder, lanes: int) -> Held:
        return [builder.const(self.integer, 0, lanes)]

    def merge(self, a: Held, b: Held) -> Held:
        return [a[0].intrinsic("umax", b[0])]

    def step(self, state: Held, item: Held) -> Held:
        bits = item[0].bitcast(self.integer)
        ordered = bits ^ self._flips(bits)
        return self.merge(state, [ordered - self.nans if self.name == "maximum" else ~self.nans - ordered])

    def result(self, state: Held) -> Value:
        ordered = state[0] + self.nans if self.name == "maximum" else ~self.nans - state[0]
        return (ordered ^ self._flips(~ordered)).bitcast(self.dtypes[0])


class Position(Fold):
    """Argmax or argmin: the best value and its position. The first NaN wins, else the first of equals."""

    def start(self, builder: Builder, lanes: int) -> Held:
        return [*super().start(builder, lanes), builder.const(self.dtypes[1], 0, lanes)]

    def _beats(self, new: Value, old: Value) -> Value:
        if not new.dtype.is_float:
            return new > old if self.name == "argmax" else new < old
        return old.eq(old) & ~(new <= old if self.name == "argmax" else new >= old)

    def step(self, state: Held, item: Held) -> Held:
        better = self._beats(item[0], state[0])
        return [better.select(new, old) for new, old in zip(item, state, strict=True)]

    def merge(self, a: Held, b: Held) -> Held:
        better = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return [better.select(new, old) for new, old in zip(b, a, strict=True)]


def fold_for(name: str, dtypes: Sequence[DType], target: Target) -> Fold:
    if name in forms.ORDERED_FOLDS:
        return Position(name, dtypes)
    native = target.is_cuda and dtypes[0].computed is DType.F32  # There IEEE's maximum is one instruction.
    extreme = name in ("maximum", "minimum") and dtypes[0].is_float and not native
    return (FloatExtreme if extreme else Fold)(name, dtypes)


def prefix(name: str, x: Value, native: int) -> Value:
    """Each lane folded with those before it."""
    combine, idle = OPERATIONS[name].emit, forms.identity(name, x.dtype)
    chunks: list[Value] = []
    for chunk in x.split(native):
        lanes, distance = chunk.lanes, 1
        while distance < lanes:
            earlier = chunk.like(idle).shuffle(range(lanes - distance, 2 * lanes - distance), chunk)
            chunk, distance = combine(earlier, chunk), 2 * distance
        chunks.append(combine(chunks[-1].shuffle([lanes - 1] * lanes), chunk) if chunks else chunk)
    return join(chunks)
