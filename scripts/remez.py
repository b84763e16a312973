"""Weighted minimax polynomials, by the Remez exchange on a grid."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import mpmath as mp

Function = Callable[[mp.mpf], mp.mpf]

POINTS_PER_TERM = 40
EXCHANGES = 30
REFITTED = 8  # Rounding the later coefficients changes too little to be worth making up for.


def rounded(number: mp.mpf, precision: int) -> float:
    """The nearest number with `precision` significant bits."""
    with mp.workprec(precision):
        return float(+number)


def fit(
    function: Function, weight: Function, start: mp.mpf, stop: mp.mpf, terms: int, precision: int
) -> tuple[list[float], float]:
    """The coefficients, lowest first, that minimise `|weight * (polynomial - function)|`, and that error.

    The leading ones are rounded one at a time, and the others fitted again to make up for it.
    """
    count = POINTS_PER_TERM * terms
    grid = [start + (stop - start) * mp.sinpi(mp.mpf(2 * k + 1) / (4 * count)) ** 2 for k in range(count)]
    values, weights = [function(x) for x in grid], [abs(weight(x)) for x in grid]
    fixed: list[float] = []
    rest = _minimax(grid, values, weights, terms)
    while len(fixed) < REFITTED and len(rest) > 1:
        fixed.append(rounded(rest[0], precision))
        values = [(value - fixed[-1]) / x for x, value in zip(grid, values, strict=True)]
        weights = [w * abs(x) for x, w in zip(grid, weights, strict=True)]
        rest = _minimax(grid, values, weights, len(rest) - 1)
    rest = [rounded(coefficient, precision) for coefficient in rest]
    return fixed + rest, float(max(map(abs, _errors(rest, grid, values, weights))))


def _errors(coefficients: list, grid: list, values: list, weights: list) -> list:
    backwards = coefficients[::-1]
    return [w * (mp.polyval(backwards, x) - y) for x, y, w in zip(grid, values, weights, strict=True)]


def _minimax(grid: list, values: list, weights: list, terms: int) -> list:
    reference = [(2 * k + 1) * len(grid) // (2 * terms + 2) for k in range(terms + 1)]
    for _ in range(EXCHANGES):
        rows = [
            [*(grid[point] ** power for power in range(terms)), (-1) ** k / weights[point]]
            for k, point in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(rows, [values[point] for point in reference])
        errors = _errors(coefficients, grid, values, weights)
        if max(map(abs, errors)) < 1.001 * abs(level):
            return coefficients
        reference = _alternating_peaks(errors, terms + 1)
    raise ArithmeticError("the exchange did not converge")


def _alternating_peaks(errors: list, count: int) -> list[int]:
    def size(point: int) -> mp.mpf:
        return abs(errors[point])

    runs = itertools.groupby(range(len(errors)), key=lambda point: errors[point] > 0)
    peaks = [max(run, key=size) for _, run in runs]
    while len(peaks) > count:
        least = peaks.index(min(peaks, key=size))
        if len(peaks) == count + 1 or least in (0, len(peaks) - 1):
            peaks.remove(min(peaks[0], peaks[-1], key=size))
        else:
            peaks[least - 1 : least + 2] = [max(peaks[least - 1], peaks[least + 1], key=size)]
    return peaks
