"""Arguments for the workloads: floats are standard normal and integers lie in [0, 100)."""

import re

import jax.numpy as jnp
import numpy as np

from autotune.arguments import bind, parse_if_spec
from autotune.core.compiler import Compiler
from autotune.core.runtime.program import Program


def arguments(specs):
    numbers, arrays = np.random.default_rng(0), []
    for spec in bind(list(map(parse_if_spec, specs)), {}):
        whole = jnp.issubdtype(spec.dtype, jnp.integer)
        values = numbers.integers(0, 100, spec.shape) if whole else numbers.standard_normal(spec.shape, "f4")
        arrays.append(jnp.asarray(values, spec.dtype))
    return arrays


def scaled(function, specs, positions=1 << 25):
    """Specs whose leading extent is doubled, wherever it recurs, until some stage has so many positions."""
    leading, factor = re.search(r"\[(\d+)", specs[0])[1], 1
    pattern = rf"(?<=\[){leading}\b" if leading == "1" else rf"(?<=[\[,]){leading}\b"
    while True:
        grown = [re.sub(pattern, str(int(leading) * factor), spec) for spec in specs]
        groups = Compiler(Program.export(function, *bind(list(map(parse_if_spec, grown)), {}))).groups
        if not groups or max(s.type.size * s.fan_in for group in groups for s in group.stages) >= positions:
            return grown
        factor *= 2


def needs_x64(specs):
    return any(spec.startswith(("f64", "i64")) for spec in specs)
