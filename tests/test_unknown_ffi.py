"""With a JAX that cannot call our kernels, the default runs and one warning says so."""

import jax
import pytest
from serving import assert_same, density, points, run

import autotune
from autotune.core.engine import decisions, ffi
from autotune.core.runtime import launch

X = points()


@pytest.fixture
def header(tmp_path, monkeypatch):
    """Gives this process a jaxlib header of any version, and has it forget its verdict."""
    monkeypatch.setattr(ffi, "_verdict", [])
    monkeypatch.setattr(jax.ffi, "include_dir", lambda: str(tmp_path))
    decisions._warn_once.cache_clear()
    path = tmp_path / "xla/ffi/api/c_api.h"
    path.parent.mkdir(parents=True)
    return lambda *version: path.write_text(
        "#define XLA_FFI_API_MAJOR {}\n#define XLA_FFI_API_MINOR {}\n".format(*version)
    )


def refuse(*_, **__):
    raise jax.errors.JaxRuntimeError("INVALID_ARGUMENT: too old")


@pytest.mark.parametrize("cause", ["major version is 1", "too old", "unregistered"])
def test_the_default_runs_and_one_warning_says_so(header, monkeypatch, cause):
    header(1 if "major" in cause else 0, 99)
    if cause == "too old":
        monkeypatch.setattr(launch, "_objects", {})
        monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    elif cause == "unregistered":
        launch.load_launcher({})
        monkeypatch.setattr(launch, "TARGET", "unregistered")
    inner, f = autotune.jit(density), autotune.jit(density)
    assert f.explain(X).source == "default"
    with pytest.warns(autotune.AutotuneWarning, match=f"FFI of jaxlib.*{cause}") as caught:
        results = [run(g, X, generated=False) for g in (jax.jit(inner), f, f)]
    assert len(caught) == 1
    assert_same(results, [density(X)] * 3)
    assert cause in f.explain(X).reason

    with pytest.warns(autotune.AutotuneWarning, match=cause) as caught:
        result = autotune.compile(density, X)
    assert (len(caught), result.generation, [s.is_default for s in result.solutions]) == (1, None, [True])


@pytest.mark.parametrize("version", [(0, 99), None], ids=["a later minor version", "no header"])
def test_an_untested_ffi_that_works_is_used(header, version):
    if version:
        header(*version)
    assert_same(run(jax.jit(autotune.jit(density)), X), density(X))


def test_the_installed_header_is_read():
    assert ffi._installed()[0] == ffi.FFI_VERSION[0]
