"""A program: a StableHLO module over flat arrays, which needs none of the user's code to run."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import stablehlo
from jax.interpreters import mlir


@dataclasses.dataclass(frozen=True)
class Program:
    """`module` is a portable StableHLO artifact whose `main` takes `inputs` and gives `outputs`.

    `donated` lists the inputs whose buffers the caller gives up.
    """

    module: bytes
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    donated: tuple[int, ...] = ()
    # The export that this program was rewritten from, if that was made in this process.
    origin: jax.export.Exported | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def export(
        cls,
        function: Callable[..., Any],
        *inputs: Any,
        donated: Sequence[int] = (),
        allowed: Sequence[str] = (),
    ) -> Program:
        """Export a function of flat arrays, used or not. Its outputs are flattened.

        `allowed` names custom calls to accept besides those that JAX knows to be stable.
        """
        checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in allowed]
        exported = jax.export.export(jax.jit(function, keep_unused=True), disabled_checks=checks)(*inputs)
        return cls(
            exported.mlir_module_serialized,
            _specs(exported.in_avals),
            _specs(exported.out_avals),
            tuple(donated),
            exported,
        )

    def to_bytes(self) -> bytes:
        """One line of JSON with the types, then the module."""
        inputs, outputs = ([[s.dtype.name, s.shape] for s in specs] for specs in (self.inputs, self.outputs))
        header = json.dumps({"inputs": inputs, "outputs": outputs, "donated": self.donated})
        return header.encode() + b"\n" + self.module

    @classmethod
    def from_bytes(cls, data: bytes) -> Program:
        """The inverse of `to_bytes`. ValueError if the header is malformed."""
        line, _, module = data.partition(b"\n")
        try:
            header = json.loads(line)
            inputs, outputs = (
                tuple(jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype)) for dtype, shape in header[side])
                for side in ("inputs", "outputs")
            )
            return cls(module, inputs, outputs, tuple(header["donated"]))
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"the program's header is malformed: {error!r}") from None

    def parse(self) -> ir.Module:
        """A fresh copy of the module, free to change."""
        return stablehlo.deserialize_portable_artifact(mlir.make_ir_context(), self.module)

    def with_module(self, module: ir.Module, **changes: Any) -> Program:
        artifact = stablehlo.serialize_portable_artifact(module, stablehlo.get_current_version(), True)
        return dataclasses.replace(self, module=artifact, **changes)

    def call(self, *arrays: Any) -> tuple[jax.Array, ...]:
        """Run the program; meant to be traced by `jax.jit`, which must repeat any donation."""
        return tuple(jax.tree.leaves(self._exported.call(*arrays)))

    @functools.cached_property
    def _exported(self) -> jax.export.Exported:
        # Only `Exported.call` prepares the libraries behind JAX's own custom calls. The public way to get
        # an `Exported` is to export, so one is made for a stand-in of the same type and given our module.
        def stand_in(*_: Any) -> tuple[jax.Array, ...]:
            return tuple(jax.lax.empty(spec.shape, spec.dtype) for spec in self.outputs)

        exported = self.origin
        types = exported and (_specs(exported.in_avals), _specs(exported.out_avals))
        if exported is None or types != (self.inputs, self.outputs):
            exported = jax.export.export(jax.jit(stand_in, keep_unused=True))(*self.inputs)
        return dataclasses.replace(exported, mlir_module_serialized=self.module)


def _specs(avals: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
