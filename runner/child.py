"""The runner's process: reads its job, tunes, and appends to the result file in its folder."""

from __future__ import annotations

import contextlib
import math
import resource
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from autotune.manifests.encoding import require_runner_abis
from autotune.manifests.generation import Generation
from autotune.runner.log import Log, summary
from autotune.runner.protocol import RESULT_FILE, Reader, Writer
from autotune.runner.records import Blob, Job, Outcome


def serve(request: bytes, receive: Callable[[], bytes]) -> None:
    _be_expendable()
    job, arrays = _read_job(request, receive)
    with open(RESULT_FILE, "xb") as file:

        def append(data: bytes) -> None:
            file.write(data)
            file.flush()

        log = Log(Writer(append, request), job)
        try:
            staged = Generation.open(Path.cwd())
            require_runner_abis(staged.manifest)
            outcome, objects = _tune(staged, job, arrays, log)
        except Exception as error:
            outcome, objects = Outcome(fallback_reason=f"the runner failed with {summary(error)}"), {}
        log.finish(outcome, objects)


def _tune(
    staged: Generation, job: Job, arrays: dict[str, bytearray], log: Log
) -> tuple[Outcome, dict[str, bytes]]:
    # Imported here so that a JAX that cannot start is reported like any other failure.
    import jax

    from autotune.core.runtime.program import Program
    from autotune.runner.tune import tune

    program = Program.from_bytes(staged.kernel.blobs["program"])
    given: list[jax.Array | None] = [None] * len(program.inputs)
    for index in job.given:
        spec = program.inputs[index]
        given[index] = jax.device_put(
            np.frombuffer(arrays.pop(str(index), b""), spec.dtype).reshape(spec.shape)
        )
    return tune(program, given, job, log)


def _read_job(request: bytes, receive: Callable[[], bytes]) -> tuple[Job, dict[str, bytearray]]:
    reader, jobs = Reader(request, limit=math.inf), []
    arrays: dict[str, bytearray] = defaultdict(bytearray)
    while not reader.ended:
        for record in reader.feed(receive()):
            if isinstance(record, Blob):
                arrays[record.name] += record.data
            elif isinstance(record, Job):
                jobs.append(record)
    return jobs[0], arrays


def _be_expendable() -> None:
    """A crash leaves no core file, and when memory runs out Linux kills this process, not the user's."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")
