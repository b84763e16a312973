"""Telling calls apart as `jax.jit` does, and making a `jax.jit` that accepts one signature only."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
from jax.extend.core import find_top_trace

Args = tuple[Any, ...]
Kwargs = dict[str, Any]

with jax.core.eval_context():
    TOP_LEVEL = find_top_trace(())  # The current trace while no transformation is running.

_flatten = jax.tree_util.default_registry.flatten
_aval = operator.attrgetter("aval")
_nothing = jax.jit(lambda: None)


class OtherSignature(BaseException):
    """Raised in place of a second trace. No `Exception`, so JAX spends no time on its traceback."""


def trace_context() -> Hashable:
    """An object that stands for all the settings that JAX traces under: x64, matmul precision and so on."""
    return _nothing.trace().jaxpr


def named_like(function: Callable[..., Any], wrapper: Any) -> Any:
    """`wrapper`, with the name, signature and source location that JAX would find on `function`."""
    named = function.func if isinstance(function, functools.partial) else function
    wrapper.__name__ = wrapper.__qualname__ = getattr(named, "__name__", type(named).__name__)
    return functools.update_wrapper(wrapper, function, updated=())


def single_jit(function: Callable[..., Any], body: Callable[..., Any], keywords: Mapping[str, Any]) -> Any:
    """A `jax.jit` of `body` that traces once, and raises OtherSignature where it would trace again.

    Calling it is both the check and the call, at the speed of JAX's own dispatch. And JAX holds its
    executables weakly by the function, so dropping the result frees them, which nothing else does.
    """
    traced = False

    def once(*args: Any, **kwargs: Any) -> Any:
        nonlocal traced
        if find_top_trace(()) is TOP_LEVEL:  # `jax.disable_jit`, or `jax.debug_nans` looking for the NaN.
            return function(*args, **kwargs)
        if traced:
            raise OtherSignature
        traced = True
        return body(*args, **kwargs)

    return jax.jit(named_like(function, once), **keywords)


class Parameters:
    """Which of a function's arguments are static, from keywords that `jax.jit` has accepted."""

    def __init__(self, function: Callable[..., Any], keywords: Mapping[str, Any]) -> None:
        numbers, names = keywords.get("static_argnums"), keywords.get("static_argnames")
        self.numbers = set(_listed(numbers))
        self.names = set(_listed(names))
        if (numbers is None) != (names is None):  # JAX infers either from the other.
            for number, name in _by_position_or_keyword(function):
                if number in self.numbers or name in self.names:
                    self.numbers.add(number)
                    self.names.add(name)

    def signature(self, args: Args, kwargs: Kwargs) -> Hashable:
        """The pytrees, array types and static values of a call."""
        static = None
        if self.numbers or self.names:
            args, kwargs, static = self._split(args, kwargs)
        leaves, tree = _flatten((args, kwargs))
        try:
            return tree, static, *map(_aval, leaves)
        except AttributeError:
            return tree, static, *[x.aval if hasattr(x, "aval") else jax.typeof(x) for x in leaves]

    def leaves(self, args: Args, kwargs: Kwargs) -> list[Any]:
        """The leaves that are traced, in JAX's order."""
        return _flatten(self._split(args, kwargs)[:2])[0]

    def _split(self, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs, Hashable]:
        static: list[Any] = []
        positional, named = list(args), dict(kwargs)
        for number in self.numbers:
            if -len(args) <= number < len(args):
                static += (number, type(args[number]), args[number])
                positional[number] = None
        for name in self.names:
            if name in named:
                static += (name, type(kwargs[name]), named.pop(name))
        return tuple(positional), named, tuple(static)


def _listed(value: Any) -> Iterable[Any]:
    if value is None:
        return ()
    return value if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _by_position_or_keyword(function: Callable[..., Any]) -> list[tuple[int, str]]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Some built-in functions have no signature.
        return []
    return [(i, p.name) for i, p in enumerate(parameters) if p.kind is p.POSITIONAL_OR_KEYWORD]
