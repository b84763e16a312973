"""A hash of a jaxpr that holds Pallas kernels.

Lowered for a GPU or a TPU, such a kernel is an opaque payload with source locations in it, so a hash of
the module would change when its file moves. JAX's own text of a jaxpr leaves out the index maps.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from autotune.core.tunable.values import steady_repr
from autotune.manifests.hashing import sha256, sha256_json

_KERNELS = ("pallas_call", "core_map", "mpmd_map", "mosaic_gpu_p", "tpu_custom_call")
_LABELS = ("name", "origin", "debug", "debug_info", "name_and_src_info")


def has_kernels(jaxpr: core.Jaxpr) -> bool:
    own = any(equation.primitive.name in _KERNELS for equation in jaxpr.eqns)
    return own or any(map(has_kernels, core.subjaxprs(jaxpr)))


def digest(closed: core.ClosedJaxpr) -> str:
    """Closed-over arrays count by their types alone, as they do in a program."""
    return _Outline().jaxpr(closed.jaxpr)


class _Outline:
    def __init__(self) -> None:
        self._done: dict[core.Jaxpr, str] = {}

    def jaxpr(self, jaxpr: core.Jaxpr) -> str:
        numbers: dict[core.Var, int] = {}

        def atoms(listed: Any) -> list[Any]:
            return [
                [self.value(np.asarray(x.val)) if isinstance(x, core.Literal) else number(x), str(x.aval)]
                for x in listed
            ]

        def number(variable: core.Var) -> int:
            return numbers.setdefault(variable, len(numbers))

        if jaxpr not in self._done:
            inputs = atoms([*jaxpr.constvars, *jaxpr.invars])
            steps = [
                [step.primitive.name, atoms(step.invars), self.value(step.params), atoms(step.outvars)]
                for step in jaxpr.eqns
            ]
            self._done[jaxpr] = sha256_json([inputs, steps, atoms(jaxpr.outvars)])
        return self._done[jaxpr]

    def value(self, value: Any) -> Any:
        if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
            return self.jaxpr(value if isinstance(value, core.Jaxpr) else value.jaxpr)
        if isinstance(value, np.ndarray | jax.Array):
            return [str(value.dtype), value.shape, sha256(np.asarray(value).tobytes())]
        if isinstance(value, tuple | list):
            return list(map(self.value, value))
        if isinstance(value, Mapping):
            return {str(key): self.value(item) for key, item in value.items() if key not in _LABELS}
        if isinstance(value, type):
            return value.__name__
        if dataclasses.is_dataclass(value):
            fields = {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
            return [type(value).__name__, self.value(fields)]
        # A function here is a rule for a later transformation, such as a custom derivative.
        return "function" if callable(value) or hasattr(value, "call_wrapped") else steady_repr(value)
