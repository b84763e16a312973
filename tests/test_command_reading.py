"""`inspect`, `verify`, `clean` and the help, on stores made without a compiler."""

import subprocess
import sys

import pytest
from commands import run, run_json
from stores import make_key, publish, rewrite

from autotune.manifests import profile
from autotune.manifests.schema import GroupTiling, Solution
from autotune.manifests.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def test_reading_commands_load_neither_jax_nor_numpy(store):
    publish(store)
    script = """
import sys
from autotune.cli.main import main
for words in ["--help", "compile --help", "inspect", "inspect forward --all", "verify", "clean"]:
    assert main(words.split(), standalone_mode=False) == 0
assert not {"jax", "jaxlib", "numpy"} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("command", ["inspect", "verify", "clean"])
def test_an_empty_store_is_no_error_and_is_not_created(store, command):
    assert "Nothing" in run(command).stdout
    assert isinstance(run_json(command), dict)
    assert not store.root.exists()


def test_the_list_has_each_key_s_current_generation(store):
    publish(store, stamp=1000)
    publish(store, stamp=2000)
    publish(store, make_key(16), source="modeled", stamp=30)
    lines = [" ".join(line.split()) for line in run("inspect").stdout.splitlines()]
    assert lines[2].startswith("forward(f32[16]) 30.0 us 4.00x modeled")
    assert lines[3].startswith("forward(f32[8]) 2.00 ms 4.00x measured")
    assert len(lines) == 4
    assert "superseded" in run("inspect", "--all").stdout
    assert [row["current"] for row in run_json("inspect")["generations"]] == [True, True, False]


def test_the_list_shows_damage_to_a_kernel_file(store):
    (publish(store).path / "kernel.bin").write_bytes(b"cut")
    assert "kernel.bin has 3 bytes" in run("inspect").stdout


def test_details_by_name_key_or_path(store, tmp_path):
    path = publish(store).path
    for wanted in (
        "forward",
        "src/model.py:forward",
        make_key().id[:8],
        path,
        path / "kernel.bin",
        store.root,
    ):
        text = run("inspect", wanted).stdout
        assert "16 lanes along rows" in text and "there is no generator for it" in text
    assert "4 lanes: SIGSEGV" in run("inspect", path, "--all", "--store", tmp_path / "other").stdout
    (row,) = run_json("inspect", "forward", "--all")["generations"]
    assert row["manifest"]["key"]["signature"] == "f32[8]"
    assert [candidate["status"] for candidate in row["candidates"]] == ["ok", "crashed"]


def test_what_is_stale_is_named(store, monkeypatch):
    elsewhere = make_key().hardware.model_copy(update={"cores": 999})
    rewrite(publish(store, make_key(hardware=elsewhere)).path, versions={"jax": "0.1"})
    publish(store, make_key(digest="edited"))
    monkeypatch.setenv("AUTOTUNE_MAX_CORES", "1")
    newer, older = (row["stale"] for row in run_json("inspect")["generations"])
    assert newer == ["max_cores: tuned for None, now 1"]
    assert [reason.partition(":")[0] for reason in older] == ["cores", "max_cores", "graph", "object code"]
    assert "stale: cores: tuned for 999" in run("inspect", "forward").stdout


def test_the_profile_is_listed_hottest_first(store):
    publish(store)
    recorder = profile.Recorder(store.root)
    for name, digest, calls in (("cold", make_key().digest, 1), ("hot", "other", 3)):
        recorder.add(name, "f32[8]", digest, b"")
        for _ in range(calls):
            recorder.count(digest)
    assert run("inspect").stdout.split()[-6:] == ["3", "hot(f32[8])", "no", "1", "cold(f32[8])", "yes"]
    assert [line["name"] for line in run_json("inspect")["profile"]] == ["hot", "cold"]


def test_many_groups_are_shown_briefly_unless_all_are_asked_for(store):
    def solution(*changed):
        groups = [
            GroupTiling(name=f"g{g}", tiling={}, description="new" if g in changed else "old")
            for g in range(20)
        ]
        return Solution(is_default=False, time_us=1, speedup=2, groups=groups).model_dump(mode="json")

    rewrite(
        publish(store).path,
        ranking={"source": "measured", "solutions": [solution(), solution(9), solution(1, 2)]},
    )
    text = run("inspect", "forward").stdout
    assert "and 14 more" in text and "as 1, but g9: new" in text and "differs from 1 in g1, g2" in text
    assert run("inspect", "forward", "--all").stdout.count("g19: old") == 3


def test_names_stay_text(store):
    publish(store, name="[bold]x[/red] :smile: \x1b[2J")
    assert r"[bold]x[/red] :smile: \x1b[2J(f32[8])" in run("inspect").stdout


def test_damage_fails_verify_shows_in_inspect_and_goes_with_clean(store):
    whole, damaged = publish(store).path, publish(store).path
    assert "2 generations verified" in run("verify").stdout
    (damaged / "runner.py").write_text("print('RUNNER')\n")
    assert "runner.py does not match its SHA-256" in run("verify", "forward", status=1).stdout
    assert [row["ok"] for row in run_json("verify", status=1)["generations"]] == [True, False]
    assert run_json("verify", whole)["ok"]
    assert "unusable: runner.py" in run("inspect", "forward").stdout
    assert "Would remove 1 item" in run("clean", "--dry-run").stdout
    assert [(r["path"], r["reason"]) for r in run_json("clean")["removed"]] == [(str(damaged), "damaged")]
    assert run_json("verify")["ok"]


def test_verify_checks_the_runner_s_abi(store):
    rewrite(publish(store).path, abi={"proxy": 2})
    assert "proxy ABI is 2" in run("verify", status=1).stdout


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("inspect forwrd", 1, "Did you mean 'forward'"),
        ("verify no/such/path", 1, "neither a generation's path nor a name"),
        ("inspect --show asm", 2, "inspect NAME --show"),
        ("clean --older-than 30", 2, "like 30s, 5m, 12h or 30d"),
        ("clean --keep -1", 2, "--keep"),
        ("inspct", 2, "Did you mean 'inspect'"),
    ],
)
def test_mistakes(store, words, status, message):
    publish(store)
    assert message in run(*words.split(), status=status).stderr


def test_a_store_that_is_a_file(tmp_path):
    (tmp_path / "file").touch()
    assert "Not a directory" in run_json("inspect", "--store", tmp_path / "file", status=1)["error"]


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("ins", "plain,inspect"),
        ("verify fo", "plain,forward"),
        ("compile mo", "plain,model"),
        ("compile x", "file,x"),
    ],
)
def test_shell_completion(store, tmp_path, monkeypatch, line, offered):
    publish(store)
    (tmp_path / "autotune.toml").write_text("[targets.model]\nfunction = 'a:b'")
    monkeypatch.chdir(tmp_path)
    env = {"_AUTOTUNE_COMPLETE": "bash_complete", "COMP_WORDS": f"autotune {line}"}
    assert run(env=env | {"COMP_CWORD": str(len(line.split()))}, prog_name="autotune").stdout.split() == [
        offered
    ]
