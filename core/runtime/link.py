"""Mapping object code into this process."""

from __future__ import annotations

import ctypes
import functools
import itertools
from collections.abc import Mapping

import llvmlite.binding as llvm

from autotune.core.codegen.target import host

# All that generated code may call. Any other undefined symbol fails the link, not the first call.
C_LIBRARY = (
    "calloc", "fmod", "fmodf", "free", "madvise", "memcpy", "memmove", "memset", "sched_yield", "snprintf",
)  # fmt: skip

_serial = itertools.count()


@functools.cache
def _linker() -> llvm.LLJIT:
    host().object_code("")  # Registers the native target.
    # The other linker maps code and constants apart, and aborts if large arrays put 2 GiB between them.
    linker = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
    linker.close = lambda: None  # XLA's threads may run the code until the process ends.
    return linker


def link(code: bytes, symbol: str, imports: Mapping[str, int] | None = None) -> int:
    """Load object code for the life of the process, and return the address of `symbol`."""
    library = llvm.JITLibraryBuilder().add_object_img(code).export_symbol(symbol)
    process = ctypes.CDLL(None)
    addresses = {name: ctypes.cast(process[name], ctypes.c_void_p).value for name in C_LIBRARY}
    for name, address in {**addresses, **(imports or {})}.items():
        library.import_symbol(name, address)
    loaded = library.link(_linker(), f"object{next(_serial)}")
    loaded.detach()
    return loaded[symbol]
