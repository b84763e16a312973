"""How one call is timed: by the wall clock, or on a GPU by CUPTI's records of its kernels."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import jax

from autotune.runner.cupti import Activity, CuptiError

Arrays = Sequence[jax.Array]

_MOST_COPIES, _KEPT_ROTATIONS = 64, 2
_LEAST_US = 0.01  # A program may have nothing to launch.


class Clock:
    name = "perf_counter"

    def rotated(self, inputs: Arrays) -> Arrays:
        """The arrays to time the next call on."""
        return inputs

    def time(self, function: Callable[..., Arrays], arguments: Arrays, kernels: int) -> tuple[float, int]:
        """The microseconds of a call, and how many GPU kernels it ran, which must be `kernels` if not 0."""
        start = time.perf_counter_ns()
        for output in function(*arguments):
            output.block_until_ready()
        return (time.perf_counter_ns() - start) / 1e3, 0


class CardClock(Clock):
    """The time of a call is the sum of all that the card did for it. `wait` returns when the card is idle."""

    def __init__(self, library: str, l2_bytes: int, wait: Callable[[], None]) -> None:
        self.name, self._activity, self._l2_bytes, self._wait = library, Activity(library), l2_bytes, wait
        self._rotations: dict[int, Iterator[Arrays]] = {}

    def rotated(self, inputs: Arrays) -> Arrays:
        """Copies take turns, enough of them that each has left the L2 cache when it comes up again."""
        if id(inputs) not in self._rotations:  # The rotation holds `inputs`, so the id is not reused.
            count = min(_MOST_COPIES, 2 * self._l2_bytes // max(1, sum(array.nbytes for array in inputs)))
            copies = jax.block_until_ready([[array.copy() for array in inputs] for _ in range(count)])
            self._rotations[id(inputs)] = itertools.cycle([inputs, *copies])
            self._rotations = dict(list(self._rotations.items())[-_KEPT_ROTATIONS:])
        return next(self._rotations[id(inputs)])

    def time(self, function: Callable[..., Arrays], arguments: Arrays, kernels: int) -> tuple[float, int]:
        self._wait()
        self._activity.take()
        jax.block_until_ready(function(*arguments))
        self._wait()
        records = self._activity.take()
        count = sum(record.is_kernel for record in records)
        if kernels and count != kernels:
            raise CuptiError(f"CUPTI has records of {count} kernels, where {kernels} ran")
        return max(_LEAST_US, sum(record.nanoseconds for record in records) / 1e3), count
