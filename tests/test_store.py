"""Publishing, finding and retiring generations."""

import fcntl
import os
import shutil
import time

import pytest
from stores import make_key, publish, rewrite, stamp_of

from autotune.manifests import retention
from autotune.manifests import store as store_module
from autotune.manifests.container import Kernel
from autotune.manifests.errors import AutotuneWarning, StoreError
from autotune.manifests.schema import Hardware, Manifest, Ranking, Solution
from autotune.manifests.staging import stage
from autotune.manifests.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def numbers(store):
    return [entry.number for entry in store.entries()]


def test_a_generation_is_three_files_that_others_can_read_and_not_write(store):
    previous = os.umask(0)
    try:
        path = publish(store).path
    finally:
        os.umask(previous)
    assert path.name == f"forward-{make_key().id}.pgo.1"
    assert store.folders() == [path.name]
    modes = {file.name: file.stat().st_mode & 0o777 for file in path.iterdir()}
    assert modes == dict.fromkeys(["kernel.bin", "manifest.json", "runner.py"], 0o644)
    assert [folder.stat().st_mode & 0o777 for folder in (store.root, path)] == [0o755, 0o755]


def test_lookup_goes_by_key_whatever_the_name(store):
    publish(store, name="old", stamp=1)
    publish(store, name="../../<lambda> é\n", stamp=2)
    assert stamp_of(store.lookup(make_key())) == 2
    assert store.lookup(make_key()).path.parent == store.root
    assert store.lookup(make_key(9)) is None


def test_lookup_creates_nothing(store):
    assert store.lookup(make_key()) is None
    assert store.nearest(make_key()) is None
    assert not store.root.exists()


def test_the_current_and_previous_generations_are_kept(store):
    for stamp in range(1, 5):
        publish(store, stamp=stamp)
    assert numbers(store) == [4, 3]


def test_the_newest_measured_generation_outlives_and_outranks_modeled_ones(store):
    publish(store, stamp=1)
    for stamp in range(2, 6):
        publish(store, source="modeled", stamp=stamp)
    assert numbers(store) == [5, 4, 1]
    retention.clean(store, keep=1)
    assert numbers(store) == [5, 1]
    assert stamp_of(store.lookup(make_key())) == 1


def test_a_damaged_generation_does_not_displace_a_whole_one(store):
    publish(store, stamp=1)
    (publish(store, stamp=2).path / "kernel.bin").write_bytes(b"")
    publish(store, stamp=3)
    assert numbers(store) == [3, 1]


def test_a_later_release_s_generation_is_skipped_but_kept(store):
    publish(store, stamp=1)
    rewrite(publish(store, stamp=2).path, version=2)
    assert retention.clean(store, keep=1) == []
    with pytest.warns(AutotuneWarning, match="its version is 2, and this release of autotune reads 1"):
        assert stamp_of(store.lookup(make_key())) == 1


def test_nearest_is_the_closest_measured_shape_of_the_family(store):
    for size in (8, 100, 10_000):
        publish(store, make_key(size), stamp=size)
    publish(store, make_key(600), source="modeled")
    publish(store, make_key(500, family="another"))
    assert stamp_of(store.nearest(make_key(500))) == 100
    assert stamp_of(store.nearest(make_key(2000))) == 10_000
    assert stamp_of(store.nearest(make_key(8))) == 100


def test_the_same_shape_on_another_cpu_is_nearer_than_another_shape(store):
    publish(store, make_key(9), stamp=1)
    publish(store, make_key(8, hardware=Hardware(platform="cpu", isa="other", cores=999)), stamp=2)
    publish(store, make_key(8, hardware=Hardware(platform="cuda", isa="sm_90", cores=132)), stamp=3)
    assert stamp_of(store.nearest(make_key(8))) == 2


def test_finding_reads_few_manifests_however_many_there_are(store, monkeypatch):
    for size in range(1, 80):
        publish(store, make_key(size * size), stamp=size)
    read, real = [], store_module.read_manifest
    monkeypatch.setattr(store_module, "read_manifest", lambda path: read.append(path) or real(path))
    assert stamp_of(store.nearest(make_key(402))) == 20
    assert len(read) <= 24


@pytest.mark.parametrize(
    ("wanted", "reason"),
    [
        (make_key(16), r"signature: tuned for f32[8], now f32[16]"),
        (make_key(digest="edited", family="edited"), "graph: the function has changed"),
        (make_key(settings=make_key().settings | {"max_cores": 1}), "max_cores: tuned for None, now 1"),
        (make_key(hardware=make_key().hardware.model_copy(update={"cores": 999})), "now 999"),
    ],
)
def test_a_miss_is_explained_by_the_key_field_that_differs(store, wanted, reason):
    publish(store)
    assert reason in store.explain_miss("forward", wanted)


def test_a_miss_names_the_nearest_tuned_shape(store):
    for extent in (1, 64, 512):
        publish(store, make_key(extent))
    for wanted, nearest in ((2, 1), (100, 64), (4096, 512)):
        assert f"tuned for f32[{nearest}]," in store.explain_miss("forward", make_key(wanted))


def test_a_ranking_past_the_manifest_s_limit_keeps_its_best_and_the_default(store):
    solutions = [
        Solution(is_default=t == 40, time_us=t, speedup=1, params={"a": "a" * 50_000}) for t in range(41)
    ]
    with stage(store, Manifest(name="f", key=make_key()), b"", Kernel()) as staged:
        staged.publish(Ranking(source="measured", solutions=solutions), Kernel())
    times = [solution.time_us for solution in store.lookup(make_key()).ranking.solutions]
    assert times == [*range(15), 40]


def test_a_moved_store_serves(store, tmp_path):
    publish(store, stamp=7)
    assert stamp_of(Store(shutil.move(store.root, tmp_path / "moved é")).lookup(make_key())) == 7


def test_serving_neither_writes_nor_locks(store, monkeypatch):
    publish(store, stamp=7)
    flags, real = [], os.open
    monkeypatch.setattr(os, "open", lambda path, mode: flags.append(mode) or real(path, mode))
    monkeypatch.delattr(fcntl, "flock")
    assert stamp_of(store.lookup(make_key())) == 7
    assert {mode & (os.O_ACCMODE | os.O_CREAT) for mode in flags} == {os.O_RDONLY}


def test_staging_checks_the_abis_and_hashes_and_leaves_nothing(store):
    manifest = Manifest(name="f", key=make_key())
    with stage(store, manifest, b"script", Kernel()) as staged:
        rewrite(staged.path, abi={"runner": 9})
        with pytest.raises(StoreError, match="runner ABI is 9"):
            staged.validate()
        rewrite(staged.path, abi={}, generation=9)
        with pytest.raises(StoreError, match="another generation"):
            staged.validate()
        (staged.path / "runner.py").write_bytes(b"scrip!")
        with pytest.raises(StoreError, match="SHA-256"):
            staged.validate()
    assert store.folders() == []


def test_clean_leaves_a_live_staging_folder_alone(store):
    with stage(store, Manifest(name="f", key=make_key()), b"", Kernel()) as staged:
        dead = shutil.copytree(staged.path, store.root / f".autotune-staging-{'0' * 16}")
        assert [removal.path for removal in retention.clean(store, keep=0)] == [dead]
        assert store.folders() == [staged.path.name]


def test_clean_by_age(store):
    old = publish(store, make_key(1)).path
    rewrite(old, created=time.time() - 100)
    new = publish(store, make_key(2)).path
    assert [removal.path for removal in retention.clean(store, older_than_s=50, dry_run=True)] == [old]
    assert len(store.folders()) == 2
    retention.clean(store, older_than_s=50)
    assert store.folders() == [new.name]


def test_clean_removes_only_what_autotune_made(store, tmp_path):
    outside = publish(Store(tmp_path / "outside"), make_key(1)).path
    publish(store, make_key(2))
    (publish(store, make_key(3)).path / "notes.txt").write_text("mine")
    (store.root / outside.name).symlink_to(outside)
    (store.root / f".autotune-trash-{'0' * 16}").symlink_to(outside)
    (store.root / f"file-{'0' * 24}.pgo.1").write_text("mine")
    for name in ("photos.pgo.1", ".autotune-staging-mine", "profile", "job.resume"):
        (store.root / name).mkdir()
    before = set(store.folders())
    retention.clean(store, keep=0)
    assert before - set(store.folders()) == {f"forward-{make_key(2).id}.pgo.1"}
    assert len(list(outside.iterdir())) == 3


@pytest.mark.parametrize(("count", "times"), [(1, [1]), (2, [1, 4]), (3, [1, 2, 4]), (9, [1, 2, 3, 4])])
def test_a_shorter_top_n_keeps_the_default(count, times):
    solutions = [Solution(is_default=t == 4, time_us=t, speedup=4 / t) for t in (1, 2, 3, 4)]
    assert [s.time_us for s in Ranking(source="measured", solutions=solutions).top(count)] == times
