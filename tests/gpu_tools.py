"""Random GPU tilings, and running them in the simulator between guard pages."""

import functools

import numpy as np
from gpu_simulator import Kernel
from kernel_tools import between_guards, guarded, random_fusion

from autotune.core.codegen.target import cuda
from autotune.core.gpu import kernels
from autotune.core.gpu.emit import ALIGNMENT
from autotune.core.gpu.grids import BLOCKS, CHUNKS, TEAMS, VECTORS
from autotune.core.tiling.tiling import Grid, Tiling

SM_80, SM_90 = cuda("sm_80"), cuda("sm_90")
_MOST_THREADS = 20_000  # The simulator is slow.


def random_grid(phase, random):
    """Any legal grid, including those that the search would never look at."""
    for _ in range(30):
        order, lanes = random.choice(phase.shapes)
        unroll = tuple(random.choice([1, 1, 1, 2, 3]) for _ in order)
        across, team = random.randrange(-1, phase.rank), random.choice([1, 1, *TEAMS[:8]])
        spread, block = random.randint(0, phase.rank), random.choice(BLOCKS[:3])
        grid = Grid(order, lanes, random.choice(VECTORS[:4]), unroll, spread, across, team, block)
        if random.random() < 0.5:
            threads = tuple(random.choice([1, 2, 4, 8, 16, 32]) for _ in order)
            team = int(np.prod(threads))
            grid = Grid(order, -1, 1, unroll, 0, -1, team, team, threads, random.choice(CHUNKS[:2]))
        if (grid := phase.fitted(grid)) and phase.layout(grid).tiles * grid.team <= _MOST_THREADS:
            return grid
    return phase.best(1)


def random_tiling(space, random):
    fusion = random_fusion(random)
    grids = tuple(random_grid(phase, random) for phase in space.phases(fusion))
    return Tiling(fusion, grids=grids) if all(grids) else space.best


def simulate(space, tiling, inputs):
    """A group's outputs, once with the threads in order and guard pages after each buffer, once reversed."""
    shared = functools.partial(guarded, at_end=True, alignment=ALIGNMENT)
    programs = [Kernel(source.llvm, space.target, shared) for source in kernels.sources(space, tiling)]

    def run(addresses, at_end):
        for program, (phase, grid) in zip(programs, space.options(tiling), strict=True):
            program.launch(phase.layout(grid).blocks, grid.block, addresses, 1 if at_end else -1)

    return between_guards(space, tiling, inputs, run, ALIGNMENT)
