"""The compiler as the rest of the package sees it.

program -> graph (ir.graph) -> groups (fusion.partition) -> phases (fusion.plan)
        -> loops (codegen.lower) -> LLVM IR (codegen.emit) -> custom calls (runtime.rewrite)
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

import jax
import llvmlite
import numpy as np
from jax.extend.mlir import ir

from autotune.core.codegen.target import Target, host
from autotune.core.fusion.partition import partition
from autotune.core.ir import canonical
from autotune.core.ir.graph import read_module
from autotune.core.ir.inline import ProgramTooLarge
from autotune.core.ir.interpret import interpret
from autotune.core.runtime import extract, kernels, launch
from autotune.core.runtime.launch import CodeLimit
from autotune.core.runtime.program import Program
from autotune.core.runtime.rewrite import Editor
from autotune.core.tiling import machine
from autotune.core.tiling.pool import Limits, Pool
from autotune.core.tiling.tiling import Tiling

__all__ = ["Built", "Choice", "CodeLimit", "Compiler", "Leftover", "ProgramTooLarge", "code_version"]

MAX_MODULE_BYTES = 64 << 20
CLEAR_GAIN = 1.1  # Unmeasured, a group is taken from XLA only if the model predicts this much,
LEAST_GAIN_US = 2  # and this much, since tiny groups are not worth their time to compile.
_NO_LIMITS = Limits(1 << 10, 1 << 62)

Space = Pool[Any, Any]
Choice = tuple[Tiling | None, ...]  # For each group, its tiling, or None to leave it with XLA.


class Leftover(NamedTuple):
    operation: str
    reason: str
    count: int  # type: ignore[assignment]


class Built(NamedTuple):
    program: Program
    objects: dict[str, bytes]


@functools.cache
def code_version(target: Target) -> str:
    """Object code is usable only where this is equal. An editable install keeps its version number.

    A GPU runs only the very code that was checked on it, so there all that shapes the code counts.
    """
    folders = ["codegen", "runtime", *["fusion", "gpu", "ir", "tiling"] * target.is_cuda]
    files = sorted(path for folder in folders for path in (Path(__file__).parent / folder).rglob("*.py"))
    parts = [llvmlite.__version__, target.triple, *sorted(target.features)]
    return canonical.sha256("\n".join([*parts, *(path.read_text("utf-8") for path in files)]))[:16]


class Compiler:
    """One program's groups, and what can be made of them."""

    def __init__(self, program: Program, target: Target | None = None) -> None:
        if len(program.module) > MAX_MODULE_BYTES:
            raise ProgramTooLarge(f"the program's module is larger than {MAX_MODULE_BYTES >> 20} MiB")
        self.program, self.target = program, target or host()
        self._kernels = (
            importlib.import_module("autotune.core.gpu.kernels") if self.target.is_cuda else kernels
        )
        module = program.parse()
        with module.context, ir.Location.unknown():
            self._blocks = read_module(module)
            self._sites = partition(self._blocks, program.donated)
        self._context, flattened = module.context, io.BytesIO()
        module.operation.write_bytecode(flattened)
        self._flattened = flattened.getvalue()
        self._spaces: dict[tuple[str, Limits], Space] = {}
        self.groups = [site.group for site in self._sites]
        self.extents = tuple(extent for spec in program.inputs for extent in spec.shape)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of the canonical graph, with its shapes and donation."""
        return canonical.sha256(f"{canonical.digest(self._blocks[0])} {self.program.donated}")

    @functools.cached_property
    def family(self) -> str:
        """The same for the same function on other shapes, which `extents` lists."""
        return canonical.family(self._blocks[0])

    @functools.cached_property
    def leftovers(self) -> list[Leftover]:
        """What stays with XLA, and why."""
        nodes = (node for block in self._blocks for node in block.nodes if node.reason)
        distinct = {(node.block, node.place[0]): (node.name, node.reason) for node in nodes}
        return [Leftover(*what, count) for what, count in Counter(distinct.values()).items()]

    def space(self, g: int, limits: Limits) -> Space:
        """Groups that compute the same thing share one."""
        key = (self.groups[g].digest, limits)
        if key not in self._spaces:
            self._spaces[key] = self._kernels.Space(self.groups[g], limits, self.target)
        return self._spaces[key]

    def _any_space(self, g: int) -> Space:
        """A space to generate a given tiling's code from, which the limits do not change."""
        made = (space for (digest, _), space in self._spaces.items() if digest == self.groups[g].digest)
        return next(made, None) or self.space(g, _NO_LIMITS)

    def modeled(self, limits: Limits, topn: int) -> list[tuple[Choice, float]]:
        """The model's best solutions and their microseconds. Of two or more, one is the default."""
        with launch.lock:
            spaces = [self.space(g, limits) for g in range(len(self.groups))]

            def time(choice: Choice) -> float:
                each = (s.predict(t) if t else s.default_us for s, t in zip(spaces, choice, strict=True))
                return sum(us * group.repeats for us, group in zip(each, self.groups, strict=True))

            def gains(space: Space, tiling: Tiling | None) -> bool:
                us = space.predict(tiling) if tiling else space.default_us
                return space.default_us >= max(us * CLEAR_GAIN, us + LEAST_GAIN_US)

            best = tuple(
                s.best if s.default_us > 2 * LEAST_GAIN_US and gains(s, s.best) else None for s in spaces
            )
            default, others = (None,) * len(spaces), []
            if topn > 1 and spaces:
                heaviest = max(
                    zip(spaces, self.groups, strict=True), key=lambda p: p[0].default_us * p[1].repeats
                )[0]
                for tiling in heaviest.ranked()[:topn]:
                    others.append(
                        tuple(tiling if s is heaviest else t for s, t in zip(spaces, best, strict=True))
                    )
            rest = [choice for choice in sorted(others, key=time) if choice != best][
                : max(0, topn - 2 + (best == default))
            ]
            ahead = [c for c in rest if best != default and time(c) * CLEAR_GAIN <= time(default)]
            ranking = dict.fromkeys([best, *ahead, default, *rest])
            return [(choice, time(choice)) for choice in ranking][:topn]

    def adapt(self, choice: Choice, limits: Limits) -> Choice:
        """Tilings from another shape, machine or release, made legal here."""
        if any(choice) and len(choice) != len(self.groups):
            return self.modeled(limits, 1)[0][0]
        with launch.lock:
            adapted = tuple(tiling and self.space(g, limits).adapt(tiling) for g, tiling in enumerate(choice))
        return adapted if any(adapted) else (None,) * len(self.groups)

    @contextlib.contextmanager
    def _editing(self) -> Iterator[Editor]:
        with launch.lock, self._context, ir.Location.unknown():
            yield Editor(ir.Module.parse(self._flattened))

    def build(self, choice: Choice, objects: Mapping[str, bytes] = MappingProxyType({})) -> Built:
        """The program with the chosen groups as kernels, now loaded. `objects` spares compiling."""
        if not any(choice):
            return Built(self.program, {})
        fresh = sum(array.nbytes for group in self.groups for array in group.outputs) >= 2 * machine.MAPPED
        calls = []
        used: dict[str, bytes] = {}
        with self._editing() as editor:
            for g, tiling in enumerate(choice):
                if tiling:
                    call, code = self._kernels.load(self._any_space(g), tiling, objects, fresh)
                    calls.append((self._sites[g], call))
                    used |= code
            editor.substitute(calls)
            return Built(self.program.with_module(editor.module), used)

    def objects(self, choice: Choice) -> dict[str, bytes]:
        """The code of the chosen groups, for which their device need not be here."""
        with launch.lock:
            each = [self._kernels.objects(self._any_space(g), t) for g, t in enumerate(choice) if t]
        return {name: code for some in each for name, code in some.items()}

    def describe(self, g: int, tiling: Tiling) -> str:
        with launch.lock:
            return self._any_space(g).words(tiling)

    def show(self, what: str, choice: Choice) -> str:
        """The program at one stage: graph, groups, loops, llvm or asm."""
        if what == "graph":
            return "\n".join(canonical.listing(self._blocks[0]))
        if what == "groups":
            return "\n\n".join(map(str, self.groups))
        comment, parts = ";" if what == "llvm" else "//" if self.target.is_cuda else "#", []
        with launch.lock:
            for g, tiling in enumerate(choice):
                for k, (loops, llvm) in enumerate(
                    self._kernels.sources(self._any_space(g), tiling) if tiling else ()
                ):
                    text = (
                        str(loops)
                        if what == "loops"
                        else llvm
                        if what == "llvm"
                        else self.target.assembly(llvm)
                    )
                    parts.append(f"{comment} group {self.groups[g].name}, phase {k}\n{text}")
        return "\n\n".join(parts)

    def probe(self) -> Program:
        """The program that gives every group's inputs, in order."""
        outputs = tuple(kernels.spec(array) for group in self.groups for array in group.inputs)
        with self._editing() as editor:
            extract.probe(editor, self._sites)
            return self.program.with_module(editor.module, outputs=outputs, donated=())

    def isolate(self, g: int) -> Program:
        """XLA's version of one group."""
        inputs, outputs = (
            tuple(map(kernels.spec, side)) for side in (self.groups[g].inputs, self.groups[g].outputs)
        )
        with self._editing() as editor:
            module = extract.isolate(editor, self._sites[g])
            return self.program.with_module(module, inputs=inputs, outputs=outputs, donated=())

    def trial(self, g: int, tiling: Tiling) -> Callable[..., tuple[jax.Array, ...]]:
        """One group's kernel as a function of the group's inputs."""
        with launch.lock:
            return self._kernels.trial(self._any_space(g), tiling)

    def reference(self, g: int, inputs: list[np.ndarray], output: int, positions: np.ndarray) -> np.ndarray:
        """One of a group's outputs at some flat positions, computed in float64."""
        return interpret(self.groups[g], inputs, output, positions)
