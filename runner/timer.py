"""Running and timing a compiled function the way its user would: one call, then wait."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from typing import ClassVar

import jax

from autotune.core.runtime.program import Program
from autotune.runner.clocks import Clock
from autotune.runner.race import SLOW_US

_MOST_CALLS = 31
_SPAN_US = 1500


class Timer:
    """A function and its inputs. `kernels` is how many it launches on a GPU, if that is known."""

    clock: ClassVar[Clock] = Clock()

    def __init__(
        self,
        function: Callable[..., Sequence[jax.Array]],
        inputs: Sequence[jax.Array],
        donated: Sequence[int] = (),
        kernels: int = 0,
    ) -> None:
        self.function, self.inputs = function, inputs
        self._donated, self._kernels = donated, kernels

    @classmethod
    def compile(cls, program: Program, inputs: Sequence[jax.Array] = ()) -> Timer:
        jitted = jax.jit(program.call, donate_argnums=program.donated, keep_unused=True)
        return cls(jitted.lower(*program.inputs).compile(), inputs, program.donated)

    def run(self, inputs: Sequence[jax.Array]) -> Sequence[jax.Array]:
        """The outputs for other inputs, which survive even if donated."""
        return jax.block_until_ready(self.function(*self._arguments(inputs)))

    def outputs(self, again: bool = False) -> Sequence[jax.Array]:
        return self.run(self.inputs)

    def sample(self) -> float:
        """One time in microseconds, taken once the caches and threads are no longer as a rival left them."""
        if (first := self._call()) > SLOW_US:
            return first
        times = [self._call()]
        while sum(times) < _SPAN_US and len(times) < _MOST_CALLS:
            times.append(self._call())
        return statistics.median_low(times[(len(times) - 1) // 2 :])

    def _call(self) -> float:
        arguments = self._arguments(self.clock.rotated(self.inputs))
        time_us, self._kernels = self.clock.time(self.function, arguments, self._kernels)
        return time_us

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
