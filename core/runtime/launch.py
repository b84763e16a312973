"""Loading kernels into this process, and the records that launch them."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np

from autotune.core.codegen import handler, launcher
from autotune.core.codegen.target import Target, host
from autotune.core.runtime.link import link

TARGET = "autotune_launch"
MAX_OBJECTS = 2048
LAUNCHER = "launcher"

lock = threading.RLock()  # Held while code is generated or loaded.


class CodeLimit(Exception):
    """The process holds as many kernels as it may; they can never be unloaded."""


class Step(NamedTuple):
    """One phase: its object's name, its number of tiles, and the tile size along each tiled axis."""

    name: str
    tiles: int
    sizes: tuple[int, ...]


_objects: dict[str, bytes] = {}


@functools.cache
def _table() -> ctypes.Array[ctypes.c_uint64]:
    memory = ctypes.CDLL(None).calloc  # Never freed: XLA's threads may outlive the interpreter's objects.
    memory.restype, memory.argtypes = ctypes.c_void_p, [ctypes.c_size_t] * 2
    words = 1 + 2 * handler.SLOTS
    return (ctypes.c_uint64 * words).from_address(memory(words, 8))


def launches() -> int:
    """How many times generated code has run in this process."""
    return _table()[0]


def object_name(ir: str) -> str:
    return hashlib.sha256(ir.encode()).hexdigest()[:32]


def identifier(name: str) -> int:
    return int(name[:15], 16) + 1


def register(name: str, code: bytes, platform: str, imports: Mapping[str, int]) -> None:
    """Give XLA a handler."""
    address = link(code, handler.SYMBOL, {handler.TABLE: ctypes.addressof(_table()), **imports})
    capsule = jax.ffi.pycapsule(ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(address))
    jax.ffi.register_ffi_target(name, capsule, platform=platform)


def load_launcher(stored: Mapping[str, bytes]) -> bytes:
    """Register the FFI handler, once, and return its object code."""
    with lock:
        if LAUNCHER not in _objects:
            code = stored.get(LAUNCHER) or host().object_code(launcher.launcher(host()), optimise=False)
            register(TARGET, code, "cpu", {})
            _objects[LAUNCHER] = code
        return _objects[LAUNCHER]


def load_kernel(
    ir: str, stored: Mapping[str, bytes], target: Target, linked: Callable[[bytes], int]
) -> tuple[str, bytes]:
    """Make a kernel runnable, compiling it unless it is loaded or `stored`. Gives its name and code.

    `linked` loads code, and gives the address or handle by which the launcher runs it.
    """
    name = object_name(ir)
    with lock:
        if name not in _objects:
            if len(_objects) >= MAX_OBJECTS:
                raise CodeLimit(f"this process has loaded its limit of {MAX_OBJECTS:,} kernels")
            code = stored.get(name) or target.object_code(ir)
            table, slot = _table(), identifier(name)
            while table[1 + 2 * (slot % handler.SLOTS)]:
                slot += 1
            table[2 + 2 * (slot % handler.SLOTS)] = linked(code)
            table[1 + 2 * (slot % handler.SLOTS)] = identifier(name)
            _objects[name] = code
        return name, _objects[name]


def record(steps: Sequence[Step], cores: int, shared: int, scratch: int, huge: int = 1 << 22) -> np.ndarray:
    """The launcher's first operand, as 32-bit words so that it needs no x64."""
    words = [cores, len(steps), shared, scratch, huge, 0]
    for name, tiles, sizes in steps:
        words += [identifier(name), tiles, *sizes, *[0] * (launcher.MAX_TILED - len(sizes))]
    return np.array(words, np.uint64).view(np.uint32)


def filled(plain: np.ndarray, byte: int | None) -> np.ndarray:
    """A record that first has the results filled with a byte, which shows up any that are not written."""
    words = plain.view(np.uint64).copy()
    words[launcher.HEADER - 1] = 0 if byte is None else byte + 1
    return words.view(np.uint32)
