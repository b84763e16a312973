"""Running and timing a compiled function the way its user would: one call, then wait."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Sequence

import jax

from autotune.core.runtime.program import Program

PROFILER = "perf_counter"

_MOST_CALLS = 31
_CACHES_MATTER_US = 20_000


class Timer:
    """A function and its inputs. A sample is the median of as many calls as fit in `span_us`."""

    def __init__(
        self,
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[jax.Array],
        donated: Sequence[int] = (),
        span_us: float = 400,
    ) -> None:
        self.function, self.inputs = function, inputs
        self._donated, self._span_us = donated, span_us

    @classmethod
    def compile(cls, program: Program, inputs: Sequence[jax.Array] = (), span_us: float = 400) -> Timer:
        jitted = jax.jit(program.call, donate_argnums=program.donated, keep_unused=True)
        return cls(jitted.lower(*program.inputs).compile(), inputs, program.donated, span_us)

    def run(self, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """The outputs for other inputs, which survive even if donated."""
        return jax.block_until_ready(self.function(*self._arguments(inputs)))

    def outputs(self, again: bool = False) -> Sequence[jax.Array]:
        return self.run(self.inputs)

    def sample(self) -> float:
        times = [self._call()]
        if times[0] < _CACHES_MATTER_US:
            times = [self._call()]  # The first call found the caches and threads as a rival left them.
        while sum(times) < self._span_us and len(times) < _MOST_CALLS:
            times.append(self._call())
        return statistics.median_low(times)

    def _call(self) -> float:
        arguments = self._arguments(self.inputs)
        start = time.perf_counter_ns()
        for output in self.function(*arguments):
            output.block_until_ready()
        return (time.perf_counter_ns() - start) / 1e3

    def _arguments(self, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        if not self._donated:
            return inputs
        arguments = list(inputs)
        copies = jax.block_until_ready(_copy([inputs[index] for index in self._donated]))
        for index, copy in zip(self._donated, copies, strict=True):
            arguments[index] = copy
        return arguments


@jax.jit
def _copy(arrays: list[jax.Array]) -> list[jax.Array]:
    return [array.copy() for array in arrays]
