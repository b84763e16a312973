"""How often the final race is fooled on this machine, and how often it sees a true gain of 10%.

    python benchmarks/race_noise.py [--races 200] [--case idle|busy|faster]

The default races a second compilation of itself, on an idle machine and beside a process that works in
bursts, and then a program with 10% more speed: the same loop with fewer turns.
"""

import argparse
import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

from autotune.core.runtime.program import Program
from autotune.runner.race import race
from autotune.runner.timer import Timer

NEIGHBOUR = """
import random, time
data = bytearray(64 << 20)
while True:
    end = time.monotonic() + random.uniform(0, 0.1)
    while time.monotonic() < end:
        bytes(data)
    time.sleep(random.uniform(0, 0.03))
"""
TURNS = {"idle": 110, "busy": 110, "faster": 100}


def timer(turns, x):
    program = Program.export(lambda x: jax.lax.fori_loop(0, turns, lambda _, x: jnp.tanh(1.5 * x), x), x)
    return Timer.compile(program, [x])


@contextlib.contextmanager
def neighbour():
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR]) as process:
        try:
            yield
        finally:
            process.kill()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--races", type=int, default=200)
    parser.add_argument("--seconds", type=float, default=1.0, help="per race, as under the default budget")
    parser.add_argument("--case", choices=TURNS, action="append")
    options = parser.parse_args()
    random = np.random.default_rng(0)
    x = jnp.asarray(random.standard_normal(20_000, np.float32))
    for case in options.case or TURNS:
        standings = []
        with neighbour() if case == "busy" else contextlib.nullcontext():
            for _ in range(options.races):
                samplers = [timer(110, x).sample, timer(TURNS[case], x).sample]
                standings.append(race(samplers, options.seconds, random)[1])
        ratio, _, rounds, time_us, _ = np.median(standings, axis=0)
        wins = sum(standing.wins for standing in standings)
        medians = f"{time_us:.0f} us, speed-up {1 / ratio:.3f}, {rounds:.0f} rounds"
        print(f"{case}: {wins} wins in {options.races} races (medians: {medians})", flush=True)


if __name__ == "__main__":
    main()
