"""Declaring and serving tunables. Rankings are put in the store by a stand-in for the runner."""

import dataclasses
import enum
import functools
import json
import pickle
import runpy
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from commands import run, run_json

import autotune
from autotune.core.tunable.call import Call
from autotune.core.tunable.deadline import Overdue, deadline
from autotune.core.tunable.variant import Variant
from autotune.manifests.errors import UsageError
from autotune.runner import proxy
from autotune.runner.records import Menu, Outcome, Ranked, Trial

X = jnp.ones(8)


@pytest.fixture(autouse=True)
def last_wins(monkeypatch):
    """Every configuration is exported, none is run, and the last one wins. Gives the names measured."""
    measured = []

    def pretend(store, manifest, kernel, job, arrays, progress, answer=None):
        measured.append(manifest.name)
        if answer is None:
            return Outcome(solutions=[Ranked(is_default=True, time_us=1, spread_us=0, speedup=1, config=[])])
        menu = Menu.model_validate_json(answer(Menu.NAME))
        configs = [json.loads(config) for config in menu.configs if answer(config)]
        best = Ranked(is_default=False, time_us=1, spread_us=0, speedup=2, config=configs[-1])
        tried = [Trial(scope="c", config=config, description="", time_us=1) for config in configs]
        return Outcome(solutions=[best], candidates=tried)

    monkeypatch.setattr(proxy, "run", pretend)
    yield measured
    autotune.config.reset()


def telling(**options):
    """A kernel whose result tells which configuration ran."""

    @autotune.tunable(**{"block": [1, 2, 4], "default": {"block": 2}} | options)
    def kernel(x, *, block):
        return x * block

    return kernel


@autotune.tunable(block=[1, 2])
def at_module_level(x, *, block):
    return x * block


def test_the_winner_serves_its_exact_signature_and_the_default_all_others():
    kernel = telling()
    assert (kernel(X)[0], kernel.best(X)) == (2, {"block": 2})
    result = autotune.compile(kernel, X)
    assert (result.name, result.solutions[0].params) == ("kernel", {"block": 4})
    assert kernel(X)[0] == kernel(x=X)[0] == kernel(np.ones(8, np.float32))[0] == telling()(X)[0] == 4
    assert kernel.best(jax.ShapeDtypeStruct((8,), jnp.float32)) == {"block": 4}
    assert kernel(jnp.ones(9))[0] == kernel(X.astype(jnp.bfloat16))[0] == 2
    assert (kernel(X, block=1)[0], kernel(X, block=7)[0]) == (1, 7)


def test_the_winner_is_served_under_every_transformation():
    kernel = telling()
    autotune.compile(kernel, X)
    mesh, whole = jax.sharding.Mesh(jax.devices()[:1], "i"), jax.sharding.PartitionSpec("i")
    for transform in (
        jax.jit,
        autotune.jit,
        lambda f: jax.shard_map(f, mesh=mesh, in_specs=whole, out_specs=whole),
    ):
        assert transform(telling())(X)[0] == 4
    assert jax.grad(lambda x: telling()(x).sum())(X)[0] == 4
    assert jax.vmap(telling())(jnp.ones((3, 8)))[0, 0] == 4
    assert jax.lax.scan(lambda x, _: (telling()(x), None), X, length=2)[0][0] == 16
    assert jax.jit(lambda x: kernel(x, block=1))(X)[0] == 1


def test_compiling_a_caller_finds_its_tunables_behind_cached_traces(last_wins):
    kernel = telling()
    layer = jax.jit(lambda x: kernel(kernel(x)))

    @autotune.jit
    def model(x):
        return layer(x)[:4] + kernel(x[:4]) + kernel(x[:2], block=1).sum()

    assert model(X)[0] == 4 + 2 + 2
    result = autotune.compile(model, X, pgo=True)
    assert [(r.name, r.signature) for r in result.tunables] == [("kernel", "f32[8]"), ("kernel", "f32[4]")]
    assert last_wins == ["kernel", "kernel", "model"]
    assert (layer(X)[0], model(X)[0]) == (16, 16 + 4 + 2)
    assert model.explain(X).source == "measured"
    assert all(r.reused for r in autotune.compile(model, X, check=True).tunables)


def test_a_tunable_inside_another_is_tuned_first_in_the_store_that_was_named(tmp_path, last_wins):
    inner = telling()
    outer = autotune.tunable(shift=[0, 1])(lambda x, shift: inner(x) + shift)
    autotune.compile(outer, X, store=tmp_path / "other", name="outer")
    assert (last_wins, outer(X)[0]) == (["kernel", "outer"], 2)
    autotune.config.store = tmp_path / "other"
    assert outer(X)[0] == 5


def test_modes():
    kernel = telling()
    autotune.config.on_miss = "error"
    with pytest.raises(autotune.AutotuneError, match=r"kernel\(f32\[8\]\) is not tuned.*nothing is stored"):
        kernel(X)
    assert kernel(X, block=1)[0] == 1
    autotune.compile(lambda x: kernel(x), X)
    assert kernel(X)[0] == 4
    autotune.config.mode = "off"
    assert kernel(X)[0] == 2


def test_without_measuring_the_default_stays_and_nothing_is_stored():
    with pytest.warns(autotune.AutotuneWarning, match="no cost model"):
        result = autotune.compile(telling(), X, pgo=False)
    assert (result.source, result.generation, result.solutions[0].params) == ("modeled", None, {"block": 2})

    noisy = autotune.tunable(n=[1, 2])(lambda x, n: jax.debug.callback(id, x) or x * n)
    with pytest.warns(autotune.AutotuneWarning, match="side effects"):
        assert autotune.compile(noisy, X).solutions[0].is_default
    assert noisy(X)[0] == 1


def test_executables_are_bounded_by_the_engines_cache():
    autotune.config.cache_entries = 2
    kernel = telling()
    for size in range(1, 5):
        kernel.best(jnp.ones(size))
    assert len(kernel._server._entries) == 2


def test_arrays_and_floats_are_traced_and_the_rest_is_static():
    @autotune.tunable(block=[1, 2], static_argnames="eps")
    def kernel(batch, scale, block, eps=0.0, *, negate=False, how=jnp.sum):
        assert isinstance(eps, float) and isinstance(scale, jax.Array)
        noise = 0 * jax.random.normal(batch["key"])
        return how(batch["x"]) * scale * (-block if negate else block) + eps + noise

    batch = {"x": X, "key": jax.random.key(0)}
    result = autotune.compile(kernel, batch, 1.0, eps=0.5, negate=True)
    assert result.signature == "key<fry>[], f32[8], f32[], 0.5, True"
    assert kernel(batch, 3.0, eps=0.5, negate=True) == -47.5
    assert (kernel(batch, 3.0, eps=0.5), kernel(batch, 3.0, how=jnp.max)) == (24.5, 3)
    with pytest.raises(UsageError, match="unhashable"):
        kernel(batch, 1.0, how=set())


def test_methods_partials_and_pickles():
    @dataclasses.dataclass(frozen=True)
    class Layer:
        gain: int

        @autotune.tunable(block=[1, 2])
        def apply(self, x, *, block):
            return x * block * self.gain

    autotune.compile(Layer(3).apply, X)
    assert (Layer(3).apply(X)[0], Layer(5).apply(X)[0]) == (6, 5)
    jitted = jax.jit(lambda x, gain, block: x * gain * block, static_argnames="block")
    assert autotune.tunable(block=[1, 2])(functools.partial(jitted, gain=3))(X)[0] == 3
    assert pickle.loads(pickle.dumps(at_module_level)) is at_module_level


def test_values_that_json_lacks_come_back_as_themselves():
    order = enum.Enum("Order", "ROWS COLUMNS")

    def declare():
        configs = [{"tile": (1, 2)}, {"tile": (3, 4), "order": order.COLUMNS}]

        @autotune.tunable(configs=configs, dtype=[jnp.float16, jnp.float32], act=[lambda x: x, lambda x: -x])
        def kernel(x, *, tile, dtype, act, order=order.ROWS):
            return act(x.astype(dtype) * tile[1]).astype(x.dtype)

        return kernel

    params = autotune.compile(declare(), X).solutions[0].params
    assert params == {"tile": [3, 4], "order": "Order.COLUMNS", "dtype": "float32", "act": "<lambda> #2"}
    best = declare().best(X)
    assert (best["tile"], best["order"], best["dtype"], declare()(X)[0]) == (
        (3, 4),
        order.COLUMNS,
        jnp.float32,
        -4,
    )
    assert declare()(X, tile=[0, 5])[0] == 5


@pytest.mark.parametrize(
    "where",
    [
        lambda x, block: len(x) % block == 0,
        lambda block, x: x.shape[0] % block == 0,
        lambda a, *, block: a.size % block == 0,
        lambda *args, **params: args[0].size % params["block"] == 0,
        [lambda block: block != 4, lambda x: x.dtype == jnp.float32],
    ],
)
def test_constraints_take_what_they_name(where):
    kernel = telling(where=where, default={"block": 4})
    assert kernel.best(jnp.ones(6)) == {"block": 2}


def test_defaults():
    assert telling(default=None).best(X) == {"block": 1}
    assert telling(default=lambda x: {"block": len(x)}).best(X) == {"block": 8}
    assert autotune.tunable(a=[1, 2], b=[3, 4])(lambda x, a, b=4: x).best(X, a=9) == {"a": 9, "b": 4}
    with pytest.raises(UsageError, match=r"allows no configuration for \(f32\[8\]\)"):
        telling(where=lambda: False)(X)
    with pytest.raises(UsageError, match="should be a dictionary"):
        telling(default=lambda: 4)(X)
    with pytest.raises(UsageError, match="leave it out"):
        autotune.compile(telling(), X, block=4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to tune"),
        ({"block": 64}, "takes a list"),
        ({"block": "64"}, "takes a list"),
        ({"block": []}, "is empty"),
        ({"blok": [1]}, "Did you mean 'block'"),
        ({"block": range(10**12)}, "over the limit"),
        ({"block": [1], "default": {"blok": 1}}, "Did you mean 'block'"),
        ({"block": [1], "configs": [{"block": 2}]}, "keep one"),
        ({"configs": [{"block": 2}, {}]}, "lacks 'block'"),
        ({"configs": [2]}, "list of dictionaries"),
        ({"block": [1], "where": "block < 2"}, "takes a function"),
        ({"block": [1], "reference": X}, "takes a function"),
        ({"block": [1], "rtol": -1}, "from 0 up"),
        ({"block": [1], "static_argnames": "y"}, "no parameter 'y'"),
    ],
)
def test_a_wrong_declaration_says_what_to_write(options, message):
    with pytest.raises(UsageError, match=message):
        autotune.tunable(**options)(lambda x, *, block: x)


SOURCE = """
import autotune

@autotune.tunable(block=[1, 2, 4], where=lambda block: block < 9)
def kernel(x, *, block):
    return {1: x + 1, 2: x + 2, 4: x + 4}[block]
"""


@pytest.mark.parametrize(
    ("old", "new", "served", "reused"),
    [
        ("import", "# Moved.\n\nimport", True, True),
        ("x", "renamed", True, True),
        ("x + 1", "x - 1", False, False),
        ("x + 4", "x - 4", False, False),
        ("x + 2", "x - 2", True, False),
        ("[1, 2, 4]", "[1, 4]", False, False),
        ("< 9", "< 3", False, False),
        ("where", "reference=abs, where", True, False),
    ],
)
def test_edits_make_a_result_stale_and_moves_do_not(tmp_path, old, new, served, reused):
    (tmp_path / "before.py").write_text(SOURCE)
    (tmp_path / "after.py").write_text(SOURCE.replace(old, new))
    before, after = (runpy.run_path(tmp_path / name)["kernel"] for name in ("before.py", "after.py"))
    autotune.compile(before, X)
    assert after.best(X) == {"block": 4 if served else 1}
    run("compile", f"{tmp_path}/after.py:kernel", "--arg", "f32[8]", "--check", status=int(not served))
    assert autotune.compile(after, X).reused == reused


def test_closed_over_arrays_keep_their_result_and_stay_out_of_the_store():
    def declare(weights):
        return autotune.tunable(block=[1, 2])(
            lambda x, block: x * weights * np.ones(block).sum(keepdims=True)
        )

    secret = np.full(8, 1.2345, np.float32)
    stored = autotune.compile(declare(secret), X).generation
    assert secret[:2].tobytes() not in (stored / "kernel.bin").read_bytes()
    assert declare(3 * X)(X)[0] == 6


def test_a_pallas_kernel_is_known_by_what_it_computes_not_by_its_payload(tmp_path):
    source = (Path(__file__).parents[1] / "examples/pallas_norm.py").read_text()
    source = source.replace('jax.default_backend() == "cpu"', "False")
    types = jax.ShapeDtypeStruct((16, 128), jnp.float32), jax.ShapeDtypeStruct((128,), jnp.float32)

    def load(name, text):
        (tmp_path / name).write_text(text)
        return Call.of(types, {}).flat(runpy.run_path(tmp_path / name)["rms_norm"].__wrapped__, {"rows": 8})

    first, moved = load("a.py", source), load("b.py", "\n\n" + source.replace("x_ref", "rows_ref"))
    edited = (
        load("c.py", source.replace("1e-5)", "1e-4)")),
        load("d.py", source.replace("(i, 0)", "(1 - i, 0)")),
    )
    digests = [Variant(function, types).digest for function in (first, moved, *edited)]
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_the_command_lists_a_callers_tunables_with_their_params(tmp_path):
    (tmp_path / "model.py").write_text(SOURCE + "\ndef caller(x):\n    return kernel(x)\n")
    results = run_json("compile", f"{tmp_path}/model.py:caller", "--arg", "f32[B]", "--dim", "B=2,3")[
        "results"
    ]
    assert [(r["name"], r["solutions"][0]["params"]) for r in results] == 2 * [
        ("kernel", {"block": 4}),
        ("caller", None),
    ]
    assert "is a tunable" in run("inspect", "kernel", "--show", "loops", status=2).output
    run("verify")


def test_a_deadline_ends_python_code_on_any_thread():
    ended = []

    def spin():
        with pytest.raises(Overdue), deadline(0.01):
            while True:
                pass
        ended.append(True)

    thread = threading.Thread(target=spin)
    thread.start()
    spin()
    thread.join()
    assert ended == [True, True]
