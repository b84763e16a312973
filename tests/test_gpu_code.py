"""GPU kernels with no GPU: their PTX, their results in the simulator, and `--target`."""

import os
import re
import shutil
import subprocess
from importlib import metadata
from pathlib import Path

import gpu_simulator
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import workloads
from commands import run, run_json
from gpu_tools import SM_80, SM_90, simulate
from inputs import needs_x64
from kernel_tools import LIMITS, assert_close, compiler_for
from test_targets import assert_table, table_group

from autotune.arguments import bind, parse_if_spec
from autotune.core.compiler import Compiler
from autotune.core.fusion.cuts import Fusion
from autotune.core.gpu import driver, kernels
from autotune.core.gpu.space import Space
from autotune.core.ir.interpret import interpret
from autotune.core.ir.types import DType
from autotune.core.runtime.program import Program
from autotune.core.tiling.tiling import Tiling
from autotune.runner import cupti

CASES = workloads.CORE | workloads.WIDE | workloads.WHOLE
CUDA_HEADERS = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include")


@pytest.fixture(scope="module")
def assemble(tmp_path_factory):
    packaged = (f.locate() for d in metadata.distributions(name="nvidia-cuda-nvcc-cu12") for f in d.files)
    ptxas = next((path for path in packaged if path.name == "ptxas"), None) or shutil.which("ptxas")
    if not ptxas:
        pytest.skip("needs ptxas")
    path = tmp_path_factory.mktemp("ptx") / "kernel.ptx"

    def spilled(ptx, target):
        path.write_bytes(ptx)
        command = [ptxas, "-v", f"-arch={target.cpu}", "-o", path.with_suffix(".cubin"), path]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        # Without a rounding mode, the assembler would be free to fuse these.
        assert b".extern" not in ptx and not re.search(rb"\b(add|sub|mul)\.f(32|64)", ptx)
        return sum(map(int, re.findall(r"(\d+) bytes spill", result.stderr)))

    return spilled


def space_for(function, *shapes, target=SM_90):
    (group,) = compiler_for(function, *(np.zeros(shape, "f4") for shape in shapes)).groups
    numbers = np.random.default_rng(0)
    return Space(group, LIMITS, target), [numbers.integers(-4, 5, a.shape).astype("f4") for a in group.inputs]


def ptx_of(space, tiling):
    return b"".join(kernels.objects(space, tiling).values()).decode()


@pytest.mark.parametrize("target", [SM_80, SM_90], ids=lambda target: target.cpu)
@pytest.mark.parametrize("name", CASES)
def test_every_workload_assembles_without_spills(name, target, assemble):
    function, specs = CASES[name]
    with jax.enable_x64(needs_x64(specs)):
        types = bind(list(map(parse_if_spec, specs)), {})
        compiler = Compiler(Program.export(function, *types, platform="cuda"), target)
    choice = tuple(compiler.space(g, LIMITS).best for g in range(len(compiler.groups)))
    assert all(choice)
    assert not any(assemble(ptx, target) for ptx in compiler.objects(choice).values())


@gpu_simulator.needed
@pytest.mark.parametrize("dtype", DType)
def test_the_operation_table(dtype, assemble):
    group, inputs = table_group(dtype)
    space = Space(group, LIMITS, SM_80)
    for ptx in kernels.objects(space, space.best).values():
        assemble(ptx, SM_80)
    assert_table(group, inputs, simulate(space, space.best, inputs))


@gpu_simulator.needed
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_remainders_are_exact_however_large_the_quotient(dtype):
    limits = np.finfo(dtype)
    values = np.array([0, 0.1, -3, 1e9, 1e30, limits.max, limits.tiny, np.inf, np.nan], dtype)
    a, b = (x.ravel() for x in np.meshgrid(values, values))
    with jax.enable_x64(True), np.errstate(invalid="ignore"):
        space = Space(compiler_for(jax.lax.rem, a, b).groups[0], LIMITS, SM_90)
        np.testing.assert_array_equal(simulate(space, space.best, [a, b])[0], np.fmod(a, b))


@gpu_simulator.needed
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda a, b: a + b.T, [(70, 129), (129, 70)]),
        (lambda a: a.transpose(2, 1, 0) * 2, [(64, 3, 96)]),
        (lambda a, b: jnp.abs(a[:, None] - b).sum(-1), [(70, 45), (64, 45)]),
        (lambda a, b: jnp.square(a[:, None] - b).sum(-1).min(1), [(260, 3), (300, 3)]),
    ],
)
def test_tiles_in_shared_memory(function, shapes):
    space, inputs = space_for(function, *shapes)
    fusion = Fusion(60, 0, 0, 2)
    (phase,) = space.phases(fusion)
    grids = list(filter(phase.admits, phase.tiled()))
    assert grids
    for tiling in (Tiling(fusion, grids=(grid,)) for grid in grids):
        assert "ld.shared" in ptx_of(space, tiling)
        assert_close(simulate(space, tiling, inputs)[0], interpret(space.group, inputs, 0), 0)


@gpu_simulator.needed
@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: x - x.max(-1, keepdims=True), (2, 1300)),
        (lambda x: x.cumsum(-1), (3, 1100)),
        (lambda x: x.argmin(-1), (5, 700)),
        (lambda x: x.sum(), (20_011,)),
        (lambda x: x.sum(0), (701, 12)),
        (lambda x: (x - x.sum(1, keepdims=True), (x * x.sum(1, keepdims=True)).sum(0)), (100, 70)),
    ],
)
def test_what_the_search_would_try(function, shape):
    space, inputs = space_for(function, shape)
    pool = space.ranked()
    for tiling in pool[:: len(pool) // 3]:
        assert Tiling.from_json(tiling.to_json()) == tiling == space.adapt(tiling)
        for output, expected in zip(
            simulate(space, tiling, inputs), jax.tree.leaves(function(*inputs)), strict=True
        ):
            assert_close(output, expected, 0)


@gpu_simulator.needed
def test_the_simulator_notices_a_missing_barrier(monkeypatch):
    space, inputs = space_for(lambda a: a.T + 1, (64, 96))
    (phase,) = space.phases(space.best.fusion)
    monkeypatch.setattr("autotune.core.gpu.team.Team.barrier", lambda _: None)
    with pytest.raises(AssertionError):
        simulate(space, Tiling(space.best.fusion, grids=(next(phase.tiled()),)), inputs)
    kernels._source.cache_clear()


def test_a_row_is_read_once_in_16_byte_vectors_and_reduced_by_shuffles():
    space, _ = space_for(lambda x: x / jnp.square(x).sum(-1, keepdims=True), (4096, 1024))
    ptx, (grid,) = ptx_of(space, space.best), space.best.grids
    accesses = re.findall(r"(ld|st)\.global(?:\.nc)?(\.v\d)?\.b(\d+)", ptx)
    assert {int(vector[2:] or 1) * int(bits) for _, vector, bits in accesses} == {128}
    assert len(accesses) == 2 * 1024 // 4 // grid.team and "shfl.sync" in ptx


def test_a_tiling_for_the_other_kind_of_device_gives_way_to_the_models():
    space, inputs = space_for(jax.nn.softmax, (64, 256))
    on_cpu = compiler_for(jax.nn.softmax, *inputs).space(0, LIMITS)
    assert (space.adapt(on_cpu.best), on_cpu.adapt(space.best)) == (space.best, on_cpu.best)


def test_compiling_for_a_gpu_that_is_not_here():
    words = ["compile", "jax.nn:softmax", "--arg", "f32[4096,1024]", "--target"]
    assert "--no-pgo" in run(*words, "cuda:sm_75", status=2).output
    assert "such as cuda:sm_80" in run(*words, "h100", status=2).output
    run(*words, "cuda:sm_75", "--no-pgo")
    listing = run("inspect", "softmax", "--show", "asm").output
    assert ".target sm_75" in listing and ".entry kernel" in listing
    assert "over the team's threads" in run("inspect", "softmax", "--show", "loops").output
    assert "sm_75" in str(run_json("inspect", "softmax"))
    run("verify")


def test_cupti_is_found_beside_the_plugin_of_the_same_cuda(tmp_path, monkeypatch):
    def install(name, file):
        (folder := tmp_path / f"{name}-1.dist-info").mkdir()
        (folder / "METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (folder / "RECORD").write_text(f"{file},,\n")
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).touch()

    distributions = metadata.distributions
    monkeypatch.setattr(metadata, "distributions", lambda: distributions(path=[str(tmp_path)]))
    install("nvidia_cuda_cupti", "nvidia/cu13/lib/libcupti.so.13")
    install("jax_cuda12_plugin", "jax_cuda12_plugin/version.py")
    assert cupti.find() is None
    install("nvidia_cuda_cupti_cu12", "nvidia/cuda_cupti/lib/libcupti.so.12")
    assert cupti.find() == tmp_path / "nvidia/cuda_cupti/lib/libcupti.so.12"


@pytest.mark.skipif(
    not (CUDA_HEADERS / "cupti.h").exists() or not shutil.which("c++"), reason="needs CUDA's headers"
)
def test_numbers_and_offsets_are_those_of_the_headers():
    records = re.findall(
        r"CUpti_Activity(?:Kernel|Memcpy|Memset)\d+(?=;)", (CUDA_HEADERS / "cupti_activity.h").read_text()
    )
    assert len(records) >= 3 and cupti.RECORD.size == 32
    facts = [
        f"offsetof({r}, {field}) == {at}"
        for r in records
        for field, at in [("kind", 0), ("start", 16), ("end", 24)]
    ]
    facts += [f"CUPTI_ACTIVITY_KIND_{kind} == {number}" for kind, number in cupti.KINDS.items()]
    facts += [f"CUPTI_ERROR_MAX_LIMIT_REACHED == {cupti._NO_MORE_RECORDS}"]
    facts += [f"CUPTI_ACTIVITY_FLAG_FLUSH_FORCED == {cupti._FLUSH_FORCED}"]
    facts += [f"CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE == {driver._L2_CACHE_SIZE}"]
    source = "#include <stddef.h>\n#include <cupti.h>\n" + "".join(
        f"static_assert({fact});\n" for fact in facts
    )
    command = ["c++", "-xc++", "-std=c++17", "-fsyntax-only", "-I", CUDA_HEADERS, "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert result.returncode == 0, result.stderr
