"""What a call of a tunable runs: the stored winner for its signature, else the default."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
from jax.extend.core import find_top_trace

from autotune.core.engine import cache
from autotune.core.engine.decisions import log
from autotune.core.engine.entry import UNSETTLED
from autotune.core.engine.request import Miss, label
from autotune.core.engine.signatures import TOP_LEVEL
from autotune.core.tunable import scope
from autotune.core.tunable.call import Call, Static
from autotune.core.tunable.problem import Declaration, Problem
from autotune.core.tunable.space import Config, Params
from autotune.manifests.errors import AutotuneWarning, UsageError
from autotune.manifests.settings import Settings, config, current

EDITED = "graph: the function has changed"

_inlined: weakref.WeakSet[Declaration] = weakref.WeakSet()  # those that other functions' traces hold


class _Entry:
    """One signature's executable, in the engine's cache."""

    nbytes = 1 << 20

    def __init__(self, table: dict[Hashable, _Entry], key: Hashable) -> None:
        self._table, self._key = table, key
        self.used, self.settled_at = 0, UNSETTLED
        self.params: Params | None = None
        self.run: Callable[..., Any]

    def evict(self) -> None:
        self._table.pop(self._key, None)


class Server:
    def __init__(self, declared: Declaration) -> None:
        self.declared = declared
        self._entries: dict[Hashable, _Entry] = {}
        scope.declared.add(declared)

    def run(self, call: Call, pinned: Params) -> Any:
        """With any parameter `pinned`, the store is bypassed and the others are the default's."""
        if (tuning := scope.current.get()) is None:
            if find_top_trace(()) is not TOP_LEVEL:
                _inlined.add(self.declared)
            return self.entry(call, pinned).run(*call.arrays)
        params = self._params(call, pinned, tuning.settings.model_copy(update=_WHILE_TUNING))
        result = call.flat(self.declared.function, params)(*call.arrays)
        if not pinned:
            tuning.note(self.declared, call)
        return result

    def entry(self, call: Call, pinned: Params) -> _Entry:
        key = call.key(), tuple((name, Static.of(_hashable(value))) for name, value in pinned.items())
        try:
            entry = self._entries.get(key)
        except TypeError as error:
            advice = "pass arrays, pytrees of them, and hashable values"
            raise UsageError(f"{self.declared.name} was given an {error}; {advice}") from None
        if entry is None or entry.settled_at != config.revision:
            revision, settings = config.revision, current()
            params = self._params(call, pinned, settings)
            with cache.lock:
                entry = entry or _Entry(self._entries, key)
                if entry.params is None or any(v is not entry.params[name] for name, v in params.items()):
                    entry.run, entry.params = jax.jit(call.flat(self.declared.function, params)), params
                entry.settled_at, self._entries[key] = revision, entry
                cache.admit(entry, settings.cache_entries, settings.cache_bytes)
        entry.used = cache.tick()
        return entry

    def _params(self, call: Call, pinned: Params, settings: Settings) -> Params:
        if len(pinned) == len(self.declared.space.names):
            return pinned
        with _outside_any_trace():
            problem = Problem(self.declared, call, settings)
            return {**problem.default.params, **pinned} if pinned else _choose(problem).params


_WHILE_TUNING = {"mode": "lazy", "on_miss": "default"}


def retrace_callers(declared: Declaration) -> None:
    """Have the functions that were traced with its earlier parameters take the new ones."""
    if declared in _inlined:
        _inlined.discard(declared)
        cache.clear()
        jax.clear_caches()


def _choose(problem: Problem) -> Config:
    settings, call = problem.settings, label(problem.declared.name, str(problem.call))
    strict = settings.on_miss == "error" and settings.mode != "off"
    winner, why = (None, "the mode is off") if settings.mode == "off" else _look_up(problem, strict)
    if winner is None and strict:
        raise Miss(
            f"{call} is not tuned, and on_miss is 'error': {why}. "
            "Tune it with `autotune compile`, or set on_miss to 'default'."
        )
    log.info("%s: %s, because %s", call, (winner or problem.default).id, why)
    return winner or problem.default


def _look_up(problem: Problem, explained: bool) -> tuple[Config | None, str]:
    try:
        if not explained and not problem.may_be_stored():
            return None, "nothing is stored for it"
        if (generation := problem.store.lookup(problem.key)) is None:
            return None, problem.store.explain_miss(problem.declared.name, problem.key)
        winner = problem.winner(generation)
    except AutotuneWarning:
        raise
    except Exception as error:  # If the default is at fault, calling it says so in the function's own words.
        return None, f"{type(error).__name__}: {error}"
    return winner, "a measured result is stored" if winner else EDITED


@contextlib.contextmanager
def _outside_any_trace() -> Iterator[None]:
    """Inside `shard_map` too, a tunable is known by the types of its own arguments."""
    with jax.core.eval_context(), jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        yield


def _hashable(value: Any) -> Any:
    if isinstance(value, dict):
        return frozenset((key, _hashable(item)) for key, item in value.items())
    return (list, *map(_hashable, value)) if isinstance(value, list) else value
