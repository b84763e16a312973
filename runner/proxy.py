"""The parent's side of measuring. Whatever goes wrong becomes a reason to fall back on the cost model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from importlib import resources
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.manifests import staging
from autotune.manifests.container import Kernel
from autotune.manifests.errors import StoreError
from autotune.manifests.schema import Key, Manifest
from autotune.manifests.settings import Settings
from autotune.manifests.store import Store
from autotune.runner import cupti
from autotune.runner.journal import Journal
from autotune.runner.protocol import ProtocolError
from autotune.runner.records import Job, Outcome, Progress
from autotune.runner.supervisor import Supervisor

if TYPE_CHECKING:
    from autotune.core.runtime.program import Program


def script() -> bytes:
    """The `runner.py` of a generation."""
    return resources.files("autotune.runner").joinpath("runner.py").read_bytes()


def measure(
    store: Store,
    name: str,
    key: Key,
    program: Program,
    settings: Settings,
    inputs: Sequence[Any] | None = None,
    seeds: Sequence[Sequence[dict[str, Any] | None]] = (),
    progress: Callable[[Progress], None] | None = None,
) -> Outcome:
    """Search a program's tilings in a runner process, and rank the best against the default.

    `inputs` has an array for each input, or None to have one generated. `seeds` are solutions to try
    first, such as another shape's. After an interruption the next request for `key` resumes.
    """
    from autotune.core.engine.keys import code_version_for, limits

    progress = progress or (lambda _: None)
    progress(Progress(phase="starting", fraction=0))
    given = zip(inputs or [None] * len(program.inputs), program.inputs, strict=True)
    arrays = {i: np.asarray(array, spec.dtype) for i, (array, spec) in enumerate(given) if array is not None}
    allowed = limits(settings)
    job = Job(
        topn=settings.topn,
        budget_s=settings.budget,
        seed=settings.seed,
        max_cores=allowed.max_cores,
        max_workspace=allowed.max_workspace,
        seeds=[list(seed) for seed in seeds],
    )
    manifest = Manifest(name=name, key=key, code_version=code_version_for(key.hardware))
    return run(store, manifest, Kernel({"program": program.to_bytes()}), job, arrays, progress)


def run(
    store: Store,
    manifest: Manifest,
    kernel: Kernel,
    job: Job,
    arrays: Mapping[int, np.ndarray],
    progress: Callable[[Progress], None],
    answer: Callable[[str], bytes] | None = None,
) -> Outcome:
    """Stage a request, see it through, and leave nothing in the store unless interrupted.

    `answer` gives what a tunable's runner asks for by name, or raises `log.Dropped`.
    """
    journal, key = None, manifest.key.id
    if manifest.key.hardware.platform == "cuda":
        if not (library := cupti.find()):
            return Outcome(fallback_reason=cupti.MISSING)
        job = job.model_copy(update={"profiler": str(library)})
    try:
        with staging.stage(store, manifest, script(), kernel) as staged:
            journal = Journal(store.root / f"{key}.resume", key + manifest.code_version)
            outcome = Supervisor(staged, job, arrays, journal, progress, answer).run()
    except StoreError as error:
        outcome = Outcome(fallback_reason=f"the runner could not be staged: {error}")
    except ProtocolError as error:
        outcome = Outcome(fallback_reason=f"the runner's result file is malformed: {error}")
    except OSError as error:
        outcome = Outcome(fallback_reason=f"the runner could not be run: {error}")
    if journal is not None:
        journal.discard()
    return outcome
