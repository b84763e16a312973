"""The machine, as far as it changes which solution is best."""

from __future__ import annotations

import functools
import math
import os
from pathlib import Path

from autotune.manifests.schema import Hardware

# The extensions that change the code worth generating, least capable first.
_EXTENSIONS = ("sse2", "avx2", "avx512f", "neon", "sve")


def host() -> Hardware:
    """This process's CPU."""
    isa, model = _processor()
    return Hardware(platform="cpu", isa=isa, cores=usable_cores(), model=model)


def usable_cores() -> int:
    """The cores that this process may run on, capped by its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
    except OSError:
        return cores
    return cores if quota == "max" else min(cores, math.ceil(int(quota) / int(period)))


@functools.cache
def _processor() -> tuple[str, str]:
    import llvmlite.binding as llvm

    features = llvm.get_host_cpu_features()
    best = [name for name in _EXTENSIONS if features.get(name)][-1:]
    return "-".join([llvm.get_process_triple().partition("-")[0], *best]), llvm.get_host_cpu_name()
