"""A callable that sends each call to the cached executable of its signature."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
from jax.extend.core import find_top_trace

from autotune.core.engine import cache, primitive
from autotune.core.engine.cache import tick
from autotune.core.engine.decisions import Decider, log
from autotune.core.engine.entry import UNSETTLED, Entry
from autotune.core.engine.mutation import watched
from autotune.core.engine.signatures import (
    TOP_LEVEL,
    Args,
    Kwargs,
    OtherSignature,
    Parameters,
    named_like,
    trace_context,
)
from autotune.core.runtime.capture import Body, obstacle
from autotune.manifests.settings import config

# After this many calls in a row with one signature, the next is sent there without a look at its arguments.
# Being wrong costs about what looking would have cost in that many calls.
_STREAK = 100


class Dispatcher:
    """An entry's executable checks the signature itself, in JAX's C++, so a warm call only has to guess."""

    def __init__(
        self, function: Callable[..., Any], keywords: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> None:
        plain: Any = jax.jit(watched(function) if callable(function) else function, **keywords)
        named_like(function, self)
        self._function, self._keywords, self._plain = function, keywords, plain
        self._parameters = parameters = Parameters(function, keywords)
        self._decider = decider = Decider(plain.__name__, parameters, overrides)
        self._stats = decider.stats
        server = primitive.Server(decider.name, decider.solve)

        def stage(*args: Any, **kwargs: Any) -> Any:
            traced = plain.trace(*args, **kwargs)
            if obstacle(traced, keywords):
                return plain(*args, **kwargs)
            outputs = primitive.call(Body.of(traced), server, parameters.leaves(args, kwargs))
            return traced.out_tree.unflatten(outputs)

        self._staged: Any = jax.jit(named_like(function, stage), **keywords)
        self._entries: dict[tuple[Hashable, Hashable], Entry] = {}  # by signature and trace context
        self._recent: dict[Hashable, Entry] = {}  # by signature alone
        self._usual: Entry | None = None
        self._previous: Entry | None = None
        self._streak = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if find_top_trace(()) is not TOP_LEVEL:
            return self._staged(*args, **kwargs)
        entry = self._usual or self._guess(args, kwargs)
        if entry is not None and entry.settled_at == config.revision:
            try:
                result = entry.call(*args, **kwargs)
            except OtherSignature:
                pass
            except RuntimeError:
                if not jax.no_tracing.value:  # With that set, JAX refuses before our check is reached.
                    raise
            else:
                entry.used = tick()
                self._stats.executions += 1
                return result
        return self._resolve(args, kwargs)

    def _guess(self, args: Args, kwargs: Kwargs) -> Entry | None:
        try:
            entry = self._recent.get(self._parameters.signature(args, kwargs))
        except Exception:
            return None
        if entry is not self._previous:
            self._previous, self._streak = entry, 0
        elif self._streak < _STREAK:
            self._streak += 1
        else:
            self._usual = entry
        return entry

    def _resolve(self, args: Args, kwargs: Kwargs) -> Any:
        """The slow path: find or make the entry, decide what it runs, and run it."""
        self._usual, self._streak = None, 0
        if jax.config.jax_disable_jit:  # type: ignore[attr-defined]
            return self._function(*args, **kwargs)
        for attempt in range(2):
            entry = self._entry(args, kwargs)
            if entry is None:
                break
            self._stats.executions += attempt == 0
            entry.requests += 1
            entry.used = tick()
            if entry.settled_at != config.revision and not jax.no_tracing.value:
                self._decider.decide(entry, args, kwargs)
            if len(self._entries) == 1:
                self._usual = entry
            try:
                return entry.call(*args, **kwargs)
            except OtherSignature:  # JAX has dropped the trace from its own caches.
                self._forget(entry)
        return self._plain(*args, **kwargs)

    def _entry(self, args: Args, kwargs: Kwargs) -> Entry | None:
        """None for arguments that `jax.jit` is sure to refuse, so that it can say why in its own words."""
        try:
            key = self._parameters.signature(args, kwargs), trace_context()
            entry = self._entries.get(key)
        except Exception:
            return None
        if entry is None:
            if jax.no_tracing.value:
                return None
            evict = functools.partial(_evict, weakref.ref(self))
            entry = Entry(self._function, self._keywords, args, kwargs, key, evict)
        with cache.lock:
            self._recent[key[0]] = entry = self._entries.setdefault(key, entry)
        return entry

    def _forget(self, entry: Entry) -> None:
        with cache.lock:
            entry.evicted, entry.settled_at = True, UNSETTLED
            cache.discard(entry)
            for table, key in ((self._entries, entry.key), (self._recent, entry.key[0])):
                if table.get(key) is entry:
                    del table[key]
            self._usual = self._previous = None

    def clear_cache(self) -> None:
        """Drop every trace and executable. The counts stay."""
        with cache.lock:
            for entry in list(self._entries.values()):
                self._forget(entry)
        self._staged.clear_cache()
        self._plain.clear_cache()


def _evict(owner: weakref.ref[Dispatcher], entry: Entry) -> None:
    if dispatcher := owner():
        dispatcher._forget(entry)
        dispatcher._stats.evictions += 1
        log.info("%s: evicted", str(entry))
