import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from serving import assert_same, density, points, run

import autotune
from autotune.core.compiler import Compiler
from autotune.core.engine.background import worker
from autotune.core.runtime import devices
from autotune.manifests.schema import Hardware

X, Y = points(256), points(200)


@pytest.fixture(autouse=True)
def plain_config():
    yield
    autotune.config.reset()


@pytest.fixture
def held_worker():
    """Keeps background compiles pending until it is called."""
    gate = threading.Event()
    worker.submit(gate.wait)

    def release():
        gate.set()
        worker.wait()

    yield release
    release()


def test_lazy_compiles_the_first_execution_and_second_requests():
    f = autotune.jit(density)
    assert f.explain(X).source == "modeled"
    assert_same(run(f, X), density(X))
    assert "second request" in f.explain(Y).reason
    run(f, Y, generated=False)
    assert f.explain(Y).source == "modeled"
    assert_same(run(f, Y), density(Y))
    stats = f.stats()
    assert (stats.executions, stats.compiles) == (3, 2) and stats.compile_time > 0


@pytest.mark.parametrize("way", ["strict", "keyword", "config", "environment"])
def test_ways_to_compile_at_once(way, monkeypatch):
    keywords = {"strict": {"mode": "strict"}, "keyword": {"always_compile_on_cache_miss": True}}
    f = autotune.jit(density, **keywords.get(way, {}))
    if way == "config":
        autotune.config.always_compile_on_cache_miss = True
    if way == "environment":
        monkeypatch.setenv("AUTOTUNE_ALWAYS_COMPILE_ON_CACHE_MISS", "1")
    run(f, X), run(f, Y)
    assert f.stats().compiles == 2


def test_the_config_reaches_a_function_in_use():
    f = autotune.jit(density)
    run(f, X)
    autotune.config.topn = 2
    run(f, X)
    assert f.stats().compiles == 1
    autotune.config.mode = "off"
    run(f, X, generated=False)
    run(jax.jit(f), X, generated=False)
    assert (f.explain(X).source, f.explain(X).reason) == ("default", "the mode is off")


def test_megamorphism_outlasts_550_executions(caplog):
    caplog.set_level(logging.INFO, "autotune")
    f = autotune.jit(density)
    run(f, X)
    for count in range(1, 11):
        assert not f.stats().megamorphic
        f(X[:count]), f(X[:count])
    for _ in range(600):
        f(X[:1])
    run(f, Y, generated=False), run(f, Y, generated=False)
    run(f, X)
    assert (f.stats().megamorphic, f.stats().compiles) == (True, 11)
    assert "megamorphic" in f.explain(Y).reason
    assert sum("density is megamorphic" in message for message in caplog.messages) == 1
    assert "density(f32[256,3]): modeled, because the cost model predicts a gain" in caplog.messages
    autotune.config.always_compile_on_cache_miss = True
    run(f, Y)


def test_async_never_waits_and_keeps_the_callers_settings(held_worker):
    f = autotune.jit(density, mode="async")
    compiled = []

    def note(event, seconds, **_):
        compiled.extend([threading.current_thread().name] * event.endswith("backend_compile_duration"))

    with jax.enable_x64():
        x = X.astype(jnp.float64)
        expected = run(f, x, generated=False)
        assert "background" in f.explain(x).reason
        jax.monitoring.register_event_duration_secs_listener(note)
        held_worker()
        result = run(f, x)
        jax.monitoring.unregister_event_duration_listener(note)
        assert_same(result, expected)
    assert compiled == ["autotune-compile"]


def test_async_stops_at_ten_pending(held_worker):
    f = autotune.jit(density, mode="async")
    for count in range(1, 10):
        f(X[:count])
    run(f, X, generated=False)
    assert worker.pending == 10 and "pending" in f.explain(X).reason
    held_worker()
    f(X).block_until_ready()
    worker.wait()
    run(f, X)


def test_eviction_by_entries_drops_the_least_recently_used():
    traced = []
    f = autotune.jit(lambda x: traced.append(len(x)) or x + 1, cache_entries=2, mode="off")
    for count in (1, 2, 1, 3, 1, 2):
        f(X[:count])
    assert traced == [1, 2, 3, 2] and f.stats().evictions == 2


def test_eviction_by_bytes_counts_captured_arrays_and_frees_executables():
    table = jnp.ones(4 << 20, jnp.uint8)
    f = autotune.jit(lambda i: table[i], cache_bytes="12MiB", mode="off")
    indices = [jnp.arange(count) for count in range(1, 7)]
    f(indices[0])
    client = jax.devices()[0].client
    before = len(client.live_executables())
    for index in indices[1:]:
        f(index)
    assert f.stats().evictions == 4
    assert len(client.live_executables()) <= before + 1


@pytest.mark.parametrize("step", ["__init__", "modeled", "build"])
def test_a_failure_of_ours_runs_the_default_warns_once_and_is_not_retried(step, monkeypatch):
    attempts = []
    monkeypatch.setattr(Compiler, step, lambda *args: attempts.append(1) or 1 / 0)
    f = autotune.jit(density, mode="strict")
    with pytest.warns(autotune.AutotuneWarning, match="ZeroDivisionError") as caught:
        results = [run(f, x, generated=False) for x in (X, X, Y)]
        autotune.config.topn = 2
        run(f, X, generated=False)
        run(jax.jit(f), X, generated=False)
    assert (len(caught), len(attempts)) == (1, 3)
    assert "ZeroDivisionError" in f.explain(X).reason
    assert_same(results[0], density(X))


@pytest.mark.parametrize("outer", [lambda f: f, jax.jit], ids=["called", "under an outer jit"])
def test_a_program_that_xla_refuses_runs_the_default(monkeypatch, outer):
    def unknown_target(self, program, x):
        return [jax.ffi.ffi_call("unregistered", jax.ShapeDtypeStruct((256,), x.dtype))(x)]

    monkeypatch.setattr("autotune.core.runtime.capture.Capture.call", unknown_target)
    with pytest.warns(autotune.AutotuneWarning, match="unregistered"):
        assert_same(outer(autotune.jit(density))(X), density(X))


def test_what_cannot_be_exported_says_why():
    f = autotune.jit(lambda x: jax.debug.callback(len, x) or density(x), on_miss="error")
    run(f, X, generated=False)
    assert f.explain(X).source == "default" and "side effects" in f.explain(X).reason
    assert f.stats().compiles == 0


def test_another_backend_runs_the_default(monkeypatch):
    monkeypatch.setattr(devices, "hardware", lambda: Hardware(platform="tpu", isa="TPU v5", cores=1))
    f = autotune.jit(density)
    run(f, X, generated=False)
    assert "tpu" in f.explain(X).reason
    assert "custom_call" not in f.trace(X).lower(lowering_platforms=("tpu",)).as_text()


def test_threads_share_one_compile_per_signature():
    f = autotune.jit(density, mode="strict")
    inputs = [X, Y] * 100
    with ThreadPoolExecutor(8) as pool:
        results = run(lambda: list(pool.map(f, inputs)))
    assert_same(results, [density(X), density(Y)] * 100)
    assert (f.stats().executions, f.stats().compiles) == (200, 2)
