"""Derive every polynomial and table of the maths functions, and write core/codegen/maths/coefficients.py.

Each polynomial's relative error is printed in units of half an ulp of 1, which is the most ulp it can cost.
"""

from __future__ import annotations

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import mpmath as mp
from remez import Function, fit, rounded

mp.mp.prec = 256

OUTPUT = Path(__file__).parents[1] / "core/codegen/maths/coefficients.py"
PRECISION = {32: 24, 64: 53}
TABLE_SIZE = {32: 32, 64: 16}  # What two AVX-512 registers hold.
LN2 = mp.log(2)
SLACK = mp.mpf("1.001")  # A reduction multiplies by a rounded constant, so it can overshoot its interval.
ATANH_END = (3 - 2 * mp.sqrt(2)) ** 2 * SLACK  # The greatest ((m - 1) / (m + 1))^2 for m within sqrt 2 of 1.
ANGLE_SLACK = {32: 0.1, 64: 0.001}  # The same for the largest angles that are reduced inline.
ERF_END = {32: 4, 64: 6}


class Fit(NamedTuple):
    """The polynomial P in `form`; `weight` turns an error in P into a relative error of the result."""

    form: str
    function: Function
    weight: Function
    start: mp.mpf
    stop: mp.mpf
    terms: int


def odd(form: str, function: Function, stop: mp.mpf, terms: int) -> Fit:
    """P for `function(r) = r + r^3 P(r^2)` up to `stop`."""

    def ratio(z: mp.mpf) -> mp.mpf:
        return function(mp.sqrt(z)) / mp.sqrt(z)

    return Fit(form, lambda z: (ratio(z) - 1) / z, lambda z: z / ratio(z), 0, stop**2, terms)


def exponential(stop: mp.mpf, terms: int) -> Fit:
    form = "exp(r) = 1 + r P(r)"
    return Fit(form, lambda r: mp.expm1(r) / r, lambda r: r / mp.exp(r), -stop, stop, terms)


def fits(bits: int) -> dict[str, Fit]:
    def terms(single: int, double: int) -> int:
        return single if bits == 32 else double

    step, half = mp.mpf(1) / TABLE_SIZE[bits], LN2 / 2 * SLACK
    return {
        "EXP": exponential(2 * half, terms(7, 13)),
        "EXP_FINE": exponential(step * half, terms(2, 6)),
        "EXPM1": Fit(
            "expm1(r) = r + r^2 P(r)",
            lambda r: (mp.expm1(r) - r) / r**2,
            lambda r: r**2 / mp.expm1(r),
            *(-half, half, terms(5, 10)),
        ),
        "TANH": odd("tanh(r) = r + r^3 P(r^2)", mp.tanh, half / 2, terms(2, 6)),
        "ERF": Fit(
            "erf(x) = 1 - exp(-x - x P(x))",
            lambda x: -mp.log(mp.erfc(x)) / x - 1,
            lambda x: x * mp.erfc(x) / mp.erf(x),
            *(0, ERF_END[bits], terms(8, 23)),
        ),
        "LOG": Fit(
            "2 atanh(s) = 2 s + s^3 P(s^2)",
            lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2) / z,
            lambda z: z / 2,
            *(0, ATANH_END, terms(3, 7)),
        ),
        "LOG_FINE": Fit(
            "log1p(r) = r + r^2 P(r)",
            lambda r: (mp.log1p(r) - r) / r**2,
            lambda r: r,
            *(-step * 0.55, step, terms(3, 9)),
        ),
        "LOG_TAIL": Fit(
            "2 atanh(s) = 2 s + 2/3 s^3 + s^5 P(s^2)",
            lambda z: (2 * mp.atanh(mp.sqrt(z)) / mp.sqrt(z) - 2 - 2 * z / 3) / z**2,
            lambda z: z**2 / 2 * terms(104, 745),  # pow multiplies the error by the result's logarithm.
            *(0, ATANH_END, terms(3, 7)),
        ),
        "SIN": odd("sin(r) = r + r^3 P(r^2)", mp.sin, mp.pi / 2 + ANGLE_SLACK[bits], terms(4, 8)),
        "COT": Fit(
            "r cot(r) = 1 + r^2 P(r^2)",
            lambda z: (mp.sqrt(z) * mp.cot(mp.sqrt(z)) - 1) / z,
            lambda z: mp.sqrt(z) * mp.tan(mp.sqrt(z)),
            *(0, (mp.pi / 4 + ANGLE_SLACK[bits]) ** 2, terms(4, 9)),
        ),
        "ATAN": odd("atan(q) = q + q^3 P(q^2)", mp.atan, mp.mpf(1), terms(8, 20)),
        "CBRT": Fit("cbrt(m) = P(m), roughly", mp.cbrt, lambda m: 1 / mp.cbrt(m), 0.7, 1.42, 4),
    }


def pieces(number: mp.mpf, *precisions: int) -> list[float]:
    """Numbers with these many significant bits that add up to `number`.

    All are positive, so that subtracting zero times each from -0 leaves -0.
    """
    found: list[float] = []
    for precision in precisions:
        found.append(float(mp.fsub(number, mp.fsum(found), prec=precision, rounding="d")))
    return found


def log_table(bits: int) -> Iterator[tuple[float, float]]:
    """For each slice of [1, 2), the inverse of a number c near its middle, and log c.

    c is searched for so that rounding log c loses next to nothing. In the upper half log c carries
    the rounding error of ln 2, which then cancels for arguments just below 1.
    """
    size, precision = TABLE_SIZE[bits], PRECISION[bits]
    ln2 = rounded(LN2, precision)
    yield 1.0, 0.0
    for k in range(1, size - 1):
        middle = rounded(size / (size + k + mp.mpf(0.5)), precision)
        excess = ln2 - LN2 if 2 * k >= size else 0
        inverses = [middle + nudge * 2.0**-precision for nudge in range(-1000, 1000)]
        logs = {inverse: excess - mp.log(inverse) for inverse in inverses}
        best = min(inverses, key=lambda inverse: abs(logs[inverse] - rounded(logs[inverse], precision)))
        yield best, rounded(logs[best], precision)
    yield 0.5, ln2


def log_pairs() -> Iterator[list[float]]:
    """As `log_table` in f32, but with inverses of six bits, and log c in two pieces like those of ln 2."""
    for k in range(32):
        inverse = 1.0 if k == 0 else rounded(32 / (32.5 + mp.mpf(k)), 6)
        high = mp.floor(-mp.log(inverse) * 2**16) / 2**16
        yield [inverse, float(high), *pieces(-mp.log(inverse) - high, 24)]


def log_pairs_tail() -> list[float]:
    reach = mp.mpf(1) / 32
    return fit(lambda r: (mp.log1p(r) - r + r**2 / 2) / r**3, lambda r: r**2, -0.75 * reach, reach, 4, 24)[0]


def erf_slices() -> Iterator[list[float]]:
    """Polynomials in r for erf(k/8 + r), |r| <= 1/16. The first is exact at 0 and the last is 1."""
    reach = mp.mpf(1) / 16
    yield [0.0, *fit(lambda r: mp.erf(r) / r, lambda r: 1, 0, reach, 4, 24)[0]]
    for k in range(1, 31):
        middle = 2 * k * reach

        def value(r: mp.mpf, middle: mp.mpf = middle) -> mp.mpf:
            return mp.erf(middle + r)

        yield fit(value, lambda r: 1 / value(r), -reach, reach, 5, 24)[0]
    yield [1.0, 0.0, 0.0, 0.0, 0.0]


def constants(bits: int) -> Iterator[tuple[str, str, list[float]]]:
    """The name, description and numbers of everything that both types have."""
    size, precision = TABLE_SIZE[bits], PRECISION[bits]
    for name, (form, *problem) in fits(bits).items():
        coefficients, error = fit(*problem, precision)
        print(f"f{bits} {name:9} {len(coefficients):2} terms, error {error * 2**precision:.2f}")
        if (name, bits) == ("SIN", 32):  # A twentieth of an ulp more at pi/2, to round to 1 there.
            coefficients[-1] = rounded(mp.mpf(coefficients[-1]) * (1 + 2**-15), precision)
        yield name, form, coefficients
    short = precision - (8 if bits == 32 else 11)
    yield "LN2", "ln 2; the first piece times any exponent is exact", pieces(LN2, short, precision)
    yield "PI", "pi, in pieces", pieces(mp.pi, precision, precision, precision)
    yield "TWO_THIRDS", "2/3, in pieces", pieces(mp.mpf(2) / 3, precision, precision)
    yield "EXP_TABLE", "2^(k / size)", [rounded(2 ** (mp.mpf(k) / size), precision) for k in range(size)]
    inverses, logs = zip(*log_table(bits), strict=True)
    yield "LOG_INVERSES", "1 / c, for a number c in each slice of [1, 2)", list(inverses)
    yield "LOG_TABLE", "log c", list(logs)


def wrapped(numbers: list, indent: int) -> str:
    margin = " " * indent
    text = " ".join(f"{number!r}," for number in numbers)
    return textwrap.fill(text, 110, initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)


def main() -> None:
    lines = [
        '"""Written by scripts/derive_coefficients.py. Dictionaries are keyed by the width of the type."""',
        "\n# fmt: off",
    ]
    for (name, form, single), (_, _, double) in zip(constants(32), constants(64), strict=True):
        lines += [f"\n# {form}", f"{name} = {{"]
        lines += ["    32: [", wrapped(single, 8), "    ],", "    64: [", wrapped(double, 8), "    ],", "}"]
    for name, form, entries in (
        ("ERF_SLICES", "erf(k/8 + r) in f32: for each power of r, its coefficient by k", erf_slices()),
        ("LOG_PAIRS", "1 / c and the two pieces of log c in f32, by slice of [1, 2)", log_pairs()),
    ):
        rows = [f"    [\n{wrapped(list(row), 8)}\n    ]," for row in zip(*entries, strict=True)]
        lines += [f"\n# {form}", f"{name} = [", *rows, "]"]
    lines += [
        "\n# log1p(r) = r - r^2/2 + r^3 P(r) in f32",
        "LOG_PAIRS_TAIL = [",
        wrapped(log_pairs_tail(), 4),
        "]",
    ]
    lines += ["\n# pi in f64; all but the last piece have 32 bits", "PI_SHORT = ["]
    lines += [wrapped(pieces(mp.pi, 32, 32, 32, 53), 4), "]"]
    lines += ["\n# pi * 2^61", f"PI_FIXED = {int(mp.nint(mp.pi * 2**61))}"]
    with mp.workprec(1300):
        turns = int(2**1160 / (2 * mp.pi))
    lines += ["\n# 2^1160 / (2 pi), least significant word first", "TURNS = ["]
    lines += [wrapped([turns >> 64 * k & 2**64 - 1 for k in range(19)], 4), "]"]
    OUTPUT.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main()
