"""`autotune.tunable`."""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from typing import Any

from autotune.core.engine.signatures import Args, Kwargs, Parameters, named_like
from autotune.core.tunable.call import Call, Static
from autotune.core.tunable.problem import Declaration
from autotune.core.tunable.serving import Server
from autotune.core.tunable.space import Constraint, Params, Space
from autotune.manifests.errors import UsageError, quote, suggest


class Tunable:
    """A function under `autotune.tunable`. It is jitted, and its tuned parameters are optional."""

    __name__: str
    __qualname__: str

    def __init__(self, function: Callable[..., Any], static: Sequence[str], *declared: Any) -> None:
        named_like(function, self)
        self._server = Server(Declaration(self.__name__, function, *declared))
        self._names = self.declaration.space.names
        self._static = Parameters(function, {"static_argnames": static})
        self.__signature__ = _with_optional(inspect.signature(function), self._names)

    @property
    def declaration(self) -> Declaration:
        return self._server.declared

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._server.run(*self.split(args, kwargs))

    def best(self, /, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The parameters that a call with these arguments, or with their types, would use."""
        return dict(self._server.entry(*self.split(args, kwargs)).params or {})

    def split(self, args: Args, kwargs: Kwargs) -> tuple[Call, Params]:
        """A call's own arguments, alike whether given by position or name, and the parameters it sets."""
        pinned = {}
        if kwargs:
            pinned = {name: kwargs[name] for name in self._names if name in kwargs}
            bound = self.__signature__.bind(*args, **{k: v for k, v in kwargs.items() if k not in pinned})
            args, kwargs = bound.args, bound.kwargs
        if self._static.names:
            args = tuple(Static.of(x) if i in self._static.numbers else x for i, x in enumerate(args))
            kwargs = {name: Static.of(x) if name in self._static.names else x for name, x in kwargs.items()}
        return Call.of(args, kwargs), pinned

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.__qualname__

    def __repr__(self) -> str:
        return f"<autotune.tunable {self.__name__}, over {', '.join(self._names)}>"


def tunable(
    *misplaced: Any,
    configs: Iterable[Params] | None = None,
    where: Constraint | Sequence[Constraint] | None = None,
    default: Params | Callable[..., Params] | None = None,
    reference: Callable[..., Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    static_argnames: str | Sequence[str] = (),
    **lists: Iterable[Any],
) -> Callable[[Callable[..., Any]], Tunable]:
    """Have `autotune.compile` choose a function's static parameters, for each signature.

        @autotune.tunable(block=[64, 128, 256], where=lambda x, block: len(x) % block == 0)
        def kernel(x, *, block): ...

    Every combination of the `lists` and `configs` that `where` allows is a candidate. `default` runs until
    one has beaten it; it is a dictionary, or a function of the arguments that returns one. Outputs are held
    against those of `reference`, else of the default, within `rtol` and `atol` if these are given.

    Arrays and Python floats are traced. Other arguments, and those in `static_argnames`, are static.
    """
    if misplaced:
        raise UsageError("tunable takes only keywords; write it like @autotune.tunable(block=[64, 128])")
    if reference is not None and not callable(reference):
        raise UsageError(f"reference= takes a function of the same arguments, not {quote(reference)}")
    tolerances = _tolerance("rtol", rtol), _tolerance("atol", atol)
    static = [static_argnames] if isinstance(static_argnames, str) else list(static_argnames)

    def decorate(function: Callable[..., Any]) -> Tunable:
        if not callable(function):
            raise UsageError(f"tunable decorates a function, not {quote(function)}")
        signature = inspect.signature(function)
        for name in set(static) - set(signature.parameters):
            raise UsageError(f"the function has no parameter {name!r}.{suggest(name, signature.parameters)}")
        space = Space(signature, lists, configs, where, default)
        return Tunable(function, static, space, reference, *tolerances)

    return decorate


def _tolerance(name: str, value: Any) -> float | None:
    if value is not None and not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise UsageError(f"{name} should be a number from 0 up, not {quote(value)}")
    return None if value is None else float(value)


class _Tuned:
    def __repr__(self) -> str:
        return "<tuned>"


def _with_optional(signature: inspect.Signature, names: Sequence[str]) -> inspect.Signature:
    """Tuned parameters are passed by keyword, and so must be any that follow one."""
    parameters, by_keyword = [], False
    for parameter in signature.parameters.values():
        if parameter.name in names:
            parameter, by_keyword = parameter.replace(default=_Tuned()), True
        if by_keyword and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            parameter = parameter.replace(kind=parameter.KEYWORD_ONLY)
        if not (by_keyword and parameter.kind is parameter.VAR_POSITIONAL):
            parameters.append(parameter)
    return signature.replace(parameters=parameters)
