"""Running AArch64 kernels under qemu-user, as a program that works on a file of buffers."""

import itertools
import math
import shutil
import subprocess

import numpy as np
import pytest

from autotune.core.codegen.emit import SYMBOL
from autotune.core.fusion.plan import aligned
from autotune.core.runtime import kernels

LINKER, QEMU = "aarch64-linux-gnu-gcc", "qemu-aarch64"
AVAILABLE = all(map(shutil.which, (LINKER, QEMU)))
needed = pytest.mark.skipif(not AVAILABLE, reason=f"needs {LINKER} and {QEMU}")


def emulate(space, tiling, inputs, folder):
    """A group's outputs."""
    group, plan, sources = space.group, space.planner.plan(tiling.fusion), kernels.sources(space, tiling)
    sizes = [plan.workspace, *(array.nbytes for array in (*group.inputs, *group.outputs))]
    *starts, scratch = itertools.accumulate(map(aligned, sizes), initial=0)
    for output, source in plan.in_place:
        starts[1 + len(inputs) + output] = starts[1 + source]
    memory = np.memmap(
        folder / "memory", "u1", "w+", shape=scratch + max(s.loops.scratch for s in sources) + 1
    )
    memory[:] = 0xFF
    for start, array in zip(starts[1:], inputs, strict=False):
        memory[start : start + array.nbytes] = np.frombuffer(array.tobytes(), "u1")

    head = ["declare ptr @mmap(ptr, i64, i32, i32, i32, i64)"]
    main = [
        f"%memory = call ptr @mmap(ptr null, i64 {memory.size}, i32 3, i32 1, i32 0, i64 0)",
        f"%scratch = getelementptr i8, ptr %memory, i64 {scratch}",
        f"%buffers = alloca ptr, i64 {len(starts)}",
    ]
    for k, start in enumerate(starts):
        main += [f"%b{k} = getelementptr i8, ptr %memory, i64 {start}"]
        main += [f"%s{k} = getelementptr ptr, ptr %buffers, i64 {k}", f"store ptr %b{k}, ptr %s{k}"]
    for k, (phase, option) in enumerate(space.options(tiling)):
        tile = [f"i64 {size}" for size in phase.tile_sizes(option)]
        head += [f"declare void @phase{k}(ptr, ptr, i64, ptr)"]
        head += [f"@sizes{k} = constant [{len(tile)} x i64] [{', '.join(tile)}]"]
        call = f"call void @phase{k}(ptr %buffers, ptr %scratch, i64 {{}}, ptr @sizes{k})"
        main += map(call.format, range(math.prod(option.parts)))
    modules = [source.llvm.replace(f"@{SYMBOL}(", f"@phase{k}(") for k, source in enumerate(sources)]
    modules.append("\n".join([*head, "define i32 @main() {", *main, "ret i32 0", "}"]))
    objects = [folder / f"{k}.o" for k in range(len(modules))]
    for path, module in zip(objects, modules, strict=True):
        path.write_bytes(space.target.object_code(module))
    subprocess.run([LINKER, "-static", "-o", folder / "program", *objects, "-lm"], check=True)
    with open(folder / "memory", "r+b") as file:
        subprocess.run([QEMU, folder / "program"], stdin=file, check=True)
    places = zip(starts[1 + len(inputs) :], group.outputs, strict=True)
    return [np.array(memory[at : at + a.nbytes]).view(a.dtype.numpy).reshape(a.shape) for at, a in places]
