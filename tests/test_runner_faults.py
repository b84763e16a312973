"""The proxy against real processes that go wrong."""

import multiprocessing
import os
import re
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from autotune.manifests import staging
from autotune.manifests.container import Kernel
from autotune.manifests.hardware import host
from autotune.manifests.schema import Key, Manifest
from autotune.manifests.store import Store
from autotune.runner import proxy, supervisor
from autotune.runner.records import Job

MANIFEST = Manifest(name="f", key=Key(digest="d", family="f", extents=(), signature="", hardware=host()))
SCRIPT = proxy.script().replace(b"autotune.runner.child", b"faulty_runner")


def request(arrays=(), progress=lambda _: None):
    job = Job(topn=1, budget_s=None, seed=0, max_cores=1, max_workspace=0)
    store = Store(os.environ["AUTOTUNE_STORE"])
    return proxy.run(store, MANIFEST, Kernel(), job, dict(enumerate(arrays)), progress)


@pytest.fixture
def measure(monkeypatch, tmp_path):
    monkeypatch.setenv("BUILT", str(tmp_path / "built"))
    monkeypatch.setenv("STALLED", str(tmp_path / "stalled"))

    def measure(*candidates, script=SCRIPT, **options):
        monkeypatch.setenv("CANDIDATES", ",".join(candidates))
        monkeypatch.setattr(proxy, "script", lambda: script)
        outcome = request(**options)
        assert os.listdir(tmp_path / "store") == []
        return outcome

    return measure


def test_each_bad_candidate_is_dropped_with_its_reason_and_nothing_is_measured_twice(measure, tmp_path):
    outcome = measure(
        "fast", "slow", "wrong", "greedy", "segfault", "noisy", "hang", "killed", "exit", "late"
    )
    assert [solution.config for solution in outcome.solutions] == ["fast"]
    assert {trial.config: (trial.status, trial.reason) for trial in outcome.candidates if trial.reason} == {
        "wrong": ("wrong", "output 0 is off"),
        "greedy": ("failed", "MemoryError"),
        "segfault": ("crashed", f"it crashed ({signal.strsignal(signal.SIGSEGV)}) while running"),
        "hang": ("hung", "it hung for 1 s while running"),
        "killed": ("crashed", "it was killed (out of memory?) while running"),
        "exit": ("crashed", "it exited with status 0 while running"),
    }
    times = {trial.config: trial.time_us for trial in outcome.candidates if trial.status == "ok"}
    assert times == pytest.approx({None: 100, "fast": 10, "slow": 50, "noisy": 30, "late": 50})
    built = (tmp_path / "built").read_text().split()
    assert [name for name in set(built) if built.count(name) > 1] == ["fast"]  # The best, to race the rest.


def test_the_last_restart_ranks_what_is_known(measure, monkeypatch):
    monkeypatch.setattr(supervisor, "MAX_RESTARTS", 2)
    outcome = measure("fast", "abort 1", "abort 2", "abort 3")
    assert [trial.status for trial in outcome.candidates] == ["ok", "ok", "crashed", "crashed"]
    assert outcome.solutions[0].config == "fast"


def test_inputs_arrive_and_progress_is_reported(measure, monkeypatch):
    monkeypatch.setattr(supervisor, "_CHUNK_BYTES", 100_000)
    array, seen = np.arange(120_000.0).reshape(300, 400).T, []
    outcome = measure("fast", "slow", arrays=[array, np.array(True)], progress=seen.append)
    assert outcome.objects == {"0": array.tobytes(), "1": b"\1"}
    assert [progress.candidates for progress in seen] == [2, 3]


HEADER = (
    "import sys, os; f = open('result.bin', 'wb', 0); f.write(b'ATRS\\1\\0' + bytes.fromhex(sys.argv[1]))\n"
)
UNRANKED = """import sys
from autotune.runner.protocol import Writer
Writer(open('result.bin', 'wb', 0).write, bytes.fromhex(sys.argv[1])).end()"""


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("import no_such_module", "status 1 after printing .*no_such_module.* while starting"),
        ("import os; os.abort()", "crashed .*while starting"),
        ("pass", "malformed: it is missing or cut short"),
        (HEADER + "f.write(b'\\2\\2\\0\\0\\0....{}')", "malformed: record 0 fails its checksum"),
        (HEADER + "f.truncate(1 << 30); os.read(0, 1 << 20); os.read(0, 1)", "over the limit of 16 MiB"),
        (UNRANKED, "does not rank"),
    ],
    ids=["import error", "abort", "silence", "garbage", "huge", "no ranking"],
)
def test_a_broken_runner_gives_a_reason(measure, script, words):
    outcome = measure(script=script.encode(), arrays=[np.zeros(1 << 18)])
    assert outcome.solutions == []
    assert re.search(words, outcome.fallback_reason)


def test_a_runner_that_never_starts_is_stopped_however_much_it_prints(measure, monkeypatch):
    monkeypatch.setattr(supervisor, "START_SECONDS", 0.3)
    outcome = measure(script=b"while True: print('x' * 1000)", arrays=[np.zeros(1 << 18)])
    assert outcome.fallback_reason == "the runner hung for 0.3 s while starting"


def test_a_changed_script_is_never_run(measure, monkeypatch, tmp_path):
    validate = staging.Staging.validate

    def damage_first(staged):
        (staged.path / "runner.py").write_bytes(SCRIPT.replace(b"Measures", b"measures"))
        return validate(staged)

    monkeypatch.setattr(staging.Staging, "validate", damage_first)
    assert "runner.py does not match its SHA-256" in measure("fast").fallback_reason
    assert not (tmp_path / "built").exists()


def interruptible_request():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    proxy.script = lambda: SCRIPT
    request()


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_request_leaves_no_process_and_is_resumed(measure, monkeypatch, tmp_path, how):
    monkeypatch.setenv("CANDIDATES", "fast,slow,stall")
    parent = multiprocessing.get_context("spawn").Process(target=interruptible_request)
    parent.start()
    journal, stalled = tmp_path / "store" / f"{MANIFEST.key.id}.resume", tmp_path / "stalled"
    try:
        wait_until(lambda: stalled.exists() and b"slow" in journal.read_bytes())
    finally:
        os.kill(parent.pid, how)
        parent.join()
    wait_until(lambda: not any(map(alive, stalled.read_text().split())))

    monkeypatch.setattr(proxy, "script", lambda: SCRIPT)
    outcome = request()
    assert [trial.config for trial in outcome.candidates] == [None, "fast", "slow", "stall"]
    assert (tmp_path / "built").read_text().split().count("slow") == 1
    assert not journal.exists()
