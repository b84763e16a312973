"""What is cached for one signature of one function."""

from __future__ import annotations

import dataclasses
import threading
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.extend import core

from autotune.core.engine import primitive
from autotune.core.engine.mutation import watched
from autotune.core.engine.request import Plan, Request, label
from autotune.core.engine.signatures import Args, Kwargs, Parameters, single_jit
from autotune.core.runtime import devices
from autotune.core.runtime.capture import Body, obstacle, signature

UNSETTLED = -1

# XLA does not report the memory behind a CPU executable. These fit the growth of a process.
_EXECUTABLE_BYTES = 1 << 20
_EQUATION_BYTES = 16 << 10


class Entry:
    """Starts with `jax.jit`'s own executable, the default. Tracing here raises the function's errors."""

    def __init__(
        self,
        function: Callable[..., Any],
        keywords: Mapping[str, Any],
        args: Args,
        kwargs: Kwargs,
        key: Any,
        evict: Callable[[Entry], None],
    ) -> None:
        self.function, self.keywords, self.key, self._evict = function, keywords, key, evict
        self.default = single_jit(function, watched(function), keywords)
        self.traced = self.default.trace(*args, **kwargs)
        self.obstacle = obstacle(self.traced, keywords)
        self.call: Callable[..., Any] = self.default
        self.plan: Plan | None = None
        self.request: Request | None = None  # kept only while the policy may change its mind
        self.settled_at = UNSETTLED  # the revision of `autotune.config` that `call` was chosen under
        self.generated_under: Any = None  # the limits, if the policy had code generated
        self.failed = self.evicted = False
        self.requests = self.used = 0
        self.nbytes = self._executable_bytes = _estimate(self.traced.jaxpr)
        self.on_call: Callable[[], None] | None = None
        self.lock = threading.RLock()
        self._executable = self.call

    def __str__(self) -> str:
        return label(self.traced.fun_name, signature(self.traced.jaxpr.in_avals))

    def evict(self) -> None:
        self._evict(self)

    def install(self, plan: Plan, executable: Callable[..., Any] | None = None) -> None:
        """Run `executable`, or else the default, from now on."""
        self.plan = dataclasses.replace(plan, objects={})
        self._executable = run = executable or self.default
        self.nbytes = self._executable_bytes * (1 if run is self.default else 2)
        on_call = self.on_call

        def reported(*args: Any, **kwargs: Any) -> Any:
            result = run(*args, **kwargs)
            on_call()  # type: ignore[misc]
            return result

        self.call = reported if on_call else run

    def relabel(self, plan: Plan) -> None:
        """Go on with the same executable."""
        self.install(plan, self._executable)

    def prepare(
        self, body: Body, parameters: Parameters, args: Args, kwargs: Kwargs
    ) -> Callable[[primitive.Flat], Callable[..., Any]]:
        """Do the part of making another executable that needs a call's arguments, and return the rest.

        The rest takes the function to run in place of `body`, and may be done on another thread.
        """
        out_tree, slot = self.traced.out_tree, _Slot()
        # JAX caches a primitive's parameters until its jaxpr dies, and the solution keeps that alive.
        weak = weakref.proxy(slot)
        here = devices.platform()  # Arguments that are on another kind of device take the call there.
        slot.server = primitive.Server(
            self.traced.fun_name, lambda _, on: weak.solution if on == here else None
        )

        def serve(*args: Any, **kwargs: Any) -> Any:
            return out_tree.unflatten(primitive.call(body, slot.server, parameters.leaves(args, kwargs)))

        jitted = single_jit(self.function, serve, self.keywords)
        traced = jitted.trace(*args, **kwargs)

        def finish(solution: primitive.Flat) -> Callable[..., Any]:
            slot.solution = solution
            traced.lower().compile()  # Into JAX's caches: whatever can fail does so here, not in a call.
            return jitted

        return finish


class _Slot:
    server: primitive.Server
    solution: primitive.Flat


def _estimate(closed: core.ClosedJaxpr) -> int:
    constants = sum(jax.typeof(x).size * jax.typeof(x).dtype.itemsize for x in closed.consts)
    return _EXECUTABLE_BYTES + _EQUATION_BYTES * _count(closed.jaxpr, set()) + constants


def _count(jaxpr: core.Jaxpr, seen: set[int]) -> int:
    if id(jaxpr) in seen:
        return 0
    seen.add(id(jaxpr))
    return len(jaxpr.eqns) + sum(_count(inner, seen) for inner in core.subjaxprs(jaxpr))
