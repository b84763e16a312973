"""The runner's loop with the real compiler: in this process where it can be, and then through the proxy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from autotune.core.codegen.target import host
from autotune.core.compiler import Compiler, code_version
from autotune.core.engine import keys
from autotune.core.runtime.launch import launches
from autotune.core.runtime.program import Program
from autotune.core.tiling.tiling import Tiling
from autotune.manifests import hardware, settings
from autotune.manifests.store import Store
from autotune.runner import proxy
from autotune.runner.log import Log
from autotune.runner.protocol import Reader, Writer
from autotune.runner.records import PROGRAM, Job, Trial
from autotune.runner.tune import tune


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def normalise(x):
    return x / jnp.abs(x).sum(-1, keepdims=True)


def tuned(function, *specs, donated=(), **options):
    """The outcome, and the trials of groups' tilings and of whole programs."""
    job = Job(**{"topn": 3, "budget_s": 0.5, "seed": 0, "max_cores": 2, "max_workspace": 1 << 24} | options)
    stream = bytearray()
    program = Program.export(function, *specs, donated=donated)
    outcome, _ = tune(program, [None] * len(specs), job, Log(Writer(stream.extend, bytes(16)), job))
    trials = [record for record in Reader(bytes(16)).feed(stream) if isinstance(record, Trial)]
    kernels = [trial for trial in trials if trial.scope != PROGRAM and trial.config]
    return outcome, kernels, [trial for trial in trials if trial.scope == PROGRAM]


def test_equal_groups_are_searched_once_and_donation_is_honoured():
    def layers(x):
        for _ in range(3):
            x = jax.lax.sort(normalise(x))
        return x

    before = launches()
    outcome, kernels, programs = tuned(layers, f32(64, 300), donated=[0])
    assert launches() > before
    groups = Compiler(Program.export(layers, f32(64, 300), donated=[0])).groups
    digests = [group.digest for group in groups]
    leaders = [digests.index(digest) for digest in digests]
    assert len(set(leaders)) < len(groups)
    assert {trial.scope for trial in kernels} <= {groups[g].name for g in leaders}
    assert {trial.status for trial in kernels + programs} == {"ok"}
    assert sum(solution.is_default for solution in outcome.solutions) == 1
    generated = next(solution for solution in outcome.solutions if not solution.is_default)
    assert any(generated.config)
    assert generated.config == [generated.config[g] for g in leaders]


@pytest.mark.parametrize("spoiled", [0xFF, 0x7B], ids=["at once", "under the second poison"])
def test_a_kernel_that_is_wrong_is_never_ranked(monkeypatch, spoiled):
    trial = Compiler.trial

    def careless(compiler, g, tiling):
        kernel = trial(compiler, g, tiling)
        return lambda *arrays, poison=None: [
            out.at[-1, -1].set(9) if poison == spoiled else out for out in kernel(*arrays, poison=poison)
        ]

    monkeypatch.setattr(Compiler, "trial", careless)
    outcome, kernels, _ = tuned(normalise, f32(64, 300))
    assert [solution.is_default for solution in outcome.solutions] == [True]
    assert "has 9.0 at [63, 299]" in kernels[-1].reason


def test_a_whole_program_that_is_wrong_is_never_ranked(monkeypatch):
    other = Compiler(Program.export(lambda x: 2 * normalise(x), f32(64, 300)))
    built = other.build(())
    monkeypatch.setattr(Compiler, "build", lambda *_: built)
    outcome, _, programs = tuned(normalise, f32(64, 300))
    assert [solution.is_default for solution in outcome.solutions] == [True]
    assert {trial.status for trial in programs if any(trial.config)} == {"wrong"}


def test_without_an_informative_output_the_default_stays():
    outcome, kernels, _ = tuned(lambda x: normalise(jnp.sqrt(-1 - x * x)), f32(64, 300))
    assert ([solution.is_default for solution in outcome.solutions], kernels) == ([True], [])
    assert "give real inputs" in outcome.notes[0]


def test_seeds_are_tried_and_earlier_measurements_are_not_repeated():
    compiler = Compiler(Program.export(normalise, f32(64, 300)))
    ranked = compiler.space(0, keys.Limits(2, 1 << 24)).ranked()
    known = Trial(scope="g0", config=ranked[0].to_json(), description="", time_us=1.0)
    seeds = [[ranked[0].to_json()], [{"from": "another release"}], [ranked[-1].to_json()]]
    _, kernels, _ = tuned(normalise, f32(64, 300), seeds=seeds, history=[known], budget_s=2)
    configs = [trial.config for trial in kernels]
    assert ranked[-1].to_json() in configs[:2]
    assert known.config not in configs


def measure(function, *specs, inputs=None):
    program, chosen = Program.export(function, *specs), settings.current(budget=0.5, topn=2)
    key = keys.key_for(Compiler(program), "", chosen, hardware.host())
    return program, proxy.measure(Store(chosen.store), "f", key, program, chosen, inputs)


def doubling(v, x):
    return normalise(x) * jax.lax.while_loop(lambda v: v < 100, lambda v: v * 2, -jnp.abs(v) + 1e-3)


def test_a_default_that_hangs_on_generated_inputs_asks_for_real_ones():
    _, outcome = measure(doubling, f32(), f32(64, 300))
    assert "hung" in outcome.fallback_reason
    assert "give real inputs" in outcome.fallback_reason


def test_the_runner_returns_solutions_whose_code_runs_here():
    program, outcome = measure(doubling, f32(), f32(64, 300), inputs=[np.float32(0), None])
    assert (outcome.fallback_reason, outcome.code_version) == (None, code_version(host()))
    assert sorted(solution.is_default for solution in outcome.solutions) == [False, True]
    [config] = [solution.config for solution in outcome.solutions if not solution.is_default]
    built = Compiler(program).build(tuple(c and Tiling.from_json(c) for c in config), outcome.objects)
    assert built.objects == outcome.objects != {}

    arguments, before = (np.float32(0), np.random.default_rng(0).random((64, 300), np.float32)), launches()
    np.testing.assert_allclose(jax.jit(built.program.call)(*arguments)[0], doubling(*arguments), rtol=1e-5)
    assert launches() > before


def test_complex_constants_and_outputs_stay_with_xla_beside_a_kernel():
    _, kernels, programs = tuned(lambda x: jnp.fft.fft(normalise(x)) * 2, f32(64, 300))
    assert kernels
    assert {trial.status for trial in kernels + programs} == {"ok"}
