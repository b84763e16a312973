"""Answers the runner's questions about a tunable, from the one process that has its code."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autotune.core.runtime.capture import NotExportable, signature, typed
from autotune.core.tunable.call import Call
from autotune.core.tunable.deadline import Overdue, deadline
from autotune.core.tunable.problem import Problem
from autotune.core.tunable.variant import Variant
from autotune.manifests.errors import UsageError
from autotune.manifests.hashing import sha256_json
from autotune.runner import contest, inputs
from autotune.runner.log import Dropped, Wrong, summary
from autotune.runner.records import Menu


class Exporter:
    """Making one runs the default, the reference and the constraints, so that their errors come first."""

    def __init__(self, problem: Problem, call: Call) -> None:
        self._problem, declared, self._default = problem, problem.declared, problem.default_variant
        others = (config for config in problem.configs.values() if config.id != problem.default.id)
        allowed = [config.id for config in others if declared.space.allows(config, problem.call)]
        self.inputs = self._default.inputs(call.arrays)
        self.traced: dict[str, None] = {}  # the configurations tried here whose tracing came to an end
        self._variant = functools.lru_cache(32)(lambda config: problem.trace(problem.configs[config]))
        self._reference = self._trace_reference() if declared.reference else None
        self._reference_digest = self._reference.digest if self._reference else ""
        self.menu = Menu(
            default=problem.default.id,
            configs=allowed,
            has_reference=declared.reference is not None,
            rtol=declared.rtol,
            atol=declared.atol,
        )

    def answer(self, name: str) -> bytes:
        """Raises Dropped for a configuration that does not become a program like the default's."""
        if name == Menu.NAME:
            return self.menu.model_dump_json().encode()
        if name == Menu.REFERENCE and self._reference:
            return self._reference.program().to_bytes()
        if name == self.menu.default:
            return self._default.program().to_bytes()
        return self._guarded(name, lambda variant: self._like_default(variant).program().to_bytes())

    def digest(self, name: str) -> str:
        """What stands under a name now, to tell an edit by. Empty where that cannot be said."""
        if name == Menu.NAME:
            return sha256_json([sorted(self.menu.configs), self.menu.has_reference])
        if name == Menu.REFERENCE:
            return self._reference_digest
        try:
            return self._guarded(name, lambda variant: variant.digest)
        except Dropped:
            return ""

    def evaluate_reference(self) -> None:
        """One that JAX cannot export, such as NumPy code, runs here, and stands as a program of constants."""
        if not self.menu.has_reference or self._reference:
            return
        types, specs = self._problem.call.arrays, self._default.program().inputs

        def run(arrays: inputs.Arrays) -> list[Any]:
            return self._reference_outputs(*map(typed, arrays, types))

        given = [None if array is None else jnp.asarray(array) for array in self.inputs]
        if not (found := inputs.find(run, specs, given, self._problem.settings.seed)):
            raise UsageError("the reference's outputs are constant or not finite; give real inputs")
        self.inputs = list(map(np.asarray, found[0]))
        self._reference = Variant(lambda *_: found[1], types)

    def _trace_reference(self) -> Variant | None:
        try:
            variant = Variant(self._reference_outputs, self._problem.call.arrays)
            variant.program()
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, NotExportable):
            return None
        return variant

    def _reference_outputs(self, *arrays: Any) -> list[Any]:
        """In the default's dtypes, since a reference is often computed in wider ones."""
        declared: Any = self._problem.declared
        found = declared.space.consult(declared.reference, self._problem.call._replace(arrays=arrays), {})
        outputs, wanted = jax.tree.leaves(found), jax.tree.leaves(self._default.outputs)
        if list(map(np.shape, outputs)) != [output.shape for output in wanted]:
            raise UsageError(f"the reference returns {_types(outputs)}, but the default {_types(wanted)}")
        return [jnp.asarray(output, like.dtype) for output, like in zip(outputs, wanted, strict=True)]

    def _like_default(self, variant: Variant) -> Variant:
        ours, theirs = (str(jax.tree.structure(each.outputs)) for each in (variant, self._default))
        if ours != theirs:
            raise Wrong(f"it returns {ours}, not {theirs}")
        return variant

    def _guarded(self, config: str, use: Callable[[Variant], Any]) -> Any:
        self.traced[config] = None
        try:
            with deadline(contest.COMPILE_SECONDS):
                return use(self._variant(config))
        except Overdue:
            del self.traced[config]
            raise Dropped(f"it hung for {contest.COMPILE_SECONDS:.3g} s while being traced", "hung") from None
        except Wrong as error:
            raise Dropped(str(error), "wrong") from None
        except NotExportable as error:
            raise Dropped(str(error), "failed") from None
        except (Exception, SystemExit) as error:
            raise Dropped(summary(error), "failed") from None


def _types(outputs: list[Any]) -> str:
    return signature(list(map(jax.typeof, outputs)))
