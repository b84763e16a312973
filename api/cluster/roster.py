"""The cluster's workers, as they come and go, and whether each can tune for us."""

from __future__ import annotations

from collections.abc import Callable
from importlib import metadata
from typing import Any

from distributed import Client

from autotune.cluster import worker
from autotune.cluster.worker import Worker
from autotune.manifests import status
from autotune.runner.log import summary


class Roster:
    """`workers` are those fit to tune, by address."""

    def __init__(self, client: Client) -> None:
        self.workers: dict[str, Worker] = {}
        self._client = client
        self._unfit: set[str] = set()

    def refresh(self) -> list[str]:
        """Drop the workers that left and examine those that joined. Returns what is wrong with these."""
        present = set(self._client.nthreads())
        self.workers = {address: found for address, found in self.workers.items() if address in present}
        new, problems = present - self._unfit - self.workers.keys(), {}
        # Only the standard library is asked at first, since a worker without autotune cannot load our code.
        for package, ours in status.versions().items():
            for address, theirs in self._ask(new, metadata.version, package).items():
                if theirs != ours:
                    has = f"{package} {theirs}" if isinstance(theirs, str) else f"no {package}"
                    problems[address] = f"has {has}; install {package}=={ours} there, as here"
                    new.remove(address)
        for address, answer in self._ask(new, worker.describe).items():
            if isinstance(answer, BaseException):
                problems[address] = f"cannot run autotune: {summary(answer)}"
            else:
                self.workers[address] = Worker.model_validate(answer)
        self._unfit |= problems.keys()
        return [f"the worker {address} {problem}" for address, problem in sorted(problems.items())]

    def _ask(self, addresses: set[str], function: Callable[..., Any], *args: Any) -> dict[str, Any]:
        """Each worker's answer or exception. One that cannot be reached is struck from `addresses`."""
        answers = (
            self._client.run(function, *args, workers=list(addresses), on_error="return") if addresses else {}
        )
        addresses &= {address for address, answer in answers.items() if not isinstance(answer, OSError)}
        return {address: answers[address] for address in addresses}
