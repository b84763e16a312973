"""Generations made without a compiler, for the tests of the store and of the commands that read it."""

import json
import os

from autotune.manifests import hardware, status
from autotune.manifests.container import Kernel
from autotune.manifests.hashing import sha256_json
from autotune.manifests.schema import Candidate, GroupTiling, Key, Leftover, Manifest, Ranking, Solution
from autotune.manifests.settings import Settings
from autotune.manifests.staging import stage

FULL = os.environ.get("STORE_CAMPAIGN") == "full"


def make_key(size=8, family="softmax", **changes):
    fields = {
        "digest": f"{family}-{size}",
        "family": family,
        "extents": (size,),
        "signature": f"f32[{size}]",
        "hardware": hardware.host(),
        "settings": Settings().key_fields(),
    }
    return Key(**fields | changes)


def publish(store, key=None, name="forward", source="measured", stamp=1, **fields):
    """`stamp` is both the best time and the object code, so a mixture of two generations would show."""
    group = GroupTiling(name="g0", tiling={"lanes": 16}, description="16 lanes along rows")
    ranking = Ranking(
        source=source,
        solutions=(
            Solution(is_default=False, time_us=stamp, speedup=4, groups=(group,)),
            Solution(is_default=True, time_us=4 * stamp, speedup=1),
        ),
        leftovers=(Leftover(operation="sort", reason="there is no generator for it"),),
    )
    candidates = [
        Candidate(group="g0", description="16 lanes along rows", time_us=stamp),
        Candidate(group="g0", description="4 lanes", status="crashed", reason="SIGSEGV"),
    ]
    kernel = Kernel({"program": b"module"}).with_results({"k": str(stamp).encode()}, candidates)
    manifest = Manifest(name=name, key=key or make_key(), versions=status.versions())
    with stage(store, manifest, b"print('runner')\n", Kernel()) as staged:
        staged.validate()
        return staged.publish(ranking, kernel, **fields)


def stamp_of(generation):
    stamp = int(generation.kernel.objects["k"])
    assert generation.ranking.solutions[0].time_us == stamp
    return stamp


def rewrite(path, **fields):
    """Change a manifest as another release would have written it, checksum included."""
    content = json.loads((path / "manifest.json").read_text()) | fields
    del content["checksum"]
    (path / "manifest.json").write_text(json.dumps(content | {"checksum": sha256_json(content)}))
