"""`autotune.compile`, and the examples."""

import functools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run_json

import autotune
from autotune.core.runtime.launch import launches
from autotune.manifests import retention
from autotune.manifests.store import Store
from autotune.runner import proxy
from autotune.runner.records import Outcome

X = np.random.default_rng(0).random((256, 3), np.float32)
modeled = functools.partial(autotune.compile, pgo=False, topn=2)


def density(x, power=2, seed=1.0):
    return jnp.exp(-seed * ((x[:, None] - x) ** power).sum(-1)).sum(1)


def test_a_wrapper_in_use_takes_up_the_new_result(tmp_path):
    tuned = autotune.jit(density, on_miss="default", store=tmp_path / "own", max_cores=1)
    tuned(X)
    assert tuned.explain(X).source == "default"
    result = modeled(tuned, X)
    assert result.generation.parent == tmp_path / "own"
    assert repr(result).startswith("density(f32[256,3]), modeled\n  1.")
    before = launches()
    np.testing.assert_allclose(tuned(X), density(X), rtol=1e-5)
    assert launches() > before


def test_arrays_structs_and_text_name_one_key():
    paths = {
        modeled(density, x).generation for x in (X, jax.ShapeDtypeStruct(X.shape, X.dtype), "f32[256,3]")
    }
    assert len(paths) == 1


def test_dims_give_a_list():
    results = modeled(density, "f32[B,3]", dims={"B": [4, 8]})
    assert [result.signature for result in results] == ["f32[4,3]", "f32[8,3]"]


def test_keywords_go_to_jit_and_to_the_function():
    result = modeled(density, X, power=4, static_argnames="power", kwargs={"seed": 0.5}, seed=1)
    assert result.signature == "f32[256,3], f32[]"
    with pytest.raises(autotune.AutotuneError, match="Did you mean 'budget'"):
        modeled(density, X, budgte=1)


def test_a_larger_top_n_ranks_again_and_a_smaller_one_does_not():
    assert [modeled(density, X, topn=n).reused for n in (2, 3, 1)] == [False, False, True]


def test_the_user_s_errors_pass_through():
    with pytest.raises(TypeError, match="dot_general"):
        modeled(lambda x: x @ x, X)


def test_a_fallback_warns_and_can_be_made_an_error(monkeypatch):
    monkeypatch.setattr(proxy, "measure", lambda *_: Outcome(fallback_reason="the runner hung"))
    with pytest.warns(autotune.AutotuneWarning, match="the runner hung"):
        assert autotune.compile(density, X).fallback_reason == "the runner hung"
        with pytest.raises(autotune.AutotuneError, match="a measured result is required"):
            autotune.compile(density, X, require_measured=True)


def test_arrays_too_large_for_the_machine_are_not_measured(monkeypatch):
    monkeypatch.delattr(proxy, "measure")
    with pytest.warns(autotune.AutotuneWarning, match=r"take 8\.00 TiB"):
        assert autotune.compile(jnp.sin, f"f32[{2**20},{2**20}]", topn=1).source == "modeled"


def test_an_unwritable_store_is_measured_elsewhere(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    used = []
    monkeypatch.setattr(proxy, "measure", lambda store, *_: used.append(store.root) or Outcome())
    with pytest.warns(autotune.AutotuneWarning) as caught:
        assert autotune.compile(density, X, store=tmp_path / "file" / "store").generation is None
    assert "not saved" in str(caught[-1].message)
    assert tmp_path not in used[0].parents and not used[0].exists()


def test_no_argument_or_captured_value_reaches_the_store(tmp_path):
    secret = np.random.default_rng(1).random(256, np.float32)
    result = modeled(lambda x: density(x) * secret, X)
    stored = b"".join(file.read_bytes() for file in result.generation.iterdir())
    assert secret[:4].tobytes() not in stored and X[0].tobytes() not in stored
    assert len(retention.clean(Store(tmp_path / "store"), keep=0)) == 1


def test_bare_compile_in_the_checkout_tunes_the_examples(monkeypatch):
    monkeypatch.chdir(Path(__file__).parents[1])
    monkeypatch.setattr(sys, "path", list(sys.path))
    results = run_json("compile", "--topn", "2", "--no-pgo")["results"]
    del sys.modules["functions"]
    assert [result["name"] for result in results] == ["lennard_jones", "soft_nearest", "gated_norm"]
    assert not any(result["solutions"][0]["is_default"] for result in results)
