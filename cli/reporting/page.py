"""Filling in the template. It escapes every value, so names from the user's code stay text."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Sequence

import jinja2
from markupsafe import Markup

from autotune.cli import common, tables
from autotune.cli.reporting import charts
from autotune.cli.reporting.target import Target
from autotune.manifests import roofline, status
from autotune.manifests.status import Status
from autotune.manifests.units import format_size

MAX_DETAILED = 50


def render(shown: Sequence[Status], unusable: Sequence[Status]) -> str:
    """Every result is in the summary, and the latest `MAX_DETAILED` have a section each."""
    targets = [Target(s, s.manifest, s.manifest.ranking) for s in shown if s.manifest and s.manifest.ranking]
    targets.sort(key=lambda t: (t.manifest.name, t.manifest.key.extents, t.manifest.key.id))
    latest = sorted(targets, key=lambda target: -target.manifest.created)[:MAX_DETAILED]
    measured = [target.ranking for target in targets if target.ranking.source == "measured"]
    speedups = [speedup for ranking in measured if (speedup := ranking.solutions[0].speedup)]
    widest = max(2, *(target.ranking.solutions[0].speedup for target in targets))

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("autotune.cli.reporting", ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else common.printable(value),
    )
    environment.filters |= {
        "time": charts.duration,
        "size": format_size,
        "count": common.count,
        "times": lambda ratio: f"{ratio:,.{0 if ratio >= 100 else 1 if ratio >= 10 else 2}f}{charts.TIMES}",
        "reach": lambda speedup: math.log(max(speedup, 1)) / math.log(widest),
        "date": lambda seconds: time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(seconds)),
    }
    return environment.get_template("page.html").render(
        targets=targets,
        detailed={target.manifest.key.id for target in latest},
        unusable=unusable,
        measured=measured,
        mean=statistics.geometric_mean(speedups) if speedups else None,
        several_machines=len({str(target.manifest.key.hardware) for target in targets}) > 1,
        now=time.time(),
        version=status.versions()["jax-autotune"],
        charts=charts.charts,
        call=tables.call,
        roofline=roofline,
    )
