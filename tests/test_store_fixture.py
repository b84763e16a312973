"""A store and a profile that version 1 of the formats wrote. Later releases must open them."""

import shutil
from pathlib import Path

import pytest
from commands import run, run_json

from autotune.manifests.store import Store


@pytest.fixture(autouse=True)
def store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = shutil.copytree(Path(__file__).parent / "fixtures" / "store-v1", tmp_path / "store")
    for path in (root, *root.rglob("*")):
        path.chmod(0o755)  # whatever the umask of the checkout
    return Store(root)


def test_it_verifies_and_is_found_by_its_key(store):
    assert run("verify").stdout == "ok: 1 generation verified\n"
    written = store.open(store.entries()[0].folder)
    found = store.lookup(written.manifest.key)
    assert (found.manifest.version, found.ranking.source) == (1, "measured")
    assert [solution.is_default for solution in found.ranking.solutions] == [False, True]
    assert found.kernel.objects and found.kernel.candidates


def test_code_is_generated_again_from_its_ranking():
    assert "define" in run("inspect", "soft_nearest", "--show", "llvm").stdout


def test_its_profile_can_be_tuned():
    (result,) = run_json("compile", "--no-pgo", "--force")["results"]
    assert (result["name"], result["signature"]) == ("soft_nearest", "f32[256,2], f32[64,2]")
