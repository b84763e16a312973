"""Tunables in a real runner."""

import os
import runpy
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run, run_json

import autotune
from autotune import compiling, tuning
from autotune.manifests import settings
from autotune.runner import contest, proxy
from autotune.runner.check import Reference
from autotune.runner.configurations import Standard
from autotune.runner.log import Wrong
from autotune.runner.records import Menu

EXAMPLES = Path(__file__).parents[1] / "examples"
X = jnp.linspace(1, 2, 256)

# No valid program crashes XLA, so the runner is made to crash on a marked one.
CRASHING = b"""
    from autotune.runner.timer import Timer
    compile = Timer.compile
    Timer.compile = lambda p, *inputs: os.abort() if b"explode" in p.module else compile(p, *inputs)
    serve("""


def candidates(name):
    return run_json("inspect", name, "--all")["generations"][0]["candidates"]


def test_each_bad_configuration_is_dropped_with_its_reason_and_the_fast_one_is_served(monkeypatch):
    script = proxy.script().replace(b"\n    serve(", CRASHING)
    monkeypatch.setattr(proxy, "script", lambda: script)
    monkeypatch.setattr(contest, "COMPILE_SECONDS", 1)
    table = np.linspace(0, 1, 256, dtype=np.float32)
    bodies = {
        "slow": lambda x: jax.lax.fori_loop(0, 20_000, lambda _, y: jnp.maximum(y, jnp.sin(y)), x),
        "fast": lambda x: x,
        "raises": lambda x: 1 / 0,
        "wrong": lambda x: x.at[7].add(0.01),
        "narrow": lambda x: x[:1] - table[:, None],
        "hangs": lambda x: jax.lax.while_loop(lambda y: y[0] > 0, jnp.abs, x),
        "sleeps": lambda x: time.sleep(600),
        "crashes": jax.named_call(jnp.abs, name="explode"),
        "prints": lambda x: jax.debug.print("{}", x) or x,
        "excluded": None,
    }

    @autotune.tunable(how=bodies.keys(), where=lambda how: how != "excluded")
    def kernel(x, *, how):
        return bodies[how](x) + table

    result = autotune.compile(kernel, X, topn=2)
    assert [(s.params, s.is_default) for s in result.solutions] == [
        ({"how": "fast"}, False),
        ({"how": "slow"}, True),
    ]
    assert (result.source, result.candidates_measured, kernel.best(X)) == ("measured", 2, {"how": "fast"})
    assert "Dropped 7;" in str(result)
    np.testing.assert_array_equal(kernel(X), X + table)

    fates = {c["params"]["how"]: f"{c['status']}: {c['reason']}" for c in candidates("kernel")}
    expected = {
        "slow": "ok",
        "fast": "ok",
        "raises": "failed: ZeroDivisionError: division by zero",
        "wrong": "wrong: output 0 has 1.06",
        "narrow": "wrong: it returns",
        "hangs": "hung: it hung for 2 s while running",
        "sleeps": "hung: it hung for 1 s while being traced",
        "crashes": "crashed: it crashed (Aborted)",
        "prints": "failed: it has side effects",
        "excluded": "skipped: where= rules it out",
    }
    assert {how: fate[: len(expected[how])] for how, fate in fates.items()} == expected
    assert "how='raises': ZeroDivisionError" in run("inspect", "kernel", "--all").output


def test_an_interrupted_search_resumes():
    traced = []

    @autotune.tunable(n=range(1, 9))
    def kernel(x, *, n):
        traced.append(n)
        if n > 1:
            raise ValueError("no")
        return x

    def interrupt(progress):
        if len(set(traced)) > 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        compiling.tune_call(tuning.Request("kernel", settings.current(), progress=interrupt), kernel, [X], {})
    before = set(traced)
    traced.clear()
    result = autotune.compile(kernel, X, budget=5)
    assert len(before - set(traced)) >= 3
    assert sorted(c["params"]["n"] for c in candidates("kernel") if c["status"] == "failed") == [*range(2, 9)]
    assert os.listdir(result.generation.parent) == [result.generation.name]


def test_a_default_that_a_numpy_reference_refutes_is_an_error():
    @autotune.tunable(block=[8, 16], reference=lambda x: np.cumsum(np.asarray(x, np.float64)))
    def kernel(x, *, block):
        return x.reshape(-1, block).cumsum(1).ravel()

    with pytest.raises(autotune.AutotuneError, match=r"block=8, is wrong: .* where the reference has"):
        autotune.compile(kernel, "f32[64]")
    misshapen = autotune.tunable(block=[8], reference=jnp.sum)(kernel.__wrapped__)
    with pytest.raises(autotune.AutotuneError, match=r"reference returns f32\[\], but the default f32\[64\]"):
        autotune.compile(misshapen, "f32[64]")


@pytest.mark.parametrize(
    ("rtol", "atol", "passes", "fails"),
    [(None, None, 1e-6, 1e-3), (1e-2, None, 1e-2, 0.1), (0, 0.5, 0.4, 0.6), (0, 0, 0, 3e-7)],
)
def test_tolerances(rtol, atol, passes, fails):
    menu = Menu(default="", configs=[], has_reference=False, rtol=rtol, atol=atol)
    standard = Standard(Reference(lambda arrays: arrays, [X], [X]), menu)
    standard.verify([X + passes])
    with pytest.raises(Wrong, match="where the default has"):
        standard.verify([X + fails])


def test_the_pallas_example_from_the_command_line():
    target = f"{EXAMPLES}/pallas_norm.py:rms_norm"
    [result] = run_json("compile", target, "--arg", "f32[32,128]", "--arg", "f32[128]", "--budget", 3)[
        "results"
    ]
    assert (result["source"], result["candidates_measured"]) == ("measured", 3)
    kernel = runpy.run_path(EXAMPLES / "pallas_norm.py")["rms_norm"]
    assert kernel.best(jnp.ones((32, 128)), jnp.ones(128)) == result["solutions"][0]["params"]


def test_the_attention_example_agrees_with_plain_attention():
    example = runpy.run_path(EXAMPLES / "attention.py")
    q, k, v = np.random.default_rng(0).standard_normal((3, 64, 8), np.float32)
    blockwise = example["attention"](q, k, v, rows=16, columns=8)
    np.testing.assert_allclose(blockwise, jax.jit(example["plain_attention"])(q, k, v), atol=1e-5)
