"""Inputs to measure with: the user's where given, else random ones on which the outputs say something."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

Arrays = Sequence[jax.Array]

# Longer arrays repeat, with a prime period so that no two rows are alike.
_PERIOD = 1_000_003
_SAMPLE = 65_536
_INFORMATIVE = 0.4

# For each try: the scale and offset of floats, whether they are folded to one sign, and the integers' range.
_RANGES = (
    (1.0, 0.0, False, (0, 100)),
    (0.2, 0.05, True, (1, 4)),
    (0.02, 0.0, False, (0, 2)),
    (0.5, 1.0, True, (1, 10)),
)


def find(
    run: Callable[[Arrays], Arrays], specs: Sequence[Any], given: Sequence[jax.Array | None], seed: int
) -> tuple[Arrays, Arrays] | None:
    """The most informative inputs found and their outputs, or None if no output says anything.

    The `given` arrays are kept as long as possible: examples that are all zeros are replaced in the end.
    """
    best, best_score = None, 0.0
    for round_ in _rounds(specs, given, seed):
        for inputs in round_:
            outputs = run(inputs)
            score = information(outputs)
            if score > best_score:
                best, best_score = (inputs, outputs), score
            if score >= _INFORMATIVE:
                break
        if best is not None:
            break
    return best


def information(outputs: Arrays) -> float:
    """The share of the outputs, from 0 to 1, in which a mistake would show."""
    scores = [_information(sample(output)) for output in outputs if output.size]
    return sum(scores) / len(scores) if scores else 0.0


def sample(array: jax.Array) -> np.ndarray:
    """Some elements from all over an array."""
    flat = np.asarray(array).reshape(-1)
    if flat.size > _SAMPLE:
        flat = flat[np.arange(_SAMPLE) * 2_654_435_761 % flat.size]
    return flat


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def _information(values: np.ndarray) -> float:
    if not is_inexact(values.dtype):
        return float(values.size == 1 or (values != values[0]).any())
    values = values.astype(np.complex128)
    finite = values[np.isfinite(values)]
    if values.size > 1 and (finite.size == 0 or (finite == finite[0]).all()):
        return 0.0
    return np.count_nonzero(finite) / values.size


def _rounds(specs: Sequence[Any], given: Sequence[jax.Array | None], seed: int) -> Iterator[Iterator[Arrays]]:
    yield _tries(specs, given, seed)
    if any(array is not None and is_inexact(array.dtype) for array in given):
        # Integers stay, as they may be sizes, indices or counts that only the user can get right.
        yield _tries(
            specs, [None if is_inexact(s.dtype) else a for s, a in zip(specs, given, strict=True)], seed
        )
    small = [a if a is not None and a.size <= 2 and not is_inexact(a.dtype) else None for a in given]
    if any(array is not None and array.size > 2 and not is_inexact(array.dtype) for array in given):
        yield _tries(specs, small, seed)
    yield _uneven_tries(specs, small, seed)


def _tries(specs: Sequence[Any], given: Sequence[jax.Array | None], seed: int) -> Iterator[Arrays]:
    random = np.random.default_rng(seed)
    for attempt in range(len(_RANGES) if any(array is None for array in given) else 1):
        yield [
            jax.device_put(_generate(spec, attempt, random)) if array is None else array
            for spec, array in zip(specs, given, strict=True)
        ]


def _uneven_tries(specs: Sequence[Any], given: Sequence[jax.Array | None], seed: int) -> Iterator[Arrays]:
    """A test over a whole row has one answer for all rows that are drawn alike. So make the rows differ, then
    the columns: in every argument at once, and in each of the first few alone."""
    plain = next(_tries(specs, given, seed))
    free = [i for i, array in enumerate(given) if array is None and plain[i].size > 2]
    for axis in (0, -1):
        for chosen in dict.fromkeys([tuple(free), *((i,) for i in free[:3])]) if free else ():
            yield [_uneven(array, axis) if i in chosen else array for i, array in enumerate(plain)]


def _uneven(array: jax.Array, axis: int) -> jax.Array:
    """Slices along `axis` are in turn zero, one, negative, positive, large, not finite, and as they were."""
    values = np.array(array)
    slices, period = np.moveaxis(values, axis, 0), 11
    slices[0::period], slices[1::period] = 0, 1
    if jnp.issubdtype(values.dtype, jnp.floating) or jnp.issubdtype(values.dtype, jnp.signedinteger):
        slices[2::period], slices[3::period] = -abs(slices[2::period]) - 1, abs(slices[3::period]) + 1
    if jnp.issubdtype(values.dtype, jnp.floating):
        slices[4::period] = 1000 * slices[4::period]
        slices[5::period], slices[6::period] = np.nan, np.inf
    return jax.device_put(values)


def _generate(spec: Any, attempt: int, random: np.random.Generator) -> np.ndarray:
    scale, offset, fold, (low, high) = _RANGES[attempt]
    count = min(math.prod(spec.shape), _PERIOD)
    values: np.ndarray
    if is_inexact(spec.dtype):
        values = random.standard_normal(count)
        values = offset + scale * (np.abs(values) if fold else values)
        if jnp.issubdtype(spec.dtype, jnp.complexfloating):
            values = values + 1j * random.permutation(values)
    else:
        values = random.integers(*((0, 2) if spec.dtype == bool else (low, high)), count)
    array = np.resize(values.astype(spec.dtype), spec.shape)
    if attempt == len(_RANGES) - 1 and is_inexact(spec.dtype) and spec.shape[-2:-1] == spec.shape[-1:] != ():
        # Symmetric and diagonally dominant, for the programs that factor a matrix.
        size = spec.shape[-1]
        array = ((array + array.mT) / size + 6 * np.eye(size)).astype(spec.dtype)
    return array
