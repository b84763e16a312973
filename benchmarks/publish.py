"""Turn figures saved by `suites.py` into a Markdown table, printed, and a chart.

python benchmarks/publish.py OLDEST.json NEWEST.json docs/benchmarks.png
"""

import json
import statistics
import sys
from pathlib import Path

from matplotlib.figure import Figure
from suites import PEERS, ratios


def table(suite, oldest, newest):
    old, new = oldest["jax"], newest["jax"]
    yield (
        f"| `{suite}` | µs | over `jax.jit` {old} | untuned | over the fastest peer | share of the limit "
        f"| over `jax.jit` {new} | untuned |"
    )
    yield "| --- " * 8 + "|"
    columns = []
    for row, later in zip(oldest["suites"][suite], newest["suites"][suite], strict=True):
        us, first, second = row["us"], ratios(row), ratios(later)
        columns.append(
            [first["jax.jit"], first["untuned"], first["fastest peer"], second["jax.jit"], second["untuned"]]
        )
        a, b, c, d, e = (f"{ratio:.2f}" if ratio < 10 else f"{ratio:.0f}" for ratio in columns[-1])
        peer = min((peer for peer in PEERS if peer in us), key=us.get)
        share = f"{row['limit_us'] / us['tuned']:.0%} {row['limit']}" if "limit" in row else ""
        yield f"| {row['name']} | {us['tuned']:.0f} | {a} | {b} | {c} ({peer}) | {share} | {d} | {e} |"
    a, b, c, d, e = (f"**{statistics.geometric_mean(column):.2f}**" for column in zip(*columns, strict=True))
    yield f"| **geometric mean** | | {a} | {b} | {c} | | {d} | {e} |\n"


def chart(oldest, newest, path):
    old, new = ([row for rows in figures["suites"].values() for row in rows] for figures in (oldest, newest))
    figure = Figure((8, 0.24 * len(old) + 1), layout="constrained")
    axes, names = figure.subplots(), [row["name"] for row in old]
    for rows, what, label, marker in [
        (old, "jax.jit", f"jax.jit {oldest['jax']}", "o"),
        (new, "jax.jit", f"jax.jit {newest['jax']}", "s"),
        (old, "fastest peer", "the fastest of jax.jit and PyTorch", "D"),
    ]:
        axes.plot([ratios(row)[what] for row in rows], names, marker, markersize=5, label=f"over {label}")
    ticks = [1, 2, 5, 10, 20, 50, 100, 200]
    axes.set(xscale="log", xlabel="speed-up of tuned autotune.jit", ylim=(len(old) - 0.5, -0.5))
    axes.set_xticks(ticks, map(str, ticks))
    axes.axvline(1, color="black", linewidth=0.8)
    axes.grid(color="0.9")
    axes.legend(loc="upper right", fontsize="small")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    oldest, newest = (json.loads(Path(path).read_text()) for path in sys.argv[1:3])
    for suite in oldest["suites"]:
        print(*table(suite, oldest, newest), sep="\n")
    chart(oldest, newest, sys.argv[3])
