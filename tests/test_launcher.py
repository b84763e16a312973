"""The FFI handler and the linker."""

import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_tools import compiler_for, every_group

from autotune.core.codegen import handler
from autotune.core.codegen.target import host
from autotune.core.runtime import launch
from autotune.core.runtime.link import link


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler to read XLA's header")
def test_struct_offsets_are_those_of_the_installed_header():
    checks = [
        f'static_assert(offsetof({struct}, {field}) == {offset}, "{struct}.{field}");'
        for struct, fields in handler.LAYOUT.items()
        for field, offset in fields.items()
    ]
    checks.append(f"static_assert(XLA_FFI_API_MAJOR == {handler.FFI_VERSION[0]});")
    source = "\n".join(['#include "xla/ffi/api/c_api.h"', *checks])
    command = [
        "cc",
        "-xc++",
        "-std=c++17",
        "-fpermissive",
        "-w",
        "-fsyntax-only",
        "-I",
        jax.ffi.include_dir(),
        "-",
    ]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr


def test_an_undefined_symbol_fails_the_link_and_not_the_call():
    code = host().object_code(
        "declare void @nowhere()\ndefine void @f() {\ncall void @nowhere()\nret void\n}"
    )
    with pytest.raises(RuntimeError):
        link(code, "f")


_BESIDE_A_LARGE_ARRAY = """
import ctypes, mmap
from autotune.core.codegen.target import host
from autotune.core.runtime.link import link

code = host().object_code("define double @f(double %x) {\\n%y = fmul double %x, 1.5\\nret double %y\\n}")
link(code, "f")
libc, large = ctypes.CDLL(None), 1 << 33
libc.mmap.restype = ctypes.c_size_t
take = lambda size: libc.mmap(None, ctypes.c_size_t(size), 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
start = take(large)
while take(mmap.PAGESIZE) > start:  # Fill every gap above it, and then open one of a single page.
    pass
libc.munmap(ctypes.c_void_p(start + large - 2 * mmap.PAGESIZE), mmap.PAGESIZE)
print(ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(link(code, "f"))(2))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it relies on how Linux places mappings")
def test_code_finds_its_constants_in_a_crowded_address_space():
    result = subprocess.run([sys.executable, "-c", _BESIDE_A_LARGE_ARRAY], capture_output=True, text=True)
    assert result.stdout == "3.0\n", result.stderr


def test_a_kernel_that_is_not_loaded_is_an_error():
    launch.load_launcher({})
    record = launch.record([launch.Step("f" * 32, 1, ())], 1, 0, 0)
    call = jax.ffi.ffi_call(launch.TARGET, [jax.ShapeDtypeStruct((1,), np.uint8)])
    with pytest.raises(Exception, match="not loaded in this process"):
        jax.block_until_ready(jax.jit(call)(record))


def test_many_callers_at_once_neither_deadlock_nor_mix_results():
    compiler = compiler_for(lambda x: x / x.sum(), np.ones(300_000, np.float32))
    function, before = jax.jit(compiler.build(every_group(compiler)).program.call), launch.launches()

    def calls(k):
        x = jnp.zeros(300_000).at[k].set(3.0)
        return all(function(x)[0][k] == 1 for _ in range(40))

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(calls, range(8)))
    assert launch.launches() == before + 320


def test_the_limit_on_loaded_code(monkeypatch):
    compiler = compiler_for(lambda x: x * 12.345, np.ones(77, np.float32))
    monkeypatch.setattr(launch, "MAX_OBJECTS", 0)
    with pytest.raises(launch.CodeLimit):
        compiler.build(every_group(compiler))
