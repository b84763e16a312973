"""Checking what a worker sends back, before any of it is published."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from autotune.core.engine import keys
from autotune.manifests import abi, status
from autotune.manifests.errors import StoreError
from autotune.manifests.generation import Generation
from autotune.manifests.schema import Key
from autotune.rankings import Ranked

_FILES = {abi.MANIFEST_FILE, abi.RUNNER_FILE, abi.KERNEL_FILE}


def accept(files: Any, key: Key, program: bytes, topn: int) -> Ranked:
    """Raises `StoreError` unless `files` pass `autotune verify` and answer this very request."""
    if not isinstance(files, dict) or set(files) != _FILES or {*map(type, files.values())} != {bytes}:
        raise StoreError("it is not the three files of a generation")
    with tempfile.TemporaryDirectory(prefix="autotune-") as folder:
        path = Path(folder, "received")
        path.mkdir(0o700)
        for name, data in files.items():
            (path / name).touch(0o600)
            (path / name).write_bytes(data)
        if problem := status.verify(path):
            raise StoreError(problem)
        generation = Generation.open(path)
    manifest, ranking, kernel = generation.manifest, generation.ranking, generation.kernel
    if manifest.key.id != key.id or kernel.blobs.get("program") != program:
        raise StoreError("; ".join(["it answers another request", *manifest.key.differences(key)]))
    defaults = sum(solution.is_default for solution in ranking.solutions)
    if len(ranking.solutions) > topn or (topn > 1 and defaults != 1):
        raise StoreError(f"it does not rank up to {topn} solutions against one default")
    try:
        for solution in ranking.solutions:
            keys.choice_of(solution)
    except ValueError as error:
        raise StoreError(f"a tiling is malformed: {error}") from None
    return Ranked(ranking, kernel.objects, kernel.candidates, manifest.profiler, manifest.code_version)
