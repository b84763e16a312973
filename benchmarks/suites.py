"""Time `autotune.jit` beside `jax.jit`, PyTorch eager and `torch.compile`.

    python benchmarks/suites.py CORE WIDE WHOLE [FIELDS | CASE ...] [--no-torch] [--no-tuning] [--save FILE]

Each case is tuned at the default budget and its outputs are checked. Then all contenders are timed in
one process, in rounds of shuffled order. Ratios are of medians. On a GPU, each case is scaled up to fill it.
"""

import argparse
import functools
import json
import math
import random
import statistics
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from fields import FIELDS
from inputs import arguments, needs_x64, scaled
from workloads import CORE, WHOLE, WIDE

import autotune
from autotune.core.compiler import Compiler
from autotune.core.runtime import devices
from autotune.core.runtime.program import Program
from autotune.manifests import hardware, roofline
from autotune.runner import limits

SUITES = {"CORE": CORE, "WIDE": WIDE, "WHOLE": WHOLE, "FIELDS": FIELDS}
CASES = CORE | WIDE | WHOLE | FIELDS
PEERS = ("jax.jit", "eager", "compile")
ON_GPU = devices.platform() == "cuda"


def waiting(function, args):
    return lambda: jax.block_until_ready(function(*args))


def torch_contenders(name, args):
    import torch
    import torch_peers

    if name not in torch_peers.PEERS:
        return {}
    torch.compiler.reset()
    tensors = [torch.from_dlpack(array).clone() for array in args]
    plain = torch_peers.PEERS[name]
    mode = "max-autotune-no-cudagraphs" if ON_GPU else None  # A graph would copy its inputs at each call.
    eager, compiled = torch_peers.EAGER.get(name, plain), torch.compile(plain, dynamic=False, mode=mode)

    def call(function):
        result = function(*tensors)
        if ON_GPU:
            torch.cuda.synchronize()
        return result

    return {"eager": functools.partial(call, eager), "compile": functools.partial(call, compiled)}


def check(name, contenders):
    """Everyone computes the same thing."""

    def flat(result):
        return [
            np.asarray(x.double().cpu() if hasattr(x, "double") else x, np.float64)
            for x in jax.tree.leaves(result)
        ]

    expected = flat(contenders["jax.jit"]())
    for who, call in contenders.items():
        if name != "dropout" or who not in PEERS:  # PyTorch draws other random bits.
            for ours, theirs in zip(flat(call()), expected, strict=True):
                tolerance = (2e-2 if "bf16" in name else 2e-3) * np.abs(theirs).max()
                np.testing.assert_allclose(ours, theirs, 0, tolerance, err_msg=f"{name}: {who}")


def race(contenders, rounds):
    """Median microseconds. Each turn lets the last contender's threads fall asleep, then warms up."""
    samples = {who: [] for who in contenders}
    for _ in range(rounds):
        for who in random.sample(list(contenders), len(contenders)):
            if sum(samples[who]) > 0.6 and len(samples[who]) >= 5:
                continue
            time.sleep(0.008)
            times = []
            while sum(times) < 0.012 or len(times) < 2:
                start = time.perf_counter()
                contenders[who]()
                times.append(time.perf_counter() - start)
            samples[who].append(statistics.median(times[len(times) // 2 :]))
    return {who: 1e6 * statistics.median(times) for who, times in samples.items()}


def temporary_bytes(jitted, args):
    return jitted.lower(*args).compile().memory_analysis().temp_size_in_bytes


@functools.cache
def card_limits():
    """The bandwidth of a copy that is far larger than the L2 cache."""
    data = jax.numpy.ones(1 << 28)
    time_us = race({"copy": waiting(jax.jit(jax.numpy.negative), [data])}, 5)["copy"]
    return {f"{roofline.COPY}{data.nbytes}": 2 * data.nbytes / time_us / 1e3, roofline.ARITHMETIC: math.inf}


def least_time(compiler):
    """What the machine's limits allow, or None if part of the program is XLA's."""
    if any(leftover.operation != "while" for leftover in compiler.leftovers):
        return None
    machine = (
        card_limits()
        if ON_GPU
        else limits.measure_limits(compiler.groups, hardware.usable_cores(), seconds=0.6)
    )
    return roofline.least(list(map(limits.demands, compiler.groups)), machine)


def measure(name, options, empty, store):
    function, specs = CASES[name]
    args = arguments(scaled(function, specs) if ON_GPU else specs)
    ours = {"untuned": autotune.jit(function, store=empty)}
    row = {"name": name, "input_bytes": sum(array.nbytes for array in args)}
    if options.tuning:
        autotune.compile(function, *args, store=store, budget=options.budget, require_measured=True)
        ours["tuned"] = autotune.jit(function, store=store)
        assert ours["tuned"].explain(*args).source == "measured"
    contenders = {who: waiting(f, args) for who, f in {"jax.jit": jax.jit(function), **ours}.items()}
    contenders |= torch_contenders(name, args) if options.torch else {}
    check(name, contenders)
    row["us"] = race(contenders, options.rounds)
    row["temporary_bytes"] = temporary_bytes([*ours.values()][-1], args)
    row["xla_temporary_bytes"] = temporary_bytes(jax.jit(function), args)
    if limit := least_time(Compiler(Program.export(function, *args))):
        row |= {"limit_us": limit.time_us, "limit": limit.bound}
    return row


def ratios(row):
    us = row["us"]
    best = us.get("tuned", us["untuned"])
    fastest = min(us[peer] for peer in PEERS if peer in us)
    return {
        "jax.jit": us["jax.jit"] / best,
        "fastest peer": fastest / best,
        "untuned": us["jax.jit"] / us["untuned"],
    }


def line(row):
    times = " ".join(f"{who} {us:.0f}" for who, us in row["us"].items())
    gains = " ".join(f"{what} {ratio:.2f}x" for what, ratio in ratios(row).items())
    best = row["us"].get("tuned", row["us"]["untuned"])
    share = f" | {row['limit_us'] / best:.0%} of {row['limit']}" if "limit" in row else ""
    return f"{row['name']:24} us: {times} | {gains}{share} | temporaries {row['temporary_bytes'] >> 10} KiB"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="+", choices=[*SUITES, *CASES], metavar="SUITE|CASE")
    parser.add_argument("--torch", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--tuning", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--budget", type=float, help="seconds to tune each case")
    parser.add_argument("--store", type=Path, help="keep and reuse the tuning results here")
    parser.add_argument("--save", type=Path, help="write the figures as JSON")
    options, results = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryDirectory() as store:
        for suite in options.names:
            rows = results[suite] = []
            for name in SUITES.get(suite, [suite]):
                with jax.enable_x64(needs_x64(CASES[name][1])):
                    rows.append(measure(name, options, empty, options.store or store))
                print(line(rows[-1]), flush=True)
            for what in ratios(rows[0]) if len(rows) > 1 else ():
                each = [ratios(row)[what] for row in rows]
                mean = statistics.geometric_mean(each)
                print(f"{suite}, {what}: geometric mean {mean:.2f}x, worst {min(each):.2f}x")
    if options.save:
        options.save.write_text(json.dumps({"jax": jax.__version__, "suites": results}) + "\n")


if __name__ == "__main__":
    main()
