"""The whole operation table, for every instruction set."""

import re

import emulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from kernel_tools import LIMITS, assert_close, compiler_for, run_guarded

from autotune.core.codegen import launcher
from autotune.core.codegen.target import BASELINES, host
from autotune.core.ir.elementwise import OPERATIONS
from autotune.core.ir.interpret import interpret
from autotune.core.ir.types import DType
from autotune.core.runtime import kernels
from autotune.core.runtime.link import C_LIBRARY
from autotune.core.tiling.space import Space

ANY = [lax.max, lax.min, lax.eq, lax.ne, lax.lt, lax.le, lax.gt, lax.ge, lambda a, b: jnp.where(a < b, a, b)]
NUMBERS = [lax.add, lax.sub, lambda a, b: a * a * b, lax.div, lax.rem, lambda a, b: a * b + b]
BITS = [lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor, lambda a, _: ~a]
SHIFTS = [lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic]
OF_ONE = {
    "f": [lax.neg, lax.abs, lax.sign, lax.is_finite, lax.floor, lax.ceil, lax.round, jnp.round, lax.sqrt,
          lax.rsqrt, lax.cbrt, lax.exp, lax.expm1, lax.log, lax.log1p, lax.tanh, lax.erf, lax.sin, lax.cos,
          lax.tan],
    "i": [lax.neg, lax.abs, lax.sign, lax.population_count, lax.clz],
    "u": [lax.neg, lax.population_count, lax.clz],
    "b": [],
}  # fmt: skip
OF_TWO = {
    "f": [*NUMBERS, lax.atan2, lax.pow],
    "i": NUMBERS + BITS + SHIFTS,
    "u": NUMBERS + BITS + SHIFTS,
    "b": BITS,
}


def table_group(dtype):
    def everything(a, b):
        results = [f(a) for f in OF_ONE[dtype.kind]] + [f(a, b) for f in ANY + OF_TWO[dtype.kind]]
        results += [a.astype(other.numpy) for other in DType if other is not dtype]
        return [*results, lax.bitcast_convert_type(a, dtype.unsigned.numpy)] if dtype.bits > 1 else results

    numbers = np.random.default_rng(0)
    a, b = (numbers.integers(-9, 10, 19) for _ in range(2))
    inputs = [(x / 4 if dtype.is_float else x).astype(dtype.numpy) for x in (a, b)]
    with jax.enable_x64(True):
        (group,) = compiler_for(everything, *inputs).groups
    return group, inputs


def callees(assembly):
    called = set(re.findall(r"^\s+(?:callq?|bl|jmp|b)\s+\*?([A-Za-z_][\w.]*)", assembly, re.MULTILINE))
    return called - set(re.findall(r"^([\w.]+):", assembly, re.MULTILINE))


def test_these_functions_cover_the_table():
    used = {e.op for dtype in DType for stage in table_group(dtype)[0].stages for e in stage.nodes}
    assert set(OPERATIONS) - used == {"fma", "logistic"}  # Formed later, and never written by JAX.


@pytest.mark.parametrize("name", BASELINES)
@pytest.mark.parametrize("dtype", DType, ids=str)
def test_every_operation_needs_no_unknown_symbol_and_is_right_where_it_runs(dtype, name, tmp_path):
    (group, inputs), target = table_group(dtype), BASELINES[name]
    space = Space(group, LIMITS, target)
    if target.is_x86 == host().is_x86 and target.features <= host().features:
        outputs = run_guarded(space, space.best, inputs)  # Linking refuses unknown symbols.
    else:
        for source in kernels.sources(space, space.best):
            assert callees(target.assembly(source.llvm)) <= set(C_LIBRARY)
        if target.is_x86 or not emulator.AVAILABLE:
            return
        outputs = emulator.emulate(space, space.best, inputs, tmp_path)
    assert_table(group, inputs, outputs)


def assert_table(group, inputs, outputs):
    dtype = group.inputs[0].dtype
    precision = 4 * float(jnp.finfo(dtype.numpy).eps) if dtype.is_float else 0
    for k, output in enumerate(outputs):
        expected = interpret(group, inputs, k)
        largest = np.abs(expected[np.isfinite(expected)], dtype=float).max(initial=1)
        assert_close(output, expected, precision * largest)


@pytest.mark.parametrize("name", BASELINES)
def test_the_launcher_needs_no_unknown_symbol(name):
    target = BASELINES[name]
    assert {"calloc"} <= callees(target.assembly(launcher.launcher(target))) <= set(C_LIBRARY)
