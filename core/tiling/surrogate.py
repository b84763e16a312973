"""A small Gaussian process over a pool of candidates, which says how promising each untried one is."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from scipy import linalg, optimize, special

Features = Mapping[str, float | str]

MAX_POINTS = 400
"""Observations kept, the best and the latest, so that a step stays cheap in a long search."""

_FIT_POINTS = 120
_REFIT_GROWTH = 1.4
_NOISE_FLOOR = 1e-3


class Surrogate:
    """Models a score, higher being better, as a multiple of the prior score plus a Gaussian process.

    Two candidates correlate by exp(-distance). A feature adds one weight to the distance if it differs
    at all and, if it is a number, another for how far: 32 and 33 may be as unlike as 32 and 256. The
    weights are fitted as observations accumulate. Between fits a step costs observations x pool.
    """

    def __init__(self) -> None:
        self._features: list[Features] = []
        self._observed: list[int] = []
        self._fitted: dict[str, float] = {}
        self._fitted_at = 0
        self._points: list[int] = []

    def extend(self, features: Sequence[Features]) -> None:
        """Add candidates, which are numbered in order of arrival."""
        self._features += features

    def observe(self, index: int) -> None:
        self._observed.append(index)

    def improvement(self, scores: np.ndarray, prior: np.ndarray) -> np.ndarray:
        """Each candidate's expected gain over the best score. `scores` is read where observed."""
        residual = scores - _slope(prior[self._observed], scores[self._observed]) * prior
        if len(self._observed) >= min(_REFIT_GROWTH * self._fitted_at, self._fitted_at + _FIT_POINTS):
            self._refit(scores, residual)
        self._catch_up()
        count = len(self._points)
        basis, seen = self._basis[:count], residual[self._points]
        whitened = linalg.solve_triangular(
            self._factor[:count, :count], np.c_[seen, np.ones(count)], lower=True, check_finite=False
        )
        level = whitened[:, 0] @ whitened[:, 1] / (whitened[:, 1] @ whitened[:, 1])
        centred = whitened[:, 0] - level * whitened[:, 1]
        mean = scores - residual + level + centred @ basis
        # A few equal scores do not show that all are equal, so the variance starts from a guess.
        deviation = np.sqrt((centred @ centred + 0.05) / count * np.maximum(self._variance, 1e-9))
        z = (mean - scores[self._observed].max()) / deviation
        return deviation * (z * special.ndtr(z) + np.exp(-0.5 * z * z) / math.sqrt(2 * math.pi))

    def _refit(self, scores: np.ndarray, residual: np.ndarray) -> None:
        self._encoder = _Encoder(self._features)
        self._columns = self._encoder.encode(self._features)
        sample = self._select(scores, _FIT_POINTS)
        names = [*self._encoder.names, "noise"]
        expected = np.append(np.full(len(names) - 1, -math.log(len(names))) + 0.7, -4.0)
        start = np.array([self._fitted.get(name, value) for name, value in zip(names, expected, strict=True)])
        columns = self._columns[:, sample]
        distances = np.stack([self._encoder.distance(j, columns, columns) for j in range(len(columns))])
        logs = _most_probable(distances, residual[sample], start, expected)
        self._fitted, self._fitted_at = dict(zip(names, logs, strict=True)), len(self._observed)
        self._weights, self._noise = np.exp(logs[:-1]), math.exp(logs[-1]) + _NOISE_FLOOR

        capacity = MAX_POINTS + _FIT_POINTS
        self._points, self._pending = [], self._select(scores, MAX_POINTS)
        self._absorbed = len(self._observed)
        self._factor = np.zeros((capacity, capacity))
        self._basis = np.empty((capacity, len(self._features)))
        self._variance = np.ones(len(self._features))

    def _select(self, scores: np.ndarray, count: int) -> list[int]:
        best = sorted(self._observed, key=lambda index: -scores[index])[: count // 2]
        return list(dict.fromkeys(best + self._observed[::-1]))[:count]

    def _catch_up(self) -> None:
        """Extend the Cholesky factor L and the basis L^-1 K(points, pool) to new candidates and points."""
        count, known = len(self._points), self._columns.shape[1]
        if known < len(self._features):
            columns = self._encoder.encode(self._features[known:])
            block = np.empty((len(self._basis), columns.shape[1]))
            cross = self._kernel(self._columns[:, self._points], columns)
            block[:count] = linalg.solve_triangular(self._factor[:count, :count], cross, lower=True)
            self._columns = np.hstack([self._columns, columns])
            self._basis = np.hstack([self._basis, block])
            self._variance = np.append(self._variance, 1 - np.square(block[:count]).sum(0))
        for row, index in enumerate(self._pending + self._observed[self._absorbed :], count):
            shared = self._basis[:row, index]
            pivot = math.sqrt(max(self._variance[index], 0) + self._noise)
            self._factor[row, :row], self._factor[row, row] = shared, pivot
            cross = self._kernel(self._columns[:, [index]], self._columns)[0]
            self._basis[row] = (cross - shared @ self._basis[:row]) / pivot
            self._variance -= np.square(self._basis[row])
            self._points.append(index)
        self._pending, self._absorbed = [], len(self._observed)

    def _kernel(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        total = np.zeros((left.shape[1], right.shape[1]))
        for j, weight in enumerate(self._weights):
            total -= weight * self._encoder.distance(j, left, right)
        return np.exp(total)


class _Encoder:
    """Turns the features that vary into columns: one of identities each, and one of ranks for numbers."""

    def __init__(self, features: Sequence[Features]) -> None:
        self._codes: dict[str, dict[float | str | None, int]] = {}
        self._levels: dict[str, list[float]] = {}
        for name in sorted({name for entry in features for name in entry}):
            values = dict.fromkeys(entry.get(name) for entry in features)
            if len(values) > 1:
                self._codes[name] = {value: code for code, value in enumerate(values)}
            numbers = sorted(value for value in values if isinstance(value, int | float))
            if len(numbers) > 2:
                self._levels[name] = numbers
        self._codes = self._codes or {"": {}}
        self.names = [f"is {name}" for name in self._codes] + [f"rank {name}" for name in self._levels]

    def encode(self, features: Sequence[Features]) -> np.ndarray:
        columns: list[Sequence[float] | np.ndarray] = [
            [codes.setdefault(entry.get(name), len(codes)) for entry in features]
            for name, codes in self._codes.items()
        ]
        for name, levels in self._levels.items():
            values = [entry.get(name) for entry in features]
            numbers = [value if isinstance(value, int | float) else levels[0] for value in values]
            columns.append(np.interp(numbers, levels, np.linspace(0, 2, len(levels))))
        return np.array(columns, np.float32)

    def distance(self, column: int, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        a, b = left[column, :, None], right[column]
        return (a != b).astype(np.float32) if column < len(self._codes) else np.abs(a - b)


def _slope(prior: np.ndarray, scores: np.ndarray) -> float:
    """How far to believe the prior: a regression that starts from believing it."""
    prior, scores = prior - prior.mean(), scores - scores.mean()
    return float(np.clip((prior @ scores + 0.1) / (prior @ prior + 0.1), 0, 1.5))


def _most_probable(
    distances: np.ndarray, values: np.ndarray, start: np.ndarray, expected: np.ndarray
) -> np.ndarray:
    """The logarithms of the weights and of the noise, under a log-normal prior around `expected`."""
    count = len(values)
    if count < 8:
        return start
    flat = distances.reshape(len(distances), -1).astype(np.float64)
    values = values - values.mean()

    def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(logs)
        kernel = np.exp(-weights[:-1] @ flat).reshape(count, count)
        factor = linalg.cho_factor(kernel + (weights[-1] + _NOISE_FLOOR) * np.eye(count), check_finite=False)
        inverse = linalg.cho_solve(factor, np.eye(count), check_finite=False)
        alpha = inverse @ values
        scale = values @ alpha / count + 1e-12
        slope = 0.5 * (inverse - np.outer(alpha, alpha) / scale)
        gradient = weights * np.append(-flat @ (slope * kernel).ravel(), np.trace(slope))
        offset = logs - expected
        value = 0.5 * count * math.log(scale) + np.log(np.diag(factor[0])).sum() + 0.5 * offset @ offset
        return value, gradient + offset

    bounds = [(-9.0, 2.0)] * len(start)
    return optimize.minimize(
        loss, start, jac=True, method="L-BFGS-B", bounds=bounds, options={"maxiter": 12}
    ).x
