"""Instruction sets, and turning LLVM IR into code for one."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import llvmlite.binding as llvm


@dataclass(frozen=True)
class Target:
    """A processor to generate code for. `features` names every extension that the code may use."""

    triple: str
    cpu: str
    features: frozenset[str]

    def has(self, feature: str) -> bool:
        return feature in self.features

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_cuda(self) -> bool:
        return self.triple == _NVPTX

    @property
    def has_fma(self) -> bool:
        return self.has("fma") or not self.is_x86

    @property
    def has_avx512(self) -> bool:
        return {"avx512f", "avx512dq", "avx512bw", "avx512vl"} <= self.features

    @property
    def vector_bytes(self) -> int:
        return 64 if self.has_avx512 else 32 if self.has("avx2") else 16

    @property
    def registers(self) -> int:
        return 16 if self.is_x86 and not self.has_avx512 else 32

    def object_code(self, ir: str, optimise: bool = True) -> bytes:
        """For a GPU this is PTX, which the driver assembles."""
        if self.is_cuda:
            return self.assembly(ir).encode()
        return _machine(self, optimise).emit_object(self.parse(ir))

    def assembly(self, ir: str) -> str:
        return _machine(self).emit_assembly(self.parse(ir))

    def parse(self, ir: str) -> llvm.ModuleRef:
        # The IR arrives in SSA form, vectorised and with invariants hoisted, so it goes straight to
        # instruction selection. A context of its own lets LLVM free the module's types and constants.
        module = llvm.parse_assembly(ir, llvm.create_context())
        module.triple = self.triple
        module.data_layout = str(_machine(self).target_data)
        module.verify()
        if self.is_cuda:  # But there the passes find wide accesses, and keep rows and cells in registers.
            options = llvm.create_pipeline_tuning_options(speed_level=2)
            options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
            passes = llvm.create_pass_builder(_machine(self), options)
            passes.getModulePassManager().run(module, passes)
        return module


@functools.cache
def _machine(target: Target, optimise: bool = True) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    # A virtual machine can mask features under the same CPU name, so the absent ones are named too.
    known = set(llvm.get_host_cpu_features()) if target.triple == llvm.get_process_triple() else set()
    features = ",".join("-" + name for name in sorted(known - target.features))
    features += "".join(",+" + name for name in sorted(target.features))
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=features.lstrip(","), opt=2 * optimise, reloc="pic", codemodel="small"
    )


@functools.cache
def host() -> Target:
    """The processor that this process runs on."""
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def cuda(isa: str) -> Target:
    """An NVIDIA GPU, such as "sm_80". Later ones run the PTX of sm_90, which every CUDA 12 driver reads."""
    wanted = int(isa.removeprefix("sm_"))
    return Target(
        _NVPTX, f"sm_{max(sm for sm in (70, 75, 80, 86, 89, 90) if sm <= wanted)}", frozenset({"ptx78"})
    )


_NVPTX = "nvptx64-nvidia-cuda"
_X86 = "x86_64-unknown-linux-gnu"
_SSE2 = frozenset({"64bit", "cmov", "cx8", "fxsr", "sse", "sse2"})
_AVX2 = _SSE2 | {"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt", "lzcnt", "avx", "avx2", "fma", "f16c", "bmi2"}

BASELINES = {
    "sse2": Target(_X86, "x86-64", _SSE2),
    "avx2": Target(_X86, "x86-64-v3", _AVX2),
    "avx512": Target(_X86, "x86-64-v4", _AVX2 | {"avx512f", "avx512cd", "avx512dq", "avx512bw", "avx512vl"}),
    "neon": Target("aarch64-unknown-linux-gnu", "generic", frozenset({"neon", "fp-armv8"})),
}
