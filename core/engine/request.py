"""Finding the solution for one traced signature: in the store, near it, or from the cost model."""

from __future__ import annotations

import dataclasses
import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from autotune.core.compiler import Choice, Compiler, code_version
from autotune.core.engine import ffi, keys
from autotune.core.engine.primitive import Flat
from autotune.core.runtime import devices
from autotune.core.runtime.capture import Body, Capture, export
from autotune.core.runtime.launch import lock
from autotune.manifests.errors import AutotuneError, AutotuneWarning, StoreError
from autotune.manifests.generation import Generation
from autotune.manifests.schema import Key
from autotune.manifests.settings import Settings
from autotune.manifests.store import Store

Source = Literal["measured", "transferred", "modeled", "default"]

_UNMEASURED = "only on a CPU do kernels run before `autotune compile` has measured them on the device"
_MUCH_SLOWER = 1.5  # Below this, a measurement of another shape is trusted over the cost model.

# A child forked while another thread is inside LLVM would wait for llvmlite's lock for ever.
os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What to run, and why."""

    source: Source
    reason: str
    choice: Choice = ()
    generation: Path | None = None
    objects: Mapping[str, bytes] = dataclasses.field(default_factory=dict, repr=False)
    stored: bool = False  # It is the store's answer for this very program.

    @property
    def has_kernels(self) -> bool:
        return any(tiling is not None for tiling in self.choice)


def label(name: str, signature: str) -> str:
    """A call in a message. A model has hundreds of leaves, and the batch is usually among the last."""
    types = signature.split(", ")
    if len(types) > 8:
        types[3:-3] = [f"{len(types) - 6} more"]
    return f"{name}({', '.join(types)})"


class Miss(AutotuneError):
    """Nothing is stored for a signature, and `on_miss` is "error"."""


class Request:
    """One body under one set of settings. It is exported and analysed when first needed, and once."""

    def __init__(self, name: str, body: Body, settings: Settings) -> None:
        self.name, self.body, self.settings = name, body, settings
        self.hardware, self.platform = devices.hardware(), devices.platform()
        self.store = Store(settings.store)
        self._analysis: tuple[Capture, Compiler] | None = None
        self._nearest: Generation | None = None

    @property
    def capture(self) -> Capture:
        """Like all that needs the program, raises NotExportable."""
        return self._analyse()[0]

    @property
    def compiler(self) -> Compiler:
        return self._analyse()[1]

    def key(self) -> Key:
        return keys.key_for(self.compiler, self.body.signature, self.settings, self.hardware)

    def known(self) -> Plan | None:
        """The plan, if the settings or the store leave nothing for the policy to decide. Raises Miss."""
        if self.settings.mode == "off":
            return Plan("default", "the mode is off")
        if not devices.target(self.hardware):
            return Plan("default", devices.no_kernels(self.hardware))
        has_results = self._has_results()
        if has_results and (generation := self.store.lookup(self.key())):
            source = generation.ranking.source
            if plan := self._plan(generation, source, f"a {source} result is stored"):
                return plan
        if self.settings.on_miss == "error":
            raise Miss(
                f"{label(self.name, self.body.signature)} is not tuned, and on_miss is 'error': "
                f"{self.miss()}. Tune it with `autotune compile`, or set on_miss to 'model' or 'default'."
            )
        if self.settings.on_miss == "default":
            return Plan("default", "nothing is stored for it, and on_miss is 'default'")
        if self.hardware.platform != "cpu":
            return Plan("default", _UNMEASURED)
        self._nearest = self.store.nearest(self.key()) if has_results else None
        # Measured for this very program, on other hardware or under other limits.
        return self._transfer(self._nearest) if self._nearest and self._same_program(self._nearest) else None

    def untuned(self) -> Plan:
        """Where `known` has no plan: the nearest tuned shape's solution, else the cost model's."""
        if plan := self._nearest and self._transfer(self._nearest):
            return plan
        choice = self.compiler.modeled(keys.limits(self.settings), 1)[0][0]
        plan = Plan("modeled", "the cost model predicts a gain", choice)
        if plan.has_kernels:
            return plan
        why = "the cost model predicts no clear gain" if self.compiler.groups else "it has nothing to fuse"
        return Plan("default", why)

    def miss(self) -> str:
        """Why the store has nothing under this key."""
        return self.store.explain_miss(self.name, self.key())

    def build(self, plan: Plan) -> Flat | None:
        """The function to trace in place of the body, if the plan has any kernels."""
        if not plan.has_kernels:
            return None
        ffi.require(plan.objects)
        program = self.compiler.build(plan.choice, plan.objects).program
        return functools.partial(self.capture.call, program)

    def _analyse(self) -> tuple[Capture, Compiler]:
        if self._analysis is None:
            capture = export(self.body, platform=self.platform)
            self._analysis = capture, keys.compiler_for(capture.program, self.hardware)
        return self._analysis

    def _has_results(self) -> bool:
        """Asked first, so that a project which has tuned nothing pays for no export."""
        try:
            return any(".pgo." in folder for folder in self.store.folders())
        except StoreError:
            return True  # The lookup will warn.

    def _same_program(self, generation: Generation) -> bool:
        return generation.manifest.key.digest == self.compiler.digest

    def _transfer(self, generation: Generation) -> Plan | None:
        where = "other hardware or limits" if self._same_program(generation) else "another shape"
        plan = self._plan(generation, "transferred", f"the nearest result was measured for {where}")
        pairs = zip(generation.manifest.key.extents, self.compiler.extents, strict=False)
        close = all(max(pair) <= 2 * min(pair) for pair in pairs)
        used = max((tiling.cores for tiling in plan.choice if tiling), default=0) if plan else 0
        idle = 0 < 2 * used < keys.limits(self.settings).max_cores
        return plan if plan and ((close and not idle) or self._suits(plan)) else None

    def _suits(self, plan: Plan) -> bool:
        """That XLA won, or that few cores did, says little about a far larger shape or machine."""
        if not plan.has_kernels:
            return False
        limits = keys.limits(self.settings)
        spaces = (self.compiler.space(g, limits) for g in range(len(plan.choice)))
        each = zip(spaces, plan.choice, self.compiler.groups, strict=True)
        us = sum((s.predict(t) if t else s.default_us) * group.repeats for s, t, group in each)
        return us <= _MUCH_SLOWER * self.compiler.modeled(limits, 1)[0][1]

    def _plan(self, generation: Generation, source: Source, reason: str) -> Plan | None:
        try:
            choice = keys.choice_of(generation.ranking.solutions[0])
        except ValueError as error:
            warnings.warn(f"Skipping {generation.path}: {error}", AutotuneWarning, stacklevel=2)
            return None
        fresh = generation.manifest.code_version == code_version(self.compiler.target)
        if self.compiler.target.is_cuda and not (fresh and source == "measured"):
            stale = "its code has changed since it was measured; run `autotune compile` again"
            why = stale if source == "measured" else _UNMEASURED
            return Plan("default", why, generation=generation.path, stored=True)
        if choice and (source == "transferred" or not fresh):
            choice = self.compiler.adapt(choice, keys.limits(self.settings))
        same = self._same_program(generation)
        if same and not fresh:
            reason += "; its code is stale, so it is generated again"
        objects = generation.kernel.objects if same and fresh else {}
        return Plan(source, reason, choice, generation.path, objects, stored=same)
