"""Edge cases of arithmetic, on generated kernels."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from kernel_tools import LIMITS, compiler_for, generated, run, run_guarded
from numerics_cases import CASES

from autotune.core.codegen.target import BASELINES, host
from autotune.core.tiling.space import Space

RUNNABLE = {n: t for n, t in BASELINES.items() if t.is_x86 == host().is_x86 and t.features <= host().features}
FLOATS = [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64]
INTEGERS = [jnp.int8, jnp.int16, jnp.int32, jnp.int64, jnp.uint8, jnp.uint16, jnp.uint32, jnp.uint64]
SPECIAL = [0.0, -0.0, 1.0, -1.5, np.inf, -np.inf, np.nan, -np.nan]
PAIRS = np.array(list(itertools.product(SPECIAL, repeat=2)))


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def on(target, function, *arguments):
    """The outputs of a one-group function, from code for that instruction set."""
    (group,) = compiler_for(function, *arguments).groups
    space = Space(group, LIMITS, target)
    return run_guarded(space, space.best, arguments)


def assert_identical(actual, expected):
    """Equal, and with equal signs of zero."""
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual)[actual == 0], np.signbit(expected)[actual == 0])


@pytest.mark.parametrize("name", CASES)
def test_known_hard_case(name):
    function, arguments, expected = CASES[name]
    compiler = compiler_for(function, *arguments)
    assert len(compiler.groups) == 1 and not compiler.leftovers
    pool = compiler.space(0, LIMITS).ranked()
    for tiling in dict.fromkeys([pool[0], pool[len(pool) // 2], pool[-1]]):
        (result,) = run(compiler, (tiling,), *arguments)
        tolerance = 1e-6 if result.dtype == np.float32 else 5e-16
        np.testing.assert_allclose(result, expected, tolerance)


@pytest.mark.parametrize("dtype", FLOATS)
def test_extremes_order_zeros_and_pass_on_nan(dtype):
    rows = np.repeat(PAIRS, 20, axis=1).astype(dtype)
    a, b = PAIRS.T
    high = np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))
    low = np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))
    results = generated(lambda x: (x.max(1), x.min(1), x.argmax(1), x.argmin(1)), rows)
    for result, expected in zip(
        results, (high, low, 20 * PAIRS.argmax(1), 20 * PAIRS.argmin(1)), strict=True
    ):
        assert_identical(result, expected)


@pytest.mark.parametrize("target", RUNNABLE)
@pytest.mark.parametrize("half", FLOATS[:2])
def test_every_half_converts_exactly_and_ties_round_to_even(target, half):
    every = np.arange(1 << 16, dtype=np.uint16).view(half)
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        between = (wide[:-1] / 2 + wide[1:] / 2).astype(np.float32)
        near = np.concatenate(
            [between, np.nextafter(between, np.float32(9e9)), [65519, 65520, 1e38]], dtype="f4"
        )
        assert_identical(*on(RUNNABLE[target], lambda x: x.astype(jnp.float32), every), wide)
        assert_identical(*on(RUNNABLE[target], lambda x: x.astype(half), near), near.astype(half))


def test_doubles_are_rounded_to_halves_once():
    x = np.array([1 + 2.0**-11 + 2.0**-40, 1 + 2.0**-8 + 2.0**-40])
    f16, bf16 = generated(lambda x: (x.astype(jnp.float16), x.astype(jnp.bfloat16)), x)
    assert (float(f16[0]), float(bf16[1])) == (1 + 2.0**-10, 1 + 2.0**-7)


@pytest.mark.parametrize("dtype", INTEGERS)
def test_floats_saturate_into_integers(dtype):
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30, 7.9, -0.9])
    (result,) = generated(lambda x: x.astype(dtype), x)
    assert result.tolist() == [0, greatest, least, greatest, least, 7, 0]


@pytest.mark.parametrize("target", RUNNABLE)
def test_rounding(target):
    x = np.float32([*SPECIAL, 0.5, -0.5, 2.5, -2.5, 0.49999997, -0.3, 8388609, -1e30, 3.5])
    results = on(RUNNABLE[target], lambda x: (jnp.floor(x), jnp.ceil(x), jnp.round(x), lax.round(x)), x)
    away = np.copysign(np.floor(np.abs(x.astype(np.float64)) + 0.5), x)
    for result, expected in zip(results, (np.floor(x), np.ceil(x), np.rint(x), away), strict=True):
        assert_identical(result, expected)


@pytest.mark.parametrize("shape, axis", [((3_000_000,), 0), ((400_000, 20), 0), ((20, 400_000), 1)])
def test_long_sums_and_scans_do_not_drift(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    exact = shape[axis] * float(np.float32(0.1))
    np.testing.assert_allclose(generated(lambda x: x.sum(axis), x)[0], exact, 3e-6)
    np.testing.assert_allclose(
        np.asarray(generated(lambda x: x.cumsum(axis), x)[0]).take(-1, axis), exact, 1e-6
    )


@pytest.mark.parametrize("dtype", FLOATS[2:])
def test_float_remainders_are_exact(dtype):
    numbers = np.random.default_rng(0)
    b = (numbers.standard_normal(4096) * 10.0 ** numbers.integers(-3, 4, 4096)).astype(dtype)
    multiples = b * numbers.integers(-1000, 1000, 4096).astype(dtype)
    a = np.concatenate(
        [multiples, np.nextafter(multiples, dtype(0)) + (multiples == 0), b[::-1], b * dtype(1e20)]
    )
    a, b = (
        np.concatenate([x, column], dtype=dtype)
        for x, column in zip((a, np.tile(b, 4)), PAIRS.T, strict=True)
    )
    with np.errstate(invalid="ignore"):
        assert_identical(*generated(lax.rem, a, b), np.fmod(a, b))


def test_a_product_with_two_uses_is_not_fused():
    x = np.random.default_rng(0).standard_normal((50, 70), np.float32)
    (gaps,) = generated(lambda x: (x * 0.3).max(1, keepdims=True) - 0.3 * x, x)
    assert (gaps.min(1) == 0).all()


def test_random_bits_are_jax_s():
    def draw(key):
        key = jax.random.wrap_key_data(key)
        return jax.random.bits(key, (37, 129), jnp.uint32), jax.random.uniform(key, (1001,), jnp.float32)

    key = np.uint32([7, 42])
    for ours, theirs in zip(generated(draw, key), jax.jit(draw)(key), strict=True):
        np.testing.assert_array_equal(ours, theirs)
