"""What `autotune.jit` costs beside `jax.jit`: warm calls, first calls, and memory over many shapes.

    python benchmarks/overheads.py [warm] [first] [between] [memory] [--cases softmax ...] [--shapes 2000]

Warm calls are interleaved in one process. Each first call and each memory run gets a new process, in
which the imports are done and the arguments made. Ratios are ours over JAX's; lower is better.
`between` gives the speed of an untuned shape between two tuned ones, as a share of that after tuning it.
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from inputs import arguments, needs_x64
from workloads import CORE

import autotune

JITS = {"jax": jax.jit, "autotune": autotune.jit}


def per_call(function, inputs, calls=300):
    start = time.perf_counter()
    for x in itertools.islice(itertools.cycle(inputs), calls):
        result = function(x)
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls * 1e6


def warm(_):
    def tree(size):
        return {f"leaf{i}": jnp.ones(size) for i in range(100)}

    def total(leaves):
        return sum(jax.tree.leaves(leaves))

    cases = {
        "one tiny array": [jnp.ones(4)],
        "100 leaves": [tree(4)],
        "one tiny array, alternating shapes": [jnp.ones(4), jnp.ones(5)],
        "100 leaves, alternating shapes": [tree(4), tree(5)],
    }
    for name, inputs in cases.items():
        functions = [jit(total) for jit in JITS.values()]
        rounds = [[per_call(function, inputs) for function in functions] for _ in range(41)][1:]
        theirs, ours = np.median(rounds, axis=0)
        ratio = statistics.median(b / a for a, b in rounds)
        print(f"warm call, {name}: {ours:.1f} us against {theirs:.1f} us, {ratio:.2f}x")


def in_new_process(store, *job):
    command = [sys.executable, __file__, "--child", *map(str, job)]
    done = subprocess.run(
        command, env=os.environ | {"AUTOTUNE_STORE": store}, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout)


def first_call(jit, case):
    function, specs = CORE[case]
    with jax.enable_x64(needs_x64(specs)):
        args = jax.block_until_ready(arguments(specs))
        start = time.perf_counter()
        jax.block_until_ready(JITS[jit](function)(*args))
        return (time.perf_counter() - start) * 1e3


def first(options):
    ratios = []
    with tempfile.TemporaryDirectory() as tuned, tempfile.TemporaryDirectory() as empty:
        for case in options.cases:
            function, specs = CORE[case]
            with jax.enable_x64(needs_x64(specs)):
                autotune.compile(function, *arguments(specs), store=tuned, pgo=False)
            runs = [(empty, "jax"), (tuned, "autotune"), (empty, "autotune")]
            rounds = [
                [in_new_process(store, "first_call", jit, case) for store, jit in runs]
                for _ in range(options.rounds)
            ]
            theirs, *ours = np.median(rounds, axis=0)
            ratios.append(np.divide(ours, theirs))
            print(
                f"first call, {case}: {theirs:.0f} ms;", "tuned {:.2f}x, untuned {:.2f}x".format(*ratios[-1])
            )
    print("first call, median: tuned {:.2f}x, untuned {:.2f}x".format(*np.median(ratios, axis=0)))


def between(_):
    cases = {
        "softmax": (jax.nn.softmax, "f32[{},1024]"),
        "column_stats": (CORE["column_stats"][0], "f32[{},512]"),
        "kernel_density": (lambda x: CORE["kernel_density"][0](x, x), "f32[{},3]"),
    }
    for name, (function, spec) in cases.items():
        with tempfile.TemporaryDirectory() as ends, tempfile.TemporaryDirectory() as middle:
            autotune.compile(function, spec.format("B"), dims={"B": [512, 2048]}, store=ends, budget=2)
            autotune.compile(function, spec.format(1100), store=middle, budget=2)
            inputs = arguments([spec.format(1100)])
            functions = [autotune.jit(function, store=store) for store in (ends, middle)]
            rounds = [[per_call(function, inputs, 20) for function in functions] for _ in range(31)][1:]
            share = statistics.median(tuned / transferred for transferred, tuned in rounds)
            print(f"between, {name}: {share:.2f} ({functions[0].explain(*inputs).source})")


def resident_mib(jit, shapes):
    """The process's memory before, and after each eighth of the shapes. Each shape is called twice."""
    function, sizes = JITS[jit](lambda x: 2 * jnp.tanh(x)), []
    for count in range(int(shapes) + 1):
        x = np.ones((64, 64 + count), np.float32)
        jax.block_until_ready([function(x), function(x)])
        if count % (int(shapes) // 8) == 0:
            sizes.append(
                int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") >> 20
            )
    return sizes


def memory(options):
    with tempfile.TemporaryDirectory() as empty:
        for jit in JITS:
            sizes = in_new_process(empty, "resident_mib", jit, options.shapes)
            print(f"MiB over {options.shapes} shapes, {jit}:", *sizes, flush=True)


def main():
    if sys.argv[1:2] == ["--child"]:
        return print(json.dumps(globals()[sys.argv[2]](*sys.argv[3:])))
    parts = {part.__name__: part for part in (warm, first, between, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--cases", nargs="+", choices=CORE, default=list(CORE))
    parser.add_argument("--rounds", type=int, default=3, help="processes for each first call")
    parser.add_argument("--shapes", type=int, default=2000)
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {unknown.pop()}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
