"""Which candidate to measure next, in a generated space of tilings or a user's space of parameters."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from autotune.core.tiling.surrogate import Features, Surrogate

C = TypeVar("C", bound=Hashable)

_RANDOM_STARTS = 10
_LEADERS = 3


class Space(Protocol[C]):
    def ranked(self) -> Sequence[C]:
        """The pool to start from."""

    def neighbours(self, candidate: C, /) -> Sequence[C]:
        """Variations to add to the pool once `candidate` has done well."""

    def predict(self, candidate: C, /) -> float | None:
        """The modeled time, or None where there is no model."""

    def features(self, candidate: C, /) -> Features: ...


class Search(Generic[C]):
    """`ask` for a candidate, measure it, and `tell` its time. The same seed and times give the same order.

    Candidates with an equal `code` share their compiled code, so only the first of them pays for it. The
    search learns both prices from what it is told, and picks the most expected gain per second. To resume,
    tell a new search the old times.
    """

    def __init__(self, space: Space[C], seed: int = 0, code: Callable[[C], Hashable] = lambda c: c) -> None:
        self.times: dict[C, float] = {}
        self._space, self._code = space, code
        self._random = np.random.default_rng(seed)
        self._surrogate = Surrogate()
        self._pool: list[C] = []
        self._index: dict[C, int] = {}
        self._codes: dict[Hashable, int] = {}
        self._code_of = np.empty(0, int)
        self._predicted = np.empty(0)
        self._measured = np.empty(0)
        self._compiled: set[int] = set()
        self._seconds: dict[bool, list[float]] = {False: [], True: []}
        self._suggested: deque[C] = deque()
        self._expanded: set[C] = set()
        self._grow(space.ranked())

    def suggest(self, candidates: Iterable[C]) -> None:
        """Have these tried next: the model's pick, or what won for a similar problem."""
        self._suggested.extend(candidates)

    def ask(self) -> C | None:
        """The next candidate, or None once every one has been tried."""
        while self._suggested:
            if (candidate := self._suggested.popleft()) not in self.times:
                return candidate
        for leader in self.best(_LEADERS):
            if leader not in self._expanded:
                self._expanded.add(leader)
                self._grow(self._space.neighbours(leader))
        untried = np.isnan(self._measured)
        if not untried.any():
            return None
        merit = self._merit() * self._random.uniform(0.99, 1, len(untried))
        return self._pool[int(np.argmax(np.where(untried, merit, -np.inf)))]

    def tell(self, candidate: C, time: float | None, seconds: float | None = None) -> None:
        """Record a time, or None for a failure. `seconds` is what finding out took in this process."""
        self._grow([candidate])
        index = self._index[candidate]
        if candidate not in self.times:
            self._surrogate.observe(index)
        self.times[candidate] = self._measured[index] = math.inf if time is None else time
        if seconds is not None:
            code = int(self._code_of[index])
            self._seconds[code in self._compiled].append(seconds)
            self._compiled.add(code)

    def best(self, count: int) -> list[C]:
        """The fastest candidates so far, without failures."""
        order = np.argsort(self._measured, kind="stable")[:count]
        return [self._pool[index] for index in order if np.isfinite(self._measured[index])]

    def predicted(self, candidate: C) -> float:
        """The modeled time of a candidate in the pool, or NaN."""
        return float(self._predicted[self._index[candidate]])

    def _merit(self) -> np.ndarray:
        modeled = bool(np.isfinite(self._predicted).all())
        prior = self._predicted.min() / self._predicted if modeled else np.zeros(len(self._pool))
        if not modeled and len(self.times) < _RANDOM_STARTS:
            return np.ones(len(self._pool))
        if not np.isfinite(self._measured).any():
            return prior + 1e-9
        # Speed, not time: how bad the bad candidates are is of no interest, and a failure is simply zero.
        scores = np.nan_to_num(np.nanmin(self._measured) / self._measured)
        return (self._surrogate.improvement(scores, prior) + 1e-300) / self._prices()

    def _prices(self) -> np.ndarray | float:
        if not self._seconds[False]:
            return 1.0
        fresh = float(np.median(self._seconds[False]))
        reused = float(np.median(self._seconds[True] or [fresh / 4]))
        # The square root, because new code also opens all the candidates that share it.
        return np.sqrt(np.where(np.isin(self._code_of, list(self._compiled)), reused, fresh) + 1e-9)

    def _grow(self, candidates: Iterable[C]) -> None:
        new = [candidate for candidate in dict.fromkeys(candidates) if candidate not in self._index]
        if not new:
            return
        self._index.update({candidate: index for index, candidate in enumerate(new, len(self._pool))})
        self._pool += new
        codes = [self._codes.setdefault(self._code(candidate), len(self._codes)) for candidate in new]
        self._code_of = np.append(self._code_of, codes)
        self._predicted = np.append(self._predicted, [self._space.predict(c) or math.nan for c in new])
        self._measured = np.append(self._measured, np.full(len(new), math.nan))
        self._surrogate.extend([self._space.features(candidate) for candidate in new])
