"""One configuration of a function, traced for one call."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from autotune.core.compiler import Compiler, ProgramTooLarge
from autotune.core.runtime.capture import Body, Capture, NotExportable, export, obstacle, signature
from autotune.core.runtime.program import Program
from autotune.core.tunable import outline

# JAX does not promise that another release can read these, and none has to: they go to the runner only.
_UNSTABLE_CALLS = ("__gpu$xla.gpu.triton", "triton_kernel_call_ffi")


class Variant:
    """`function` takes arrays of these `types`. Tracing here raises its errors; the rest, NotExportable."""

    def __init__(self, function: Callable[..., Any], types: Sequence[jax.ShapeDtypeStruct]) -> None:
        self._types, self._traced = tuple(types), jax.jit(function).trace(*types)
        self._has_kernels = outline.has_kernels(self._traced.jaxpr.jaxpr)
        self.outputs = self._traced.out_info

    @functools.cached_property
    def digest(self) -> str:
        """Changes with what it computes, and not with where or under which names that is written."""
        if self._has_kernels:
            return outline.digest(self._traced.jaxpr)
        try:
            return Compiler(self._capture.program).digest
        except ProgramTooLarge as error:
            raise NotExportable(str(error)) from None

    def program(self) -> Program:
        """It takes all of the call's arrays and no others, so every configuration takes the same."""
        lifted, count = self._capture.program, len(self._types)
        if not (constants := self._capture.inputs[count:]):
            return lifted
        return Program.export(
            lambda *arrays: lifted.call(*arrays, *constants), *lifted.inputs[:count], allowed=_UNSTABLE_CALLS
        )

    def inputs(self, arrays: Sequence[Any]) -> list[Any]:
        """The program's inputs for these arrays, with None for each that is only a type."""
        return dataclasses.replace(self._capture, arguments=tuple(arrays)).inputs[: len(arrays)]

    @functools.cached_property
    def _capture(self) -> Capture:
        # A kernel's effects, such as its DMAs, are its own affair.
        if not self._has_kernels and (reason := obstacle(self._traced, {})):
            raise NotExportable(reason)
        closed = self._traced.jaxpr
        body = Body(closed, tuple(range(len(self._types))), (), signature(closed.in_avals))
        return dataclasses.replace(export(body, _UNSTABLE_CALLS), arguments=self._types)
