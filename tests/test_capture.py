import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import autotune
from autotune.core.runtime.capture import NotExportable, capture
from autotune.core.runtime.program import Program

X = np.linspace(-1, 1, 8, dtype=np.float32)


def run(captured):
    """The program's results, from its bytes alone, as the runner would get them."""
    return jax.jit(Program.from_bytes(captured.program.to_bytes()).call)(*captured.inputs)


def closing_over(w):
    inner = jax.jit(lambda x: x * w)

    @jax.custom_jvp
    def custom(x):
        return inner(x)

    custom.defjvps(lambda t, _, x: t)
    return {
        "top": lambda x: x * w,
        "jit": lambda x: inner(inner(x)) + w,
        "scan": lambda x: lax.scan(lambda c, _: (inner(c), c), x, length=3)[1],
        "while": lambda x: lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, inner(c[1])), (0, x))[1],
        "cond": lambda x: lax.cond(x[0] < 0, inner, lambda x: x + w, x),
        "checkpoint": jax.checkpoint(jax.jit(lambda x: jnp.sin(inner(x)))),
        "custom_jvp": custom,
    }


@pytest.mark.parametrize("place", closing_over(X))
def test_closed_over_arrays_become_arguments(place):
    w = np.arange(8, dtype=np.float32) + 0.123
    function = closing_over(w)[place]
    captured = capture(function, [X])
    assert w.tobytes() not in captured.program.module
    assert str(captured.program.parse()) == str(capture(closing_over(0 * w)[place], [X]).program.parse())
    np.testing.assert_allclose(run(captured)[0], function(X), rtol=1e-6)


def test_kept_arguments_come_from_the_live_trace():
    first, second = (capture(f, [X, 2 * X]) for f in (lambda a, b: a + 1, lambda a, b: b + 1))
    assert (first.body.kept, second.body.kept) == ((0,), (1,))
    np.testing.assert_array_equal(run(second)[0], 2 * X + 1)


def test_donation_is_counted_over_the_programs_inputs():
    def function(unused, x, state):
        return {name: value + x for name, value in state.items()}

    assert capture(function, [X, X], {"state": {"a": X, "b": X}}, donate_argnums=2).program.donated == (1, 2)


def test_keys_cross_as_raw_data():
    key, held = jax.random.key(1), jax.random.key(2)
    inner = jax.jit(lambda n: jax.random.fold_in(held, n))
    captured = capture(lambda key: (jax.random.split(key), inner(3)), [key])
    assert captured.signature == "key<fry>[]"
    assert [spec.dtype for spec in captured.program.inputs] == [np.uint32] * 2
    split, folded = jax.jit(lambda key: captured.call(captured.program, key))(key)
    assert (split == jax.random.split(key)).all() and folded == inner(3)


def test_a_python_scalar_is_weakly_typed():
    half = X.astype(np.float16)
    weak, strong = (capture(jnp.multiply, [half, scale]) for scale in (2.0, np.float32(2)))
    assert (weak.program.outputs[0].dtype, strong.program.outputs[0].dtype) == (np.float16, np.float32)


def test_a_jitted_function_keeps_its_static_arguments():
    function = jax.jit(lambda mode, x, n, y: x[:n] * y, static_argnums=(0, 2))
    captured = capture(function, ["fast", jax.ShapeDtypeStruct((8,), np.float32), 3, 2.0])
    assert captured.inputs == [None, 2.0]
    assert captured.program.outputs[0].shape == (3,)


@pytest.mark.parametrize("jit", [jax.jit, autotune.jit])
def test_methods_and_wrappers_of_a_jitted_function(jit):
    class Model:
        @jit(static_argnums=0)
        def loss(self, x):
            return jnp.square(x).sum()

    np.testing.assert_allclose(run(capture(Model().loss, [X]))[0], np.square(X).sum(), rtol=1e-6)
    np.testing.assert_allclose(run(capture(jax.grad(jit(lambda x: x @ x)), [X]))[0], 2 * X)


def test_a_cholesky_runs_from_bytes():
    np.testing.assert_allclose(run(capture(jnp.linalg.cholesky, [4 * np.eye(3)]))[0], 2 * np.eye(3))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: jax.debug.print("{}", x), "side effects"),
        (lambda x: jax.pure_callback(np.sin, jax.typeof(x), x), "host_callbacks"),
        (lambda x: jax.ffi.ffi_call("unknown", jax.typeof(x))(x), "custom calls"),
    ],
)
def test_what_cannot_be_exported_says_why(function, reason):
    with pytest.raises(NotExportable, match=reason):
        capture(function, [X])
