"""The configurations that a tunable declares, and which of them suit a call."""

from __future__ import annotations

import functools
import inspect
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from autotune.core.tunable.call import Call
from autotune.core.tunable.values import Namer, config_id
from autotune.manifests.errors import UsageError, quote, suggest

MAX_CONFIGS = 50_000

Params = Mapping[str, Any]
Constraint = Callable[..., Any]


class Config(NamedTuple):
    id: str
    params: Params


class Space:
    """`signature` is the function's. Raises UsageError for a declaration that cannot be meant."""

    def __init__(
        self,
        signature: inspect.Signature,
        lists: Mapping[str, Any],
        configs: Iterable[Params] | None,
        where: Constraint | Sequence[Constraint] | None,
        default: Params | Callable[..., Params] | None,
    ) -> None:
        self._signature, self._default = signature, {} if default is None else default
        self._where: Any = () if where is None else where if isinstance(where, list | tuple) else [where]
        if not all(map(callable, self._where)):
            raise UsageError("where= takes a function, or a list of them, such as lambda x, block: block < 9")
        self._lists = {name: _listed(name, values) for name, values in lists.items()}
        self._rows = [{}] if configs is None else _listed("configs", configs)
        if not all(isinstance(row, Mapping) for row in self._rows):
            raise UsageError("configs= takes a list of dictionaries, such as [{'block': 64}, {'block': 128}]")
        in_rows = list(dict.fromkeys(name for row in self._rows for name in row))
        self.names = (*in_rows, *self._lists)
        self._own = {n: p.default for n, p in signature.parameters.items() if p.default is not p.empty}
        self._namers: dict[str, Namer] = defaultdict(Namer)
        self._validate()

    @functools.cached_property
    def declared(self) -> list[Config]:
        """Every configuration, once each, in the order written."""
        combinations = itertools.product(self._rows, *self._lists.values())
        rows = (self._own | dict(row) | dict(zip(self._lists, v, strict=True)) for row, *v in combinations)
        return list({config.id: config for config in map(self._config, rows)}.values())

    def allows(self, config: Config, call: Call) -> bool:
        return all(self.consult(constraint, call, config.params) for constraint in self._where)

    def default(self, call: Call) -> Config:
        """The declared default or, if `where` rules it out, the most similar one that is allowed."""
        first, call = self.declared[0].params, call.abstract()
        given = self.consult(self._default, call, {}) if callable(self._default) else self._default
        wanted = self._config({**first, **self._own, **self._checked(given)})
        if self.allows(wanted, call):
            return wanted
        for config in sorted(self.declared, key=lambda config: _distance(config.params, wanted.params)):
            if self.allows(config, call):
                return config
        raise UsageError(f"where= allows no configuration for ({call}); add one that suits these shapes")

    def consult(self, helper: Callable[..., Any], call: Call, params: Params) -> Any:
        """Call one of the user's helpers with whichever of the arguments and parameters it names.

        Its positional parameters with other names take the arguments in order.
        """
        args, kwargs = call.arguments()
        known = {**self._own, **kwargs, **dict(zip(self._positional, args, strict=False))}
        known = {name: value for name, value in known.items() if name not in self.names} | dict(params)
        taken = _parameters(helper)
        names = itertools.chain(self._positional, itertools.repeat(""))
        rest = [value for value, name in zip(args, names, strict=False) if name not in taken]
        positional, named = [], dict[str, Any]()
        for name, parameter in taken.items():
            if parameter.kind is parameter.VAR_POSITIONAL:
                positional += rest
            elif parameter.kind is parameter.VAR_KEYWORD:
                named |= {key: value for key, value in {**kwargs, **params}.items() if key not in taken}
            elif parameter.kind is parameter.KEYWORD_ONLY:
                named |= {name: known[name]} if name in known else {}
            elif name in known or parameter.default is not parameter.empty:
                positional.append(known.get(name, parameter.default))
            elif rest:
                positional.append(rest.pop(0))
            else:
                helper_name = getattr(helper, "__name__", "a helper")
                raise UsageError(f"{helper_name} takes {name!r}, but can only be given {', '.join(known)}")
        return helper(*positional, **named)

    @functools.cached_property
    def _positional(self) -> list[str]:
        parameters = self._signature.parameters.values()
        return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]

    def _config(self, values: Params) -> Config:
        params = {name: values[name] for name in self.names}
        return Config(config_id({name: self._namers[name](value) for name, value in params.items()}), params)

    def _checked(self, default: Any) -> Params:
        if not isinstance(default, Mapping):
            example = f"{{{self.names[0]!r}: ...}}"
            raise UsageError(f"the default should be a dictionary, as in {example}, not {quote(default)}")
        for name in default.keys() - set(self.names):
            raise UsageError(
                f"the default sets {name!r}, which is not tuned.{suggest(str(name), self.names)}"
            )
        return default

    def _validate(self) -> None:
        if not self.names:
            raise UsageError("there is nothing to tune; write it like @autotune.tunable(block=[64, 128])")
        size = len(self._rows) * math.prod(map(len, self._lists.values()))
        if size > MAX_CONFIGS:
            raise UsageError(
                f"{size:,} configurations are over the limit of {MAX_CONFIGS:,}; use fewer values"
            )
        for name in self.names:
            try:
                self._signature.bind_partial(**{name: None})
            except TypeError:
                known = [*self._signature.parameters, "configs", "where", "default", "reference"]
                hint = suggest(str(name), set(known) - {name})
                raise UsageError(f"the function has no keyword parameter {name!r}.{hint}") from None
            if self.names.count(name) > 1:
                raise UsageError(f"{name} has a list of its own and is in configs= too; keep one")
            if name not in self._lists and name not in self._own and any(name not in r for r in self._rows):
                raise UsageError(f"one of configs= lacks {name!r}, for which the function has no default")
        if not callable(self._default):
            self._checked(self._default)


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes | Mapping | set | frozenset) or not isinstance(values, Iterable):
        raise UsageError(f"{name}= takes a list of what to try, not {quote(values)}")
    if not (listed := list(itertools.islice(values, MAX_CONFIGS + 1))):
        raise UsageError(f"{name}= is empty; give it at least one value")
    return listed


@functools.lru_cache(64)
def _parameters(helper: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(helper).parameters


def _distance(ours: Params, theirs: Params) -> float:
    def apart(a: Any, b: Any) -> float:
        if all(isinstance(x, int | float) and x > 0 for x in (a, b)):
            return abs(math.log2(a / b))
        return float(a != b)

    return sum(apart(value, theirs[name]) for name, value in ours.items())
