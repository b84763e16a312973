"""From a user's function and arguments to a program, and from a program back to the function's values."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.extend.mlir import passmanager
from jax.interpreters import partial_eval

from autotune.core.runtime import constants
from autotune.core.runtime.program import Program
from autotune.manifests.errors import AutotuneError

# These choose devices, layouts or XLA's own options, none of which a program records.
_XLA_ONLY_KEYWORDS = ("in_shardings", "out_shardings", "device", "backend", "compiler_options")


class NotExportable(AutotuneError):
    """The function runs under `jax.jit`, but cannot become a program. The message says why."""


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """A trace without its dead code. `jaxpr` takes the argument leaves at `kept`; `donated` indexes those."""

    jaxpr: core.ClosedJaxpr
    kept: tuple[int, ...]
    donated: tuple[int, ...]
    signature: str

    @classmethod
    def of(cls, traced: jax.stages.Traced) -> Body:
        """For a trace in which `obstacle` found none."""
        closed, count = traced.jaxpr, len(traced.jaxpr.consts)
        jaxpr, used = partial_eval.dce_jaxpr(_opened(closed), [True] * len(closed.out_avals))
        consts = list(itertools.compress(closed.consts, used))
        jaxpr = jaxpr.replace(constvars=jaxpr.invars[: len(consts)], invars=jaxpr.invars[len(consts) :])
        kept = tuple(i for i, is_used in enumerate(used[count:]) if is_used)
        infos = jax.tree.leaves(traced.args_info)
        donated = tuple(position for position, i in enumerate(kept) if infos[i].donated)
        return cls(core.ClosedJaxpr(jaxpr, consts), kept, donated, signature(closed.in_avals))


@dataclasses.dataclass(frozen=True, eq=False)
class Capture:
    """A body as a program, which takes the body's arguments and then `constants`.

    Those are all the arrays that the function closes over, however small. So the program holds none of
    the user's data, and new weights keep their key. PRNG keys go in and out as their raw data.
    """

    program: Program
    body: Body
    constants: tuple[Any, ...]
    arguments: tuple[Any, ...] = ()

    @property
    def signature(self) -> str:
        return self.body.signature

    @property
    def inputs(self) -> list[np.ndarray | None]:
        """A value for each of the program's inputs, or None where `capture` was given only a type."""
        return [
            None if isinstance(value, jax.ShapeDtypeStruct) else np.asarray(_raw(value), spec.dtype)
            for value, spec in zip([*self.arguments, *self.constants], self.program.inputs, strict=True)
        ]

    def call(self, program: Program, *arguments: Any) -> list[Any]:
        """Run `program`, a rewrite of this one, in place of the body. To be traced."""
        outputs = program.call(*map(_raw, [*arguments, *self.constants]))
        return list(map(typed, outputs, self.body.jaxpr.out_avals))


def capture(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    platform: str | None = None,
    **keywords: Any,
) -> Capture:
    """Trace and export a plain function, with `jax.jit`'s `keywords`, or one that is already jitted.

    An argument leaf may be a `jax.ShapeDtypeStruct`. The function's own errors pass through.
    """
    kwargs = kwargs or {}
    jitted: Any = function
    if isinstance(getattr(jitted, "__func__", None), jax.stages.Wrapped):  # A method.
        jitted, args = jitted.__func__, (jitted.__self__, *args)
    if hasattr(jitted, "jit_keywords"):
        keywords = jitted.jit_keywords | keywords
        jitted = jax.jit(jitted.__wrapped__, **keywords)
    elif keywords or not isinstance(jitted, jax.stages.Wrapped):
        jitted = jax.jit(jitted, **keywords)
    traced = jitted.trace(*args, **kwargs)
    if reason := obstacle(traced, keywords):
        raise NotExportable(reason)
    body = Body.of(traced)
    leaves = _traced_leaves(traced, jax.tree.leaves((tuple(args), dict(kwargs))))
    exported, arguments = export(body, platform=platform), tuple(leaves[i] for i in body.kept)
    return dataclasses.replace(exported, program=anonymous(exported.program), arguments=arguments)


def anonymous(program: Program) -> Program:
    """A program fit to be stored: without the paths and lines of the source that it was traced from."""
    module = program.parse()
    passmanager.PassManager.parse("builtin.module(strip-debuginfo)", module.context).run(module.operation)
    return program.with_module(module)


def obstacle(traced: jax.stages.Traced, keywords: Mapping[str, Any]) -> str | None:
    """Why this trace is XLA's alone, as far as that shows without exporting it."""
    jaxpr = traced.jaxpr
    if named := [name for name in _XLA_ONLY_KEYWORDS if keywords.get(name) is not None]:
        return f"it is jitted with {named[0]}"
    if jaxpr.effects:
        names = ", ".join(sorted({type(effect).__name__ for effect in jaxpr.effects}))
        return f"it has side effects ({names}), such as a callback, a debug print or a mutable array"
    if len(jaxpr.in_avals) != len(jax.tree.leaves(traced.args_info)):
        return "it closes over a value that an outer transformation is tracing"
    for aval in (*jaxpr.in_avals, *jaxpr.out_avals):
        if type(aval) is not jax.core.ShapedArray or not _is_plain(aval):
            return f"it takes or returns a {aval}, which is not an array of numbers with a fixed shape"
        if aval.sharding.mesh.size > 1:
            return "its arrays are sharded over several devices"
    return None


def signature(avals: Sequence[Any]) -> str:
    """Array types in short, such as `f32[8,128], i32[]`."""
    return ", ".join(aval.str_short(short_dtypes=True).lstrip("~") for aval in avals)


def export(body: Body, allowed: Sequence[str] = (), platform: str | None = None) -> Capture:
    """`allowed` and `platform` are as for `Program.export`. Raises NotExportable."""
    closed, marking = body.jaxpr, constants.Marking()
    jaxpr = marking.jaxpr(closed.jaxpr)
    avals = [variable.aval for variable in (*jaxpr.invars, *jaxpr.constvars)]

    def program(*inputs: Any) -> tuple[Any, ...]:
        values, count = list(map(typed, inputs, avals)), len(closed.in_avals)
        return tuple(map(_raw, jax.core.eval_jaxpr(jaxpr, values[count:], *values[:count])))

    try:
        specs = map(_raw_spec, [*avals, *map(jax.typeof, marking.arrays)])
        exported = Program.export(
            program, *specs, donated=body.donated, allowed=[constants.MARKER, *allowed], platform=platform
        )
        if marking.arrays:
            module = exported.parse()
            constants.replace_markers(module, len(avals))
            exported = exported.with_module(module)
    except Exception as error:  # Any primitive's lowering rule may refuse, with any exception.
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise NotExportable(f"it cannot be exported: {cause}") from error
    return Capture(exported, body, (*closed.consts, *marking.arrays))


def _opened(closed: core.ClosedJaxpr) -> core.Jaxpr:
    jaxpr = closed.jaxpr
    return jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])


def _traced_leaves(traced: jax.stages.Traced, leaves: list[Any]) -> tuple[Any, ...]:
    """`leaves` without the static ones. A `jax.jit` function does not tell which they are; types do."""
    avals, found = traced.jaxpr.in_avals, list[Any]()
    for position, leaf in enumerate(leaves):
        missing = len(avals) - len(found)
        if missing and (missing == len(leaves) - position or _has_type(leaf, avals[len(found)])):
            found.append(leaf)
    return tuple(found)


def _has_type(leaf: Any, aval: Any) -> bool:
    if not isinstance(
        leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.number | int | float | complex
    ):
        return False
    actual = jax.typeof(leaf)
    return (actual.shape, actual.dtype) == (aval.shape, aval.dtype)


def _is_key(dtype: Any) -> bool:
    return jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key)


def _is_plain(aval: Any) -> bool:
    numeric = isinstance(aval.dtype, np.dtype) and aval.dtype != jax.dtypes.float0
    return (numeric or _is_key(aval.dtype)) and not any(map(jax.export.is_symbolic_dim, aval.shape))


def _raw(value: Any) -> Any:
    return jax.random.key_data(value) if _is_key(jax.typeof(value).dtype) else value


def typed(raw: Any, aval: Any) -> Any:
    """A program's array as the function knows it: a PRNG key's data becomes the key again."""
    return jax.random.wrap_key_data(raw, dtype=aval.dtype) if _is_key(aval.dtype) else raw


def _raw_spec(aval: Any) -> jax.ShapeDtypeStruct:
    spec = jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
    return jax.eval_shape(jax.random.key_data, spec) if _is_key(aval.dtype) else spec
