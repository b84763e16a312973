"""Each case is written once, given a `jit`, and must come out the same under ours and JAX's."""

import copy
import functools
import gc
import inspect
import pickle
import weakref
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from serving import assert_same, density, kernels, points, run

import autotune

X = points()
strict = functools.partial(autotune.jit, mode="strict")


class Pair(NamedTuple):
    left: object
    right: object


def total(x):
    return density(x).sum()


def method(jit):
    class Model:
        width = 0.25

        @jit(static_argnums=0)
        def apply(self, x):
            return density(x, self.width)

    return Model().apply(X)


def statics(jit):
    f = jit(lambda x, power, name="": density(x) ** power + len(name), static_argnames=("power", "name"))
    return [f(X, 2), f(X, 3), f(X, power=2, name="ab"), f(X, 2)]


def closure(jit):
    shift, gain = np.arange(256, dtype=np.float32), jnp.arange(256.0)
    inner = jax.jit(lambda y: y * gain)
    return jit(lambda x: lax.scan(lambda c, _: (inner(c) + shift, None), density(x), length=2)[0])(X)


def random_keys(jit):
    def draw(key, x):
        key, other = jax.random.split(key)
        return key, density(x) + jax.random.normal(other)

    return jit(draw)(jax.random.key(0), X), jit(draw)(jax.random.PRNGKey(0), X)


def unused_and_deleted(jit):
    gone = jnp.ones(3)
    gone.delete()
    return jit(lambda a, x: density(x))(gone, X)


def one_device_mesh(jit):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:1], ("d",)), jax.P("d"))
    return jit(lambda x: density(lax.with_sharding_constraint(x, rows)))(jax.device_put(X, rows))


def precision(jit):
    f = jit(lambda x: density(x.astype(float)))
    narrow = f(X)
    with jax.enable_x64():
        wide = f(X).dtype.itemsize
    return narrow, jnp.int32(wide), f(X)


WITH_KERNELS = {
    "pytrees": lambda jit: jit(lambda t: Pair({"d": density(t["a"].right)}, None))({"a": Pair((), X)}),
    "keywords": lambda jit: jit(lambda *, self, b: density(self) - b)(b=X[:, 0], self=X),
    "statics": statics,
    "negative static": lambda jit: jit(lambda x, n: density(x)[:n], static_argnums=-1)(X, 200),
    "numpy": lambda jit: jit(density)(np.asarray(X, np.float64)),
    "weak types": lambda jit: jit(lambda x, s: (density(x, s), s * 2, 1.0, s * x.astype("f2")))(X, 0.5),
    "forwarded": lambda jit: jit(lambda x: (x, density(x), x))(X),
    "keys": random_keys,
    "method": method,
    "partial": lambda jit: jit(functools.partial(density, width=2.0))(X),
    "closure": closure,
    "linear algebra": lambda jit: jit(lambda x: jnp.linalg.cholesky(jnp.diag(density(x))))(X),
    "a mesh of one": one_device_mesh,
    "unused": unused_and_deleted,
    "x64": precision,
    "of a jit": lambda jit: jit(jax.jit(density))(X),
    "of itself": lambda jit: jit(lambda x: jit(density)(x) + 1)(X),
    "of grad": lambda jit: jit(jax.grad(jit(total)))(X),
    "lower": lambda jit: jit(density).lower(jax.ShapeDtypeStruct(X.shape, X.dtype)).compile()(X),
    "trace": lambda jit: jit(density).trace(X).lower().compile()(X),
    "outer jit": lambda jit: jax.jit(lambda x: jit(density)(x) * 2)(X),
    "outer jit, constant operand": lambda jit: jax.jit(lambda s: jit(density)(X, s))(0.5),
    "vmap": lambda jit: jax.vmap(jit(density), 1)(jnp.stack([X, 2 * X], 1)),
    "vmap, unmapped result": lambda jit: jax.vmap(
        jit(lambda x, y: (density(x), y + 1)), (0, None), (0, None)
    )(jnp.stack([X, 2 * X]), 1.0),
    "scan": lambda jit: lax.scan(lambda c, _: (c * 2, jit(density)(c)), X, length=2),
    "checkpoint": lambda jit: jax.checkpoint(jit(density))(X),
    "copied": lambda jit: copy.deepcopy(jit(density))(X),
}


def custom_rule(jit):
    @jax.custom_vjp
    def clipped(x):
        return x

    clipped.defvjp(lambda x: (x, None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))
    return jax.grad(jit(lambda x: (clipped(x) ** 2).sum()))(X)


def mixed_in_a_rule(jit):
    both = jit(lambda x, t: (jnp.sin(x), jnp.cos(x) * t))
    sine = jax.custom_jvp(jnp.sin)
    sine.defjvp(lambda x, t: both(*x, *t))
    return jax.grad(lambda x: sine(x) ** 2)(1.0)


def zero_tangent(jit):
    f = jit(lambda x, c: (x * 2, c * 0))
    return jax.jvp(lambda x: f(x, 1.0)[0] + jnp.sqrt(f(x, 1.0)[1]), (1.0,), (1.0,))


def mutable_array(jit):
    counter = jax.new_ref(jnp.zeros(()))

    @jit
    def bump(ref):
        ref[...] += 1

    bump(counter), bump(counter), jit(lambda: bump(counter))()
    return counter[...]


def callbacks(jit):
    seen = []

    @jit
    def f(x):
        jax.debug.callback(seen.append, x[0, 0])
        return density(x)

    pure = jit(lambda x: density(jax.pure_callback(np.sin, jax.typeof(x), x)))
    results = jax.block_until_ready([f(X), f(X), pure(X), jax.jit(pure)(X), jax.jit(f)(X)])
    jax.effects_barrier()
    return results, jnp.int32(len(seen))


def disabled(jit):
    f = jit(lambda x: x + 1 if x > 0 else x)
    with jax.disable_jit():
        return f(jnp.float32(1))


BY_THE_ORIGINAL = {
    "grad": lambda jit: jax.grad(jit(total))(X),
    "jvp": lambda jit: jax.jvp(jit(density), (X,), (X,)),
    "hessian": lambda jit: jax.hessian(jit(total))(X[:3]),
    "grad of checkpoint": lambda jit: jax.grad(jax.checkpoint(jit(total)))(X[:8]),
    "grad with integers": lambda jit: jax.grad(jit(lambda x, n: (x * n, n + 1)), has_aux=True)(1.0, 3),
    "grad of a closure": lambda jit: jax.grad(lambda w: jit(lambda x: (x * w).sum())(X))(2.0),
    "custom vjp": custom_rule,
    "inside a custom jvp": mixed_in_a_rule,
    "zero tangent": zero_tangent,
    "transpose": lambda jit: jax.linear_transpose(jit(lambda x: 3 * x[::-1]), X)(X),
    "named axis": lambda jit: jax.vmap(jit(lambda x: x - lax.pmean(x, "i")), axis_name="i")(X),
    "export": lambda jit: jax.export.export(jit(density))(X).call(X),
    "symbolic export": lambda jit: jax.export.export(jit(density))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), X.dtype)
    ).call(X),
    "no arguments": lambda jit: (jit(lambda: 1)(), jit(lambda: None)()),
    "mutable array": mutable_array,
    "callbacks": callbacks,
    "disable_jit": disabled,
    "compiler options": lambda jit: jit(density, compiler_options={"xla_embed_ir_in_executable": True})(X),
}


@pytest.mark.parametrize("case", WITH_KERNELS)
def test_with_kernels(case):
    assert_same(run(WITH_KERNELS[case], strict), WITH_KERNELS[case](jax.jit))


@pytest.mark.parametrize("case", BY_THE_ORIGINAL)
def test_by_the_original(case):
    assert_same(run(BY_THE_ORIGINAL[case], strict, generated=False), BY_THE_ORIGINAL[case](jax.jit))


def nan(jit):
    with jax.debug_nans():
        jit(lambda x: jnp.log(-density(x)))(X)


ERRORS = {
    "the function's own": lambda jit: jit(lambda x: {}["missing"])(X),
    "shapes": lambda jit: jit(lambda x: x + x.T)(X),
    "a branch on a tracer": lambda jit: jit(lambda x: 1 if x.sum() else 0)(X),
    "not an array": lambda jit: jit(density)("text"),
    "an unhashable static": lambda jit: jit(density, static_argnums=1)(X, []),
    "a missing argument": lambda jit: jit(density)(),
    "a bad result": lambda jit: jit(lambda x: "text")(X),
    "a bad static name": lambda jit: jit(density, static_argnames="nothing"),
    "not callable": lambda jit: jit(3),
    "a NaN": nan,
}


@pytest.mark.parametrize("case", ERRORS)
def test_errors(case):
    def failure(jit):
        with pytest.raises(Exception) as caught:
            ERRORS[case](jit)
        return caught.type, str(caught.value).split(" at 0x")[0].partition("\n")[0]

    assert failure(strict) == failure(jax.jit)


def test_an_error_names_the_users_function_and_argument():
    def branchy(flag):
        return 1 if flag else 0

    with pytest.raises(jax.errors.TracerBoolConversionError, match=r"branchy at .*parity.py.* argument flag"):
        autotune.jit(branchy)(True)


def test_donation():
    x, kept = X + 0, X + 0
    pointer = x.unsafe_buffer_pointer()
    result = run(autotune.jit(lambda x, y: x + density(y)[:, None], donate_argnames="x"), x, kept)
    assert x.is_deleted() and not kept.is_deleted()
    assert result.unsafe_buffer_pointer() == pointer
    assert_same(result, kept + density(kept)[:, None])


def test_one_trace_per_signature_until_the_cache_is_cleared():
    shapes = []
    f = autotune.jit(lambda x, s: shapes.append(x.shape) or density(x, s))
    for step in range(3):
        f(X, 0.5 + step), f(np.asarray(X), 0.5), f(points(200), 0.5), f.explain(X, 0.5)
    assert shapes == [(256, 3), (200, 3)]
    for count, clear in enumerate((f.clear_cache, jax.clear_caches), 3):
        clear()
        f(X, 0.5), f(X, 0.5)
        assert len(shapes) == count


def test_a_long_run_of_one_signature_does_not_hide_another():
    f = autotune.jit(lambda x, n: x * n, static_argnums=1)
    for n in (1, 2, True, 1.0):
        for _ in range(150):
            result = f(np.int8(3), n)
        assert_same(result, jax.jit(f.__wrapped__, static_argnums=1)(np.int8(3), n))
    with jax.no_tracing():
        assert f(np.int8(3), 2).item() == 6
    assert f.stats().executions == 601


def test_it_looks_like_the_function():
    f = autotune.jit(density)
    assert (f.__name__, f.__doc__, f.__wrapped__) == ("density", density.__doc__, density)
    assert inspect.signature(f) == inspect.signature(density)
    assert_same(run(pickle.loads(pickle.dumps(f)), X), density(X))
    with kernels(False):
        assert f.eval_shape(X) == jax.jit(density).eval_shape(X)


def test_a_dropped_function_frees_what_it_holds():
    def make():
        weights = jnp.ones(256)
        f = autotune.jit(lambda x: density(x) * weights)
        run(f, X)
        return weakref.ref(weights)

    weights = make()
    gc.collect()
    assert weights() is None


def test_wrong_keywords_are_named():
    with pytest.raises(TypeError, match="Did you mean 'static_argnums'"):
        autotune.jit(density, static_argnum=1)
    with pytest.raises(ValueError, match="mode should be 'lazy'"):
        autotune.jit(mode="eager")
