"""One call's arguments: the arrays, which are traced, and all else, which is static."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autotune.core.engine.signatures import Args, Kwargs
from autotune.core.runtime.capture import signature
from autotune.core.tunable.values import plain

_TRACED = (jax.Array, float, np.ndarray, np.generic, complex, jax.ShapeDtypeStruct)
_flatten = jax.tree_util.default_registry.flatten


@dataclasses.dataclass(frozen=True)
class Static:
    """A leaf that is not traced. Its type counts, since 1 and True are equal but trace differently."""

    value: Any
    kind: type

    @classmethod
    def of(cls, value: Any) -> Static:
        return value if type(value) is cls else cls(value, type(value))


class Call(NamedTuple):
    tree: Any
    statics: tuple[Static | None, ...]  # one for each leaf; None where it is an array
    arrays: Sequence[Any]

    @classmethod
    def of(cls, args: Args, kwargs: Kwargs) -> Call:
        leaves, tree = _flatten((args, kwargs))
        arrays = [leaf for leaf in leaves if isinstance(leaf, _TRACED)]
        if len(arrays) == len(leaves):
            return cls(tree, (None,) * len(leaves), arrays)
        return cls(tree, tuple(None if isinstance(x, _TRACED) else Static.of(x) for x in leaves), arrays)

    def key(self) -> Hashable:
        return self.tree, self.statics, *map(jax.typeof, self.arrays)

    def abstract(self) -> Call:
        """The same call with types in place of arrays."""
        return self._replace(arrays=list(map(_type, self.arrays)))

    def without_tracers(self) -> Call:
        """The same call, fit to outlive the trace that made it."""
        return self._replace(arrays=[_type(x) if isinstance(x, jax.core.Tracer) else x for x in self.arrays])

    def arguments(self) -> tuple[Args, Kwargs]:
        arrays = iter(self.arrays)
        return self.tree.unflatten([static.value if static else next(arrays) for static in self.statics])

    def flat(self, function: Callable[..., Any], params: Mapping[str, Any]) -> Callable[..., Any]:
        """`function` with these parameters and this call's static values, as a function of arrays."""
        tree, statics = self.tree, self.statics

        def flat(*arrays: Any) -> Any:
            args, kwargs = Call(tree, statics, arrays).arguments()
            return function(*args, **kwargs, **params)

        flat.__name__ = flat.__qualname__ = getattr(function, "__name__", flat.__name__)
        return flat

    def __str__(self) -> str:
        types = (signature([jax.typeof(array)]) for array in self.arrays)
        return ", ".join(str(plain(static.value))[:40] if static else next(types) for static in self.statics)


def _type(array: Any) -> jax.ShapeDtypeStruct:
    aval = jax.typeof(array)
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=aval.weak_type)
