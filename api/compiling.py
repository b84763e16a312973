"""`autotune.compile`, and the step from a function and its arguments to a tuned program."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, overload

import jax

from autotune import arguments, tuning, tuning_tunables
from autotune.core.runtime.capture import Capture, NotExportable, capture
from autotune.core.tunable import scope
from autotune.core.tunable.problem import Problem
from autotune.manifests import settings as settings_module
from autotune.manifests import specs
from autotune.manifests.errors import AutotuneError, UsageError, suggest
from autotune.manifests.settings import Settings
from autotune.result import Result
from autotune.tunables import Tunable

_SETTINGS = (
    "store",
    "topn",
    "budget",
    "pgo",
    "require_measured",
    "x64",
    "seed",
    "gpu",
    "max_cores",
    "max_workspace",
)
_JIT_KEYWORDS = ("static_argnums", "static_argnames", "donate_argnums", "donate_argnames")


@overload
def compile(
    function: Callable[..., Any], /, *args: Any, dims: Mapping[str, Sequence[int]], **keywords: Any
) -> list[Result]: ...
@overload
def compile(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Result: ...
def compile(
    function: Callable[..., Any],
    /,
    *args: Any,
    kwargs: Mapping[str, Any] | None = None,
    dims: Mapping[str, Sequence[int]] | None = None,
    name: str | None = None,
    force: bool = False,
    check: bool = False,
    **keywords: Any,
) -> Result | list[Result]:
    """Tune `function` for these arguments, store the best solutions, and return them.

        result = autotune.compile(forward, x, w, topn=3)
        results = autotune.compile(forward, "f32[B,1024]", w, dims={"B": [1, 8, 64]})

    An array may be given by its type alone, as a `jax.ShapeDtypeStruct` or as text. With `dims` the
    answer is a list, with a result for each shape.

    `keywords` are settings (`store`, `topn`, `budget`, `pgo`, `require_measured`, `x64`, `seed`,
    `gpu`, `max_cores`, `max_workspace`), the static and donated arguments as for `jax.jit`, and
    otherwise the function's own. Any that share a name with ours go in `kwargs`. `force` measures again,
    and `check` writes nothing and raises `AutotuneError` if no result is stored.
    """
    if not callable(function):
        raise UsageError(f"compile takes the function first, not a {type(function).__name__}")
    settings = settings_for(function, {key: keywords.pop(key) for key in _SETTINGS if key in keywords})
    jit_keywords = {key: keywords.pop(key) for key in _JIT_KEYWORDS if key in keywords}
    for key in keywords:
        if not arguments.accepts_keyword(function, key):
            hint = suggest(key, [*_SETTINGS, *_JIT_KEYWORDS, "dims", "force", "check", "kwargs"])
            raise UsageError(f"{key!r} is neither an option of compile nor the function's parameter.{hint}")
    request = tuning.Request(name or name_of(function), settings, force, check)
    call = jax.tree.map(arguments.parse_if_spec, (args, {**keywords, **(kwargs or {})}))
    results = []
    with precision(settings.x64):
        for binding in specs.bindings(jax.tree.leaves(call), dims or {}):
            result = tune_call(request, function, *arguments.bind(call, binding), **jit_keywords)
            require_measured(result, settings)
            results.append(result)
    return results[0] if dims is None else results


def tune_call(
    request: tuning.Request,
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    guard: tuning_tunables.Guard = nullcontext,
    **jit_keywords: Any,
) -> Result:
    """The tunables that it calls are tuned first. The user's own code runs inside a `guard()`."""
    if isinstance(function, Tunable):
        return _tune_tunable(request, function, (tuple(args), dict(kwargs)), guard, jit_keywords)
    platform = request.settings.gpu and "cuda"

    def trace() -> tuple[Capture | str, scope.Scope]:
        with guard(), scope.enter(request.settings) as called:
            try:
                return capture(function, args, kwargs, platform, **jit_keywords), called
            except NotExportable as error:
                return str(error), called

    captured, called = trace()
    if inner := tuning_tunables.tune_found(request, called, guard):
        captured, _ = trace()  # now with their winners
    if isinstance(captured, str):
        result = tuning.untunable(request, arguments.describe((args, kwargs)), captured)
    else:
        try:
            result = tuning.tune(request, captured.program, captured.signature, captured.inputs)
        except tuning.Deferred as deferred:
            deferred.tunables = inner
            raise
    return result.model_copy(update={"tunables": inner})


def _tune_tunable(
    request: tuning.Request, function: Tunable, given: Any, guard: tuning_tunables.Guard, jit_keywords: Any
) -> Result:
    call, pinned = function.split(*given)
    for name in pinned:
        raise UsageError(f"{name} is one of the parameters to tune, so leave it out of the arguments")
    for name in jit_keywords:
        raise UsageError(f"{name} does not apply to a tunable; give static_argnames to autotune.tunable")
    with guard(), scope.enter(request.settings) as called:
        problem = Problem(function.declaration, call, request.settings)
        problem.trace(problem.default)
    inner = tuning_tunables.tune_found(request, called, guard)
    result = tuning_tunables.tune(request, function.declaration, call, guard)
    return result.model_copy(update={"tunables": inner})


def require_measured(result: Result, settings: Settings) -> None:
    for inner in result.tunables:
        require_measured(inner, settings)
    if settings.require_measured and result.source != "measured":
        why = result.fallback_reason or "it was ranked by the cost model alone"
        raise AutotuneError(f"a measured result is required, and {result.name} has none: {why}")


def settings_for(function: Callable[..., Any], overrides: Mapping[str, Any]) -> Settings:
    """What was given to `autotune.jit` counts too, or the wrapper would look under another key."""
    own = function.overrides if hasattr(function, "jit_keywords") else {}  # type: ignore[attr-defined]
    return settings_module.current(**{**own, **{k: v for k, v in overrides.items() if v is not None}})


def precision(x64: bool) -> AbstractContextManager[Any]:
    """Turns 64-bit types on if asked, and never off."""
    return jax.enable_x64(True) if x64 else nullcontext()


def name_of(function: Any) -> str:
    """A partial function goes by the name of what it wraps, and a callable object by its class."""
    function = getattr(function, "func", function)
    return getattr(function, "__name__", type(function).__name__)
