"""Replays the measured search on recorded search spaces, beside random search and Kernel Tuner.

    python benchmarks/replay_search.py FOLDER [--kernel-tuner bayes_opt genetic_algorithm ...]

FOLDER holds Kernel Tuner cache files (*.json.gz) with their raw samples, such as the convolution spaces of
the AutoTuningAssociation's benchmark_hub (MIT licence). A score is the optimum's recorded mean time over
that of the configuration a strategy ends with. Our search and the random one see only samples drawn from
the record; Kernel Tuner (`pip install kernel_tuner`) sees each configuration's mean, without noise.
"""

import argparse
import gzip
import json
import random
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from autotune.runner.contest import Contest
from autotune.runner.log import Log
from autotune.runner.protocol import Writer
from autotune.runner.records import Job


class Recorded:
    """A recorded space, as a contest's subject and as its own space. A candidate is a record's key."""

    scope = "replay"

    def __init__(self, data, seed):
        self.space, self.samples = self, 0
        self._data, self._random = data, np.random.default_rng(seed)

    def ranked(self):
        return list(self._data["cache"])

    def neighbours(self, key):
        return []

    def predict(self, key):
        return None

    def features(self, key):
        return {name: self._data["cache"][key][name] for name in self._data["tune_params"]}

    def build(self, key):
        record = self._data["cache"][key]
        if isinstance(record["time"], str):
            raise RuntimeError(record["time"])

        def sample():
            self.samples += 1
            return 1e3 * record["times"][self._random.integers(len(record["times"]))]

        return SimpleNamespace(outputs=lambda again: (), sample=sample)

    def verify(self, outputs):
        pass

    code = encode = decode = describe = staticmethod(str)


def ours(data, seed, evaluations):
    subject = Recorded(data, seed)
    job = Job(topn=1, budget_s=None, seed=seed, max_cores=1, max_workspace=0)
    default = subject.build(subject.ranked()[0])
    contest = Contest(subject, default.sample, Log(Writer(len, bytes(16)), job), seed)
    for _ in range(evaluations - 1):  # The default is one.
        contest.step()
    return contest.playoff(5, seconds=0)[0][0], subject.samples


def at_random(data, seed, evaluations):
    subject = Recorded(data, seed)
    tried = random.Random(seed).sample(subject.ranked(), evaluations)
    runnable = {key: subject.build(key) for key in tried if not isinstance(data["cache"][key]["time"], str)}
    return min(
        runnable, key=lambda key: np.median([runnable[key].sample() for _ in range(32)])
    ), subject.samples


def kernel_tuner(strategy):
    import kernel_tuner

    def search(data, seed, evaluations):
        random.seed(seed)
        np.random.seed(seed)
        names = data["tune_params_keys"]

        def recorded(config):
            return ",".join(str(config[name]) for name in names) in data["cache"]

        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            cache = Path(folder, "cache.json")
            cache.write_text(json.dumps(data))
            _, found = kernel_tuner.tune_kernel(
                data["kernel_name"],
                f"__global__ void {data['kernel_name']}() {{}}",
                data["problem_size"],
                [],
                data["tune_params"],
                restrictions=recorded,
                strategy=strategy,
                strategy_options={"max_fevals": evaluations},
                cache=str(cache),
                simulation_mode=True,
                quiet=True,
            )
        return ",".join(str(found["best_config"][name]) for name in names), 32 * evaluations

    return search


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--evaluations", type=int, default=200)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--kernel-tuner", nargs="+", default=[], metavar="STRATEGY")
    options = parser.parse_args()
    if not (paths := sorted(options.folder.glob("*.json.gz"))):
        parser.error(f"there are no *.json.gz files in {options.folder}")
    strategies = {"autotune": ours, "random": at_random}
    strategies |= {f"Kernel Tuner {name}": kernel_tuner(name) for name in options.kernel_tuner}

    print("| space | strategy | mean | worst | samples per evaluation |\n| --- | --- | --- | --- | --- |")
    for path in paths:
        data = json.loads(gzip.decompress(path.read_bytes()))
        means = {
            key: record["time"]
            for key, record in data["cache"].items()
            if not isinstance(record["time"], str)
        }
        for name, search in strategies.items():
            keys, samples = zip(
                *(search(data, seed, options.evaluations) for seed in range(options.seeds)), strict=True
            )
            scores = [min(means.values()) / means[key] for key in keys]
            cells = (
                f"{np.mean(scores):.3f} | {min(scores):.2f} | {np.mean(samples) / options.evaluations:.1f}"
            )
            print(f"| {path.name.removesuffix('.json.gz')} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
