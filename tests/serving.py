"""What the tests of `autotune.jit` share."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np

from autotune.core.compiler import Compiler, code_version
from autotune.core.engine import cache, keys
from autotune.core.runtime.capture import capture
from autotune.core.runtime.launch import launches
from autotune.manifests import hardware, settings, staging
from autotune.manifests.container import Kernel
from autotune.manifests.schema import Manifest, Ranking, Solution
from autotune.manifests.store import Store


def density(x, width=0.5):
    """All pairs, where the cost model is sure of a gain."""
    return jnp.exp(-width * jnp.square(x[:, None] - x).sum(-1)).mean(1)


def points(count=256):
    return jnp.asarray(np.random.default_rng(count).standard_normal((count, 3), np.float32))


@contextlib.contextmanager
def kernels(ran=True):
    """Assert that generated code ran, or did not, in the block. Its results must be waited for."""
    before = launches()
    yield
    assert (launches() > before) == ran


def run(function, *args, generated=True, **kwargs):
    with kernels(generated):
        return jax.block_until_ready(function(*args, **kwargs))


def assert_same(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for a, e in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert (type(a), jax.typeof(a)) == (type(e), jax.typeof(e))
        if jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key):
            a, e = jax.random.key_data(a), jax.random.key_data(e)
        np.testing.assert_allclose(a, e, rtol=2e-4, atol=1e-6)


def publish(function, *args, default=False, cores=None, version=None, edit=lambda groups: groups):
    """Store the cost model's pick as if the runner had measured it, and return the generation's path."""
    captured, current = capture(function, args), settings.current()
    compiler = Compiler(captured.program)
    choice = () if default else compiler.modeled(keys.limits(current), 1)[0][0]
    key = keys.key_for(compiler, captured.signature, current, hardware.host())
    if cores:
        key = key.model_copy(update={"hardware": key.hardware.model_copy(update={"cores": cores})})
    objects = compiler.build(choice).objects
    if version:
        objects = dict.fromkeys(objects, b"not for this release")
    groups = edit(keys.groups_of(compiler, choice))
    ranking = Ranking(
        source="measured", solutions=(Solution(is_default=default, time_us=1, speedup=1, groups=groups),)
    )
    manifest = Manifest(
        name=function.__name__, key=key, code_version=version or code_version(compiler.target)
    )
    with staging.stage(Store(current.store), manifest, b"", Kernel()) as staged:
        path = staged.publish(ranking, Kernel().with_results(objects)).path
    cache.refresh()
    return path
