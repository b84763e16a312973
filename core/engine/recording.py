"""The engine's side of `autotune record`."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path

from autotune.core.engine.request import Request
from autotune.core.runtime.capture import anonymous
from autotune.manifests import profile
from autotune.manifests.errors import AutotuneWarning, StoreError

_broken: set[profile.Recorder] = set()


def counter(request: Request) -> Callable[[], None] | None:
    """If this process is being recorded: keep the request's program, and return what counts one call."""
    if not (root := os.environ.get(profile.VARIABLE)):
        return None
    recorder, digest = _recorder(root), request.compiler.digest
    program = anonymous(request.capture.program).to_bytes()
    _attempt(recorder, recorder.add, request.name, request.body.signature, digest, program)
    return functools.partial(_attempt, recorder, recorder.count, digest)


@functools.cache
def _recorder(root: str) -> profile.Recorder:
    recorder = profile.Recorder(Path(root).absolute())
    os.register_at_fork(after_in_child=recorder.start_afresh)
    return recorder


def _attempt(recorder: profile.Recorder, step: Callable[..., None], *args: object) -> None:
    """The user's program goes on whether or not it can be recorded."""
    if recorder in _broken:
        return
    try:
        step(*args)
    except (OSError, StoreError) as error:
        _broken.add(recorder)
        warnings.warn(f"Recording into {recorder.folder} has stopped: {error}", AutotuneWarning, stacklevel=2)
