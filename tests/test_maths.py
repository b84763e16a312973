import itertools
import re

import numpy as np
import pytest
from maths_harness import (
    BLOCK,
    REFERENCES,
    RUNNABLE,
    Truth,
    arity,
    evaluate,
    kernel,
    loop_module,
    sampled_errors,
    samples,
    truth,
    ulp_errors,
)

from autotune.core.codegen import maths
from autotune.core.codegen.target import BASELINES, host
from autotune.core.ir.types import DType

every_function = pytest.mark.parametrize("name", REFERENCES)
both_types = pytest.mark.parametrize("dtype", [DType.F32, DType.F64], ids=str)
every_target = pytest.mark.parametrize("target", RUNNABLE.values(), ids=RUNNABLE)
x86_only = pytest.mark.skipif(not host().is_x86, reason="the harness sets x86's control register")


def same_bits(a, b):
    return np.array_equal(a, b, equal_nan=True) and (np.signbit(a) == np.signbit(b))[~np.isnan(a)].all()


def test_every_function_has_a_bound_and_a_cost():
    assert set(REFERENCES) == set(maths.ULP_BOUNDS) == set(maths.COSTS)
    assert max(maths.ULP_BOUNDS.values()) <= 4


def test_the_error_measure_sees_faults():
    got = np.float32([1 + 2**-22, 0.0, np.nan, 1, np.inf, 1e-45, np.nan])
    true = np.float64([1, -0.0, 1, np.nan, 1e39, 0, np.nan])
    assert ulp_errors(got, Truth(true, np.zeros(7))).tolist() == [2, np.inf, np.inf, np.inf, 0, np.inf, 0]


@every_function
@both_types
@pytest.mark.parametrize("flush", [False, pytest.param(True, marks=x86_only)], ids=["gradual", "flushed"])
def test_error_is_within_the_bound(name, dtype, flush):
    worst = sampled_errors(name, dtype, 4000 if dtype is DType.F32 else 150, flush)
    assert max(worst.values())[0] <= maths.ULP_BOUNDS[name] + 1e-6, worst


@every_function
@both_types
def test_results_depend_on_neither_lane_count_nor_neighbours(name, dtype):
    inputs = samples(name, dtype, 300)
    order = np.random.default_rng(0).permutation(len(inputs[0]))
    *others, widest = RUNNABLE.values()
    for target, lanes in [*itertools.product(others, [1]), *itertools.product([widest], [1, 2, 64])]:
        expected = evaluate(name, target, *inputs)
        assert same_bits(evaluate(name, target, *(x[order] for x in inputs), lanes=lanes), expected[order])


@both_types
@every_target
def test_landmarks_are_exact(dtype, target):
    landmarks = [("exp", 0, 1), ("log", 1, 0), ("cos", 0, 1), ("sin", np.pi / 2, 1), ("cos", np.pi, -1)]
    landmarks += [("logistic", 0, 0.5), ("logistic", np.inf, 1), ("tanh", 30, 1), ("erf", -7, -1)]
    landmarks += [("expm1", -50, -1), ("rsqrt", 1, 1), ("rsqrt", 4, 0.5), ("cbrt", -27, -3)]
    for name, x, expected in landmarks:
        assert evaluate(name, target, np.array([x], dtype.numpy)) == expected, (name, x)


@both_types
@every_target
def test_the_peak_of_sin_does_not_pass_one(dtype, target):
    x = np.pi / 2 + np.linspace(-4, 4, 100_000) * np.sqrt(np.finfo(dtype.numpy).eps)
    assert evaluate("sin", target, x.astype(dtype.numpy)).max() == 1


@both_types
@every_target
def test_representable_powers_are_exact(dtype, target):
    limit = 2 ** (np.finfo(dtype.numpy).nmant + 1)
    cases = [(x, y, x**y) for x in range(-200, 200) for y in range(54) if abs(x**y) < limit]
    cases += [(x * x, 0.5, x) for x in range(2000)] + [(2, y, 2.0**y) for y in range(-149, 128)]
    x, y, expected = np.array(cases, dtype.numpy).T
    assert same_bits(evaluate("pow", target, x, y), expected)


@every_target
@pytest.mark.parametrize("name", ["sin", "cos", "tan"])
def test_the_double_nearest_to_a_quarter_turn(name, target):
    x = np.float64([6381956970095103 * 2.0**797])
    assert ulp_errors(evaluate(name, target, x), truth(name, x)) <= maths.ULP_BOUNDS[name]


@both_types
@every_target
def test_a_known_bound_skips_the_reduction_and_changes_no_bit(dtype, target):
    def twice(x):
        return maths.sin(maths.sin(x))

    x = np.resize(samples("sin", dtype, 300)[0], 20 * BLOCK)
    expected = evaluate("sin", target, evaluate("sin", target, x))
    assert same_bits(kernel(twice, (dtype,), 8, target)(x), expected)
    assert loop_module(twice, (dtype,), 8, target).count("branch_weights") == 1


@both_types
@pytest.mark.parametrize("target", BASELINES.values(), ids=BASELINES)
@pytest.mark.parametrize("lanes", [1, 16])
def test_every_target_compiles_and_calls_no_library(dtype, target, lanes):
    def everything(x, y):
        for name in REFERENCES:
            x = getattr(maths, name)(*(x, y)[: arity(name)]) + y
        return x

    assembly = target.assembly(loop_module(everything, (dtype, dtype), lanes, target))
    called = set(re.findall(r"^\s(?:callq|jmp|bl|b)\s+(\S+)", assembly, re.MULTILINE))
    assert called and called <= set(re.findall(r"^(\S+):", assembly, re.MULTILINE))
