"""The GPU path from the commands down to the driver: on the card if JAX has one, else on stand-ins."""

import random

import gpu_simulator
import gpu_tools
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import stand_in_gpu
from kernel_tools import LIMITS, assert_close, every_group, run
from random_programs import RandomProgram
from serving import assert_same, density, kernels, points
from stand_in_gpu import DRIVER, ILLEGAL_ADDRESS, PROFILER

import autotune
from autotune.core.engine import keys
from autotune.core.gpu import driver
from autotune.core.ir.interpret import interpret
from autotune.core.runtime import devices
from autotune.core.runtime.program import Program
from autotune.manifests.errors import AutotuneError, AutotuneWarning
from autotune.manifests.generation import Generation
from autotune.runner import cupti
from autotune.runner.clocks import CardClock

REAL = devices.platform() == "cuda"
pytestmark = [] if REAL else gpu_simulator.needed
stand_in_only = pytest.mark.skipif(REAL, reason="a real card cannot be told to fail")
X = points(4096 if REAL else 24)


@pytest.fixture(autouse=True)
def card(monkeypatch):
    if not REAL:
        stand_in_gpu.install(monkeypatch)


def compiler_for(function, *arguments, donated=()):
    program = Program.export(lambda *a: tuple(jax.tree.leaves(function(*a))), *arguments, donated=donated)
    return keys.compiler_for(program, devices.hardware())


@pytest.mark.parametrize("seed", range(60 if REAL else 3))
def test_random_kernels_are_launched_with_their_buffers_in_order(seed):
    with jax.enable_x64(True):
        program, chance = RandomProgram(seed), random.Random(seed)
        compiler = compiler_for(program, *program.arguments)
        flat = iter(jax.jit(compiler.probe().call)(*program.arguments))
        for g, group in enumerate(compiler.groups):
            inputs = [next(flat) for _ in group.inputs]
            trial = compiler.trial(g, gpu_tools.random_tiling(compiler.space(g, LIMITS), chance))
            with kernels():
                outputs = jax.block_until_ready(trial(*inputs, poison=0xFF))
            for k, output in enumerate(outputs):
                expected = interpret(group, list(map(np.asarray, inputs)), k)
                assert_close(output, expected, 2 * max(value.error for value in program.values))


def test_a_rewritten_program_overwrites_a_donated_input():
    x, y = np.arange(1000, dtype="f4"), np.ones(1000, "f4")
    compiler = compiler_for(lambda y, x: x * 2 + y, y, x, donated=(1,))
    choice = every_group(compiler)
    assert compiler.space(0, LIMITS).planner.plan(choice[0].fusion).in_place
    np.testing.assert_array_equal(run(compiler, choice, y, x)[0], 2 * x + 1)


def test_a_kernel_is_served_only_once_it_is_measured_on_this_kind_of_card(monkeypatch):
    def served(generated):
        function = autotune.jit(density)
        with kernels(generated):
            assert_same(jax.block_until_ready(function(X)), density(X))
        return function.explain(X)

    assert "measured them" in served(False).reason
    assert not all(s.is_default for s in autotune.compile(density, X, pgo=False).solutions)
    assert "measured them" in served(False).reason

    result = autotune.compile(density, X, budget=2, require_measured=True)
    assert not result.solutions[0].is_default
    assert Generation.open(result.generation).manifest.profiler == str(cupti.find())
    assert served(True).source == "measured"
    with kernels():
        jax.jit(lambda x: autotune.jit(density)(x) + 1)(X).block_until_ready()
    with kernels(False):
        autotune.jit(density)(X[:-1]).block_until_ready()

    with monkeypatch.context() as patch:
        other = devices.hardware().model_copy(update={"model": "Another card"})
        patch.setattr(devices, "hardware", lambda: other)
        assert "card: tuned for" in str(served(False))

    for module in ("request", "keys"):
        monkeypatch.setattr(f"autotune.core.engine.{module}.code_version", lambda target: "later")
    assert "changed since it was measured" in served(False).reason
    with pytest.raises(AutotuneError, match="changed since it was measured"):
        autotune.compile(density, X, check=True)


def test_a_tunable_is_timed_by_cupti():
    @autotune.tunable(parts=[1, 2], default={"parts": 1})
    def total(x, parts):
        return sum(part.sum(0) for part in jnp.split(x, parts))

    result = autotune.compile(total, X, budget=2, require_measured=True)
    assert Generation.open(result.generation).manifest.profiler == str(cupti.find())
    assert REAL or {solution.time_us for solution in result.solutions} == {10_000}


def test_without_cupti_the_ranking_is_the_models(monkeypatch):
    monkeypatch.setattr(cupti, "find", lambda: None)
    with pytest.warns(AutotuneWarning, match="CUPTI"):
        result = autotune.compile(density, X, topn=3)
    assert (result.source, len(result.solutions)) == ("modeled", 3)


@stand_in_only
def test_the_runner_is_restarted_after_a_fault(monkeypatch, tmp_path):
    monkeypatch.setenv("FAULT_ONCE", str(tmp_path / "faulted"))
    result = autotune.compile(density, X, budget=2, require_measured=True)
    (fault,) = (c for c in Generation.open(result.generation).kernel.candidates if c.status != "ok")
    assert fault.status == "crashed" and "CUDA_ERROR_ILLEGAL_ADDRESS" in fault.reason
    assert result.solutions[0].groups[0].tiling not in (None, fault.tiling)


@stand_in_only
@pytest.mark.parametrize("status", [ILLEGAL_ADDRESS, 12345])
@pytest.mark.parametrize("function", ["cuLaunchKernel", "cuMemsetD8Async"])
def test_the_launcher_reports_the_drivers_errors(function, status):
    compiler = compiler_for(density, X)
    trial = compiler.trial(0, every_group(compiler)[0])
    DRIVER.statuses[function] = status
    name = "CUDA_ERROR_ILLEGAL_ADDRESS" if status == ILLEGAL_ADDRESS else "an unknown error"
    with kernels(False), pytest.raises(Exception, match=rf"{function} failed with {name} \({status}\)"):
        jax.block_until_ready(trial(X, poison=0))


@stand_in_only
@pytest.mark.parametrize("function", ["cuLibraryLoadData", "cuLibraryGetKernel", "cuKernelGetFunction"])
def test_a_kernel_that_cannot_be_loaded_is_an_error_before_any_call(function):
    compiler = compiler_for(lambda x: x * len(function) + 0.321, X)
    DRIVER.statuses[function] = ILLEGAL_ADDRESS
    with pytest.raises(driver.DriverError, match=function):
        compiler.build(every_group(compiler))
    assert DRIVER.contexts == []


@stand_in_only
def test_the_clock_adds_up_every_record_and_trusts_none_if_some_are_missing(monkeypatch):
    clock = CardClock(str(stand_in_gpu.CUPTI), 0, lambda: None)

    def call():
        DRIVER.records += [(10, 1000), (1, 250), (10, 2000), (99, 10**6)]
        return []

    DRIVER.records.append((10, 10**6))  # From before the call.
    assert clock.time(call, [], 0) == clock.time(call, [], 2) == (3.25, 2)
    with pytest.raises(cupti.CuptiError, match="records of 2 kernels, where 3 ran"):
        clock.time(call, [], 3)
    monkeypatch.setattr(PROFILER, "dropped", 4)
    with pytest.raises(cupti.CuptiError, match="dropped 4"):
        clock.time(call, [], 2)


@stand_in_only
def test_inputs_come_up_again_only_after_twice_the_cache_was_read():
    clock, inputs = CardClock(str(stand_in_gpu.CUPTI), 5 * X.nbytes, lambda: None), [X]
    turns = [clock.rotated(inputs)[0] for _ in range(22)]
    assert len({turn.unsafe_buffer_pointer() for turn in turns[:11]}) == 11
    assert all(a is b and (a == X).all() for a, b in zip(turns, turns[11:], strict=False))
