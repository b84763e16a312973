"""Whether a candidate's outputs are right, given XLA's, which are themselves rounded.

An element passes if it is close to XLA's. Where it is not, it passes if XLA's own answer moves as far
when the inputs are nudged in their last bits: such an element (a sum that cancels, a near tie) has no one
right value in this precision. What still differs is put to a float64 reference, where there is one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autotune.runner.inputs import Arrays, is_inexact, sample
from autotune.runner.log import Wrong

Exact = Callable[[int, np.ndarray], np.ndarray]
"""The float64 values of one output at some flat positions."""

_WORTH_COMPILING = 1 << 18
_JUDGED = 24


class Reference:
    """The outputs that `run` gives for `inputs`, and how far from them is still right.

    `coarsest` is the least precise float type that the computation passes through, if that is not an
    output's own. `rtol` is a floor on the relative tolerance.
    """

    def __init__(
        self,
        run: Callable[[Arrays], Arrays],
        inputs: Arrays,
        outputs: Arrays,
        exact: Exact | None = None,
        coarsest: Any = np.float64,
        rtol: float = 0,
    ) -> None:
        self.inputs, self.outputs, self.rtol = inputs, outputs, rtol
        self.xla_error = 0.0
        """The largest relative error of XLA's that the float64 reference has shown."""
        self._run, self._exact, self._coarsest = run, exact, coarsest
        self._scales = [_scale(output) for output in outputs]
        self._known: dict[tuple[int, int], Any] = {}

    def verify(self, outputs: Arrays) -> None:
        """Raise `Wrong`, naming an element, unless every one passes."""
        if (found := _types(outputs)) != (wanted := _types(self.outputs)):
            raise Wrong(f"it returns {found}, not {wanted}")
        with np.errstate(all="ignore"):
            for index, (got, want) in enumerate(zip(outputs, self.outputs, strict=True)):
                rtol, atol = self._tolerances(index)
                if want.size >= _WORTH_COMPILING:
                    close = np.asarray(_close_compiled(got, want, rtol, atol))
                else:
                    close = _close(np, np.asarray(got), np.asarray(want), rtol, atol)
                if not close.all():
                    self._judge(index, got, np.flatnonzero(~close))

    def _tolerances(self, index: int) -> tuple[float, float]:
        dtype = self.outputs[index].dtype
        if not is_inexact(dtype):
            return 0, 0
        rtol = max(self.rtol, 2 * _wobble(dtype), 2 * _wobble(self._coarsest))
        return rtol, rtol * self._scales[index] + float(jnp.finfo(dtype).tiny)

    def _judge(self, index: int, output: jax.Array, positions: np.ndarray) -> None:
        got, want = _at(output, positions), _at(self.outputs[index], positions)
        rtol, atol = self._tolerances(index)
        spread = self._spreads[index][positions]
        excess = np.nan_to_num(
            np.abs(_wide(got) - _wide(want)) - spread - rtol * np.abs(_wide(want)), nan=np.inf
        )
        suspects = np.flatnonzero((excess > atol) | (spread == 0))
        if suspects.size == 0:
            return
        # The worst, where poison shows, and some from all over.
        worst = suspects[np.argsort(-excess[suspects], kind="stable")[: _JUDGED // 2]]
        chosen = np.union1d(worst, suspects[:: max(1, 2 * len(suspects) // _JUDGED)])
        positions, got, want = positions[chosen], got[chosen], want[chosen]
        passed = self._as_exact(index, positions, got, want) if self._exact else np.zeros(len(chosen), bool)
        if not passed.all():
            first = int(np.argmin(passed))
            place = ", ".join(map(str, np.unravel_index(positions[first], output.shape)))
            raise Wrong(f"output {index} has {got[first]} at [{place}], where the default has {want[first]}")

    def _as_exact(self, index: int, positions: np.ndarray, got: np.ndarray, want: np.ndarray) -> np.ndarray:
        """Whether each value is about as close to float64 as XLA's, or closer."""
        assert self._exact
        if missing := [p for p in positions.tolist() if (index, p) not in self._known]:
            values = self._exact(index, np.array(missing))
            self._known.update({(index, p): value for p, value in zip(missing, values, strict=True)})
        truth = np.array([self._known[index, p] for p in positions.tolist()])
        if not is_inexact(got.dtype):
            return got == truth
        rtol, atol = self._tolerances(index)
        error = np.nan_to_num(np.abs(_wide(want) - truth), nan=0, posinf=0)
        passed = _close(np, _wide(got), truth, rtol, atol + 2 * np.maximum(error, np.median(error)))
        passed |= got == truth.astype(got.dtype)
        if passed.all():
            relative = np.nan_to_num(error / (np.abs(truth) + self._scales[index]), nan=0, posinf=0)
            self.xla_error = max(self.xla_error, float(relative.max()))
        return passed

    @functools.cached_property
    def _spreads(self) -> list[np.ndarray]:
        """How far each element of each output moves when the inputs are nudged."""
        spreads = [np.zeros(output.size, np.float64) for output in self.outputs]
        # Each nudge is also made the other way, so that one of the two tips any near tie.
        for salt, sign in ((1, 1), (1, -1), (2, 1), (2, -1)):
            nudged = [_nudge(array, self._coarsest, salt, sign) for array in self.inputs]
            for spread, moved, output in zip(spreads, self._run(nudged), self.outputs, strict=True):
                distance = np.abs(_wide(np.asarray(moved)) - _wide(np.asarray(output))).reshape(-1)
                np.maximum(spread, distance, out=spread, where=np.isfinite(distance))
        for spread, output in zip(spreads, self.outputs, strict=True):
            if is_inexact(output.dtype) and spread.size:
                # Where the exact result is zero for all inputs, the spread is only a sample of XLA's own
                # rounding, which another order of summation may well exceed. Narrow types have no room.
                narrow = jnp.finfo(coarsest([output.dtype, self._coarsest])).bits < 32
                spread += (1 if narrow else 8) * np.median(spread[:: 1 + spread.size // 9973])
        return spreads


def coarsest(dtypes: Iterable[Any]) -> Any:
    """The least precise of the float types among these."""
    return max((dtype for dtype in dtypes if is_inexact(dtype)), key=_wobble, default=np.float64)


def _wobble(dtype: Any) -> float:
    """The relative change that rounding and reordering may bring. Narrow types are computed in wide ones."""
    info = jnp.finfo(dtype)
    return float(info.eps) * (64 if info.bits >= 32 else 1)


def _close(xp: Any, got: Any, want: Any, rtol: Any, atol: Any) -> Any:
    if not is_inexact(want.dtype):
        return got == want
    if want.dtype.itemsize < 4:
        got, want = got.astype(np.float32), want.astype(np.float32)
    near = (xp.abs(got - want) <= atol + rtol * xp.abs(want)) & xp.isfinite(want)
    return near | (got == want) | (xp.isnan(got) & xp.isnan(want))


_close_compiled = jax.jit(functools.partial(_close, jnp))


def _scale(output: jax.Array) -> float:
    """The typical magnitude, against which elements that happen to be near zero are held."""
    magnitudes = np.abs(_wide(sample(output)))
    magnitudes = magnitudes[np.isfinite(magnitudes) & (magnitudes > 0)]
    return float(np.median(magnitudes)) if magnitudes.size else 0.0


def _nudge(array: jax.Array, precision: Any, salt: int, sign: int) -> jax.Array:
    """Move each float a little, by a hash of its value: equal values stay equal, so true ties stay ties."""
    if not jnp.issubdtype(array.dtype, jnp.floating):
        return array
    values = np.asarray(array)
    bits = values.view(f"u{values.itemsize}").astype(np.uint64)
    mixed = (bits * np.uint64(0x9E3779B97F4A7C15 + 2 * salt * 0x1234567_89ABCDF)) >> np.uint64(40)
    step = sign * max(_wobble(array.dtype), _wobble(precision)) * (mixed / 2.0**23 - 1)
    return jax.device_put(np.asarray(_wide(values) * (1 + step)).astype(array.dtype))


def _wide(values: np.ndarray) -> np.ndarray:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


def _at(array: jax.Array, positions: np.ndarray) -> np.ndarray:
    return np.asarray(array).reshape(-1)[positions]


def _types(arrays: Sequence[jax.Array]) -> str:
    return ", ".join(f"{array.dtype}{list(array.shape)}" for array in arrays)
