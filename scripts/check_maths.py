"""Check the error bounds of the maths functions on every target that this machine runs.

Functions of one f32 are tried on all 2^32 arguments, against the f64 function. Everything is also sampled
against NumPy (f32) or mpmath (f64), with and without subnormals flushed.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator

import click
import numpy as np
from maths_harness import REFERENCES, RUNNABLE, arity, host, kernel, sampled_errors

from autotune.core.codegen import maths
from autotune.core.codegen.builder import Value
from autotune.core.codegen.maths.primitives import at_least, at_most, is_negative
from autotune.core.ir.types import DType

F32, F64 = DType.F32, DType.F64
CHUNK = 2**15
LANES = 32
AT_MOST_ONE = {"sin", "cos", "tanh", "logistic", "erf"}

Worst = dict[str, tuple[float, list[float]]]


def ulp_error(got: Value, true: Value) -> Value:
    """`maths_harness.ulp_errors` as generated code, to keep up with 2^32 arguments."""
    found, expected = (at_least(at_most(x, 2.0**128), -(2.0**128)) for x in (got.to(F64), true))
    binade = (expected.bitcast(DType.U64) & 2047 << 52).bitcast(F64)
    error = abs(found - expected) * 2**23 / at_most(at_least(binade, 2.0**-126), 2.0**127)
    must_match = true.eq(0) | abs(true).eq(math.inf)
    wrong = got.ne(got) | is_negative(found) ^ is_negative(true) | must_match & got.to(F64).ne(true)
    nan_error = got.ne(got).select(error.like(0), math.inf)
    return true.ne(true).select(nan_error, wrong.select(math.inf, error)).to(F32)


def exhaustive_errors(name: str, part: int, parts: int) -> Worst:
    function = getattr(maths, name)
    reference = kernel(lambda x: function(x.to(F64)), (F32,), LANES, host())
    compare = kernel(ulp_error, (F32, F64), LANES, host())
    runs = {label: kernel(function, (F32,), t.vector_bytes, t) for label, t in RUNNABLE.items()}
    worst: Worst = dict.fromkeys(runs, (0.0, []))
    bits, true = np.arange(CHUNK, dtype=np.uint32) + part * CHUNK, np.empty(CHUNK)
    x, got = bits.view(np.float32), np.empty(CHUNK, np.float32)
    for _ in range(part, 2**32 // CHUNK, parts):
        reference(x, out=true)
        for label, run in runs.items():
            errors = compare(run(x, out=got), true)
            if name in AT_MOST_ONE:
                errors[abs(got) > 1] = np.inf
            k = errors.argmax()
            worst[label] = max(worst[label], (float(errors[k]), [float(x[k])]))
        bits += parts * CHUNK
    return worst


def checks(name: str, samples: int, exhaustive: bool, part: tuple[int, int]) -> Iterator[tuple[str, Worst]]:
    if exhaustive and arity(name) == 1:
        yield "f32, all", exhaustive_errors(name, *part)
    for dtype, count in ((F32, 20 * samples), (F64, samples)) if samples else ():
        yield f"{dtype}", sampled_errors(name, dtype, count, flush=False)
        yield f"{dtype}, flushed", sampled_errors(name, dtype, count, flush=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(REFERENCES)))
@click.option(
    "--samples", default=10_000, type=click.IntRange(0), help="f64 samples from each kind of range."
)
@click.option("--exhaustive/--no-exhaustive", default=True, help="Try every f32 argument.")
@click.option(
    "--part",
    type=(int, int),
    default=(0, 1),
    metavar="K N",
    help="Try only the Kth of N parts of them, from 0.",
)
def main(names: tuple[str, ...], samples: int, exhaustive: bool, part: tuple[int, int]) -> None:
    failed = False
    for name in names or REFERENCES:
        for check, worst in checks(name, samples, exhaustive, part):
            error, arguments = max(worst.values())
            over = error > maths.ULP_BOUNDS[name] + 1e-6
            failed |= over
            columns = "  ".join(f"{label} {error:.3f}" for label, (error, _) in worst.items())
            click.echo(f"{name:9}{check:13} {columns}  worst at {arguments}{' OVER THE BOUND' * over}")
    sys.exit(failed)


if __name__ == "__main__":
    main()
