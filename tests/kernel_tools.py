"""Running generated code in tests: through XLA, and directly between guard pages."""

import ctypes
import math
import mmap

import jax
import numpy as np

from autotune.core.codegen.emit import SYMBOL
from autotune.core.compiler import Compiler
from autotune.core.fusion.cuts import Fusion
from autotune.core.runtime import kernels
from autotune.core.runtime.launch import launches
from autotune.core.runtime.link import link
from autotune.core.runtime.program import Program
from autotune.core.tiling.nests import UNROLLS, WIDTHS, Option
from autotune.core.tiling.pool import Limits
from autotune.core.tiling.tiling import Nest, Tiling

LIMITS = Limits(max_cores=3, max_workspace=1 << 30)


def compiler_for(function, *arguments, donated=()):
    return Compiler(
        Program.export(lambda *a: tuple(jax.tree.leaves(function(*a))), *arguments, donated=donated)
    )


def every_group(compiler):
    """The model's pick for each group, whether or not it expects to beat XLA."""
    return tuple(compiler.space(g, LIMITS).best for g in range(len(compiler.groups)))


def run(compiler, choice, *arguments):
    """The program's outputs, after asserting that generated code made them."""
    before = launches()
    outputs = jax.block_until_ready(jax.jit(compiler.build(choice).program.call)(*arguments))
    assert launches() > before
    return outputs


def generated(function, *arguments):
    """`function`'s flat outputs with every group as a kernel, after asserting that XLA was left nothing."""
    compiler = compiler_for(function, *arguments)
    assert not compiler.leftovers
    return run(compiler, every_group(compiler), *arguments)


def random_fusion(random):
    choices = [0, 10, 60, 1000], [0, 6, 6, 60], [0, 1, 2], [2, 3, 8]
    return Fusion(*map(random.choice, choices))


def random_tiling(space, random):
    """Any legal tiling, including those that the search would never look at."""
    fusion, options = random_fusion(random), []
    for phase in space.phases(fusion, LIMITS.max_cores):
        for _ in range(20):
            unroll = tuple(random.choice(UNROLLS) if random.random() < 0.3 else 1 for _ in range(phase.rank))
            nest = Nest(
                *random.choice(phase.shapes), random.choice(WIDTHS[:3]), unroll, random.random() < 0.2
            )
            option = phase.normal(Option(nest, tuple(random.choice([1, 1, 2, 5]) for _ in unroll)))
            if phase.is_well_formed(option) and phase.admits(option) and phase.estimate(option).code < 1500:
                break
        else:
            option = phase.best(LIMITS.max_cores)
        options.append(option)
    if not all(options):
        return space.best
    return Tiling(fusion, *zip(*options, strict=True), random.randint(1, LIMITS.max_cores))


def guarded(size, at_end, alignment=1):
    """Bytes that touch an inaccessible page at one end, filled with a pattern that is NaN as any float."""
    page = mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    for guard in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + guard), page, 0) == 0
    start = page + (inner - size) // alignment * alignment * at_end
    memory[start : start + size] = 0xFF
    return memory[start : start + size]


def run_guarded(space, tiling, inputs):
    """A group's outputs from its kernels alone, with the tiles in both orders."""
    sources = kernels.sources(space, tiling)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64, ctypes.c_void_p)
    functions = [signature(link(space.target.object_code(source.llvm), SYMBOL)) for source in sources]

    def run(addresses, at_end):
        addresses = np.array(addresses, np.uint64)
        for function, source, (phase, option) in zip(functions, sources, space.options(tiling), strict=True):
            tiles = np.array(phase.tile_sizes(option), np.int64)
            scratch = guarded(source.loops.scratch, at_end)
            for tile in range(math.prod(option.parts))[:: 1 if at_end else -1]:
                function(addresses.ctypes.data, scratch.ctypes.data, tile, tiles.ctypes.data)

    return between_guards(space, tiling, inputs, run)


def between_guards(space, tiling, inputs, run, alignment=1):
    """The outputs that `run(addresses, at_end)` makes, with a guard page after each buffer and before."""
    group, plan, results = space.group, space.planner.plan(tiling.fusion), []
    for at_end in (True, False):
        sizes = [plan.workspace, *(array.nbytes for array in (*group.inputs, *group.outputs))]
        buffers = [guarded(size, at_end, alignment) for size in sizes]
        for buffer, array in zip(buffers[1:], inputs, strict=False):
            buffer[:] = np.frombuffer(np.asarray(array).tobytes(), np.uint8)
        for output, source in plan.in_place:
            buffers[1 + len(inputs) + output] = buffers[1 + source]
        run([buffer.ctypes.data for buffer in buffers], at_end)
        outputs = zip(buffers[1 + len(inputs) :], group.outputs, strict=True)
        results.append([buffer.view(array.dtype.numpy).reshape(array.shape) for buffer, array in outputs])
    for first, second in zip(*results, strict=True):
        assert_close(first, second, 0)
    return results[0]


def assert_close(actual, expected, tolerance):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    if actual.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
    else:
        np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), 0, tolerance)
