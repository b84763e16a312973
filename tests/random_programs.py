"""Random JAX programs whose rounding error is known, so that a comparison can be tight and never flaky.

Each value carries a bound on its size and on its error. Floats start as small whole numbers, and
operations that jump (comparisons, argmax, casts) are applied only to values that are still exact.
"""

import math
import random
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

FLOATS = ["float32"] * 5 + ["float64", "bfloat16", "float16"]
INTEGERS = ["int32", "int32", "int8", "int16", "int64", "uint8", "uint16", "uint32", "uint64", "bool"]
EXTENTS = [1, 2, 3, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 31, 32, 33, 48, 64, 67, 100, 128, 131, 300, 1031]
MOST_ELEMENTS = 60_000


class Unsuitable(Exception):
    """The operation does not apply to the value that it was offered."""


def require(condition):
    if not condition:
        raise Unsuitable


@dataclass(frozen=True)
class Value:
    slot: int
    shape: tuple
    dtype: np.dtype
    bound: float
    error: float = 0

    @property
    def is_float(self):
        return jnp.issubdtype(self.dtype, jnp.floating)


class RandomProgram:
    """Call it on `arguments`. `tolerances` has the most that each output may be off by."""

    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtype = jnp.dtype(self.random.choice(FLOATS + FLOATS + INTEGERS))
        self.special = self.random.random() < 0.2
        self.arguments, self.steps, self.values = [], [], []
        self.argument(self.shape(self.random.choice([1, 2, 2, 2, 3, 3, 4])), self.dtype)
        wanted = self.random.randint(1, 10)
        while sum(step is not None for step in self.steps) < wanted:
            newest = self.random.random() < 0.7
            try:
                self.random.choice(OPERATIONS)(
                    self, self.values[-1] if newest else self.random.choice(self.values)
                )
            except Unsuitable:
                continue
        computed = [value for value in self.values if self.steps[value.slot]]
        extra = self.random.sample(computed, min(len(computed), self.random.choice([0, 0, 1, 2])))
        self.outputs = [computed[-1], *extra]
        self.tolerances = [value.error for value in self.outputs]

    def __call__(self, *arguments):
        given, slots = iter(arguments), []
        for step in self.steps:
            slots.append(step[0](*(slots[k] for k in step[1])) if step else next(given))
        return tuple(slots[value.slot] for value in self.outputs)

    def shape(self, rank):
        while math.prod(shape := tuple(self.random.choices(EXTENTS, k=rank))) > MOST_ELEMENTS // 4:
            pass
        return shape

    def argument(self, shape, dtype, low=-3, high=3):
        require(math.prod(shape) <= MOST_ELEMENTS)
        dtype = jnp.dtype(dtype)
        array = np.asarray(self.numbers.integers(low, high + 1, shape)).astype(dtype)
        value = Value(len(self.steps), tuple(shape), dtype, max(-low, high))
        if self.special and dtype.kind != "b" and array.size:
            odd = (
                [np.nan, np.inf, -np.inf, -0.0]
                if value.is_float
                else [np.iinfo(dtype).min, np.iinfo(dtype).max]
            )
            for _ in range(2):
                array.flat[self.random.randrange(array.size)] = self.random.choice(odd)
        self.arguments.append(array)
        self.steps.append(None)
        self.values.insert(0, value)
        return value

    def add(self, function, *operands, bound=None, error=None, whole=True):
        """Apply a function. Unless it is `whole` and its result is small, that result is rounded."""
        result = jax.eval_shape(function, *(jax.ShapeDtypeStruct(v.shape, v.dtype) for v in operands))
        require(result.size <= MOST_ELEMENTS)
        bound = max(v.bound for v in operands) if bound is None else bound
        error = max(v.error for v in operands) if error is None else error
        value = Value(len(self.steps), result.shape, result.dtype, bound, 0)
        if value.is_float:
            eps = float(jnp.finfo(result.dtype).eps)
            require((bound < 1e4 / eps**0.25 and bound < 3e4 / eps * 1e-3) or bound < 256)
            value = replace(
                value, error=error + 4 * eps * bound * (not whole or error > 0 or bound * eps > 1)
            )
        self.steps.append((function, [v.slot for v in operands]))
        self.values.append(value)
        return value

    def partner(self, x):
        """Another value that broadcasts against `x`."""
        fits = [v for v in self.values if v.dtype == x.dtype and v is not x and broadcasts(v.shape, x.shape)]
        if fits and self.random.random() < 0.7:
            return self.random.choice(fits)
        if x.shape and 1 < x.shape[-1] <= 64 and self.random.random() < 0.3:
            numbers, shape = self.numbers.integers(0, 4, x.shape[-1]).astype(x.dtype), x.shape
            return self.add(lambda _: jnp.broadcast_to(numbers, shape), x, bound=3, error=0)
        return self.argument([n if self.random.random() < 0.7 else 1 for n in x.shape], x.dtype)

    def multipliable(self, *values):
        """Infinity times nearly zero could be anything."""
        return not self.special or not any(value.error for value in values)

    def axis(self, x):
        require(x.shape and math.prod(x.shape))
        return self.random.randrange(len(x.shape))


def broadcasts(a, b):
    return all(m == n or 1 in (m, n) for m, n in zip(a[::-1], b[::-1], strict=False))


def arithmetic(p, x):
    y = p.partner(x)
    require(x.dtype != bool)
    if p.random.random() < 0.3 and p.multipliable(x, y):
        error = x.bound * y.error + y.bound * x.error + x.error * y.error
        return p.add(jnp.multiply, x, y, bound=x.bound * y.bound, error=error)
    function = p.random.choice([jnp.add, jnp.subtract, jnp.subtract, jnp.maximum, jnp.minimum])
    return p.add(function, x, y, bound=x.bound + y.bound, error=x.error + y.error)


def integer_operation(p, x):
    require(not x.is_float)
    binary = [jnp.bitwise_and, jnp.bitwise_or, jnp.bitwise_xor, lambda a, b: ~a | b]
    if x.dtype != bool:
        binary += [lax.div, lax.rem, lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
        binary += [lambda a, b: lax.population_count(a) + lax.clz(b), lambda a, b: jnp.sign(a) - abs(b)]
    function = p.random.choice(binary)
    p.add(lambda a, b: function(*jnp.broadcast_arrays(a, b)), x, p.partner(x))


def smooth(p, x):
    require(x.is_float and (x.error < 0.01 or not p.special))
    function = p.random.choice([
        jnp.tanh, jnp.sin, jnp.cos, jax.nn.sigmoid, lax.erf, lambda v: jnp.exp(-abs(v)),
        lambda v: jnp.expm1(-abs(v)), lambda v: 1 / (1 + abs(v)), lambda v: lax.rsqrt(1 + abs(v)),
        lambda v: jnp.log1p(abs(jnp.tanh(v))), lambda v: jnp.log(2 + jnp.sin(v)), jnp.arctan,
        lambda v: jnp.sqrt(2 + jnp.cos(v)), lambda v: (1 + abs(v)) ** -0.7,
        lambda v: jnp.cbrt(2 + jnp.cos(v)),
    ])  # fmt: skip
    return p.add(function, x, bound=4, error=2 * x.error, whole=False)


def jump(p, x):
    y = p.partner(x)
    require(not x.error and not y.error)
    test = p.random.choice([jnp.less, jnp.equal, jnp.greater_equal, jnp.not_equal])
    if x.is_float and p.random.random() < 0.3:
        rounding = p.random.choice(
            [jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, lambda v: lax.rem(4 * v, v.dtype.type(3))]
        )
        return p.add(lambda v: rounding(v / 4), x, bound=x.bound + 3)
    return p.add(lambda a, b: jnp.where(test(a, b), a, jnp.zeros_like(b)), x, y)


def cast(p, x):
    require(not x.error and (x.is_float or not p.special))
    dtype = p.random.choice(FLOATS + INTEGERS)
    if x.is_float or dtype in INTEGERS:
        return p.add(lambda v: v.astype(dtype), x)
    return p.add(lambda v: (v.astype(jnp.int8) >> 4).astype(dtype), x, bound=8)


def fold(p, x):
    axes = tuple({p.axis(x) for _ in range(p.random.choice([1, 1, 2, 4]))}) if math.prod(x.shape) else (0,)
    count, keep = math.prod(x.shape[a] for a in axes), p.random.random() < 0.6
    if not count or p.random.random() < 0.5:
        return p.add(lambda v: v.sum(axes, v.dtype if x.dtype != bool else int, keepdims=keep), x,
                     bound=x.bound * count, error=x.error * count)  # fmt: skip
    choices = [jnp.max, jnp.min]
    if not x.error:
        choices += [jnp.any, jnp.all, lambda v, a, keepdims: jnp.prod(jnp.sign(v + 0), a, keepdims=keepdims)]
        for position in (jnp.argmax, jnp.argmin):
            choices.append(
                lambda v, a, keepdims, f=position: f(v, a[0] if len(a) == 1 else None, keepdims=keepdims)
            )
    function = p.random.choice(choices)
    return p.add(lambda v: function(v, axes, keepdims=keep), x)


def normalise(p, x):
    require(x.is_float and x.error < 1e-3 and x.dtype.itemsize > 2 and x.bound < 20)
    axis = p.axis(x)
    if p.random.random() < 0.5:
        return p.add(lambda v: jax.nn.softmax(v, axis), x, bound=16, error=3 * x.error, whole=False)
    return p.add(
        lambda v: v - v.mean(axis, keepdims=True), x, bound=4 * x.bound, error=2 * x.error, whole=False
    )


def scan(p, x):
    axis, backward = p.axis(x), p.random.random() < 0.3
    require(x.dtype != bool)
    function = p.random.choice([lax.cumsum, lax.cumsum, lax.cummax, lax.cummin, lax.cumprod])
    require(function is not lax.cumprod or not x.error)
    growth = x.shape[axis] if function is lax.cumsum else 1
    inner = jnp.sign if function is lax.cumprod else jnp.asarray
    p.add(lambda v: function(inner(v), axis, backward), x, bound=x.bound * growth, error=x.error * growth)


def view(p, x):
    order, kind, size = (
        p.random.sample(range(len(x.shape)), len(x.shape)),
        p.random.random(),
        math.prod(x.shape),
    )
    if kind < 0.35:
        return p.add(lambda v: v.transpose(order), x)
    if kind < 0.7:
        require(size)
        first = p.random.choice([n for n in range(1, 200) if size % n == 0])
        second = p.random.choice([n for n in range(1, 70) if size // first % n == 0])
        shape = p.random.choice([(size,), (first, -1), (-1, first), (first, -1, second)])
        return p.add(lambda v: v.reshape(shape), x)
    place, extent = p.random.randint(0, len(x.shape)), p.random.choice(EXTENTS[:14])
    shape = (*x.shape[:place], extent, *x.shape[place:])
    require(len(shape) <= 4)
    if x.dtype != bool and kind < 0.85:
        return p.add(lambda v: jnp.expand_dims(v, place) + lax.broadcasted_iota(v.dtype, shape, place), x,
                     bound=x.bound + extent)  # fmt: skip
    return p.add(lambda v: jnp.broadcast_to(jnp.expand_dims(v, place), shape), x)


def window_of(p, x):
    cuts = []
    for n in x.shape:
        start = p.random.choice([0, 0, 1, n // 2]) if n > 1 else 0
        cuts.append(slice(start, max(start + (p.random.random() > 0.02), n - p.random.choice([0, 0, 1, 2]))))
    return tuple(cuts)


def move(p, x):
    axis, cuts, step = p.axis(x), window_of(p, x), p.random.choice([2, 3, 9, -1, -2])
    amount, zero = p.random.choice([1, -1, 2, 20]), np.zeros((), x.dtype)
    padding = [
        (p.random.choice([0, 1, 2, 17]), p.random.choice([0, 1, 3]), int(p.random.random() < 0.2))
        for _ in x.shape
    ]
    functions = [
        lambda v: v[cuts],
        lambda v: v[(slice(None),) * axis + (slice(None, None, step),)],
        lambda v: jnp.roll(v, amount, axis),
        lambda v: jnp.maximum(jnp.roll(v, amount, axis), v),
        lambda v: lax.pad(v, zero, padding),
        lambda v: jnp.concatenate([v, jnp.flip(v, axis), lax.slice_in_dim(v, 0, 1, axis=axis)], axis),
        lambda v: jnp.stack([v, jnp.flip(v), jnp.roll(v, 1)][: abs(step)], -1),
        lambda v: jnp.repeat(v, abs(step), axis),
        lambda v: v.at[cuts].set(jnp.flip(v[cuts])),
        lambda v: v.at[cuts].max(jnp.flip(v[cuts])),
    ]
    p.add(p.random.choice(functions), x)


def indexed(p, x):
    axis, kind = p.axis(x), p.random.random()
    extent = x.shape[axis]
    if kind < 0.3:
        places = p.argument(p.shape(1), "int32", -2, extent + 1)
        return p.add(lambda v, i: jnp.take(v, i, axis, mode="clip"), x, places, bound=x.bound)
    if kind < 0.5:
        places = p.argument([3 if d == axis else n for d, n in enumerate(x.shape)], "int32", 0, extent - 1)
        return p.add(lambda v, i: jnp.take_along_axis(v, i, axis, mode="clip"), x, places, bound=x.bound)
    start, size = p.argument((), "int32", -2, extent + 1), p.random.randint(1, extent)
    if kind < 0.75:
        return p.add(lambda v, i: lax.dynamic_slice_in_dim(v, i, size, axis), x, start, bound=x.bound)
    update = lambda v, i: lax.dynamic_update_slice_in_dim(v, lax.slice_in_dim(v, 0, size, axis=axis), i, axis)  # noqa: E731
    return p.add(update, x, start, bound=x.bound)


def pool(p, x):
    require(x.dtype != bool and x.shape and math.prod(x.shape))
    window = [min(n, p.random.choice([1, 2, 3, 11])) for n in x.shape]
    steps, padding = [p.random.choice([1, 1, 2]) for _ in x.shape], p.random.choice(["SAME", "VALID"])
    count, least = math.prod(window), -np.inf if x.is_float else np.iinfo(x.dtype).min
    if x.is_float and not x.error and not p.special and p.random.random() < 0.4:
        pooled = lambda v: lax.reduce_window(v, -np.inf, lax.max, window, steps, padding)  # noqa: E731
        return p.add(jax.grad(lambda v: (pooled(v) ** 2).sum()), x, bound=2 * x.bound * count)
    start, combine = p.random.choice([(0, lax.add), (least, lax.max)])
    return p.add(lambda v: lax.reduce_window(v, np.array(start, v.dtype), combine, window, steps, padding), x,
                 bound=x.bound * count, error=x.error * count)  # fmt: skip


def contract(p, x):
    require(x.dtype != bool and p.multipliable(x))
    axis, columns = p.axis(x), p.random.choice(EXTENTS[:16])
    growth = 3 * x.shape[axis]
    if len(x.shape) > 1 and axis and p.random.random() < 0.4:
        y, dims = p.argument((x.shape[0], columns, x.shape[axis]), x.dtype), (((axis,), (2,)), ((0,), (0,)))
    else:
        y, dims = p.argument((x.shape[axis], columns), x.dtype), (((axis,), (0,)), ((), ()))
    p.add(lambda a, b: lax.dot_general(a, b, dims), x, y, bound=x.bound * growth, error=x.error * growth)


def convolve(p, x):
    require(x.is_float and len(x.shape) in (3, 4) and math.prod(x.shape) and p.multipliable(x))
    layout = p.random.choice([("NCHW", "OIHW", "NCHW"), ("NHWC", "OIHW", "NHWC")])
    layout = tuple(name.replace("W", "") for name in layout) if len(x.shape) == 3 else layout
    channels, rank = x.shape[layout[0].index("C")], len(x.shape) - 2
    groups = p.random.choice([1, channels])
    shape = (groups * p.random.choice([1, 2, 5]), channels // groups, *p.random.choices([1, 2, 3], k=rank))
    taps, steps = p.argument(shape, x.dtype), p.random.choices([1, 1, 2], k=rank)
    spread, gaps = (p.random.choices([1, 1, 1, 2], k=rank) for _ in range(2))

    def apply(image, weights):
        return lax.conv_general_dilated(image, weights, steps, [(2, 2)] * rank, spread, gaps, layout, groups)

    growth = 3 * math.prod(shape[1:])
    y = p.add(apply, x, taps, bound=x.bound * growth, error=x.error * growth)
    if not x.error and not y.error and p.random.random() < 0.4:
        which = p.random.randrange(2)
        p.add(lambda a, b, c: jax.vjp(apply, a, b)[1](c)[which], x, taps, y,
              bound=y.bound * max(3, x.bound) * math.prod(y.shape if which else shape))  # fmt: skip


def loop(p, x):
    axis, turns = p.axis(x), p.random.choice([3, 9, 10])
    sweep = lambda _, v: jnp.maximum(jnp.roll(v, 1, axis), jnp.flip(v, axis))  # noqa: E731
    p.add(lambda v: lax.fori_loop(0, turns, sweep, v), x)
    if not x.is_float and x.dtype != bool:
        p.add(lambda v: lax.fori_loop(2, 4 * turns, lambda k, u: u * 3 + v + k.astype(v.dtype), v), x)


def stencil(p, x):
    """A costly value read at its neighbours, which is what scratch rows are for."""
    x = smooth(p, x)
    for _ in range(p.random.randint(1, 2)):
        axes, wraps = [p.axis(x), p.axis(x)], p.random.random() < 0.5

        def neighbours(v, axes=axes, wraps=wraps):
            if wraps:
                return v + jnp.roll(v, 1, axes[0]) + jnp.roll(v, -1, axes[1])
            padded = jnp.pad(v, 1)
            starts = [
                [1 + step * (d == a) for d in range(v.ndim)] for a, step in zip(axes, (1, -1), strict=True)
            ]
            return v + sum(lax.slice(padded, s, np.add(s, v.shape)) for s in starts)

        x = p.add(neighbours, x, bound=3 * x.bound, error=3 * x.error)


def barrier(p, x):
    p.add(lax.optimization_barrier, x)


OPERATIONS = [arithmetic] * 4 + [fold, view, move] * 3 + [smooth, normalise, stencil] * 2
OPERATIONS += [
    integer_operation,
    jump,
    cast,
    scan,
    indexed,
    pool,
    contract,
    convolve,
    convolve,
    loop,
    barrier,
]
