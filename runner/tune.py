"""One request from start to end: run the default, search each group, then race whole programs."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autotune.core.compiler import Choice, Compiler, code_version
from autotune.core.engine.keys import compiler_for
from autotune.core.runtime import devices
from autotune.core.runtime.program import Program
from autotune.core.tiling.pool import Limits
from autotune.core.tiling.tiling import Tiling
from autotune.runner import inputs
from autotune.runner.check import Reference, coarsest
from autotune.runner.final import Entry, Final
from autotune.runner.groups import GroupSearch
from autotune.runner.inputs import Arrays
from autotune.runner.limits import measure_limits
from autotune.runner.log import Log
from autotune.runner.records import Attempt, Job, Outcome
from autotune.runner.timer import Timer

_REAL_INPUTS = "give real inputs (--arg FILE.npy, --inputs, or arrays in Python)"
_FLOAT_TYPES = {"bf16": jnp.bfloat16, "f16": jnp.float16, "f32": jnp.float32}
_CLEAR_GAIN, _LARGE_GAIN = 0.7, 0.45


def tune(
    program: Program, given: Sequence[jax.Array | None], job: Job, log: Log
) -> tuple[Outcome, dict[str, bytes]]:
    """The ranking, and the object code of what is in it."""
    log.progress("preparing", 0)
    compiler, limits = compiler_for(program, devices.hardware()), Limits(job.max_cores, job.max_workspace)
    search = GroupSearch(compiler, limits, log, job.seed)
    budget = job.budget_s or min(25, 6 + len(set(search.leaders)))

    began = log.elapsed
    with log.during(Attempt(seconds=600, doing="compiling the default")):
        default = Timer.compile(program)
    compile_seconds = log.elapsed - began
    reference = find_reference(default, program, given, job, log)
    final = Final(default, [None] * len(compiler.groups), compile_seconds, log)

    notes, objects = [], {}
    if reference is not None and compiler.groups:
        # Capturing costs another compilation of the whole program, which a large one cannot afford.
        if "capture" not in log.dropped and compile_seconds < budget / 4:
            attempt = Attempt(seconds=60 + budget, doing="capturing the groups' inputs", id="capture")
            with log.during(attempt), contextlib.suppress(jax.errors.JaxRuntimeError):
                search.capture(default.inputs)
        model = compiler.modeled(limits, 1)[0][0] or (None,) * len(compiler.groups)
        until = log.elapsed + max(0.8 * budget - log.elapsed, 0.6 * budget - job.spent_s, 0)
        search.open([model, *_seeds(job, compiler, limits)], until)
        search.improve(0 if job.last_run else until)

        log.progress("racing", 0.8)
        finalists = search.finalists(max(job.topn + 1, 5), 0.07 * budget, model)
        # Where float64 sided with a kernel against XLA, the default's final outputs are off as well.
        reference.rtol = 4 * max((s.reference.xla_error for s in search.subjects.values()), default=0)

        def build(choice: Choice) -> Program:
            built = compiler.build(choice)
            objects[str(_encode(choice))] = built.objects
            return built.program

        def enough(rivals: int) -> bool:
            overtime = log.elapsed - began_final
            if rivals < max(2, job.topn - 1):
                return rivals >= 2 and overtime > max(budget, 30)
            return rivals >= max(5, job.topn) or overtime + compile_seconds > 0.3 * budget

        began_final = log.elapsed
        choices = _choices(compiler, search, finalists, model)
        entries = (Entry(_encode(c), words, functools.partial(build, c)) for c, words in choices)
        final.admit(entries, reference.verify, enough)
    if compiler.groups and (reference is None or search.uninformative):
        subject = "the function" if reference is None else ", ".join(search.uninformative[:5])
        notes.append(
            f"XLA's version of {subject} is kept, since its outputs were constant or not finite on every "
            f"input tried and no kernel could be checked; {_REAL_INPUTS}"
        )

    log.progress("racing", 0.9)
    solutions = final.rank(job.topn, 0.15 * budget, job.seed)
    code = {name: data for s in solutions for name, data in objects.get(str(s.config), {}).items()}
    machine = {} if compiler.target.is_cuda else measure_limits(compiler.groups, job.max_cores)
    facts: Any = {
        "code_version": code_version(compiler.target),
        "profiler": Timer.clock.name,
        "machine": machine,
    }
    return Outcome(solutions=solutions, notes=notes, **facts), code


def find_reference(
    default: Timer, program: Program, given: Sequence[jax.Array | None], job: Job, log: Log
) -> Reference | None:
    """Give the default its inputs. Returns its outputs as a reference, or None if they say nothing."""

    def run(arrays: Arrays) -> Arrays:
        if all(array is theirs for array, theirs in zip(arrays, given, strict=True)):
            attempt = Attempt(seconds=max(120, job.budget_s or 0), doing="running the default")
        else:
            doing, advice = "running the default on generated inputs", f"{_REAL_INPUTS} or a longer --budget"
            attempt = Attempt(seconds=2 * (job.budget_s or 5) + 2, doing=doing, advice=advice)
        default.inputs = default.inputs or arrays
        with log.during(attempt):
            return default.run(arrays)

    if (found := inputs.find(run, program.inputs, given, job.seed)) is None:
        return None
    default.inputs, outputs = found
    text = program.parse().operation.get_asm(large_elements_limit=4)
    precision = coarsest(_FLOAT_TYPES[name] for name in set(re.findall(r"[<x](bf16|f16|f32)>", text)))
    return Reference(default.run, default.inputs, outputs, coarsest=precision)


def _choices(
    compiler: Compiler,
    search: GroupSearch,
    finalists: dict[int, list[tuple[Tiling, float]]],
    model: Choice,
) -> Iterator[tuple[Choice, str]]:
    """Whole programs of checked tilings, the likeliest winners first."""

    def pick(place: int, under: float) -> dict[int, Tiling]:
        ranked = {g: found for g, found in finalists.items() if found and found[0][1] < under}
        return {g: found[min(place, len(found) - 1)][0] for g, found in ranked.items()}

    passed = {g: dict(found) for g, found in finalists.items()}
    best = pick(0, 1)
    # A group that is faster alone may be slower in its place: XLA would have fused it with a neighbour,
    # or updated a loop's state in place. The reverse happens too, so the final tries both ways.
    picks = [
        (best, "the best of each group"),
        ({g: t for g in passed if (t := model[g]) and t in passed[g]}, "the cost model's pick"),
        (pick(0, _CLEAR_GAIN), "only the clear gains"),
        (pick(0, _LARGE_GAIN), "only the large gains"),
        (pick(0, float("inf")), "a kernel for every group"),
        ({g: t for g, t in best.items() if not compiler.groups[g].in_loop}, "no kernels in loops"),
    ]
    for place in range(1, max(map(len, finalists.values()), default=0)):
        picks.append((pick(place, 1 if best else float("inf")), f"each group's number {place + 1}"))
    seen = set()
    for tilings, words in picks:
        choice = tuple(tilings.get(leader) for leader in search.leaders)
        if tilings and choice not in seen:
            seen.add(choice)
            yield choice, words


def _seeds(job: Job, compiler: Compiler, limits: Limits) -> Iterator[Choice]:
    seed: Any
    for seed in job.seeds:
        if len(seed) == len(compiler.groups):
            with contextlib.suppress(ValueError):  # Another release's tilings may no longer parse.
                yield compiler.adapt(tuple(entry and Tiling.from_json(entry) for entry in seed), limits)


def _encode(choice: Choice) -> list[Any]:
    return [tiling and tiling.to_json() for tiling in choice]
