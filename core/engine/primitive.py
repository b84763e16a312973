"""The primitive that holds a function's jaxpr until lowering, where a solution may take its place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from autotune.core.runtime.capture import Body, signature

Flat = Callable[..., Sequence[Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class Server:
    """`solve` gives the flat function to run in place of a body on a platform, or None for the body."""

    name: str
    solve: Callable[[Body, str], Flat | None]

    def __repr__(self) -> str:
        return self.name


def call(body: Body, server: Server, leaves: Sequence[Any]) -> list[Any]:
    """Stage a call of `body` on all its function's argument leaves."""
    operands = [leaves[i] for i in body.kept]
    return _call.bind(*operands, jaxpr=body.jaxpr, donated=body.donated, server=server)


def _inline(*operands: Any, jaxpr: core.ClosedJaxpr, **_: Any) -> list[Any]:
    return core.jaxpr_as_fun(jaxpr)(*operands)


def _lower(
    context: mlir.LoweringRuleContext,
    *operands: Any,
    jaxpr: core.ClosedJaxpr,
    donated: tuple[int, ...],
    server: Server,
) -> Any:
    module, solution = context.module_context, None
    one_device = len(module.platforms) == 1 and getattr(module.axis_context, "num_devices", None) == 1
    if one_device and not module.lowering_parameters.for_export:  # An export must run without our kernels.
        body = Body(jaxpr, tuple(range(len(operands))), donated, signature(jaxpr.in_avals))
        solution = server.solve(body, module.platforms[0])
    return mlir.lower_fun(solution or core.jaxpr_as_fun(jaxpr))(context, *operands)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: core.ClosedJaxpr, **_: Any) -> Any:
    """Differentiates the original. Zero tangents stay symbolic both ways, as `0 * inf` would be NaN."""
    moving = [i for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)]
    moved: list[bool] = []

    def function(*values: Any) -> list[Any]:
        outputs = _inline(*_replaced(primals, moving, values), jaxpr=jaxpr)
        moved.extend(isinstance(x, ad.JVPTracer) and not isinstance(x.tangent, ad.Zero) for x in outputs)
        return outputs

    outputs, changes = jax.jvp(function, [primals[i] for i in moving], [tangents[i] for i in moving])
    zeros = [ad.Zero(aval.to_tangent_aval()) for aval in jaxpr.out_avals]
    return outputs, [change if m else zero for change, m, zero in zip(changes, moved, zeros, strict=True)]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: core.ClosedJaxpr, **_: Any) -> list[Any]:
    linear = [i for i, operand in enumerate(operands) if ad.is_undefined_primal(operand)]
    transposed = jax.linear_transpose(
        lambda *values: _inline(*_replaced(operands, linear, values), jaxpr=jaxpr),
        *(operands[i].aval for i in linear),
    )
    return _replaced([None] * len(operands), linear, transposed(list(map(ad.instantiate_zeros, cotangents))))


def _partial_eval(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
    """Where only some operands are known, some results may be, so the original is split."""
    if all(tracer.is_known() for tracer in tracers):
        return trace.default_process_primitive(_call, tracers, params)
    with core.set_current_trace(trace):
        return _inline(*tracers, **params)


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[int | None], *, jaxpr: core.ClosedJaxpr, **params: Any
) -> tuple[list[Any], list[int | None]]:
    """Binds the vmapped jaxpr. A result that does not depend on the mapped axis stays unmapped."""
    out_dims: list[int | None] = []

    def function(*values: Any) -> tuple[dict[int, Any], dict[int, Any]]:
        outputs = _inline(*values, jaxpr=jaxpr)
        out_dims.extend(None if getattr(x, "batch_dim", None) is None else 0 for x in outputs)
        mapped, unmapped = ({i: x for i, x in enumerate(outputs) if out_dims[i] == d} for d in (0, None))
        return mapped, unmapped

    def vmapped(*values: Any) -> list[Any]:
        names = {"axis_name": axis.name, "spmd_axis_name": axis.spmd_name}
        mapped, unmapped = jax.vmap(function, tuple(dims), (0, None), axis_size=axis.size, **names)(*values)
        return [x for _, x in sorted((mapped | unmapped).items())]

    return _call.bind(*operands, jaxpr=jax.make_jaxpr(vmapped)(*operands), **params), out_dims


def _replaced(values: Sequence[Any], positions: Sequence[int], new: Sequence[Any]) -> list[Any]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(i, value) for i, value in enumerate(values)]


_call = core.Primitive("autotune")
_call.multiple_results = True
_call.def_impl(_inline)
_call.def_abstract_eval(lambda *_, jaxpr, **__: jaxpr.out_avals)
mlir.register_lowering(_call, _lower)
ad.primitive_jvps[_call] = _jvp
ad.primitive_transposes[_call] = _transpose
partial_eval.custom_partial_eval_rules[_call] = _partial_eval
batching.fancy_primitive_batchers[_call] = _batch
