"""The runner's process: reads its job, tunes, and appends to the result file in its folder."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import resource
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from autotune.manifests.encoding import require_runner_abis
from autotune.manifests.generation import Generation
from autotune.manifests.schema import Hardware
from autotune.runner.log import Dropped, Log, summary
from autotune.runner.protocol import RESULT_FILE, Reader, Writer
from autotune.runner.records import Blob, Job, Outcome, Record

if TYPE_CHECKING:
    import jax

    from autotune.core.runtime.program import Program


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
            _take_device(staged.manifest.key.hardware, job, log)
            if staged.manifest.kind == "tunable":
                read = functools.partial(_read, request, receive)
                outcome, objects = _tune_configurations(staged, job, arrays, log, read), dict[str, bytes]()
            else:
                outcome, objects = _tune(staged, job, arrays, log)
        except Exception as error:
            log.on_failure()
            outcome, objects = Outcome(fallback_reason=f"the runner failed with {summary(error)}"), {}
        log.finish(outcome, objects)


def _take_device(wanted: Hardware, job: Job, log: Log) -> None:
    if wanted.platform == "cpu":
        os.environ["JAX_PLATFORMS"] = "cpu"  # Any accelerator is left alone.
        return
    from autotune.runner import accelerator

    accelerator.take(wanted, job.profiler, log)


def _tune(
    staged: Generation, job: Job, arrays: dict[str, bytearray], log: Log
) -> tuple[Outcome, dict[str, bytes]]:
    # Imported here so that a JAX that cannot start is reported like any other failure.
    from autotune.core.runtime.program import Program
    from autotune.runner.tune import tune

    program = Program.from_bytes(staged.kernel.blobs["program"])
    return tune(program, _given(job, arrays, program), job, log)


def _tune_configurations(
    staged: Generation, job: Job, arrays: dict[str, bytearray], log: Log, read: Callable[[], Iterator[Any]]
) -> Outcome:
    from autotune.runner.configurations import tune

    def ask(name: str) -> bytes:
        log.ask(name)
        [answer] = read()
        if answer.name != "ok":
            raise Dropped(answer.data.decode(), answer.name)
        return answer.data

    return tune(functools.partial(_given, job, arrays), ask, job, log)


def _given(job: Job, arrays: dict[str, bytearray], program: Program) -> list[jax.Array | None]:
    import jax

    given: list[jax.Array | None] = [None] * len(program.inputs)
    for index in job.given:
        spec = program.inputs[index]
        given[index] = jax.device_put(
            np.frombuffer(arrays.pop(str(index), b""), spec.dtype).reshape(spec.shape)
        )
    return given


def _read(request: bytes, receive: Callable[[], bytes]) -> Iterator[Record]:
    """The next stream on standard input."""
    reader = Reader(request, limit=math.inf)
    while not reader.ended:
        yield from reader.feed(receive())


def _read_job(request: bytes, receive: Callable[[], bytes]) -> tuple[Job, dict[str, bytearray]]:
    jobs = []
    arrays: dict[str, bytearray] = defaultdict(bytearray)
    for record in _read(request, receive):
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
