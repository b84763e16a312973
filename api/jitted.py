"""`autotune.jit`."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, overload

import jax

from autotune.core.engine.dispatch import Dispatcher
from autotune.core.engine.explanation import Explanation, explain
from autotune.core.engine.policy import Stats
from autotune.manifests.errors import UsageError, suggest
from autotune.manifests.settings import Settings, validate

_JAX_KEYWORDS = tuple(inspect.signature(jax.jit).parameters)[1:]


class Jitted(Dispatcher):
    """A function under `autotune.jit`: all that `jax.jit` returns, with `explain` and `stats`."""

    # Properties, since `functools.wraps` would copy attributes to a function that only calls this one.
    @property
    def jit_keywords(self) -> dict[str, Any]:
        return dict(self._keywords)

    @property
    def overrides(self) -> dict[str, Any]:
        """The settings that were given for this function alone."""
        return dict(self._decider.overrides)

    def explain(self, /, *args: Any, **kwargs: Any) -> Explanation:
        """What a call with these arguments would run, and why. Nothing runs and nothing is counted."""
        entry = self._entry(args, kwargs)
        if entry is None:
            self._plain.trace(*args, **kwargs)  # Raises JAX's own error for them.
            raise UsageError(f"{self._decider.name} cannot be traced with these arguments")
        self._decider.admit(entry, self._decider.settings())
        return explain(self._decider, entry)

    def stats(self) -> Stats:
        """A copy of the counts so far. Calls under another transformation are not counted."""
        return dataclasses.replace(self._stats)

    def trace(self, /, *args: Any, **kwargs: Any) -> jax.stages.Traced:
        return self._staged.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> jax.stages.Lowered:
        """As for `jax.jit`; the result holds the solution's kernels."""
        return self._staged.lower(*args, **kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._plain.eval_shape(*args, **kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Jitted, (self._function, self.jit_keywords, self.overrides)

    def __repr__(self) -> str:
        return f"<autotune.jit of {self._function!r}>"


@overload
def jit(function: Callable[..., Any], /, **keywords: Any) -> Jitted: ...
@overload
def jit(**keywords: Any) -> Callable[[Callable[..., Any]], Jitted]: ...
def jit(*function: Any, **keywords: Any) -> Any:
    """Use in place of `jax.jit`, to run a function's stored or modeled kernels.

    Takes all of `jax.jit`'s keywords, and any setting (`mode`, `on_miss`, `store`, ...) for this function.
    """
    if len(function) > 1:
        raise TypeError("jit() takes only the function by position; give the rest as keywords")
    known = (*_JAX_KEYWORDS, *Settings.model_fields)
    if unknown := [name for name in keywords if name not in known]:
        raise TypeError(
            f"jit() got an unexpected keyword argument {unknown[0]!r}.{suggest(unknown[0], known)}"
        )
    overrides = {k: v for k, v in keywords.items() if k not in _JAX_KEYWORDS and v is not None}
    validate(Settings, overrides, "autotune.jit")
    if not function:
        return functools.partial(jit, **keywords)
    return Jitted(function[0], {k: v for k, v in keywords.items() if k in _JAX_KEYWORDS}, overrides)
