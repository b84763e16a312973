"""What `autotune compile` works through: targets, each with its shapes, and the recorded profile."""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import jax

from autotune import arguments, compiling, loading, tuning
from autotune.core.runtime.program import Program
from autotune.manifests import profile, settings, specs
from autotune.manifests.errors import AutotuneError, UsageError
from autotune.manifests.settings import Settings
from autotune.manifests.targets import NamedTarget
from autotune.result import Result
from autotune.runner.records import Progress

Call = tuple[tuple[Any, ...], dict[str, Any]]


class Failure(NamedTuple):
    name: str
    signature: str
    error: AutotuneError


@dataclass
class Batch:
    """One failing target or shape does not stop the others."""

    overrides: Mapping[str, Any]  # the settings given as flags
    force: bool = False
    check: bool = False
    progress: Callable[[Progress], None] | None = None
    defer: Callable[..., None] | None = None  # takes the programs, in place of tuning them here
    loader: loading.Loader = field(default_factory=loading.Loader)

    def target(self, named: NamedTarget) -> Iterator[Result | Failure]:
        overrides = {**named.settings, **{k: v for k, v in self.overrides.items() if v is not None}}
        try:
            # The module may make arrays as it is imported, so this comes first.
            with compiling.precision(settings.current(**overrides).x64):
                function = self.loader.function(named.target.function, named.base)
                request = self._request(named.name, compiling.settings_for(function, overrides))
                for call in self._made(named) if named.target.inputs else _typed(named):
                    work = functools.partial(_tune_call, request, function, call)
                    yield from attempt(request, arguments.describe(call), work)
        except AutotuneError as error:
            yield Failure(named.name, "", error)

    def recorded(self, recorded: profile.Recorded) -> Iterator[Result | Failure]:
        request = self._request(recorded.name, settings.current(**self.overrides))
        yield from attempt(request, recorded.signature, functools.partial(_tune_recorded, request, recorded))

    def _request(self, name: str, settings: Settings) -> tuning.Request:
        return tuning.Request(name, settings, self.force, self.check, self.progress, self.defer)

    def _made(self, named: NamedTarget) -> list[Call]:
        reference = str(named.target.inputs)
        make = self.loader.function(reference, named.base)
        with loading.user_code(reference):
            made = make()
            calls = list(made) if isinstance(made, list | Iterator) else [made]
        if not calls or not all(map(_is_call, calls)):
            raise UsageError(
                f"{reference} should return (args, kwargs), as in ((x, w), {{}}), or a list of them"
            )
        return [(tuple(args), dict(kwargs)) for args, kwargs in calls]


def _is_call(call: Any) -> bool:
    paired = isinstance(call, tuple) and len(call) == 2
    return paired and isinstance(call[0], tuple | list) and isinstance(call[1], Mapping)


def _typed(named: NamedTarget) -> list[Call]:
    parsed = [specs.parse_argument(text) for text in named.target.args]
    dims = specs.bindings([value for _, value in parsed], named.target.dims)
    args, kwargs = [], {}
    for keyword, value in parsed:
        loaded = arguments.load_array(named.base / value.expanduser()) if isinstance(value, Path) else value
        if keyword in kwargs:
            raise UsageError(f"the argument {keyword} is given twice")
        args.append(loaded) if keyword is None else kwargs.update({keyword: loaded})
    return [arguments.bind((tuple(args), kwargs), binding) for binding in dims]


def attempt(
    request: tuning.Request, signature: str, work: Callable[[], Result]
) -> Iterator[Result | Failure]:
    try:
        result = work()
        yield from result.tunables
        yield result
        compiling.require_measured(result, request.settings)
    except tuning.Deferred as deferred:
        for inner in deferred.tunables:
            yield from attempt(request, inner.signature, inner.model_copy)
    except AutotuneError as error:
        yield Failure(request.name, signature, error)
    except Exception as error:  # ours, since the user's own were turned into the above
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = f"{Path(frame.filename).name}:{frame.lineno}"
        message = f"this is a bug in autotune; please report it. {type(error).__name__} at {where}: {error}"
        yield Failure(request.name, signature, AutotuneError(message))


def _tune_call(request: tuning.Request, function: Callable[..., Any], call: Call) -> Result:
    arguments.require_fit(function, *call)
    return compiling.tune_call(request, function, *call, functools.partial(loading.user_code, "tracing it"))


def _tune_recorded(request: tuning.Request, recorded: profile.Recorded) -> Result:
    program = Program.from_bytes(profile.program_bytes(request.settings.store, recorded))
    types = [spec.dtype for spec in (*program.inputs, *program.outputs)]
    with compiling.precision(any(jax.dtypes.canonicalize_dtype(dtype) != dtype for dtype in types)):
        return tuning.tune(request, program, recorded.signature)
