"""Random programs, shapes and tilings against the float64 interpreter, and that against JAX.

`FUZZ_SEEDS=0:20000` runs another range of seeds.
"""

import math
import os
import random

import jax
import numpy as np
import pytest
from kernel_tools import LIMITS, assert_close, compiler_for, random_tiling, run, run_guarded
from random_programs import RandomProgram

from autotune.core.codegen.target import BASELINES, host
from autotune.core.ir.interpret import interpret
from autotune.core.tiling.space import Space

SEEDS = range(*map(int, os.environ.get("FUZZ_SEEDS", "0:120").split(":")))
TARGETS = [host()] * 3 + [
    t for t in BASELINES.values() if t.is_x86 == host().is_x86 and t.features <= host().features
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    with jax.enable_x64(True):
        check(seed)


def check(seed):
    program, chance = RandomProgram(seed), random.Random(seed)
    compiler = compiler_for(program, *program.arguments)
    tolerance = 2 * max(value.error for value in program.values)
    flat = iter(jax.jit(compiler.probe().call)(*program.arguments))
    for group in compiler.groups:
        inputs = [np.asarray(next(flat)) for _ in group.inputs]
        space = Space(group, LIMITS, chance.choice(TARGETS))
        for k, output in enumerate(run_guarded(space, random_tiling(space, chance), inputs)):
            assert_close(output, interpret(group, inputs, k), tolerance)
    trivial = not all(math.prod(value.shape) for value in program.values)  # XLA may drop the kernels.
    if not compiler.groups or trivial or program.special:  # XLA has ideas of its own about NaN.
        return
    choice = tuple(random_tiling(compiler.space(g, LIMITS), chance) for g in range(len(compiler.groups)))
    outputs = zip(
        run(compiler, choice, *program.arguments), jax.jit(program)(*program.arguments), strict=True
    )
    for (ours, theirs), error in zip(outputs, program.tolerances, strict=True):
        assert_close(ours, theirs, 2 * error)
