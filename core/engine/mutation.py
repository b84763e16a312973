"""Notices a Flax NNX model that is updated inside the function, where the update is lost."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

import jax

from autotune.core.engine.signatures import named_like
from autotune.manifests.errors import AutotuneWarning


def watched(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with a warning if tracing it changes an NNX variable and does not return the new value."""

    def watch(*args: Any, **kwargs: Any) -> Any:
        kind = getattr(sys.modules.get("flax.nnx"), "Variable", None)
        if kind is None:
            return function(*args, **kwargs)
        nodes = jax.tree.leaves((args, kwargs), is_leaf=lambda node: isinstance(node, kind))
        variables = [node for node in nodes if isinstance(node, kind)]
        before = jax.tree.leaves(variables)
        result = function(*args, **kwargs)
        known = set(map(id, [*before, *jax.tree.leaves(result)]))
        if not known.issuperset(map(id, jax.tree.leaves(variables))):
            warnings.warn(
                f"{watch.__name__} changes a Flax NNX object that it is given, and as under jax.jit the "
                "change is lost when it returns. Return the object, or pass its state with nnx.split and "
                "nnx.merge and return the new state.",
                AutotuneWarning,
                stacklevel=1,
            )
        return result

    return named_like(function, watch)
