"""The charts, as SVG to put in a page. Their labels stay text, and are never read as mathematics."""

from __future__ import annotations

import io
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import matplotlib
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator

from autotune.cli.common import printable
from autotune.cli.reporting.target import WHOLE, Target
from autotune.manifests.units import format_time

TIMES = "\N{MULTIPLICATION SIGN}"

_FASTER, _SLOWER, _BEST, _INK, _RULE = "#2563c9", "#9aa5b4", "#0b8a5f", "#4b5666", "#e6e9ee"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "autotune",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": _SLOWER,
    "axes.axisbelow": True,
    "grid.color": _RULE,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], _INK),
}


class Chart(NamedTuple):
    title: str
    caption: str
    svg: Markup


def charts(target: Target) -> list[Chart]:
    """Those that the target has data for."""
    # The style is ours whatever the user's matplotlibrc says, and the browser supplies the glyphs.
    with matplotlib.rc_context(), warnings.catch_warnings():
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        warnings.filterwarnings("ignore", "Glyph .* missing")
        drawn = [_chart(draw, target) for draw in (_candidates, _model, _progress)]
    return [chart for chart in drawn if chart]


def duration(microseconds: float | None) -> str:
    return format_time(microseconds).replace("us", "\N{MICRO SIGN}s") if microseconds else "-"


def _chart(draw: Callable[[Axes, Target], tuple[str, str] | None], target: Target) -> Chart | None:
    figure = Figure(figsize=(3.9, 2.6))
    axes = figure.add_axes((0.17, 0.16, 0.8, 0.82))
    axes.grid(axis="y")
    if (words := draw(axes, target)) is None:
        return None
    file = io.StringIO()
    figure.savefig(file, format="svg", transparent=True)
    # HTML needs no prologue, metadata or namespaces, and the groups' ids would repeat from chart to chart.
    head, _, body = file.getvalue().partition("</metadata>")
    box = re.findall(r'viewBox="[^"]*"', head)[0]
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    return Chart(*words, Markup(f'<svg role="img" aria-label="{words[0]}" {box}>{body}'))


def _candidates(axes: Axes, target: Target) -> tuple[str, str] | None:
    if not target.series:
        return None
    total = sum(len(series.timed) for series in target.series)
    gap, start = max(1.0, total / 12 / len(target.series)), 0.0
    points, ticks = [], {}
    for k, series in enumerate(target.series):
        for place, candidate in enumerate(series.timed):
            ratio = (candidate.time_us or 0) / series.default_us
            spread = 1 + (candidate.spread_us or 0) / series.default_us / ratio
            colour = _INK if candidate.is_default else _SLOWER if ratio >= 1 else _FASTER if place else _BEST
            points.append((start + place, ratio, ratio / spread, ratio * spread, colour))
        if k % 2:
            axes.axvspan(start - gap, start + len(series.timed) - 1 + gap, color=_RULE, alpha=0.45, lw=0)
        if len(target.series) <= 4 or len(series.timed) >= total / 12 or series.name == WHOLE:
            ticks[start + (len(series.timed) - 1) / 2] = printable(series.name)[:12]
        start += len(series.timed) - 1 + 2 * gap
    places, ratios, lows, highs, colours = zip(*points, strict=True)
    axes.axhline(1, color=_INK, lw=0.8, ls=(0, (4, 3)))
    axes.vlines(places, lows, highs, colors=colours, lw=0.9, alpha=0.6)
    axes.scatter(places, ratios, s=_dot(total), c=list(colours), lw=0, zorder=3)
    axes.set(xlim=(-gap, start - gap), yscale="log", ylim=(min(lows) / 1.3, max(highs) * 1.3))
    axes.set_xticks(list(ticks), list(ticks.values()))
    axes.tick_params(labelbottom=target.manifest.kind != "tunable")
    axes.set_xlabel("candidates, fastest first")
    _label(axes.yaxis, "time / default's time", "{:g}".format)
    return "Candidates", "Each one's time and spread. Green is the fastest, and the dashed line the default."


def _model(axes: Axes, target: Target) -> tuple[str, str] | None:
    pairs = [(c.predicted_us, c.time_us or 0) for s in target.series for c in s.timed if c.predicted_us]
    if not pairs:
        return None
    ends = min(map(min, pairs)) / 1.3, max(map(max, pairs)) * 1.3
    axes.plot(ends, ends, color=_INK, lw=0.8, ls=(0, (4, 3)))
    predicted, measured = zip(*pairs, strict=True)
    axes.scatter(predicted, measured, s=_dot(len(pairs)), color=_FASTER, alpha=0.65, lw=0, zorder=3)
    axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends)
    axes.grid(axis="x")
    _label(axes.xaxis, "predicted", _round_time)
    _label(axes.yaxis, "measured", _round_time)
    error = sorted(max(pair) / min(pair) for pair in pairs)[len(pairs) // 2]
    return (
        "Model against measurement",
        f"The median prediction is off by {error:.2f}{TIMES}. On the dashed line it would be exact.",
    )


def _progress(axes: Axes, target: Target) -> tuple[str, str] | None:
    if len(steps := target.progress()) < 2:
        return None
    seconds, speedups = zip(*steps, strict=True)
    end = max(target.ranking.elapsed_s, seconds[-1], 0.1)
    line = [0, *seconds, end], [1, *speedups, speedups[-1]]
    axes.fill_between(*line, step="post", color=_BEST, alpha=0.08, lw=0)
    axes.step(*line, where="post", color=_BEST, lw=1.6)
    axes.set(xlim=(0, end), ylim=(0, 1.12 * speedups[-1]), xlabel="seconds of tuning", ylabel="speed-up")
    axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}{TIMES}"))
    what = "The groups, each timed alone," if target.ranking.groups else "The configurations"
    return "Best so far", f"{what} as the search went on. A final race on fresh samples decides."


def _label(axis: Axis, label: str, words: Callable[[float], str]) -> None:
    """A logarithmic axis with a few round ticks."""
    low, high = axis.get_view_interval()
    decades = math.log10(high / low)
    steps = (1, 1.5, 2, 3, 5, 7) if decades < 0.8 else (1, 2, 5) if decades < 2 else (1,)
    axis.set_major_locator(LogLocator(subs=steps, numticks=8))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(lambda value, _: words(value)))
    axis.set_label_text(label)


def _round_time(microseconds: float) -> str:
    number, unit = duration(microseconds).split()
    return f"{float(number):g} {unit}"


def _dot(count: int) -> float:
    return 18 if count < 60 else 9 if count < 300 else 4
