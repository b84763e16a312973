"""Random programs, shapes and tilings against the float64 interpreter, and that against JAX.

`FUZZ_SEEDS=1000:2000` runs other seeds. A process can load the code of a few thousand at most.
"""

import os
import random

import emulator
import gpu_simulator
import gpu_tools
import jax
import numpy as np
import pytest
from kernel_tools import LIMITS, assert_close, compiler_for, random_tiling, run_guarded
from random_programs import RandomProgram

from autotune.core.codegen.target import BASELINES, host
from autotune.core.gpu import space as gpu
from autotune.core.ir.interpret import interpret
from autotune.core.runtime.launch import TARGET, launches
from autotune.core.tiling.space import Space

SEEDS = [*range(*map(int, os.environ.get("FUZZ_SEEDS", "0:120").split(":")))]
TARGETS = [host()] * 3 + [
    t for t in BASELINES.values() if t.is_x86 == host().is_x86 and t.features <= host().features
]


@pytest.mark.parametrize("seed", SEEDS)
def test_random_program(seed):
    with jax.enable_x64(True):
        check(seed)


@gpu_simulator.needed
@pytest.mark.parametrize("seed", SEEDS if "FUZZ_SEEDS" in os.environ else SEEDS[:40])
def test_gpu_kernels(seed):
    chance = random.Random(seed)

    def run(group, inputs):
        space = gpu.Space(group, LIMITS, chance.choice([gpu_tools.SM_80, gpu_tools.SM_90]))
        return gpu_tools.simulate(space, gpu_tools.random_tiling(space, chance), inputs)

    with jax.enable_x64(True):
        check_groups(RandomProgram(seed), run)


@emulator.needed
@pytest.mark.parametrize("seed", SEEDS if "FUZZ_SEEDS" in os.environ else SEEDS[:10])
def test_aarch64_kernels(seed, tmp_path):
    chance = random.Random(seed)

    def run(group, inputs):
        space = Space(group, LIMITS, BASELINES["neon"])
        return emulator.emulate(space, random_tiling(space, chance), inputs, tmp_path)

    with jax.enable_x64(True):
        check_groups(RandomProgram(seed), run)


def check_groups(program, run):
    compiler = compiler_for(program, *program.arguments)
    tolerance = 2 * max(value.error for value in program.values)
    flat = iter(jax.jit(compiler.probe().call)(*program.arguments))
    for group in compiler.groups:
        inputs = [np.asarray(next(flat)) for _ in group.inputs]
        for k, output in enumerate(run(group, inputs)):
            assert_close(output, interpret(group, inputs, k), tolerance)
    return compiler


def check(seed):
    program, chance = RandomProgram(seed), random.Random(seed)

    def run(group, inputs):
        space = Space(group, LIMITS, chance.choice(TARGETS))
        return run_guarded(space, random_tiling(space, chance), inputs)

    compiler = check_groups(program, run)
    if program.special or seed % 4:  # XLA is slow to compile, and has ideas of its own about NaN.
        return
    choice = tuple(random_tiling(compiler.space(g, LIMITS), chance) for g in range(len(compiler.groups)))
    rewritten = jax.jit(compiler.build(choice).program.call).lower(*program.arguments).compile()
    before, outputs = launches(), jax.block_until_ready(rewritten(*program.arguments))
    assert launches() > before or TARGET not in rewritten.as_text()  # XLA drops what no output needs.

    def compare(expected):
        for ours, theirs, error in zip(outputs, expected, program.tolerances, strict=True):
            assert_close(ours, theirs, 2 * error)

    try:
        compare(jax.jit(program)(*program.arguments))
    except AssertionError:  # XLA's own fusions have faults; one operation at a time, it fuses nothing.
        with jax.disable_jit():
            compare(program(*map(jax.numpy.asarray, program.arguments)))
