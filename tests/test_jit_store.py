import shutil

import jax
import jax.numpy as jnp
import pytest
from serving import assert_same, density, points, publish, run

import autotune
from autotune.core.engine import keys

X, Y = points(256), points(200)


def damage(generation):
    kernel = generation / "kernel.bin"
    kernel.write_bytes(kernel.read_bytes()[:-1] + b"?")


def test_a_stored_result_is_always_served_and_is_no_compile():
    publish(density, X)
    path = publish(density, Y)
    f = autotune.jit(density, mode="async", on_miss="error")
    assert_same([run(f, X), run(f, Y), run(jax.jit(f), X)], [density(X), density(Y), density(X)])
    explained = f.explain(Y)
    assert (explained.source, explained.generation, explained.miss) == ("measured", path, None)
    assert explained.groups[0].tiling and explained.groups[0].description in str(explained)
    assert (f.stats().compiles, f.stats().executions) == (0, 2)


def test_a_measured_win_of_the_default_overrules_the_model():
    f = autotune.jit(density)
    run(f, X)
    publish(density, X, default=True)
    run(f, X, generated=False)
    assert f.explain(X).source == "measured"


def test_compile_reaches_a_function_in_use():
    f = autotune.jit(density, on_miss="default")
    run(f, X, generated=False)
    result = autotune.compile(f, X, pgo=False)
    run(f, X)
    assert str(f.explain(X).generation) == str(result.generation)


def test_new_weights_and_a_moved_read_only_store_still_hit(tmp_path):
    def model(weights):
        return lambda x: density(x) * weights

    store = publish(model(jnp.zeros(256)), X).parent
    moved = shutil.move(store, tmp_path / "moved")
    for path in (moved, *moved.rglob("*")):
        path.chmod(0o555)
    listing = sorted(moved.rglob("*"))
    f = autotune.jit(model(X[:, 0]), store=moved, on_miss="error")
    assert_same(run(f, X), density(X) * X[:, 0])
    assert sorted(moved.rglob("*")) == listing


def test_a_damaged_generation_gives_way_to_the_previous_then_the_model():
    previous, current = publish(density, X), publish(density, X)
    for damaged, source, generation in ((current, "measured", previous), (previous, "modeled", None)):
        damage(damaged)
        f = autotune.jit(density)
        with pytest.warns(autotune.AutotuneWarning, match="SHA-256"):
            assert_same(run(f, X), density(X))
        explained = f.explain(X)
        assert (explained.source, explained.generation) == (source, generation)
    assert "SHA-256" in explained.miss


def test_an_unreadable_tiling_gives_way_to_the_model():
    publish(density, X, edit=lambda groups: [g.model_copy(update={"tiling": {"new": 1}}) for g in groups])
    f = autotune.jit(density)
    with pytest.warns(autotune.AutotuneWarning, match="Skipping"):
        run(f, X)
    assert f.explain(X).source == "modeled"


def test_stale_code_is_generated_again_from_the_ranking():
    publish(density, points(232), version="an earlier release")
    f = autotune.jit(density)
    assert_same(run(f, points(232)), density(points(232)))
    assert f.explain(points(232)).source == "measured" and "stale" in f.explain(points(232)).reason


def test_the_nearest_shape_is_transferred():
    near = publish(density, X)
    publish(density, points(2000))
    f = autotune.jit(density)
    assert_same(run(f, Y), density(Y))
    explained = f.explain(Y)
    assert (explained.source, explained.generation) == ("transferred", near)
    assert "signature" in explained.miss and f.stats().compiles == 1


def test_a_win_of_the_default_is_transferred_to_close_shapes_only():
    publish(density, points(100), default=True)
    f = autotune.jit(density, mode="strict")
    run(f, Y, generated=False), run(f, X)
    assert (f.explain(Y).source, f.explain(X).source) == ("transferred", "modeled")


def on_one_core(groups):
    return [group.model_copy(update={"tiling": group.tiling | {"cores": 1}}) for group in groups]


@pytest.mark.parametrize("cores, source", [(2, "transferred"), (8, "modeled")])
def test_a_close_shape_does_not_take_a_solution_that_leaves_most_cores_idle(monkeypatch, cores, source):
    monkeypatch.setattr(keys, "limits", lambda settings: keys.Limits(cores, settings.max_workspace))
    publish(density, points(1500), edit=on_one_core)
    assert autotune.jit(density).explain(points(2000)).source == source


def test_a_far_shape_takes_only_a_solution_that_suits_it(monkeypatch):
    monkeypatch.setattr(keys, "limits", lambda settings: keys.Limits(2, settings.max_workspace))
    f, far = autotune.jit(density), jax.ShapeDtypeStruct((4096, 3), X.dtype)
    publish(density, X, edit=on_one_core)
    assert (f.explain(Y).source, f.explain(far).source) == ("transferred", "modeled")
    publish(density, points(1500))
    assert f.explain(far).source == "transferred"


def test_other_hardware_is_transferred():
    publish(density, X, cores=999)
    f = autotune.jit(density, mode="async")
    assert_same(run(f, X), density(X))
    assert f.explain(X).source == "transferred" and "cores: tuned for 999" in f.explain(X).miss
    assert f.stats().compiles == 0


def test_on_miss_error_names_the_field():
    def edited(x):
        return density(x, 0.25)

    publish(density, X)
    edited.__name__ = "density"
    for f, field in (
        (autotune.jit(edited, on_miss="error"), "the function has changed"),
        (autotune.jit(density, on_miss="error", max_cores=1), "max_cores"),
    ):
        for call in (f, f, jax.jit(f)):
            with pytest.raises(autotune.AutotuneError, match=field):
                call(X)
        assert field in f.explain(X).miss
