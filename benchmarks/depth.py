"""A transformer's training step at several depths: time to fuse, time to tune, and the gain.

python benchmarks/depth.py [--layers 3 6 12] [--no-tuning]
"""

import argparse
import tempfile
import time

import jax
from inputs import arguments
from suites import race, waiting
from workloads import WHOLE, transformer_block

import autotune
from autotune.core.compiler import Compiler
from autotune.core.runtime.program import Program


def step(layers, x):
    def loss(layers):
        h = x
        for weights in layers:
            h = transformer_block(h, *weights)
        return (h**2).mean()

    value, gradients = jax.value_and_grad(loss)(layers)
    return value, jax.tree.map(lambda w, g: w - 1e-3 * g, layers, gradients)


def timed(function, *args, **keywords):
    start = time.perf_counter()
    result = jax.block_until_ready(function(*args, **keywords))
    return result, time.perf_counter() - start


def measure(depth, tuning, empty, store):
    x, *weights = arguments(WHOLE["transformer_block"][1])
    args = [[w * (0.5 + k / 100) for w in weights] for k in range(depth)], x
    leaves, tree = jax.tree.flatten(args)
    compiler, fusing = timed(Compiler, Program.export(lambda *flat: step(*tree.unflatten(flat)), *leaves))
    contenders = {"jax.jit": jax.jit(step), "untuned": autotune.jit(step, store=empty)}
    notes = [f"first call of {who} {timed(f, *args)[1]:.1f} s" for who, f in contenders.items()]
    if tuning:
        notes.append(
            f"tuned in {timed(autotune.compile, step, *args, store=store, require_measured=True)[1]:.0f} s"
        )
        contenders["tuned"] = autotune.jit(step, store=store)
    us = race({who: waiting(f, args) for who, f in contenders.items()}, 15)
    notes += [f"{who} {us['jax.jit'] / us[who]:.2f}x" for who in us if who != "jax.jit"]
    print(
        f"{depth} layers: {len(compiler.groups)} groups fused in {fusing:.2f} s; {'; '.join(notes)}",
        flush=True,
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--layers", type=int, nargs="+", default=[3, 6, 12])
    parser.add_argument("--tuning", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    for depth in options.layers:
        with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as store:
            measure(depth, options.tuning, empty, store)
