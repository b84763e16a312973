"""Damage, crashes and other users. `STORE_CAMPAIGN=full` runs the whole campaign."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from stores import FULL, make_key, publish, rewrite, stamp_of

from autotune.manifests import status
from autotune.manifests.errors import AutotuneWarning, StoreError
from autotune.manifests.store import Store
from autotune.manifests.trust import require_trusted

FILES = ["manifest.json", "runner.py", "kernel.bin"]


@pytest.fixture
def newest(tmp_path):
    """The second of two generations."""
    publish(Store(tmp_path / "store"), stamp=1)
    return publish(Store(tmp_path / "store"), stamp=2).path


def assert_gives_way(path, why):
    with pytest.warns(AutotuneWarning, match=why):
        assert stamp_of(Store(path.parent).lookup(make_key())) == 1
    assert status.verify(path)


def test_kill_9_and_a_full_disk_at_every_file_operation():
    script = Path(__file__).with_name("store_campaign.py")
    done = subprocess.run([sys.executable, script, "20" if FULL else "1"], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    counts = json.loads(done.stdout)
    assert min(counts["publish kill"], counts["publish full"], counts["publish quota"]) >= 15
    assert counts["clean kill"] and counts["clean full"]


@pytest.mark.parametrize("name", FILES)
def test_a_flipped_bit_or_a_cut_is_never_served(newest, name):
    store, whole = Store(newest.parent), (newest / name).read_bytes()
    manifest = store.open(newest.name).manifest
    bits = range(8 * len(whole))
    for bit in bits if FULL else random.Random(0).sample(bits, 60):
        flipped = bytearray(whole)
        flipped[bit // 8] ^= 1 << bit % 8
        for damaged in [flipped, whole[: bit // 8]][: 1 if FULL and bit % 8 else 2]:
            (newest / name).write_bytes(damaged)
            if name == "manifest.json" and not status.verify(newest):  # another spelling of a number
                assert store.open(newest.name).manifest == manifest
            else:
                assert_gives_way(newest, "Skipping")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("replace", "why"),
    [
        (lambda path, copy: None, "is missing"),
        (lambda path, copy: path.symlink_to(copy), "is a link"),
        (lambda path, copy: path.mkdir(), "is a folder"),
        (lambda path, copy: os.mkfifo(path), "is not a plain file"),
        (lambda path, copy: (path.touch(), os.truncate(path, 1 << 32)), "is over its limit"),
    ],
)
def test_anything_but_a_plain_file_is_refused(newest, tmp_path, name, replace, why):
    replace(newest / name, (newest / name).rename(tmp_path / "copy"))
    assert_gives_way(newest, f"{name} {why}")


def test_a_linked_generation_is_refused(newest, tmp_path):
    newest.symlink_to(newest.rename(tmp_path / "elsewhere"))
    assert_gives_way(newest, "a link")


def test_a_generation_under_another_number_is_refused(newest):
    assert_gives_way(newest.rename(newest.with_suffix(".7")), "of generation 2")


@pytest.mark.parametrize("name", ["../runner.py", "/etc/passwd", "extra"])
def test_a_manifest_cannot_name_other_files(newest, name):
    files = json.loads((newest / "manifest.json").read_text())["files"]
    rewrite(newest, files=files | {name: files["runner.py"]})
    assert_gives_way(newest, "invalid at 'files")


@pytest.mark.parametrize(
    ("fields", "why"),
    [
        ({"files": {}}, "does not list both"),
        ({"ranking": None}, "no ranking"),
        ({"protocol": "other"}, "its protocol is 'other'"),
        ({"abi": {"kernel": 2}}, "its kernel ABI is 2"),
    ],
)
def test_a_whole_but_unusable_manifest_is_refused(newest, fields, why):
    rewrite(newest, **fields)
    assert_gives_way(newest, why)


def test_what_others_can_write_is_not_loaded(newest, monkeypatch):
    for path in (newest, newest / "manifest.json", newest / "kernel.bin"):
        mode = path.stat().st_mode
        path.chmod(mode | 0o002)
        assert_gives_way(newest, "other users can write it")
        path.chmod(mode)
    newest.parent.chmod(0o777)
    with pytest.warns(AutotuneWarning, match="chmod -R go-w"):
        assert Store(newest.parent).lookup(make_key()) is None
    with pytest.raises(StoreError, match="not trusted"):
        publish(Store(newest.parent))
    monkeypatch.setenv("AUTOTUNE_TRUST", str(newest.stat().st_gid))
    assert stamp_of(Store(newest.parent).lookup(make_key())) == 2


@pytest.mark.parametrize(
    ("owner", "mode", "trust", "trusted"),
    [
        (70001, 0o755, "", True),
        (0, 0o755, "", True),
        (0, 0o555, "", True),
        (0, 0o775, "", False),
        (70002, 0o755, "", False),
        (70002, 0o755, "7000,1", False),
        (70002, 0o755, "alice, 70002", True),
        (70002, 0o775, "70003", True),
    ],
)
def test_whose_store_is_trusted(monkeypatch, owner, mode, trust, trusted):
    monkeypatch.setattr(os, "geteuid", lambda: 70001)
    monkeypatch.setenv("AUTOTUNE_TRUST", trust)
    try:
        require_trusted(os.stat_result((mode, 0, 0, 1, owner, 70003, 0, 0, 0, 0)), "it")
    except StoreError as error:
        assert not trusted and "AUTOTUNE_TRUST=" in str(error)
    else:
        assert trusted


def test_a_store_that_git_checked_out_with_other_line_ends_in_its_manifest_opens(newest, tmp_path):
    copy = shutil.copytree(newest, tmp_path / "checkout" / newest.name)
    (copy / "manifest.json").write_bytes((copy / "manifest.json").read_bytes().replace(b"\n", b"\r\n"))
    assert status.verify(copy) is None
