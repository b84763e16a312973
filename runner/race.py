"""Comparing candidates on a machine whose speed drifts: only times taken side by side are compared."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

Sampler = Callable[[], float]
"""Runs a candidate and returns one time, in microseconds."""

SLOW_US = 30_000
"""Past this, one run is a fair sample, and more are dear."""

MARGIN = 1.02
"""A smaller lead than this is no lead, however steady: memory layout alone gives as much."""

_RISK = 0.006
_LOOKS = (6, 9, 14, 20, 30, 45, 68, 100, 150, 225)
_OVERTIME_ROUNDS = 20
_PROMISING = 0.95
_HOPELESS = (2.0, 1.25, 1.12, 1.06, 1.03, 1.0, 1.0)
_OBVIOUS = 0.6


class Standing(NamedTuple):
    """`ratio` is a candidate's time over its rival's, and `spread` the relative scatter of its samples."""

    ratio: float
    spread: float
    samples: int
    time_us: float
    wins: bool = False


def duel(challenger: Sampler, incumbent: Sampler) -> Standing:
    """A quick comparison, which gives a loser fewer samples the further behind it is."""
    standing = _heat(challenger, incumbent)
    if standing.ratio < 1 and standing.time_us / standing.ratio < SLOW_US:
        # Of many near-equals some win by luck; fresh samples keep that luck out of the record.
        again = _heat(challenger, incumbent)
        return again._replace(samples=standing.samples + again.samples)
    return standing


def race(
    samplers: Sequence[Sampler],
    seconds: float,
    random: np.random.Generator,
    decisive: bool = True,
    clock: Callable[[], float] = time.monotonic,
) -> list[Standing]:
    """Run all in shuffled rounds and say which beat the first beyond the noise.

    It lasts a third of `seconds` if every verdict is plain by then, and about `seconds` if not. A
    `decisive` race goes into overtime while the leader's lead looks real but is not yet proven.
    """
    start = clock()
    rounds: list[np.ndarray] = []
    # Each look at each rival is a chance of a false win, so they share the risk.
    risk = _RISK / len(_LOOKS) / max(1, len(samplers) - 1)
    for look in _LOOKS:
        while len(rounds) < look:
            rounds.append(np.empty(len(samplers)))
            for index in random.permutation(len(samplers)):
                rounds[-1][index] = samplers[index]()
        table, spent = np.array(rounds).T, clock() - start
        bounds = [_lead(column, table[0], risk) for column in table]
        standings = [_standing(c, table[0], low > MARGIN) for c, (low, _) in zip(table, bounds, strict=True)]
        plain = all(low > MARGIN or high < MARGIN for low, high in bounds)
        leader = min(standings)
        unproven = decisive and not leader.wins and leader.ratio < _PROMISING
        if unproven and (look < _OVERTIME_ROUNDS or spent < 3 * seconds):
            continue
        if spent >= seconds * (0.3 if plain else 0.8):
            break
    return standings


def protect(standings: Sequence[Standing], topn: int) -> list[int]:
    """The best `topn` of a race whose first runner is the default, as indices.

    Only winners rank above the default, and it is in every list of two or more.
    """
    rivals = sorted(range(1, len(standings)), key=lambda index: standings[index].ratio)
    winners = [index for index in rivals if standings[index].wins]
    others = [index for index in rivals if not standings[index].wins]
    return [*winners[: max(1, topn - 1)], 0, *others][:topn]


def _heat(challenger: Sampler, incumbent: Sampler) -> Standing:
    ours: list[float] = []
    theirs: list[float] = []
    for count, hopeless in enumerate(_HOPELESS):
        turns = [(theirs, incumbent), (ours, challenger)]
        for times, sampler in turns[:: -1 if count % 2 else 1]:
            times.append(sampler())
        # With so few samples the fastest are the surest: an interruption only ever adds time.
        fastest = 1 + count // 3
        ratio = sum(sorted(ours)[:fastest]) / sum(sorted(theirs)[:fastest])
        if ratio > hopeless or (ratio < _OBVIOUS and (count >= 2 or min(theirs) > SLOW_US)):
            break
    return _standing(np.array(ours), np.array(theirs))._replace(ratio=ratio)


def _standing(times: np.ndarray, rival: np.ndarray, wins: bool = False) -> Standing:
    low, middle, high = np.quantile(times, [0.25, 0.5, 0.75])
    ratio = math.exp(_middle(np.log(times / rival)).mean())
    return Standing(ratio, float((high - low) / 2 / middle), len(times), float(middle), wins)


def _middle(values: np.ndarray) -> np.ndarray:
    """The values in order, without the fifth at each end, where interruptions land."""
    cut = (len(values) + 2) // 5
    return np.sort(values)[cut : len(values) - cut]


def _lead(times: np.ndarray, rival: np.ndarray, risk: float) -> tuple[float, float]:
    """Bounds on the speed-up over `rival`, each wrong with probability `risk` (Yuen's trimmed t)."""
    leads = np.log(rival / times)
    kept = _middle(leads)
    winsorised = np.clip(leads, kept[0], kept[-1])
    error = math.sqrt(winsorised.var() * len(leads) / (len(kept) * (len(kept) - 1)))
    reach = min(special.stdtrit(len(kept) - 1, 1 - risk) * error, 100)
    return math.exp(kept.mean() - reach), math.exp(kept.mean() + reach)
