"""Time the commands as a user runs them.

    python benchmarks/commands.py CASE... [--store DIR] [--longer CASE...]

Each case is one whole `autotune compile` at the default budget. Those after `--longer` are tuned again
with ten times the budget, and the two winners are raced.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
from inputs import arguments, needs_x64
from suites import CASES, SUITES, race, waiting

import autotune

DEFAULT_BUDGET = 7  # Seconds, for a function of one group.


def timed(*command):
    start = time.perf_counter()
    output = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True, check=True)
    return time.perf_counter() - start, output.stdout


def tune(name, store, folder, *flags):
    """Seconds for the command, and its result."""
    specs, script = CASES[name][1], Path(folder, "case.py")
    script.write_text(
        f"import sys\nsys.path.append({str(Path(__file__).parent)!r})\nimport fields, workloads\n"
        f"{name} = (workloads.CORE | workloads.WIDE | workloads.WHOLE | fields.FIELDS)[{name!r}][0]\n"
    )
    flags += ("--x64",) * needs_x64(specs) + tuple(f"--arg={spec}" for spec in specs)
    command = [
        "-m",
        "autotune",
        "compile",
        f"{script}:{name}",
        "--store",
        store,
        "--json",
        "--require-measured",
    ]
    seconds, output = timed(*command, *flags)
    return seconds, json.loads(output)["results"][0]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="SUITE|CASE")
    parser.add_argument("--store", type=Path, help="keep the results here")
    parser.add_argument("--longer", nargs="*", default=[], metavar="CASE")
    options, times = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        store, longer = options.store or Path(folder, "default"), Path(folder, "longer")
        for name in (name for given in options.names for name in SUITES.get(given, [given])):
            seconds, result = tune(name, store, folder)
            times.append(seconds)
            count, best = result["candidates_measured"], result["solutions"][0]
            print(f"{name}: {seconds:.1f} s, {count} candidates, best {best['time_us']:.0f} us", flush=True)
        if times:
            print(f"compile: median {statistics.median(times):.1f} s, longest {max(times):.1f} s")
        for name in options.longer:
            tune(name, store, folder)
            tune(name, longer, folder, "--budget", 10 * DEFAULT_BUDGET)
            function, specs = CASES[name]
            with jax.enable_x64(needs_x64(specs)):
                args = arguments(specs)
                us = race({s: waiting(autotune.jit(function, store=s), args) for s in (store, longer)}, 40)
            print(
                f"{name}: {us[store] / us[longer]:.2f} of the time that ten times the budget finds",
                flush=True,
            )
        reading = {"import jax": ["-c", "import jax"], "--help": ["-m", "autotune", "--help"]}
        reading |= {
            name: ["-m", "autotune", name, "--store", store] for name in ("inspect", "verify", "clean")
        }
        rounds = [{name: timed(*command)[0] for name, command in reading.items()} for _ in range(5)]
        print(", ".join(f"{name} {statistics.median(r[name] for r in rounds):.2f} s" for name in reading))


if __name__ == "__main__":
    main()
