"""Stand-ins for the CUDA driver and CUPTI, so that all else of the GPU path runs as it would on a card.

XLA's CPU back end calls the real handler, with real call frames but for the stream. The driver runs each
kernel in the simulator, and CUPTI says that it took a millisecond and that XLA's own code took 10.
"""

import ctypes
import functools
import os
import struct
from ctypes import CFUNCTYPE, c_int, c_uint, c_void_p
from pathlib import Path

import jax
import pytest
from gpu_simulator import Kernel

from autotune.core.codegen import handler
from autotune.core.codegen.target import Target
from autotune.core.gpu import driver
from autotune.core.runtime import devices, launch
from autotune.manifests.schema import Hardware
from autotune.runner import child, cupti, proxy

HARDWARE = Hardware(platform="cuda", isa="sm_90", cores=132, model="Stand-in")
CUPTI = Path("/stand-in/libcupti.so.12")
STREAM, CONTEXT = 0x5712EA, 0xC0DE
ILLEGAL_ADDRESS = 700
_ERROR_NAME = ctypes.create_string_buffer(b"CUDA_ERROR_ILLEGAL_ADDRESS")
_POINTER, _HANDLER = c_void_p, CFUNCTYPE(c_void_p, c_void_p)


def word(address):
    return ctypes.c_uint64.from_address(address)


def function(*types):
    def mark(method):
        method.types = types
        return method

    return mark


class Library:
    """`statuses` has what functions return in place of doing their work, "*" standing for all."""

    def __init__(self):
        self.statuses, self.calls = {}, []

    @functools.cache  # noqa: B019
    def __getitem__(self, name):
        method = getattr(self, name)

        def call(*args):
            self.calls.append(name)
            status = name != "cuGetErrorName" and (self.statuses.get(name) or self.statuses.get("*"))
            try:
                return status or method(*args) or 0
            except AssertionError:
                return 1

        return CFUNCTYPE(c_int, *method.types)(call)


class Driver(Library):
    def __init__(self):
        super().__init__()
        self.sources, self.kernels, self.contexts, self.records = {}, [None], [], []

    @function(c_int, _POINTER)
    def cuGetErrorName(self, status, name):
        assert status == ILLEGAL_ADDRESS
        word(name).value = ctypes.addressof(_ERROR_NAME)

    @function(_POINTER, c_int)
    def cuDeviceGet(self, device, ordinal):
        c_int.from_address(device).value = ordinal

    @function(_POINTER, c_int, c_int)
    def cuDeviceGetAttribute(self, value, attribute, device):
        c_int.from_address(value).value = {38: 16 << 10}[attribute]

    @function(_POINTER, c_int)
    def cuDevicePrimaryCtxRetain(self, context, device):
        word(context).value = CONTEXT

    @function(_POINTER)
    def cuCtxPushCurrent_v2(self, context):
        self.contexts.append(context)

    @function(_POINTER)
    def cuCtxPopCurrent_v2(self, context):
        word(context).value = self.contexts.pop()

    @function()
    def cuCtxSynchronize(self):
        assert self.contexts == [CONTEXT]

    @function(_POINTER, ctypes.c_char_p, _POINTER, _POINTER, c_uint, _POINTER, _POINTER, c_uint)
    def cuLibraryLoadData(self, library, ptx, *_):
        word(library).value = len(self.kernels)
        self.kernels.append(Kernel(*self.sources[ptx]))

    @function(_POINTER, _POINTER, ctypes.c_char_p)
    def cuLibraryGetKernel(self, kernel, library, name):
        assert name == b"kernel"
        word(kernel).value = library

    @function(_POINTER, _POINTER)
    def cuKernelGetFunction(self, function, kernel):
        assert self.contexts == [CONTEXT] and self.kernels[kernel]

    @function(_POINTER, ctypes.c_ubyte, ctypes.c_size_t, _POINTER)
    def cuMemsetD8Async(self, address, byte, size, stream):
        assert stream == STREAM
        ctypes.memset(address, byte, size)
        self.records.append((cupti.KINDS["MEMSET"], 500))

    @function(_POINTER, *[c_uint] * 7, _POINTER, _POINTER, _POINTER)
    def cuLaunchKernel(self, kernel, blocks, gy, gz, threads, ty, tz, shared, stream, parameters, extra):
        assert (gy, gz, ty, tz, shared, stream, extra) == (1, 1, 1, 1, 0, STREAM, None)
        if (marker := os.environ.get("FAULT_ONCE")) and not os.path.exists(marker):
            Path(marker).touch()
            self.statuses["*"] = ILLEGAL_ADDRESS
        program = self.kernels[kernel]
        program.launch(
            blocks, threads, [word(word(parameters + 8 * k).value).value for k in range(program.parameters)]
        )
        self.records.append((cupti.KINDS["CONCURRENT_KERNEL"], 10**6))


class Cupti(Library):
    """Each record comes in a buffer of its own, as it may when several threads launch."""

    dropped = 0

    @function(_POINTER, _POINTER)
    def cuptiActivityRegisterCallbacks(self, request, complete):
        self.request = CFUNCTYPE(None, *[_POINTER] * 3)(request)
        self.complete = CFUNCTYPE(None, _POINTER, c_uint, *[_POINTER] * 3)(complete)

    @function(c_int)
    def cuptiActivityEnable(self, kind):
        assert kind in cupti.KINDS.values()

    @function(c_uint)
    def cuptiActivityFlushAll(self, flag):
        records, DRIVER.records = DRIVER.records or [(cupti.KINDS["CONCURRENT_KERNEL"], 10**7)], []
        for kind, nanoseconds in records:
            buffer, size, most = c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
            self.request(*map(ctypes.addressof, (buffer, size, most)))
            assert buffer.value % 8 == 0 and size.value >= 32
            ctypes.memmove(buffer, struct.pack("IIQQQ", kind, 7, 7, 10**9, 10**9 + nanoseconds), 32)
            self.complete(CONTEXT, 0, buffer, size.value, 32)

    @function(_POINTER, ctypes.c_size_t, _POINTER)
    def cuptiActivityGetNextRecord(self, buffer, size, record):
        if word(record).value:
            return 12
        word(record).value = buffer

    @function(_POINTER, c_uint, _POINTER)
    def cuptiActivityGetNumDroppedRecords(self, context, stream, dropped):
        word(dropped).value = self.dropped


DRIVER, PROFILER = Driver(), Cupti()
_kept = []


def _with_stream(address):
    """The handler at `address`, behind one that gives it an API in which there is a stream."""

    def get_stream(request):
        word(request + handler.STREAM["stream"]).value = STREAM

    def copy(struct):
        return ctypes.create_string_buffer(ctypes.string_at(struct, word(struct).value))

    def call(given):
        if word(given + handler.FRAME["extension_start"]).value:
            return _HANDLER(address)(given)
        frame, api = copy(given), copy(word(given + handler.FRAME["api"]).value)
        word(ctypes.addressof(frame) + handler.FRAME["api"]).value = ctypes.addressof(api)
        word(ctypes.addressof(api) + handler.API["XLA_FFI_Stream_Get"]).value = ctypes.cast(
            getter, c_void_p
        ).value
        return _HANDLER(address)(ctypes.addressof(frame))

    getter = _HANDLER(get_stream)
    _kept.append(_HANDLER(call))
    return ctypes.cast(_kept[-1], c_void_p).value


def install(patch):
    """`patch` is a `pytest.MonkeyPatch`."""
    load, link, register, object_code = (
        ctypes.CDLL,
        launch.link,
        jax.ffi.register_ffi_target,
        Target.object_code,
    )
    script = proxy.script().replace(b"autotune.runner.child", b"stand_in_gpu")

    def linked(code, symbol, imports):
        return (_with_stream if "cuLaunchKernel" in imports else int)(link(code, symbol, imports))

    def remembered(target, llvm, *args, **options):
        code = object_code(target, llvm, *args, **options)
        DRIVER.sources[code] = llvm, target
        return code

    def stored(llvm, objects, target, linked):
        """The simulator needs the IR even of stored PTX, which must therefore be what the IR gives."""
        assert objects.get(launch.object_name(llvm)) in (None, target.object_code(llvm))
        return load_kernel(llvm, objects, target, linked)

    load_kernel, libraries = launch.load_kernel, {"libcuda.so.1": DRIVER, str(CUPTI): PROFILER}
    patch.setattr(ctypes, "CDLL", lambda name, *more: libraries.get(name) or load(name, *more))
    patch.setattr(launch, "link", linked)
    patch.setattr(launch, "load_kernel", stored)
    patch.setattr(
        jax.ffi, "register_ffi_target", lambda name, capsule, platform: register(name, capsule, "cpu")
    )
    patch.setattr(Target, "object_code", remembered)
    patch.setattr(devices, "hardware", lambda: HARDWARE)
    patch.setattr(cupti, "find", lambda: CUPTI)
    patch.setattr(proxy, "script", lambda: script)
    for library in libraries.values():
        patch.setattr(library, "statuses", {})
    driver.library.cache_clear()


def serve(*arguments):
    install(pytest.MonkeyPatch())
    child.serve(*arguments)
