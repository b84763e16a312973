"""Running a GPU kernel on the host: the optimised IR that becomes the PTX, with a coroutine for each thread.

A thread runs until it ends or has to meet others, at a barrier or a shuffle. So one that should have waited
runs as far ahead as it can, and which one that is depends on the order, which can be reversed.
"""

import ctypes
import functools
import platform
import re

import numpy as np
import pytest

from autotune.core.codegen.emit import SYMBOL
from autotune.core.codegen.target import host
from autotune.core.runtime.link import link

needed = pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or not host().is_x86 or not host().has_fma,
    reason="the simulator needs glibc's coroutines, and fused multiply-adds on x86-64",
)

_ENDED, _BLOCK, _WARP, _SHUFFLE = range(4)
_STACK_BYTES, _CONTEXT_WORDS, _MOST_THREADS = 1 << 17, 256, 1024
_LIBC = ctypes.CDLL(None)
_LIBC.swapcontext.argtypes = [ctypes.c_void_p] * 2

# The running thread's number, block and context, the scheduler's context, the parameters, then a request.
_THREAD, _BLOCK_NUMBER, _OWN, _SCHEDULER, _PARAMETERS, _KIND, _MEMBERS, _WORD, _SOURCE = range(9)
_mail = (ctypes.c_uint64 * 9)()


def _slot(k):
    return f"ptr getelementptr (i64, ptr @mail, i64 {k})"


_RUNTIME = f"""
@mail = external global [9 x i64]
declare i32 @swapcontext(ptr, ptr)
define internal i32 @meet(i32 %kind, i32 %members, i32 %word, i32 %source) noinline {{
  store i32 %kind, {_slot(_KIND)}
  store i32 %members, {_slot(_MEMBERS)}
  store i32 %word, {_slot(_WORD)}
  store i32 %source, {_slot(_SOURCE)}
  %own = load ptr, {_slot(_OWN)}
  %scheduler = load ptr, {_slot(_SCHEDULER)}
  call i32 @swapcontext(ptr %own, ptr %scheduler)
  %answer = load i32, {_slot(_WORD)}
  ret i32 %answer
}}
"""
_INTRINSICS = {
    "read.ptx.sreg.tid.x": ("i32", "", f"%r = load i32, {_slot(_THREAD)}\nret i32 %r"),
    "read.ptx.sreg.ctaid.x": ("i32", "", f"%r = load i32, {_slot(_BLOCK_NUMBER)}\nret i32 %r"),
    "barrier.cta.sync.aligned.all": (
        "void", "i32 %n", f"call i32 @meet(i32 {_BLOCK}, i32 0, i32 0, i32 0)\nret void"
    ),
    "bar.warp.sync": ("void", "i32 %m", f"call i32 @meet(i32 {_WARP}, i32 %m, i32 0, i32 0)\nret void"),
    "shfl.sync.idx.i32": (
        "i32", "i32 %m, i32 %w, i32 %s, i32 %c",
        f"%r = call i32 @meet(i32 {_SHUFFLE}, i32 %m, i32 %w, i32 %s)\nret i32 %r",
    ),
}  # fmt: skip


@functools.cache
def _threads():
    """Each thread's context and stack."""
    return np.zeros((_MOST_THREADS + 1, _CONTEXT_WORDS), np.uint64), np.empty(
        (_MOST_THREADS, _STACK_BYTES), "u1"
    )


class Kernel:
    """`shared` gives the memory for so many bytes of a block's shared memory."""

    def __init__(self, llvm, target, shared=lambda size: np.empty(size, np.uint8)):
        text = str(target.parse(llvm))
        self.parameters = len(re.findall(r"%p\d+", re.search(f"define .*@{SYMBOL}.*", text)[0]))
        self.most_threads = int(re.search(r'"nvvm.maxntid"="(\d+)"', text)[1])
        self._shared = {}

        def outside(match):
            self._shared[match[1]] = shared(int(match[2]))
            return f"@{match[1]} = external addrspace(3) global [{match[2]} x i8]"

        # Left as the kernel's own, LLVM could split shared memory up, and hide a stray access.
        text = re.sub(r"@([\w.]+) = internal .*addrspace\(3\) global \[(\d+) x i8\].*", outside, text)
        assert "internal unnamed_addr addrspace(3)" not in text
        text = re.sub(r"(?m)^(target |declare .*@llvm\.nvvm\.).*$", "", text)
        text = text.replace("ptx_kernel ", "").replace("@llvm.nvvm.", "@gpu.") + _RUNTIME
        for name, (result, parameters, body) in _INTRINSICS.items():
            text += f"define internal {result} @gpu.{name}({parameters}) {{\n{body}\n}}\n"
        loads = (
            f"%a{k} = getelementptr ptr, ptr %all, i64 {k}\n%p{k} = load ptr, ptr %a{k}\n"
            for k in range(self.parameters)
        )
        text += f"""define void @start() {{
            %all = load ptr, {_slot(_PARAMETERS)}
            {"".join(loads)}
            call void @{SYMBOL}({", ".join(f"ptr %p{k}" for k in range(self.parameters))})
            call i32 @meet(i32 {_ENDED}, i32 0, i32 0, i32 0)
            unreachable
        }}"""
        imports = {name: memory.ctypes.data for name, memory in self._shared.items()}
        imports |= {
            "mail": ctypes.addressof(_mail),
            "swapcontext": ctypes.cast(_LIBC.swapcontext, ctypes.c_void_p).value,
        }
        self._start = ctypes.c_void_p(link(host().object_code(text), "start", imports))

    def launch(self, blocks, threads, addresses, order=1):
        assert threads <= self.most_threads and len(addresses) == self.parameters
        assert all(address % 16 == 0 for address in addresses)
        parameters = np.array(addresses, np.uint64)
        _mail[_PARAMETERS] = parameters.ctypes.data
        for block in range(blocks)[::order]:
            _mail[_BLOCK_NUMBER] = block
            for memory in self._shared.values():
                memory[:] = 0xFF
            self._run_block(threads, order)

    def _run_block(self, count, order):
        contexts, stacks = _threads()
        first, stack, step = contexts.ctypes.data, stacks.ctypes.data, 8 * _CONTEXT_WORDS
        scheduler = _mail[_SCHEDULER] = first + step * _MOST_THREADS
        for k in range(count):
            _LIBC.getcontext(ctypes.c_void_p(first + step * k))
            contexts[k, 2], contexts[k, 4] = stack + k * _STACK_BYTES, _STACK_BYTES  # Its `uc_stack`.
            _LIBC.makecontext(ctypes.c_void_p(first + step * k), self._start, 0)
        ready, waiting = [(k, 0) for k in range(count)[::-order]], {}
        while ready:
            k, _mail[_WORD] = ready.pop()
            _mail[_THREAD], _mail[_OWN] = k, first + step * k
            _LIBC.swapcontext(scheduler, first + step * k)
            kind, members, word, source = _mail[_KIND:]
            if kind == _ENDED:
                continue
            assert kind == _BLOCK or members >> k % 32 & 1, (
                "a thread is not among the members of its own call"
            )
            place = (kind, 0, 0) if kind == _BLOCK else (kind, k // 32, members)
            arrived = waiting.setdefault(place, {})
            arrived[k] = word, k // 32 * 32 + source % 32
            if len(arrived) == (count if kind == _BLOCK else members.bit_count()):
                del waiting[place]
                for k in sorted(arrived)[::-order]:  # A shuffle from outside the members is a KeyError.
                    ready.append((k, arrived[arrived[k][1]][0] if kind == _SHUFFLE else 0))
        assert not waiting, "threads wait for others that never come"
