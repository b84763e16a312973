import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from click.testing import CliRunner
from serving import assert_same, density, points, run

import autotune
from autotune.cli.main import main
from autotune.core.runtime.program import Program
from autotune.manifests import profile
from autotune.manifests.errors import StoreError

VERSION_1 = Path(__file__).parent / "data" / "profile-v1"
COUNTING = """
import os, pathlib, sys, time
from autotune.manifests import profile
recorder = profile.Recorder(pathlib.Path(os.environ[profile.VARIABLE]))
recorder.add("f", "f32[2]", "digest", b"program")
for _ in range(1234):
    recorder.count("digest")
print("counted", *sys.argv[1:], flush=True)
time.sleep(60 if "--wait" in sys.argv else 0)
"""


@pytest.fixture
def store():
    return Path(os.environ["AUTOTUNE_STORE"])


@pytest.fixture
def recording(store, monkeypatch):
    monkeypatch.setenv(profile.VARIABLE, str(store))


def counts(store):
    return [(line.name, line.signature, line.count) for line in profile.read(store)]


def test_record_then_compile_then_serve(store, monkeypatch):
    small, large, nested = points(200), points(256), points(128)
    with monkeypatch.context() as patch:
        patch.setenv(profile.VARIABLE, str(store))
        f = autotune.jit(density)
        for x in (small, large, large, small, large):
            f(x)
        jax.jit(lambda x: f(x) + 1)(nested)
    assert [(signature, count) for _, signature, count in counts(store)] == [
        ("f32[256,3]", 3),
        ("f32[200,3]", 2),
        ("f32[128,3]", 1),
    ]
    monkeypatch.chdir(store)
    done = CliRunner().invoke(main, ["compile", "--no-pgo", "--json"])
    assert json.loads(done.stdout)["results"][0]["signature"] == "f32[256,3]"
    deployed = autotune.jit(density, on_miss="error")
    assert_same([run(deployed, small), run(jax.jit(deployed), nested)], [density(small), density(nested)])


@pytest.mark.usefixtures("recording")
def test_no_values_are_recorded(store):
    rng = np.random.default_rng(0)
    x, large, small, inner, single = (rng.random(size, np.float32) for size in (4, 4096, 4, 4, ()))
    held, scaled = jnp.asarray(single), jax.jit(lambda x: x * inner)
    f = autotune.jit(lambda x, s: scaled(x + small) * held * s + large.reshape(-1, 4), mode="off")
    f(x, float(x[0]))
    written = b"".join(path.read_bytes() for path in store.rglob("*.*"))
    (line,) = profile.read(store)
    assert len(Program.from_bytes(profile.program_bytes(store, line)).inputs) == 6
    for value in (x[0], large[0], small[0], inner[0], single):
        assert value.tobytes() not in written and f"{value:.5f}"[:-1].encode() not in written


def test_an_unwritable_profile_warns_once_and_the_program_goes_on(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv(profile.VARIABLE, str(tmp_path / "file"))
    f = autotune.jit(jnp.negative)
    with pytest.warns(autotune.AutotuneWarning, match="Recording .* has stopped") as caught:
        assert [f(1), f(1), f(1.0)] == [-1, -1, -1]
    assert len(caught) == 1


def test_many_processes_add_up(store):
    script = ["sh", "-c", 'for i in 1 2 3 4; do "$0" -c "$1" & done; wait; exit 3', sys.executable, COUNTING]
    done = CliRunner().invoke(main, ["record", "--json", "--", *script])
    assert done.exit_code == 3 and json.loads(done.stdout)["calls"] == 4 * 1234
    assert counts(store) == [("f", "f32[2]", 4 * 1234)]
    done = CliRunner().invoke(main, ["record", "--reset", sys.executable, "-c", COUNTING, "--json"])
    assert "1,234  f(f32[2])" in done.stderr and counts(store) == [("f", "f32[2]", 1234)]


def test_sigterm_reaches_the_command_and_loses_no_count(store):
    command = [sys.executable, "-m", "autotune", "record", "--", sys.executable, "-c", COUNTING, "--wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"counted --wait\n"
        process.terminate()
    assert process.returncode == 128 + signal.SIGTERM
    assert counts(store) == [("f", "f32[2]", 1234)]


def test_a_wrong_command_keeps_the_profile(store):
    shutil.copytree(VERSION_1, store / profile.FOLDER)
    done = CliRunner().invoke(main, ["record", "--reset", "train.py"])
    assert done.exit_code == 2 and "python train.py" in done.stderr
    done = CliRunner().invoke(main, ["record", "true"])
    assert done.exit_code == 0 and "nothing was recorded" in done.stderr
    assert len(counts(store)) == 1


def test_a_version_1_profile_opens(store):
    shutil.copytree(VERSION_1, store / profile.FOLDER)
    for path in store.rglob("*"):
        path.chmod(0o755)  # whatever the checkout's umask was
    assert counts(store) == [("density", "f32[256,3]", 7)]
    program = Program.from_bytes(profile.program_bytes(store, profile.read(store)[0]))
    assert_same(jax.jit(program.call)(points())[0], density(points()))


@pytest.mark.parametrize(
    ("edit", "warning", "kept"),
    [
        (lambda text: text + '{"count": 1, "name": "cut sh', None, 1),
        (lambda text: text + "[]\n", "line 3: it is damaged", 1),
        (lambda text: text.replace('"program": "', '"program": "../'), "line 2: it is damaged", 0),
        (lambda text: text.replace('"version": 1', '"version": 2'), "its version is 2", 0),
        (lambda text: "hello\n", "not a profile", 0),
    ],
)
def test_damage_is_skipped(store, edit, warning, kept):
    shutil.copytree(VERSION_1, store / profile.FOLDER)
    (path,) = store.rglob("*.jsonl")
    path.write_text(edit(path.read_text()))
    with pytest.warns(autotune.AutotuneWarning, match=warning) if warning else contextlib.nullcontext():
        assert len(profile.read(store)) == kept


def test_a_damaged_program_is_refused(store):
    recorder = profile.Recorder(store)
    recorder.add("f", "", "digest", b"program")
    recorder.count("digest")
    next(store.rglob("*.program")).write_bytes(b"other")
    with pytest.raises(StoreError, match="SHA-256"):
        profile.program_bytes(store, profile.read(store)[0])
