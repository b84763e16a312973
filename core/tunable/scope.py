"""Tracing on behalf of `compile`, during which tunables say that they were called."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import functools
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import jax

from autotune.core.tunable.call import Call
from autotune.core.tunable.problem import Declaration
from autotune.manifests.settings import Settings

declared: weakref.WeakSet[Declaration] = weakref.WeakSet()
current: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("autotune.scope", default=None)


@dataclasses.dataclass(eq=False)
class Scope:
    """Tunables take their parameters from the store of these `settings`. Inner ones are `found` first."""

    settings: Settings
    found: dict[Hashable, tuple[Declaration, Call]] = dataclasses.field(default_factory=dict)

    def note(self, declaration: Declaration, call: Call) -> None:
        call = call.without_tracers()
        self.found.setdefault((declaration, call.abstract().key()), (declaration, call))


@contextlib.contextmanager
def enter(settings: Settings) -> Iterator[Scope]:
    scope = Scope(settings)
    token = current.set(scope)
    try:
        # A cached trace would hide the tunables inside it, and hold the parameters they had back then.
        with _cache_key()(object()) if declared else contextlib.nullcontext():
            yield scope
    finally:
        current.reset(token)


@functools.cache
def _cache_key() -> Any:
    """Made only once there is a tunable, since making it has every jitted function trace again."""
    return jax.make_user_context()
