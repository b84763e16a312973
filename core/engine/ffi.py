"""Whether the installed JAX can call our kernels. The launcher is written against one version of its FFI."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

import jax
import jaxlib
import numpy as np

from autotune.core.codegen.handler import FFI_VERSION
from autotune.core.runtime import launch
from autotune.core.runtime.capture import NotExportable

_NEWEST_TESTED = (0, 6)
_verdict: list[str | None] = []  # Empty until the first kernel is wanted; then what is wrong, if anything.


class UnknownFFI(NotExportable):
    """No function of this process can have kernels."""


def require(stored: Mapping[str, bytes]) -> None:
    """Register the launcher, whose code may be among the `stored` objects, or raise UnknownFFI."""
    with launch.lock:
        if not _verdict:
            _verdict.append(_problem(stored))
    if problem := _verdict[0]:
        raise UnknownFFI(
            f"autotune cannot call kernels through the FFI of jaxlib {jaxlib.__version__} ({problem}); "
            "upgrade autotune, or install an earlier JAX"
        )


def _problem(stored: Mapping[str, bytes]) -> str | None:
    version = _installed()
    if version and version[0] != FFI_VERSION[0]:
        return f"its major version is {version[0]}, not {FFI_VERSION[0]}"
    try:
        launch.load_launcher(stored)
        if not version or version > _NEWEST_TESTED:
            _launch_nothing()
    except (RuntimeError, ValueError) as error:
        return f"it refused the launcher: {str(error)[:300]}"
    return None


def _installed() -> tuple[int, ...]:
    """The major and minor version in jaxlib's header, or nothing if that cannot be read."""
    try:
        header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_bytes()
    except OSError:
        return ()
    return tuple(map(int, re.findall(rb"#define XLA_FFI_API_M(?:AJ|IN)OR (\d+)", header)))


def _launch_nothing() -> None:
    """A refusal comes here, and not in the user's call, which may have given up its buffers by then."""
    call = jax.ffi.ffi_call(launch.TARGET, jax.ShapeDtypeStruct((1,), np.uint8))
    with jax.core.eval_context():
        jax.jit(call)(jax.device_put(launch.record([], 1, 0, 0))).block_until_ready()
