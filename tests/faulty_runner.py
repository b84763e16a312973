"""A runner without JAX whose candidates are the names of the ways in which they misbehave."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace

from autotune.runner import child, contest
from autotune.runner.log import Wrong
from autotune.runner.records import Outcome, Ranked

TIMES = {"fast": 10.0, "noisy": 30.0}


def hang():
    time.sleep(600)


def make_noise():
    os.write(1, b"ATRS\xff\0" * 50_000)
    os.write(2, b"\x1b[31mwarning\n" * 50_000)


def stall():
    """Start a grandchild, say so, and wait for the test to end things; only the first time."""
    if not os.path.exists(marker := os.environ["STALLED"]):
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        with open(f"{marker}.new", "w") as file:
            file.write(f"{os.getpid()} {helper.pid}")
        os.rename(file.name, marker)
        hang()


FAULTS = {
    "segfault": lambda: ctypes.string_at(0),
    "abort": os.abort,
    "exit": lambda: os._exit(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),  # as by the kernel, when memory runs out
    "greedy": lambda: bytearray(1 << 60),
    "hang": hang,
    "noisy": make_noise,
    "stall": stall,
}


def run(name):
    FAULTS.get(name.partition(" ")[0], int)()
    return [name]


def verify(outputs):
    if outputs == ["wrong"]:
        raise Wrong("output 0 is off")


def build(name):
    with open(os.environ["BUILT"], "a") as file:
        print(name, file=file)
    return SimpleNamespace(outputs=lambda again: run(name), sample=lambda: TIMES.get(name, 50.0))


def tune(staged, job, arrays, log):
    names = os.environ["CANDIDATES"].split(",")
    space = SimpleNamespace(ranked=lambda: names, neighbours=lambda _: [], predict=lambda _: None)
    space.features = lambda name: {"name": name}
    subject = SimpleNamespace(scope="g0", space=space, build=build, verify=verify)
    subject.code = subject.encode = subject.decode = subject.describe = str
    games = contest.Contest(subject, lambda: 100.0, log)
    games.run_seconds = 1 if "hang" in names else 60
    games.search.suggest(names)
    while not job.last_run and games.step():
        log.progress("searching", 0.5)
    [(winner, ratio)] = games.playoff(1, seconds=0)
    best = Ranked(is_default=False, time_us=100 * ratio, spread_us=0, speedup=1, config=winner)
    return Outcome(solutions=[best]), {name: bytes(data) for name, data in arrays.items()}


def serve(*arguments):
    child._tune = tune
    child.serve(*arguments)
