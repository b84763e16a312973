"""`autotune report`, as a file and as a browser shows it."""

import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from commands import run, run_json
from stores import make_key, publish

from autotune.cli.reporting import page
from autotune.cli.reporting.target import Target
from autotune.manifests import settings, status
from autotune.manifests.container import Kernel
from autotune.manifests.schema import Candidate, GroupInfo, GroupTiling, Leftover, Manifest, Ranking, Solution
from autotune.manifests.staging import stage
from autotune.manifests.store import Store

ODD = "<script>document.title='x'</script>\"><img src=x>{{ 7*7 }}&amp;名前\x1b"
ODD_GROUP = "$\\x$<b>名</b>"  # Short enough for a tick, and a syntax error as mathematics.
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(html)
        self.tags = [tag for tag, _ in self.elements]
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(name, ranking, candidates, kind="function"):
    manifest = Manifest(name=name, kind=kind, key=make_key(family=name))
    with stage(Store("store"), manifest, b"", Kernel()) as staged:
        return staged.publish(ranking, Kernel().with_results({}, candidates))


def function(name="forward", group="g0", words="16 lanes"):
    """Two equal groups that each move 1 MB, which takes 10 us at the limit, 40 us tuned and 200 us in XLA."""
    names = (group, "g1")
    best = tuple(GroupTiling(name=n, tiling={"lanes": 16}, description=words) for n in names)
    ranking = Ranking(
        source="measured",
        solutions=(
            Solution(is_default=False, time_us=100, speedup=4, groups=best),
            Solution(is_default=True, time_us=400, speedup=1),
        ),
        groups=tuple(GroupInfo(name=n, digest="same", flops=1e5, bytes_moved=1e6) for n in names),
        machine={"gflop_s": 50, "copy_gb_s@1000000": 100, "copy_gb_s@64000000": 10},
        candidates_measured=3,
        elapsed_s=5,
        notes=(words,),
    )
    tried = [
        Candidate(group=group, is_default=True, time_us=200, at_s=1),
        Candidate(group=group, tiling={"lanes": 8}, time_us=100, spread_us=9, predicted_us=50, at_s=2),
        Candidate(group=group, tiling={"lanes": 16}, time_us=40, predicted_us=20, at_s=3, description=words),
        Candidate(group=group, tiling={"lanes": 4}, time_us=300, predicted_us=150, at_s=4),
        Candidate(group=group, tiling={"lanes": 2}, status="crashed", reason=f"{words} went down"),
    ]
    return put(name, ranking, tried)


def tunable():
    solutions = (
        Solution(is_default=False, time_us=10, speedup=3, params={"block": 64}),
        Solution(is_default=True, time_us=30, speedup=1, params={"block": 8}),
    )
    tried = [
        Candidate(is_default=s.is_default, params=s.params, time_us=s.time_us, at_s=s.speedup)
        for s in solutions
    ]
    tried.append(Candidate(description="block=7", status="skipped", reason="where= rules it out"))
    return put("attention", Ranking(source="measured", solutions=solutions), tried, "tunable")


def report(*words):
    run("report", *words)
    return Parsed(Path("report.html").read_text("utf-8"))


def test_the_figures():
    (found,) = status.survey([function().path], settings.current(), hashes=True)
    target = Target(found, found.manifest, found.manifest.ranking)
    assert target.progress() == [(1, 1), (2, 2), (3, 5), (4, 5)]
    assert target.share == (0.2, "copy")
    assert [(row.time_us, row.share.fraction, row.default_share.fraction) for row in target.groups] == [
        (40, 0.25, 0.05)
    ] * 2
    left = target.ranking.model_copy(update={"leftovers": (Leftover(operation="sort", reason=""),)})
    assert Target(found, found.manifest, left).share is None


def test_the_page_has_every_part_needs_no_network_and_loads_no_jax():
    function(), tunable(), publish(Store("store"), name="guessed", source="modeled")
    code = (
        "import sys; from autotune.cli.main import main; "
        "main(['report'], standalone_mode=False); sys.exit('jax' in sys.modules)"
    )
    subprocess.run([sys.executable, "-W", "error", "-c", code], check=True)
    html = Path("report.html").read_text("utf-8")
    shown = Parsed(html)
    for words in [
        *("forward (f32[8]) 400 µs 100 µs 4.00", "20% copy", "3.46", "Predicted by the cost model"),
        *("Candidates", "Model against measurement", "off by 2.00", "Best so far", "Groups"),
        *("All 5 candidates, 1 dropped", "crashed 16 lanes went down", "sort there is no generator for it"),
        *("block=64", "block=8 (default)", "All 3 candidates, 1 skipped"),
    ]:
        assert words in shown.text
    assert shown.tags.count("svg") == 5
    assert not re.search(r"https?:|@import|url\((?!#)|\bsrc=", html)
    ids = {f"#{attributes.get('id')}" for _, attributes in shown.elements}
    assert {value for _, a in shown.elements for name, value in a.items() if name.endswith("href")} <= ids


def assert_names_are_text(shown):
    assert not {"script", "img", "b"} & set(shown.tags)
    assert shown.text.count(ODD.replace("\x1b", "\\x1b")) >= 6
    assert ODD_GROUP in shown.texts[shown.texts.index("Candidates") : shown.texts.index("Best so far")]


def test_names_stay_text():
    function(ODD, ODD_GROUP, ODD)
    assert_names_are_text(report())


@pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")
def test_in_a_browser(tmp_path):
    from matplotlib.image import imread

    function(ODD, ODD_GROUP, ODD)
    run("report")
    flags = [
        *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
        *(
            "--disable-background-networking",
            "--disable-component-update",
            "--host-resolver-rules=MAP * ~NOTFOUND",
        ),
        *("--enable-logging=stderr", f"--user-data-dir={tmp_path / 'profile'}", "--window-size=1240,1000"),
        *["--no-sandbox"] * (os.geteuid() == 0),
    ]
    command = [CHROMIUM, *flags, "--dump-dom", "--screenshot=page.png", (tmp_path / "report.html").as_uri()]
    browser = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=90, check=True)
    assert "CONSOLE" not in browser.stderr  # A refused load or a malformed chart would be logged.
    assert "<title>autotune report</title>" in browser.stdout
    assert_names_are_text(Parsed(browser.stdout))
    # The area under the best-so-far line is the only pale green, so the charts were laid out and painted.
    pale_green = abs(imread("page.png")[..., :3] * 255 - (235, 246, 242)).max(-1) < 2
    assert pale_green.sum() > 5000


def test_choosing_results_and_leaving_out_the_damaged_and_the_superseded(monkeypatch):
    store = Store("store")
    publish(store, stamp=1)
    latest, other = publish(store, stamp=2), publish(store, make_key(family="other"), name="other")
    document = run_json("report", "forward", "forward", "-o", "one.html")
    assert document == {"path": str(Path("one.html").absolute()), "generations": [str(latest.path)]}

    monkeypatch.setattr(page, "MAX_DETAILED", 1)
    shown = report()
    assert (shown.tags.count("section"), "The latest 1 are detailed" in shown.text) == (2, True)

    (other.path / "kernel.bin").write_bytes(b"")
    assert f"leaving out {other.path.name}" in run("report").stderr
    assert f"Left out {other.path.name}: kernel.bin" in report().text


def test_errors_name_their_fix_and_write_nothing(monkeypatch):
    assert "run `autotune compile` first" in run("report", status=1).stderr
    publish(Store("store"))
    assert "Did you mean 'forward'?" in run("report", "forwart", status=1).stderr
    assert "cannot be written" in run("report", "-o", "absent/page.html", status=1).stderr
    Path("model.py").write_text("mine")
    assert "ends in .html" in run("report", "-o", "model.py", status=2).stderr
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    assert "needs matplotlib: pip install 'jax-autotune[report]'" in run("report", status=1).stderr
    assert (sorted(os.listdir()), Path("model.py").read_text()) == (["model.py", "store"], "mine")
