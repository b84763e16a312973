"""A program: a StableHLO module over flat arrays, which needs none of the user's code to run."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.extend.mlir import ir
from jax.extend.mlir.dialects import func, stablehlo
from jax.interpreters import mlir

from autotune.core.runtime import devices


@dataclasses.dataclass(frozen=True)
class Program:
    """`module` is a portable StableHLO artifact whose `main` takes `inputs` and gives `outputs`.

    `donated` lists the inputs whose buffers the caller gives up.
    """

    module: bytes = dataclasses.field(repr=False)
    inputs: tuple[jax.ShapeDtypeStruct, ...]
    outputs: tuple[jax.ShapeDtypeStruct, ...]
    donated: tuple[int, ...] = ()
    # It was exported in this process, which has therefore prepared the libraries behind its custom calls.
    local: bool = dataclasses.field(default=False, compare=False)

    @classmethod
    def export(
        cls,
        function: Callable[..., Any],
        *inputs: Any,
        donated: Sequence[int] = (),
        allowed: Sequence[str] = (),
        platform: str | None = None,
    ) -> Program:
        """Export a function of flat arrays, used or not. Its outputs are flattened.

        `allowed` names custom calls to accept besides those that JAX knows to be stable. The `platform` is by
        default that of the device in use.
        """
        checks = [jax.export.DisabledSafetyCheck.custom_call(target) for target in allowed]
        exported = _export(function, inputs, platform, disabled_checks=checks)
        if exported.nr_devices > 1:
            raise ValueError("its arrays are sharded over several devices")
        return cls(
            exported.mlir_module_serialized,
            _specs(exported.in_avals),
            _specs(exported.out_avals),
            tuple(donated),
            local=True,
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
        if self.local:  # `Exported.call` would import SciPy, which takes longer than most compiles.
            return tuple(_inline.bind(*arrays, program=self))
        return self._exported.call(*arrays)

    @functools.cached_property
    def _exported(self) -> jax.export.Exported:
        # Only `Exported.call` prepares the libraries behind JAX's own custom calls. The public way to get
        # an `Exported` is to export, so one is made for a stand-in of the same type and given our module.
        def stand_in(*_: Any) -> tuple[jax.Array, ...]:
            return tuple(jax.lax.empty(spec.shape, spec.dtype) for spec in self.outputs)

        return dataclasses.replace(_export(stand_in, self.inputs), mlir_module_serialized=self.module)


def _export(
    function: Callable[..., Any], inputs: Sequence[Any], platform: str | None = None, **options: Any
) -> jax.export.Exported:
    platforms = [platform or devices.platform()]
    return jax.export.export(jax.jit(function, keep_unused=True), platforms=platforms, **options)(*inputs)


def _specs(avals: Sequence[Any]) -> tuple[jax.ShapeDtypeStruct, ...]:
    return tuple(jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)


def _output_types(*avals: Any, program: Program) -> list[jax.core.ShapedArray]:
    if _specs(avals) != program.inputs:
        raise ValueError(f"the program takes {program.inputs}, not {_specs(avals)}")
    return [jax.core.ShapedArray(spec.shape, spec.dtype) for spec in program.outputs]


def _lower(context: mlir.LoweringRuleContext, *operands: Any, program: Program) -> Any:
    outer = context.module_context
    module = stablehlo.deserialize_portable_artifact(outer.context, program.module)
    results = ir.SymbolTable(module.operation)["main"].type.results
    name = mlir.merge_mlir_modules(outer.module, "program", module, dst_symtab=outer.symbol_table)
    return func.CallOp(results, name, list(operands)).results


_inline = Primitive("autotune_program")
_inline.multiple_results = True
_inline.def_impl(lambda *arrays, program: jax.jit(program.call)(*arrays))
_inline.def_abstract_eval(_output_types)
mlir.register_lowering(_inline, _lower)
