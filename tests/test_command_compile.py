"""`autotune compile`, from the command line to a served kernel."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import run, run_json
from stores import rewrite

import autotune
from autotune import rankings
from autotune.core.runtime.launch import launches
from autotune.loading import Loader
from autotune.manifests import staging
from autotune.runner import proxy
from autotune.runner.records import Outcome, Ranked

MODEL = """
import jax, jax.numpy as jnp

print("noise from the user's module")

def density(x, scale=1.0):
    return jnp.exp(-scale * jnp.square(x[:, None] - x).sum(-1)).sum(1)

def ordered(x):
    return jnp.sort(density(x))

def chatty(x):
    jax.debug.print("{}", x)
    return x

def broken(x):
    return x @ x

def noisy(key, x):
    return x + jax.random.normal(key, x.shape)

def one():
    return (jnp.ones((8, 3)),), {"scale": 2.0}

def two():
    return [((jnp.ones((n, 3)),), {}) for n in (8, 16)]

def bare():
    return jnp.ones((8, 3)), jnp.ones(3)
"""
DENSITY = ["compile", "model.py:density", "--arg", "f32[512,3]"]
MODELED = [*DENSITY, "--no-pgo"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "model.py").write_text(MODEL)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("model", "package", "package.layers", "package.main", "script"):
        sys.modules.pop(name, None)


def results(*words, status=0):
    return run_json(*words, status=status)["results"]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_measure_store_reuse_transfer_and_serve(tmp_path, monkeypatch):
    (result,) = results(*DENSITY, "--budget", "1", "--require-measured")
    assert (result["name"], result["source"], result["fallback_reason"]) == ("density", "measured", None)
    assert result["candidates_measured"] > 1
    best, *others = result["solutions"]
    assert best["speedup"] > 1 and best["groups"][0]["tiling"]
    assert [solution["is_default"] for solution in others].count(True) == 1
    assert sorted(os.listdir(result["generation"])) == ["kernel.bin", "manifest.json", "runner.py"]
    assert run_json("verify")["ok"]
    assert best["groups"][0]["description"] in run("inspect", "density", "--all").stdout

    asked = []
    monkeypatch.setattr(proxy, "measure", lambda *args: asked.append(args) or Outcome(fallback_reason="no"))
    (again,) = results(*DENSITY)
    assert again == result | {"reused": True, "candidates_measured": 0, "elapsed_s": 0}

    # After an upgrade the code is rebuilt, from the same ranking.
    rewrite(Path(result["generation"]), code_version="older")
    (rebuilt,) = results(*DENSITY)
    assert rebuilt["generation"].endswith(".pgo.2") and rebuilt["solutions"] == result["solutions"]
    assert not asked

    # Another shape's search starts from this one's winners, and --force measures again.
    results("compile", "model.py:density", "--arg", "f32[600,3]")
    assert [best["groups"][0]["tiling"]] in asked[0][6]
    results(*DENSITY, "--force")
    assert len(asked) == 2

    monkeypatch.setenv("AUTOTUNE_STORE", str((tmp_path / "store").rename(tmp_path / "moved")))
    function, x = (
        Loader().function("model.py:density", tmp_path),
        np.random.default_rng(0).random((512, 3), "f"),
    )
    tuned, before = autotune.jit(function), launches()
    np.testing.assert_allclose(tuned(x), function(x), rtol=1e-5)
    assert tuned.explain(x).source == "measured" and launches() > before


def test_no_pgo_starts_no_runner_and_prints_a_table(monkeypatch):
    monkeypatch.delattr(proxy, "measure")
    done = run("compile", "model.py:ordered", "--arg", "f32[512,3]", "--no-pgo")
    assert done.stdout.startswith("ordered(f32[512,3])\n")
    for words in ("predicted", "default (XLA)", "Left with XLA: sort", "Ranked by the cost model"):
        assert words in done.stdout
    assert done.stderr == "noise from the user's module\n"


def test_a_default_ahead_of_a_faster_solution_is_explained():
    small = run("compile", "model.py:density", "--arg", "f32[2,3]", "--no-pgo").stdout
    assert "The default stays first" in small
    assert "The default stays first" not in run(*MODELED).stdout


def test_a_result_that_asked_for_real_inputs_is_measured_again(monkeypatch):
    default = Ranked(config=[None], is_default=True, time_us=1, spread_us=0, speedup=1)
    for notes, reused in ((["give real inputs"], False), ([], False), ([], True)):
        outcome = Outcome(solutions=[default], notes=notes)
        monkeypatch.setattr(proxy, "measure", lambda *_, outcome=outcome: outcome)
        assert results(*DENSITY)[0]["reused"] == reused


@pytest.mark.parametrize("stage", ["graph", "groups", "loops", "llvm", "asm"])
def test_show(stage):
    run(*MODELED, "--topn", "1")
    text = run_json("inspect", "density", "--show", stage)["text"]
    assert {"llvm": "define", "asm": "ret"}.get(stage, "exp") in text
    assert "no solution 9" in run("inspect", "density", "--show", stage, "--solution", "9", status=2).stderr


def test_a_failing_runner_gives_the_modeled_top_n(monkeypatch):
    monkeypatch.setattr(proxy, "script", lambda: b"raise SystemExit(3)")
    assert "warning: density: ranked by the cost model, because measuring failed" in run(*DENSITY).stderr
    (result,) = results(*DENSITY, "--require-measured", status=1)
    assert (result["source"], result["reused"], len(result["solutions"])) == ("modeled", False, 3)
    assert "status 3" in result["fallback_reason"]


def test_a_bug_of_ours_fails_only_its_own_shape(monkeypatch):
    real = rankings.modeled
    monkeypatch.setattr(rankings, "modeled", lambda c, *rest: real(c, *rest) if 9 in c.extents else 1 / 0)
    document = run_json("compile", "model.py:density", "--arg=f32[B,3]", "--dim=B=8,9", "--no-pgo", status=1)
    assert "a bug in autotune" in document["failures"][0]["error"]
    assert [result["signature"] for result in document["results"]] == ["f32[9,3]"]


def test_a_full_disk_still_prints_the_ranking(monkeypatch, tmp_path):
    def full(path, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(staging, "_write", full)
    done = run(*MODELED)
    assert "default (XLA)" in done.stdout and "Not stored." in done.stdout
    assert "the result was not saved" in done.stderr and "No space left" in done.stderr
    assert not os.listdir(tmp_path / "store")


def test_check_writes_nothing_and_names_the_key_field(tmp_path):
    assert "nothing is stored" in run(*DENSITY, "--check", status=1).stderr
    assert not (tmp_path / "store").exists()
    run(*MODELED)
    before = listing(tmp_path)
    assert run(*DENSITY, "--check").stdout == "ok density(f32[512,3]): modeled\n"
    run(*DENSITY, "--check", "--require-measured", status=1)
    assert "max_cores: tuned for None, now 1" in run(*DENSITY, "--check", "--max-cores", "1", status=1).stderr
    assert listing(tmp_path) == before
    (tmp_path / "model.py").write_text(MODEL.replace("jnp.exp", "jnp.sin"))
    assert "the function has changed" in run_json(*DENSITY, "--check", status=1)["failures"][0]["error"]


@pytest.mark.parametrize(
    ("words", "signatures"),
    [
        ("model.py:density --arg f32[B,3] --dim B=8,16", ["f32[8,3]", "f32[16,3]"]),
        ("model:density --arg x.npy --arg scale=0.5", ["f32[8,3], f32[]"]),
        ("model.py:density --arg f64[8,3] --x64", ["f64[8,3]"]),
        ("model.py:density --inputs model.py:one", ["f32[8,3], f32[]"]),
        ("model:density --inputs model:two", ["f32[8,3]", "f32[16,3]"]),
        ("model.py:noisy --arg key[] --arg f32[8]", ["key<fry>[], f32[8]"]),
    ],
)
def test_ways_to_give_arguments(words, signatures):
    np.save("x.npy", np.ones((8, 3), ">f4"))
    assert [r["signature"] for r in results("compile", *words.split(), "--no-pgo", "--topn", 1)] == signatures


def test_a_file_in_a_package_can_import_its_neighbours(tmp_path):
    (package := tmp_path / "source é" / "package").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "layers.py").write_text("def double(x): return 2 * x")
    (package / "main.py").write_text("\ufefffrom .layers import double\r\n", encoding="utf-8")
    assert (
        results("compile", f"{package}/main.py:double", "--arg", "f32[8]", "--no-pgo")[0]["name"] == "double"
    )


def test_configured_targets_go_on_past_a_failing_one(tmp_path, monkeypatch):
    (tmp_path / "autotune.toml").write_text("""
        pgo = false
        targets.gone = { function = "gone.py:f" }
        targets.small = { function = "model.py:density", args = ["f32[B,3]"], dims = { B = [8, 9] }, topn=1 }
    """)
    (tmp_path / "sub").mkdir()
    monkeypatch.chdir(tmp_path / "sub")
    document = run_json("compile", status=1)
    assert [(r["name"], len(r["solutions"])) for r in document["results"]] == [("small", 1), ("small", 1)]
    assert [failure["name"] for failure in document["failures"]] == ["gone"]
    assert [r["signature"] for r in results("compile", "small", "--dim", "B=10")] == ["f32[10,3]"]
    assert "Did you mean 'small'" in run("compile", "smal", status=2).stderr


def test_the_profile_is_tuned_hottest_first_without_the_code(tmp_path):
    script = "import autotune, model, numpy as np\nf = autotune.jit(model.density)\n"
    script += "for n in (8, 16, 16): f(np.ones((n, 3), 'f'))"
    run("record", "--", sys.executable, "-c", script)
    (tmp_path / "model.py").rename(tmp_path / "later.py")
    assert [r["signature"] for r in results("compile", "--no-pgo")] == ["f32[16,3]", "f32[8,3]"]
    (tmp_path / "later.py").rename(tmp_path / "model.py")
    run("compile", "model.py:density", "--arg", "f32[16,3]", "--check")


def test_what_cannot_be_exported_keeps_the_default():
    (result,) = results("compile", "model.py:chatty", "--arg", "f32[8]")
    assert "side effects" in result["fallback_reason"] and result["generation"] is None
    assert [solution["is_default"] for solution in result["solutions"]] == [True]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 2, "autotune compile model.py:forward --arg"),
        ("model.py", 2, "Name a function like model.py:forward"),
        ("model.py:", 2, "names no function"),
        ("modle.py:density", 2, "Did you mean 'model.py'"),
        ("modle:density", 2, "Did you mean 'model'"),
        ("model.py:densty", 2, "Did you mean 'density'"),
        ("model.py:jnp.pi", 2, "not a function"),
        ("model.py:density", 2, "missing a required argument: 'x'"),
        ("model.py:density --arg f32[B,3]", 2, "add --dim B="),
        ("model.py:density --arg f64[8,3]", 2, "add --x64"),
        ("model.py:density --arg missing.npy", 2, "No such file"),
        ("model.py:density --arg x=1 --arg x=2", 2, "given twice"),
        ("model.py:density --inputs model.py:bare", 2, "should return (args, kwargs)"),
        ("model.py:density --topn 0", 2, "topn should be greater than or equal to 1"),
        ("model.py:density --budget soon", 2, "not a duration"),
        ("--arg f32[8]", 2, "exactly one target"),
        ("--check --force", 2, "cannot go with"),
        ("model.py:broken --arg f32[2,3]", 1, "model.py:17: dot_general"),
        ("script.py:f", 1, "__main__"),
    ],
)
def test_mistakes(tmp_path, words, status, message):
    (tmp_path / "script.py").write_text("raise SystemExit")
    assert message in run("compile", *words.split(), status=status).stderr
    assert not (tmp_path / "store").exists()
