"""Arguments for the workloads: floats are standard normal and integers lie in [0, 100)."""

import jax.numpy as jnp
import numpy as np

from autotune.arguments import bind, parse_if_spec


def arguments(specs):
    numbers, arrays = np.random.default_rng(0), []
    for spec in bind(list(map(parse_if_spec, specs)), {}):
        whole = jnp.issubdtype(spec.dtype, jnp.integer)
        values = numbers.integers(0, 100, spec.shape) if whole else numbers.standard_normal(spec.shape, "f4")
        arrays.append(jnp.asarray(values, spec.dtype))
    return arrays


def needs_x64(specs):
    return any(spec.startswith(("f64", "i64")) for spec in specs)
