"""The CUDA driver, for all but launching: that is the launcher's job."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

from autotune.manifests.errors import AutotuneError

_L2_CACHE_SIZE = 38


class DriverError(AutotuneError):
    """A call of the driver has failed."""


@functools.cache
def library() -> Any:
    return ctypes.CDLL("libcuda.so.1")  # JAX has loaded and initialised it.


def address(function: str) -> int:
    return ctypes.cast(library()[function], ctypes.c_void_p).value or 0


def _call(function: str, *args: Any) -> None:
    if status := library()[function](*args):
        name = ctypes.c_char_p()
        known = library()["cuGetErrorName"](status, ctypes.byref(name)) == 0 and name.value
        raise DriverError(
            f"{function} failed with {known.decode() if known else 'an unknown error'} ({status})"
        )


def _get(kind: Any, function: str, *args: Any) -> Any:
    """What a function gives through its first argument."""
    result = kind()
    _call(function, ctypes.byref(result), *args)
    return result


@functools.cache
def _device(ordinal: int) -> ctypes.c_int:
    return _get(ctypes.c_int, "cuDeviceGet", ordinal)


@functools.cache
def _context(ordinal: int) -> ctypes.c_void_p:
    """The primary context, which XLA uses too."""
    return _get(ctypes.c_void_p, "cuDevicePrimaryCtxRetain", _device(ordinal))


def _in_context(ordinal: int, function: str, *args: Any) -> None:
    _call("cuCtxPushCurrent_v2", _context(ordinal))
    try:
        _call(function, *args)
    finally:
        _get(ctypes.c_void_p, "cuCtxPopCurrent_v2")


def load(ptx: bytes, symbol: str, ordinal: int) -> int:
    """Load a kernel for the life of the process. Its handle can be launched on a stream of any device."""
    loaded = _get(ctypes.c_void_p, "cuLibraryLoadData", ptx, None, None, 0, None, None, 0)
    kernel = _get(ctypes.c_void_p, "cuLibraryGetKernel", loaded, symbol.encode())
    # The driver assembles it when it is first needed. If that fails, let it be now and not in a user's call.
    _in_context(ordinal, "cuKernelGetFunction", ctypes.byref(ctypes.c_void_p()), kernel)
    return kernel.value


def synchronize(ordinal: int) -> None:
    """Wait for a device. After a fault in any kernel, this and all else fail until the process ends."""
    _in_context(ordinal, "cuCtxSynchronize")


def l2_bytes(ordinal: int) -> int:
    return _get(ctypes.c_int, "cuDeviceGetAttribute", _L2_CACHE_SIZE, _device(ordinal)).value
